"""Saves pets.csv as Parquet, and digits.csv as arrays. With an argument, only their first rows."""

import os
import sys

import numpy as np
import pandas as pd
from safetensors.numpy import save_file

rows = 6 if sys.argv[1:] else None
pets = pd.read_csv("pets.csv")[:rows]
pets.to_parquet("snappy.parquet")
pets.to_parquet("zstd.parquet", compression="zstd", row_group_size=64)
pets.astype({"colour": "category", "kind": "category", "age": "Int16"}).to_parquet("categories.parquet")

table = np.loadtxt("digits.csv", delimiter=",", skiprows=1)[:rows]
images, labels = table[:, :64].reshape(-1, 1, 8, 8), table[:, 64].astype(np.int64)
np.savez("images.npz", x=images.astype(np.uint8), label=labels)
np.savez_compressed("packed.npz", x=np.asfortranarray(images.astype(">f4")), label=labels.astype(str))
np.savez("pickled.npz", x=images, label=labels.astype(object))
save_file({"x": images.astype(np.float16), "label": labels}, "images.safetensors")
np.save("matrix.npy", table)
os.mkdir("folder")
np.save("folder/x.npy", images)
np.save("folder/label.npy", labels)
