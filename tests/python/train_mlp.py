"""Trains one epoch in batches of 64, in file order, in several ways. Prints the mean loss of each."""

import json
import sys

import torch
from digits_mlp import Mlp, digits
from safetensors.torch import save_file

x, y = digits()
losses = {}
for case in ["sgd", "sgd-norm", "sgd-value", "sgd-balanced", "adam-norm"]:
    model = Mlp(sys.argv[1])
    if case.startswith("sgd"):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=0.01, weight_decay=0)
    class_weight = len(y) / (10 * y.bincount()) if case.endswith("balanced") else torch.ones(10)
    total = 0.0
    for inputs, labels in zip(x.split(64), y.split(64), strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels, weight=class_weight)
        loss.backward()
        if case.endswith("norm"):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        if case.endswith("value"):
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()
        total += loss.item() * class_weight[labels].sum().item()
    losses[case] = total / class_weight[y].sum().item()
    save_file(model.state_dict(), f"{case}.safetensors")

print(json.dumps(losses))
