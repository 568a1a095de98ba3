"""The digits and the `mlp` of the example, in PyTorch."""

import numpy as np
import torch
from safetensors.torch import load_file


class Mlp(torch.nn.Module):
    def __init__(self, weights=None):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(64, 128), torch.nn.Linear(128, 10)])
        if weights:
            self.load_state_dict(load_file(weights))

    def forward(self, x):
        return self.layers[1](self.layers[0](x).relu())


def digits():
    """Standardised on all rows, as with `split = [1.0]`."""
    table = np.loadtxt("digits.csv", delimiter=",", skiprows=1)
    x, deviation = table[:, :64], table[:, :64].std(0)
    x = (x - x.mean(0)) / np.where(deviation > 0, deviation, 1)
    return torch.tensor(x, dtype=torch.float32), torch.tensor(table[:, 64], dtype=torch.int64)
