"""Writes weights, 100 steps of gradients, and what PyTorch's Adam and AdamW make of them."""

import json

import torch
from safetensors.torch import save_file

SHAPES = {"a.weight": [301, 257], "a.bias": [301], "odd.bias": [17], "scalar": [], "empty": [0, 3]}

torch.manual_seed(0)
start = {name: torch.randn(shape) * 0.1 for name, shape in SHAPES.items()}
gradients = {f"{name}/{step}": torch.randn(shape) for step in range(1, 101) for name, shape in SHAPES.items()}
save_file(start, "start.safetensors")
save_file(gradients, "gradients.safetensors")


def grouped(weights):
    biases = [weight for name, weight in weights.items() if name.endswith(".bias")]
    others = [weight for name, weight in weights.items() if not name.endswith(".bias")]
    groups = [{"params": others}, {"params": biases, "weight_decay": 0.0, "lr": 3e-3}]
    return torch.optim.AdamW(groups, lr=1e-3, weight_decay=0.1)


OPTIMIZERS = {
    "adam": lambda weights: torch.optim.Adam(weights.values(), lr=1e-3, weight_decay=0.01),
    "adamw": lambda weights: torch.optim.AdamW(weights.values(), lr=1e-3, weight_decay=0.1),
    "amsgrad": lambda weights: torch.optim.AdamW(
        weights.values(), lr=1e-3, weight_decay=0.1, amsgrad=True, betas=(0.8, 0.9), eps=1e-3
    ),
    "groups": grouped,
}

for case, make in OPTIMIZERS.items():
    weights = {name: weight.clone() for name, weight in start.items()}
    optimizer = make(weights)
    for step in range(1, 101):
        for name, weight in weights.items():
            weight.grad = gradients[f"{name}/{step}"].clone()
        optimizer.step()
    save_file(weights, f"{case}.safetensors")

print(json.dumps(SHAPES))
