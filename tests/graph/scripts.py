"""Small graphs, and one training script that runs with or without Paceline."""

import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Data

from paceline import graph

MODELS = {"evolvegcn": graph.EvolveGCN, "tgcn": graph.TGCN, "gat-lstm": graph.GATLSTM}


def generated(length=14, dtype=torch.float64):
    """Nodes come and go in any order. Some snapshots have no edges, and some no nodes either."""
    dice = torch.Generator().manual_seed(3)
    snapshots = []
    for time in range(length):
        nodes = int(torch.randint(2, 40, (), generator=dice))
        edges = 0 if time % 5 == 1 else nodes * (1 + time % 4)
        snapshot = Data(
            x=torch.randn(nodes, 3, generator=dice, dtype=dtype),
            n_id=torch.randperm(45, generator=dice)[:nodes],
            edge_index=torch.randint(nodes, (2, edges), generator=dice),
            edge_weight=torch.rand(edges, generator=dice) if time % 2 else None,
        )
        snapshots.append(Data() if time in (0, 6, 7) else snapshot)
    return snapshots


def build(name, groups):
    torch.manual_seed(0)
    x = groups[0].target.x
    return MODELS[name](x.shape[1], 8, 2).to(x.dtype)


def loss_of(output, group):
    now, later = graph.common_nodes(group.window[-1], group.target)
    return (output[now] - group.target.x[later, :1]).square().sum() / max(len(now), 1)


def plain_backward(model, batch, loss=loss_of):
    mean = torch.stack([loss(model(group.window), group) for group in batch]).mean()
    mean.backward()
    return mean.detach()


def fit(model, groups, options=None, *, batch_size=6, epochs=2, loss=loss_of):
    """With no `options`, plain sequential training. Returns the losses and the parameters."""
    dice = torch.Generator().manual_seed(1)
    loader = DataLoader(groups, batch_size, shuffle=True, collate_fn=list, generator=dice)
    if options is not None:
        model, loader = graph.prepare(model, loader, **options)
    # Weight decay tells a gradient of zero from none.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=0.01)
    losses = []
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            plain = options is None
            losses.append(plain_backward(model, batch, loss) if plain else batch.backward(loss))
            optimizer.step()
    return torch.stack(losses), dict(model.state_dict())


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-10)
