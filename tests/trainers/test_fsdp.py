"""The three trainers over FSDP2: the stock result under moving shares, and across a stop."""

import pytest

from tests.trainers import scripts
from tests.trainers.scripts import TOLERANCES, assert_same, both, on_ranks, terminate_at, train


def as_if_on_gpus():
    """Accelerate offers FSDP only there. All that it then does runs on a CPU too."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    plain = AcceleratorState.__init__

    def offering_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        plain(self, *args, **kwargs)
        if fsdp_plugin:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = offering_fsdp


def accelerated(use, folder):
    from accelerate import FullyShardedDataParallelPlugin

    as_if_on_gpus()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    return scripts.accelerated(use, folder, fsdp_plugin=plugin)


def lightning(use, folder):
    return scripts.lightning(use, folder, sharded=True)


def trainer(use, folder):
    as_if_on_gpus()
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    return scripts.trainer(use, folder, fsdp=True, fsdp_config=config)


WAYS = {"accelerate": accelerated, "lightning": lightning, "trainer": trainer}


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[] if way == "trainer" else pytest.mark.long) for way in WAYS]
)
def test_moving_shares_a_stop_and_fewer_ranks_give_the_stock_parameters(way, tmp_path):
    if way != "lightning":
        pytest.importorskip("accelerate", "1.16", reason="older ones look for a GPU in more places")
    stock, ours = on_ranks(3, both, WAYS[way], tmp_path / "whole")[0].value
    assert ours.moved and ours.progress["sharded_bytes"]
    assert_same(stock, ours, TOLERANCES[way])
    job, folder = (train, WAYS[way], True, tmp_path / "output"), tmp_path / "saves"
    stopped = on_ranks(3, *job, folder=folder, fault=terminate_at(7), must_succeed=False)
    assert [rank.exit_code for rank in stopped] == [143] * 3, stopped[0].error
    resumed = on_ranks(2, *job, folder=folder)[0].value
    assert resumed.progress["resumed_step"] == 8
    assert_same(stock, resumed, TOLERANCES[way])


def of_one_length():
    return [{"input_ids": (row["input_ids"] * 3)[:8]} for row in scripts.texts(48)]


def in_one_pass(use, folder):
    as_if_on_gpus()
    options = {"data": of_one_length, "gradient_accumulation_steps": 1}
    return scripts.trainer(use, folder, fsdp=True, fsdp_config={"version": 2}, **options)


def test_a_fast_rank_takes_more_than_a_micro_batch_where_no_padding_makes_room(tmp_path):
    pytest.importorskip("accelerate", "1.16", reason="older ones look for a GPU in more places")
    stock, ours = on_ranks(2, both, in_one_pass, tmp_path)[0].value
    assert ours.redealt == {"Rows"}
    assert_same(stock, ours, TOLERANCES["trainer"])
