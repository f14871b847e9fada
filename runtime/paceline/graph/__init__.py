"""Training dynamic graph networks in balanced snapshot groups, after BLAD (Fu et al., SC 2023).

    groups = graph.groups(graph.read("edges.csv", period="1d"), window=4)
    model, loader = graph.prepare(graph.TGCN(2, 64, 1), DataLoader(groups, batch_size=16))
    for batch in loader:
        optimizer.zero_grad()
        batch.backward(loss)
        optimizer.step()

Only the names here are public.
"""

try:
    import torch_geometric  # noqa: F401
except (ImportError, AttributeError) as error:  # The second is from a torch that is too new for it.
    raise ImportError(
        "paceline.graph needs PyTorch Geometric, and a torch on which that imports: "
        "pip install 'paceline[graph]'",
        name="torch_geometric",
    ) from error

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
