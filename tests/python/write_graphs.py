"""Saves small graphs under PyG's names. With an argument also a large one, whose bytes it prints."""

import os
import sys

import numpy as np
import pandas as pd
from safetensors.numpy import save_file

random = np.random.default_rng(0)


def save_folder(folder, arrays):
    os.mkdir(folder)
    for name, array in arrays.items():
        np.save(f"{folder}/{name}.npy", array)


part = np.arange(20) % 5
nodes = {"x": np.zeros((20, 3), np.float32), "y": np.arange(20) % 2}
nodes.update(train_mask=part < 3, val_mask=part == 3, test_idx=np.flatnonzero(part == 4))
graph = {**nodes, "edge_index": random.integers(20, size=(2, 50))}
save_folder("folder", graph)
np.savez_compressed("graph.npz", **{**graph, "x": graph["x"].astype(np.float64)})
save_file({**graph, "edge_index": graph["edge_index"].astype(np.int32)}, "graph.safetensors")
hetero = {f"paper.{name}": array for name, array in nodes.items()}
np.savez("hetero.npz", **hetero, **{"author__writes__paper.edge_index": graph["edge_index"]})

days = pd.date_range("2024-01-01", periods=10)
pd.DataFrame({"src": range(10), "dst": np.arange(1, 11) % 10, "at": days}).to_parquet("e.parquet")

if sys.argv[1:]:
    count = 200_000
    large = {"x": np.ones((count, 512), np.float32), "y": np.arange(count) % 2}
    large["edge_index"] = random.integers(count, size=(2, 5 * count))
    save_folder("large", large)
    print(sum(array.nbytes for array in large.values()))
