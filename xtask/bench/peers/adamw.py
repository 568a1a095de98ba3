"""Times PyTorch's fused AdamW. Arguments: tensors, their size, steps, and the norm to clip to or 0."""

import json
import sys
import time

import torch


def main() -> None:
    count, size, steps = map(int, sys.argv[1:4])
    clip = float(sys.argv[4])
    parameters = [torch.nn.Parameter(torch.rand(size) * 0.2 - 0.1) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.randn(size)
    optimizer = torch.optim.AdamW(parameters, lr=1e-3, weight_decay=0.01, fused=True)

    start = time.perf_counter()
    for _ in range(steps):
        if clip:
            torch.nn.utils.clip_grad_norm_(parameters, clip, foreach=True)
        optimizer.step()
    print(json.dumps({"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
