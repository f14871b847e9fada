"""The benchmark's baselines do the whole of the work."""

import torch

from bench.graph import data, partition
from bench.graph import rank as contenders
from tests.graph.scripts import plain_backward
from tests.runtime.ranks import launch


def baseline_gradients():
    groups, batch = data.groups(0.05), [5, 40, 6, 12, 63]
    trainers = [contenders.split_snapshots(o) for o in (partition.by_time, partition.by_position)]
    for name, kind in contenders.MODELS.items():
        found = []
        for trainer in (None, contenders.ddp, *trainers):
            torch.manual_seed(0)
            model = kind(data.FEATURES, 8, 1)
            if trainer:
                next(trainer(model, groups, [batch]))
            else:
                plain_backward(model, [groups[index] for index in batch], data.loss)
            found.append({(name, key): p.grad for key, p in model.named_parameters()})
        for gradients in found[1:]:
            torch.testing.assert_close(gradients, found[0])


def test_the_benchmarks_baselines_compute_the_true_gradient():
    assert [rank.error for rank in launch(4, baseline_gradients)] == [None] * 4
