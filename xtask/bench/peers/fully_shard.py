"""The GPT of 12 layers by 1,024 under PyTorch's `fully_shard`, on two CPU ranks of one thread."""

import json
import os
import time

import torch
from gpt import CONTEXT, VOCABULARY, Gpt
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS = 5


def train(rank: int) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"file://{os.getcwd()}/store-{os.getppid()}", rank=rank, world_size=2
    )
    mesh, model = init_device_mesh("cpu", (2,)), Gpt(12, 16, 1024, CONTEXT)
    for module in [*model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.99), weight_decay=0.1, fused=True)
    starts = []
    for _ in range(1 + STEPS):
        starts.append(time.perf_counter())
        tokens = torch.randint(VOCABULARY, (1, CONTEXT + 1))
        model(tokens[:, :-1], tokens[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        print(json.dumps({"steps_per_second": STEPS / (time.perf_counter() - starts[1])}))
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    torch.multiprocessing.spawn(train, nprocs=2)
