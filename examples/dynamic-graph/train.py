"""Predict each node's next value and the next links of a dynamic graph, generated or from a file.

Runs alone, under torchrun or as a TrainingJob. The last fifth of the time is held out.
"""

import argparse
import sys

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.utils import degree, scatter

import paceline
from paceline import graph

MODELS = {"tgcn": graph.TGCN, "evolvegcn": graph.EvolveGCN, "gat-lstm": graph.GATLSTM}
EMBEDDING = 8
"""A node's output is the change in its value, then an embedding as a source and one as a target."""


class Forecaster(graph.Model):
    """A stock network, whose head also sees each node's own features: convolutions blur them."""

    def __init__(self, network, features, hidden=32):
        super().__init__()
        self.network = network(features, hidden, hidden)
        self.head = torch.nn.Linear(hidden + features, 1 + 2 * EMBEDDING)

    def operators(self, ops, window):
        return ops.dense(self.read_out, self.network.operators(ops, window), window[-1].x)

    def read_out(self, hidden, x):
        return self.head(torch.cat([hidden.relu(), x], dim=1))


def generate(nodes=400, communities=4, length=50):
    """Members who come and go write within their community, and take on their contacts' values."""
    community = torch.arange(nodes) % communities
    value = torch.randn(nodes)
    for _ in range(length):
        present = (torch.rand(nodes) < 0.4 + 0.6 * torch.rand(())).nonzero().squeeze(1)
        own, y = community[present], value[present]
        pairs = torch.randint(len(present), (2, 8 * len(present)))
        edges = pairs[:, own[pairs[0]] == own[pairs[1]]]
        x = F.one_hot(own, communities).float()
        yield Data(x=x, y=y, edge_index=edges, n_id=present)
        heard = scatter(y[edges[0]], edges[1], dim_size=len(y), reduce="mean")
        value[present] = 0.3 * y + 0.6 * heard
        value += 0.3 * torch.randn(nodes)


def move_signs_to_nodes(snapshot):
    """A convolution divides by the root of a node's summed weights, which must not be negative.

    So edges keep their strength, and each node learns of the trust and distrust it gets and gives.
    """
    signed = torch.stack([snapshot.edge_weight.relu(), (-snapshot.edge_weight).relu()], dim=1)
    sums = [scatter(signed, ends, dim_size=snapshot.num_nodes) for ends in snapshot.edge_index]
    snapshot.x = torch.cat([snapshot.x, *sums], dim=1)
    snapshot.edge_weight = snapshot.edge_weight.abs()


def load(options):
    if options.data:
        columns = options.columns and [name or None for name in options.columns.split(",")]
        snapshots = graph.read(
            options.data, period=options.period, columns=columns, encoding=options.encoding
        )
    else:
        snapshots = list(generate())
    if any(each.edge_weight is not None and (each.edge_weight < 0).any() for each in snapshots):
        for snapshot in snapshots:
            move_signs_to_nodes(snapshot)
    for snapshot in snapshots:
        if snapshot.y is None:  # An edge list has no values, so predict how many write to a node.
            snapshot.y = degree(snapshot.edge_index[1], snapshot.num_nodes)
        # asinh tames large counts as a logarithm would, and takes any sign.
        snapshot.x = torch.cat([snapshot.x, snapshot.y[:, None]], dim=1).asinh()
    groups = graph.groups(snapshots, window=options.window)
    if len(groups) < 2:
        raise ValueError("there are too few snapshots to hold any out: use a shorter --window")
    cut = len(groups) * 4 // 5
    return groups[:cut], groups[cut:]


def values(output, group):
    """For the nodes that stay: the prediction and the truth, both in asinh, and the last value."""
    now, later = graph.common_nodes(group.window[-1], group.target)
    last = group.window[-1].y[now].asinh()
    return last + output[now, 0], group.target.y[later].asinh(), last


def links(group):
    """The next links between nodes that stay, and each again with a random target."""
    now, later = graph.common_nodes(group.window[-1], group.target)
    rows = now.new_full((group.target.num_nodes,), -1).index_copy_(0, later, now)
    real = rows[group.target.edge_index]
    real = real[:, (real >= 0).all(dim=0) & (real[0] != real[1])]
    # Seeded by the group, so that the draw does not depend on which worker trains it.
    dice = torch.Generator().manual_seed(group.start)
    drawn = torch.randint(max(len(now), 1), real.shape[1:], generator=dice).to(now.device)
    return real, torch.stack([real[0], now[drawn]])


def score(output, pairs):
    sources, targets = output[:, 1:].chunk(2, dim=1)
    return (sources[pairs[0]] * targets[pairs[1]]).sum(dim=1)


def mean(errors):
    return errors.sum() / max(len(errors), 1)  # A snapshot may be empty.


def regression_loss(output, group):
    predicted, true, _ = values(output, group)
    return mean((predicted - true).abs())


def link_loss(output, group):
    real, drawn = links(group)
    return mean(F.softplus(score(output, drawn) - score(output, real)))


def regression_totals(output, group):
    predicted, true, last = (part.sinh() for part in values(output, group))
    return (predicted - true).abs().sum(), (last - true).abs().sum(), len(true)


def link_totals(output, group):
    """How often a real link outranks its drawn twin. A tie counts half."""
    real, drawn = links(group)
    edges, nodes = group.window[-1].edge_index, len(output)
    known = [
        torch.isin(pairs[0] * nodes + pairs[1], edges[0] * nodes + edges[1]).float()
        for pairs in (real, drawn)
    ]
    margins = score(output, real) - score(output, drawn), known[0] - known[1]
    return *((margin.sign() + 1).sum() / 2 for margin in margins), real.shape[1]


TASKS = {
    "regression": (regression_loss, regression_totals, "test MAE: {:.4f} (last value: {:.4f})"),
    "links": (link_loss, link_totals, "test link AUC: {:.4f} (last links: {:.4f})"),
}


@torch.no_grad()
def evaluate(model, groups, task, world):
    _, count, line = TASKS[task]
    totals = torch.zeros(3, dtype=torch.float64)
    for group in groups[world.rank :: world.size]:
        group = group.to(world.device)
        totals += torch.tensor([float(part) for part in count(model(group.window), group)])
    ours, baseline, cases = paceline.all_reduce(totals)
    if world.rank == 0:
        print(line.format(ours / cases, baseline / cases) if cases else f"no test cases for {task}")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="an edge list, or a PyTorch Geometric Temporal JSON file")
    parser.add_argument("--period", help="for an edge list, the length of a snapshot, such as 1d")
    parser.add_argument("--columns", help="for an edge list, such as source,target,weight,time")
    parser.add_argument("--encoding", default="utf-8", help="the file's, such as utf-16 or cp1252")
    parser.add_argument("--task", choices=[*TASKS, "both"], default="both")
    parser.add_argument("--model", choices=MODELS, default="tgcn")
    parser.add_argument("--window", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main():
    options = parse_options()
    tasks = list(TASKS) if options.task == "both" else [options.task]
    world = paceline.init()
    torch.manual_seed(options.seed)
    try:
        train, test = load(options)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    model = Forecaster(MODELS[options.model], train[0].target.num_node_features)
    loader = DataLoader(train, batch_size=9, shuffle=True)  # The groups of all ranks together.
    model, loader = graph.prepare(model.to(world.device), loader)

    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, options.epochs * len(loader))
    paceline.checkpoint(loader, {"optimizer": optimizer, "schedule": schedule})

    def loss_of(output, group):
        return sum(TASKS[task][0](output, group) for task in tasks)

    for epoch in loader.epochs(options.epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss = batch.backward(loss_of)
            optimizer.step()
            schedule.step()
        if world.rank == 0:
            shares = " ".join(map(str, loader.shares))
            print(
                f"epoch {epoch + 1}/{options.epochs}  loss {loss:.4f}  groups {shares}", flush=True
            )

    model.eval()
    for task in tasks:
        evaluate(model, test, task, world)


if __name__ == "__main__":
    main()
