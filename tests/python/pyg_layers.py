"""Writes, for each of PyG's layers, its weights, inputs, output and gradients."""

import json

import torch
from safetensors.torch import save_file
from torch_geometric.nn import MLP, GATConv, GCNConv, GINConv, GINEConv, SAGEConv

# Each layer, whether its targets are another set of nodes, and whether it takes edge features.
torch.manual_seed(0)
CASES = {
    "gcn": (GCNConv(6, 4), False, False),
    "sage": (SAGEConv(6, 4), False, False),
    "sage-between": (SAGEConv((6, 3), 4), True, False),
    "gat": (GATConv(6, 2, heads=2), False, False),
    "gat-mean": (GATConv(6, 4, heads=2, concat=False), False, False),
    "gat-edges": (GATConv(6, 2, heads=2, edge_dim=5), False, True),
    "gat-between": (GATConv((6, 3), 2, heads=2, add_self_loops=False, edge_dim=5), True, True),
    "gin": (GINConv(MLP([6, 4, 4], norm=None)), False, False),
    "gin-edges": (GINEConv(MLP([6, 4, 4], norm=None), edge_dim=5), False, True),
    "gcn-empty": (GCNConv(6, 4), False, False),
}

for case, (layer, is_between, has_edge_features) in CASES.items():
    # Loops, repeated edges and isolated nodes all occur.
    count = 0 if case.endswith("empty") else 60
    edge_index = torch.stack([torch.randint(12, [count]), torch.randint(9, [count])])
    leaves = {f"conv.{name}": weight for name, weight in layer.named_parameters()}
    for weight in leaves.values():
        torch.nn.init.normal_(weight, std=0.5)
    leaves["sources"] = x = torch.randn(14, 6, requires_grad=True)
    if is_between:
        leaves["targets"] = torch.randn(10, 3, requires_grad=True)
        x = (x, leaves["targets"])
    extra = {"edge_attr": torch.randn(count, 5, requires_grad=True)} if has_edge_features else {}
    leaves.update(extra)
    output = layer(x, edge_index, **extra)
    slopes = torch.randn_like(output)
    (output * slopes).sum().backward()
    tensors = {**leaves, **{f"gradient.{name}": leaf.grad for name, leaf in leaves.items()}}
    tensors.update(output=output, slopes=slopes, edge_index=edge_index)
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, f"{case}.safetensors")

print(json.dumps(list(CASES)))
