"""Times LayerNorm or RMSNorm, forward and backward, on 4,096 rows of 768."""

import json
import sys
import time

import torch

norm = torch.nn.LayerNorm(768) if sys.argv[1] == "layer" else torch.nn.RMSNorm(768, 1e-5)
x, gradient = torch.randn(4096, 768, requires_grad=True), torch.randn(4096, 768)


def run(repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        torch.autograd.grad(norm(x), [x, *norm.parameters()], gradient)
    return time.perf_counter() - start


run(10)
print(json.dumps({"seconds": run(int(sys.argv[2]))}))
