"""Scores the digits with exported weights, and with fresh ones that it saves for Sconce to load."""

import json

import torch
from digits_mlp import Mlp, digits
from safetensors.torch import save_file

torch.manual_seed(0)
x, _ = digits()
fresh = Mlp()
save_file(fresh.state_dict(), "from_torch.safetensors")
print(json.dumps({"exported": Mlp("exported.safetensors")(x).tolist(), "fresh": fresh(x).tolist()}))
