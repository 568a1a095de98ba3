"""`make` saves modules, data and trained weights. `load NAME FILE` prints what weights predict."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).parents[2] / "examples/torchscript"))
from convnet import ConvNet


class Norms(nn.Module):
    """Batch norms of every form, and an instance norm, which must stay each example's own."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.BatchNorm2d(1, affine=False),
            nn.Conv2d(1, 4, 3),
            nn.InstanceNorm2d(4, affine=True),
            nn.Tanh(),
            nn.BatchNorm2d(4, momentum=0.3),
            nn.Flatten(),
            nn.Linear(144, 10),
            nn.BatchNorm1d(10, track_running_stats=False),
        )

    def forward(self, images):
        return self.layers(images.view(images.size(0), 1, 8, -1))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 10)
        self.second.weight = self.first.weight
        self.last.bias.requires_grad_(False)

    def forward(self, x) -> dict[str, Tensor]:
        hidden = self.second(self.first(x.flatten(1)).tanh())
        return {"hidden": hidden, "logits": self.last(hidden)}

    @torch.jit.export
    def loss(self, logits, target):
        return functional.cross_entropy(logits, target, label_smoothing=0.2)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 2)

    def forward(self, x, edge_index, edge_weight: Tensor | None = None):
        return self.linear(x.index_add(0, edge_index[1], x[edge_index[0]]))


class Penalised(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias, self.weight.norm()


class Overflow(nn.Module):
    """The gradient of `scale` is the mean of the first column, and any huge value there overflows."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Linear(1, 1, bias=False)
        nn.init.constant_(self.scale.weight, 0.01)

    def forward(self, x):
        return self.scale(x[:, :1]).float()

    @torch.jit.export
    def loss(self, output, y):
        return output


MODULES = {"convnet": ConvNet, "norms": Norms, "tied": Tied, "graph": Graph, "overflow": Overflow}


def new(name):
    torch.manual_seed(0)
    return MODULES[name]()


x = torch.randn(23, 8, 8, generator=torch.Generator().manual_seed(0))
y = torch.arange(23) % 10
if sys.argv[1] == "make":
    for name in MODULES:
        torch.jit.script(new(name)).save(f"{name}.pt")
    torch.jit.trace(new("convnet"), x).save("traced.pt")
    torch.jit.trace(nn.Linear(64, 10), x.flatten(1)).save("traced-linear.pt")
    torch.jit.script(nn.Linear(64, 1)).save("narrow.pt")
    torch.jit.script(Penalised(64, 10)).save("penalised.pt")
    torch.save(new("convnet").state_dict(), "state.pt")
    np.savez("images.npz", x=x.numpy(), y=y.numpy())
    for name in ["convnet", "norms", "tied"]:
        model = new(name)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for rows in [*torch.arange(23).split(7)] * 2:
            output = model(x[rows])
            loss = (
                model.loss(output["logits"], y[rows])
                if name == "tied"
                else functional.cross_entropy(output, y[rows])
            )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        save_file({key: value.clone() for key, value in model.state_dict().items()}, f"{name}.safetensors")
else:
    model = new(sys.argv[2]).eval()
    model.load_state_dict(load_file(sys.argv[3]))
    output = model(x)
    print(json.dumps((output["logits"] if isinstance(output, dict) else output).argmax(1).tolist()))
