"""Times fused AdamW. Arguments: tensors, their size, steps, the norm to clip to or 0, and a device."""

import json
import sys
import time
from collections.abc import Callable

import torch

# An update reads four floats and writes three, and a copy reads one and writes one.
COPIES_PER_UPDATE = 3.5


def seconds(work: Callable[[], object], repeats: int, device: str) -> float:
    work()
    torch.zeros(1, device=device).item()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.zeros(1, device=device).item()
    return time.perf_counter() - start


def main() -> None:
    count, size, steps = map(int, sys.argv[1:4])
    clip, device = float(sys.argv[4]), sys.argv[5]
    parameters = [torch.nn.Parameter(torch.rand(size, device=device) * 0.2 - 0.1) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(parameters, lr=1e-3, weight_decay=0.01, fused=True)

    def step() -> None:
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, clip, foreach=True)
        optimizer.step()

    result = {"seconds": seconds(step, steps, device)}
    source, copy = torch.ones(2, count * size, device=device)
    result["copy_seconds"] = COPIES_PER_UPDATE * seconds(lambda: copy.copy_(source), 10, device) / 10
    print(json.dumps(result))


if __name__ == "__main__":
    main()
