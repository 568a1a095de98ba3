"""The digits job in Lightning, with fused AdamW and with logging, checkpoints and the progress bar off."""

import argparse
import json
import math
import os
import time
from itertools import pairwise
from typing import Any

import lightning
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, TensorDataset

BATCH = 32


class Classifier(lightning.LightningModule):
    def __init__(self, steps: int, hidden: list[int]) -> None:
        super().__init__()
        self.steps = steps
        layers = [layer for pair in pairwise([64, *hidden]) for layer in (nn.Linear(*pair), nn.ReLU())]
        self.network = nn.Sequential(*layers, nn.Linear(hidden[-1], 10))
        self.started = self.seconds = 0.0

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def score(self, split: str, batch: list[Tensor]) -> None:
        logits = self.network(batch[0])
        self.log(f"{split}_loss", nn.functional.cross_entropy(logits, batch[1]))
        self.log(f"{split}_acc", (logits.argmax(-1) == batch[1]).float().mean())

    def validation_step(self, batch: list[Tensor]) -> None:
        self.score("val", batch)

    def test_step(self, batch: list[Tensor]) -> None:
        self.score("test", batch)

    def rate(self, step: int) -> float:
        if step < 20:
            return (step + 1) / 20
        return 0.1 + 0.45 * (1 + math.cos(math.pi * (step - 20) / (self.steps - 20)))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-3, weight_decay=0, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, self.rate)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def on_train_start(self) -> None:
        self.started = time.perf_counter()

    def on_train_end(self) -> None:
        self.seconds = time.perf_counter() - self.started


def loader(x: Tensor, y: Tensor, shuffle: bool, batch: int = BATCH) -> DataLoader[Any]:
    """Indexes a whole batch at once, which is much faster than collating rows."""
    rows = TensorDataset(x, y)
    order = RandomSampler(rows) if shuffle else SequentialSampler(rows)
    return DataLoader(rows, sampler=BatchSampler(order, batch, drop_last=False), batch_size=None)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--steps-only", action="store_true")
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--hidden", type=int, nargs="+", default=[128])
    arguments = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)

    table = torch.from_numpy(np.loadtxt("digits.csv", np.float32, delimiter=",", skiprows=1))
    x, y = table[:, :64], table[:, 64].long()
    train, val, test = torch.randperm(len(table)).split([1257, 270, 270])
    deviation = x[train].std(0)
    x = (x - x[train].mean(0)) / torch.where(deviation > 0, deviation, 1)

    rank = int(os.environ.get("LOCAL_RANK", "0"))
    own = train[rank :: arguments.devices]
    batches = loader(x[own], y[own], shuffle=True, batch=arguments.batch // arguments.devices)
    model = Classifier(arguments.epochs * len(batches), arguments.hidden)
    trainer = lightning.Trainer(
        accelerator=arguments.accelerator,
        devices=arguments.devices,
        strategy="ddp" if arguments.devices > 1 else "auto",
        use_distributed_sampler=False,
        max_epochs=arguments.epochs,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, batches, None if arguments.steps_only else loader(x[val], y[val], shuffle=False))
    result = {"steps_per_second": trainer.global_step / model.seconds}
    if not arguments.steps_only:
        result.update(trainer.test(model, loader(x[test], y[test], shuffle=False), verbose=False)[0])
    if rank == 0:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
