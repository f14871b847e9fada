import runpy
import sys

import pytest

import paceline
from tests.runtime.ranks import run
from tests.runtime.test_examples import EXAMPLES, make_tiny_model


def tune(folder, *options):
    sys.argv = ["train.py", "--model", str(folder / "tiny"), "--checkpoints", str(folder), *options]
    return runpy.run_path(str(EXAMPLES / "sharded/train.py"))["loader"].step


@pytest.mark.parametrize("options", [["--lora"], pytest.param([], marks=pytest.mark.long)])
def test_the_example_trains_and_goes_on_at_another_size(tmp_path, options):
    run(1, make_tiny_model, tmp_path / "tiny")
    run(2, tune, tmp_path, "--steps=2", *options)
    before = paceline.load_weights(tmp_path)
    (resumed,) = run(1, tune, tmp_path, "--steps=4", *options, env={"PACELINE_HANDED_ON": 1})
    after = paceline.load_weights(tmp_path)
    assert resumed.value == 4 and resumed.logged("step 2, batch 2 of epoch 0")
    assert {"lora" in name for name in after} == {bool(options)}
    assert not any(after[name].equal(before[name]) for name in after if "weight" in name)
