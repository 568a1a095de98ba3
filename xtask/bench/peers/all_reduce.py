"""Times Gloo's all-reduce between two processes on loopback. Arguments: the bytes, and the repeats."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn


def rank_main(rank: int, size: int, repeats: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(f"store-{os.getppid()}", 2), rank=rank, world_size=2)
    tensor = torch.zeros(size // 4)
    for _ in range(10):
        dist.all_reduce(tensor)
    start = time.perf_counter()
    for _ in range(repeats):
        dist.all_reduce(tensor)
    if rank == 0:
        print(json.dumps({"seconds": time.perf_counter() - start}))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    spawn(rank_main, args=tuple(map(int, sys.argv[1:3])), nprocs=2)
