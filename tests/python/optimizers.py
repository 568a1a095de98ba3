"""Writes weights, 100 steps of gradients, and what PyTorch's optimizers, and two papers, make of them."""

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


class Paper:
    """LAMB (You et al., 2020, algorithm 2) and NovoGrad (Ginsburg et al., 2019, algorithm 1)."""

    def __init__(self, weights, rule):
        self.weights, self.rule, self.steps = weights, rule, 0
        self.moments = {name: (0.0, 0.0) for name in weights}

    def lamb(self, weight, gradient, first, second):
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        ratio = first / (1 - 0.9**self.steps) / ((second / (1 - 0.999**self.steps)).sqrt() + 1e-6)
        direction = ratio + 0.01 * weight
        return direction * weight.norm() / direction.norm(), first, second

    def novograd(self, weight, gradient, first, second):
        square = gradient.norm() ** 2
        second = square if self.steps == 1 else 0.98 * second + 0.02 * square
        first = 0.95 * first + gradient / (second.sqrt() + 1e-8) + 0.01 * weight
        return first, first, second

    def step(self):
        self.steps += 1
        for name, weight in self.weights.items():
            direction, *self.moments[name] = self.rule(
                self, weight.double(), weight.grad.double(), *self.moments[name]
            )
            weight -= 1e-3 * direction


OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights.values(), lr=1e-3, weight_decay=0.1),
    "momentum": lambda weights: torch.optim.SGD(weights.values(), lr=1e-3, momentum=0.9, dampening=0.3),
    "nesterov": lambda weights: torch.optim.SGD(weights.values(), 1e-3, 0.8, weight_decay=0.1, nesterov=True),
    "adagrad": lambda weights: torch.optim.Adagrad(
        weights.values(), lr=1e-3, lr_decay=0.01, weight_decay=0.1, initial_accumulator_value=0.5
    ),
    "lamb": lambda weights: Paper(weights, Paper.lamb),
    "novograd": lambda weights: Paper(weights, Paper.novograd),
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
