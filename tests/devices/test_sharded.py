"""`shard_model`, FSDP2 and a sharded optimiser, on the ranks' own devices."""

from contextlib import suppress
from dataclasses import replace

import pytest

from tests.devices.training import changing_shares
from tests.sharded.scripts import Recipe, assert_same, terminate, train

RECIPE = Recipe(accumulate=2, frozen=True, recompute="plain")


def fit(sharding, memory=(), **options):
    with changing_shares(), suppress(SystemExit):
        return train(sharding, replace(RECIPE, memory=memory), **options)


def plain():
    return train(None, RECIPE, use=False)


def stopped(sharding, folder):
    return fit(
        sharding, (9000, 14000, 7500), folder=folder, fault=(0, 4, terminate), save_frozen=False
    )


def resumed(sharding, folder):
    return fit(sharding, (7500, 20000), folder=folder, save_frozen=False)


@pytest.mark.parametrize(
    "ways",
    [("fsdp", "optimiser"), ("optimiser", "fsdp"), ("model", "fsdp"), ("fsdp", "model")],
    ids=str,
)
def test_a_sharded_run_that_is_stopped_and_sharded_otherwise(ranks, one_process, tmp_path, ways):
    assert ranks(3).run(stopped, ways[0], tmp_path) == [None] * 3
    expected = one_process(plain)
    for result in ranks(2).run(resumed, ways[1], tmp_path):
        assert result["progress"]["resumed_step"] == 6
        assert_same(result, expected)
