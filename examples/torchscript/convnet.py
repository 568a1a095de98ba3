"""A convolutional network with batch norm. Run it to write `convnet.pt`, which `convnet.toml` trains."""

from pathlib import Path

import torch
from torch import Tensor, nn


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(32),
            nn.ReLU(),
        )
        self.classify = nn.Linear(32 * 4 * 4, 10)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.features(x.view(x.size(0), 1, 8, 8))
        logits: Tensor = self.classify(hidden.view(x.size(0), -1))
        return logits


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.jit.script(ConvNet()).save(str(Path(__file__).with_name("convnet.pt")))
