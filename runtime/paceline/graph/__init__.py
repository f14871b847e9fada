"""Training dynamic graph networks in balanced snapshot groups, after BLAD (Fu et al., SC 2023).

    groups = graph.groups(graph.read("edges.csv", period="1d"), window=4)
    model, loader = graph.prepare(graph.TGCN(2, 64, 1), DataLoader(groups, batch_size=16))
    for batch in loader:
        optimizer.zero_grad()
        batch.backward(loss)
        optimizer.step()

Only the names here are public.
"""

import importlib.util

if not importlib.util.find_spec("torch_geometric"):
    raise ModuleNotFoundError(
        "paceline.graph needs PyTorch Geometric: pip install 'paceline[graph]'",
        name="torch_geometric",
    )

from paceline.graph.files import read
from paceline.graph.model import Model, Operators
from paceline.graph.models import GATLSTM, TGCN, EvolveGCN
from paceline.graph.preparation import prepare
from paceline.graph.snapshots import Group, common_nodes, groups

__all__ = [
    "GATLSTM",
    "TGCN",
    "EvolveGCN",
    "Group",
    "Model",
    "Operators",
    "common_nodes",
    "groups",
    "prepare",
    "read",
]
