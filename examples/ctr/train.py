"""DeepFM on Criteo's or Avazu's click logs, or on generated clicks, with a table of any size."""

import argparse
import sys

import torch
from clicks import Generated, Log, LogError, Split
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import paceline
from paceline import embedding

BINS = 1 << 16
"""Scores are counted in bins, so that AUC takes the same memory for any number of rows."""


class DeepFM(nn.Module):
    """After Guo et al., IJCAI 2017: single features, their pairs and an MLP share one table."""

    def __init__(self, schema, dim, **table_options):
        super().__init__()
        fields, counts = len(schema.categories), len(schema.counts)
        # A row is a feature's own weight, followed by its vector.
        self.table = embedding.Embedding(
            1 + dim, fields=fields, ids=lambda batch: batch[0], **table_options
        )
        self.deep = nn.Sequential(
            *(nn.Linear(fields * dim + counts, 96), nn.ReLU()),
            *(nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 1)),
        )
        self.count_weights = nn.Parameter(torch.zeros(counts))

    def forward(self, ids, counts):
        rows = self.table(ids)
        weights, vectors = rows[..., 0], rows[..., 1:]
        single = weights.sum(1) + counts @ self.count_weights
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        return single + pairs + self.deep(torch.cat([vectors.flatten(1), counts], 1)).squeeze(1)


@torch.no_grad()
def evaluate(model, loader, device):
    """AUC, log loss and the number of rows, over all ranks."""
    scores = torch.zeros(2, BINS, dtype=torch.float64, device=device)
    loss = scores.new_zeros(())
    for ids, counts, labels in paceline.split(loader):
        logits, labels = model(ids, counts.to(device)), labels.to(device)
        loss += F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        bins = ((logits / 32 + 0.5) * BINS).long().clamp(0, BINS - 1)
        scores.index_put_((labels.long(), bins), scores.new_ones(()), accumulate=True)
    others, clicks = paceline.all_reduce(scores)
    auc = (clicks * (others.cumsum(0) - others / 2)).sum() / (clicks.sum() * others.sum())
    return float(auc), float(paceline.all_reduce(loss) / scores.sum()), int(scores.sum())


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", metavar="LOG", help="with none, clicks are generated")
    parser.add_argument("--encoding", default="utf-8", help="the logs', such as utf-16 or cp1252")
    parser.add_argument("--rows", type=positive, default=30_000, help="how many to generate")
    parser.add_argument("--epochs", type=positive, default=1)
    parser.add_argument("--batch-size", type=positive, default=512, help="of all ranks together")
    parser.add_argument("--dim", type=positive, default=16)
    parser.add_argument("--cache-rows", type=positive, default=50_000, help="on each rank")
    parser.add_argument("--directory", help="for the rows that outgrow memory")
    parser.add_argument("--export", metavar="FOLDER", help="write the trained table there")
    return parser.parse_args()


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main():
    args = parse()
    logs = [Log(path, args.encoding) for path in args.logs] or [Generated(args.rows)]
    if len({log.schema for log in logs}) > 1:
        raise LogError("Criteo's and Avazu's logs have different columns; give logs of one kind")
    world = paceline.init()
    say = print if world.rank == 0 else lambda *_: None
    say(f"training on {', '.join(args.logs) or 'generated clicks'}")

    torch.manual_seed(0)
    model = DeepFM(logs[0].schema, args.dim, cache_rows=args.cache_rows, directory=args.directory)
    train_set, test_set = Split(logs, held_out=False), Split(logs, held_out=True)
    loader = DataLoader(train_set, args.batch_size, collate_fn=train_set.collate)
    model, loader = paceline.prepare(model.to(world.device), loader)
    dense = torch.optim.Adam(model.parameters(), lr=3e-3)
    rows = embedding.Adagrad(model, lr=0.03, initial_accumulator_value=1e-4)
    paceline.checkpoint(loader, {"dense": dense, "rows": rows})

    for epoch in loader.epochs(args.epochs):
        for ids, counts, labels in loader:
            logits = model(ids, counts.to(world.device))  # The ids may stay on the host.
            loss = F.binary_cross_entropy_with_logits(logits, labels.to(world.device))
            dense.zero_grad()
            loss.backward()
            dense.step()
            rows.step()
            paceline.report(loss=loss)
        table = model.table.statistics()
        say(
            f"epoch {epoch + 1}/{args.epochs}  steps {loader.step}  rows {table['rows']:.0f}  "
            f"cache hits {table['hit_ratio']:.0%}"
        )

    if not loader.step:
        raise LogError("the logs hold no rows")
    if args.export:
        model.table.export(args.export)
    held_out = DataLoader(test_set, args.batch_size, collate_fn=test_set.collate)
    auc, log_loss, count = evaluate(model, held_out, world.device)
    say(f"test AUC: {auc:.4f}  log loss: {log_loss:.4f}  on {count} rows")


if __name__ == "__main__":
    try:
        main()
    except LogError as error:
        sys.exit(f"error: {error}")
