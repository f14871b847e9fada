"""A sharded job resumes at any size, sharded or not, and no rank writes another's part."""

import errno
import json
import os
import pickle
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import paceline
from paceline.checkpoints import chunks, frozen
from paceline.checkpoints.store import Store
from paceline.compat.shards import Chunk
from tests.runtime.ranks import launch, run
from tests.runtime.test_resume import Payload
from tests.sharded.scripts import Recipe, assert_same, terminate, train

VERSION_4 = Path(__file__).parent / "checkpoint-v4"
PLAIN, ADAPTER = Recipe(), Recipe(frozen=True)


@pytest.fixture(scope="module")
def expected():
    return run(1, train, None, PLAIN, use=False)[0].value


def stop(size, sharding, folder, recipe=PLAIN, **saving):
    ranks = launch(size, train, sharding, recipe, folder=folder, fault=(0, 4, terminate), **saving)
    assert [rank.exit_code for rank in ranks] == [143] * size, ranks
    return folder / "step-000000005"


def assert_resumes(size, sharding, folder, step, expected, recipe=PLAIN, **saving):
    for rank in run(size, train, sharding, recipe, folder=folder, **saving):
        assert rank.value["progress"]["resumed_step"] == step
        assert_same(rank.value, expected)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (("fsdp", 2), ("optimiser", 3)),
        (("fsdp", 3), (None, 1)),
        (("optimiser", 3), ("fsdp", 2)),
        (("optimiser", 2), (None, 2)),
        ((None, 1), ("fsdp", 3)),
        (("model", 3), ("fsdp", 2)),
        (("fsdp", 2), ("model", 3)),
        (("model", 2), (None, 1)),
        ((None, 2), ("model", 2)),
    ],
    ids=str,
)
def test_a_resume_at_another_size_and_sharded_otherwise(expected, tmp_path, before, after):
    stop(before[1], before[0], tmp_path)
    assert_resumes(after[1], after[0], tmp_path, 5, expected)
    torch.testing.assert_close(paceline.load_weights(tmp_path), expected["weights"])


def test_a_kill_and_a_resume_from_three_ranks_to_two_with_other_limits(expected, tmp_path):
    before, after = Recipe(memory=(9000, 14000, 7500)), Recipe(memory=(7500, 20000))
    options = {"folder": tmp_path, "every_steps": 4, "fault": (1, 7, die_once_saved)}
    assert all(rank.exit_code for rank in launch(3, train, "model", before, **options))
    assert_resumes(2, "model", tmp_path, 4, expected, after)


def die_once_saved(folder):
    deadline = time.monotonic() + 30
    while not (folder / "step-000000004").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    die()


def test_each_rank_writes_its_own_part_once(tmp_path):
    saved = stop(4, "fsdp", tmp_path, Recipe(mesh=(2, 2)))
    manifest = json.loads((saved / "manifest.json").read_text())
    sizes = [(saved / f"__{rank}_0.distcp").stat().st_size for rank in range(4)]
    assert manifest["version"] == 5 and min(sizes[:2]) > 0 and sizes[2:] == [0, 0]
    assert {path.name for path in saved.iterdir()} == {"manifest.json", *manifest["sha256"]}
    (saved / "__1_0.distcp").write_bytes(b"")
    with pytest.raises(paceline.CheckpointError, match=r"__1_0\.distcp does not match"):
        paceline.load_weights(saved)


def test_a_model_that_is_not_sharded_stays_where_it_was(expected, tmp_path):
    run(2, train, "optimiser", PLAIN, folder=tmp_path)
    contents = torch.load(tmp_path / "step-000000014/state.pt", weights_only=True)
    torch.testing.assert_close(contents["state"]["model"], expected["weights"])


def with_a_bad_second_write(action, *args, **options):
    plain, writes = chunks._Values.resolve_data, []

    def resolve_data(self, item):
        writes.extend([] if self in writes else [self])
        if dist.get_rank() == 1 and len(writes) == 2 and "optimizer" in item.index.fqn:
            action()
        return plain(self, item)

    chunks._Values.resolve_data = resolve_data
    return train(*args, **options)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def dawdle(_):
    time.sleep(1)


def test_a_kill_in_mid_write_leaves_the_checkpoint_before(expected, tmp_path):
    options = {"folder": tmp_path, "every_steps": 4, "fault": (1, 10, dawdle)}
    first, *_ = launch(3, with_a_bad_second_write, die, "fsdp", PLAIN, **options)
    assert first.logged("only a part of the state. The checkpoint of step 4 is still usable")
    assert_resumes(2, "fsdp", tmp_path, 4, expected)
    assert not [*tmp_path.glob(".writer-*/*")]


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def test_one_ranks_failed_write_is_told_and_training_goes_on(expected, tmp_path):
    options = {"folder": tmp_path, "every_steps": 4}
    first, _ = run(2, with_a_bad_second_write, fill_the_disk, "fsdp", PLAIN, **options)
    assert first.logged("could not save step 8") and first.logged("No space left")
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("step-*")) == [4, 12, 14]
    assert_same(first.value, expected)


def start_a_later_attempt(folder):
    Store(folder)


def test_an_attempt_that_was_replaced_writes_nothing(tmp_path):
    options = {"folder": tmp_path, "every_steps": 2, "fault": (0, 1, start_a_later_attempt)}
    first, _ = launch(2, train, "fsdp", PLAIN, **options)
    assert "has taken over" in first.error
    assert not [*tmp_path.glob("step-*")] and len([*tmp_path.glob(".writer-*")]) == 1


def test_a_version_4_checkpoint_still_opens(tmp_path):
    """Three ranks wrote it under FSDP, without the frozen base."""
    whole = run(1, train, None, ADAPTER, use=False)[0].value
    shutil.copytree(VERSION_4, tmp_path, dirs_exist_ok=True)
    assert_resumes(1, None, tmp_path, 5, whole, ADAPTER, save_frozen=False)


def test_the_chunks_metadata_runs_no_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    with pytest.raises(pickle.UnpicklingError):
        chunks.read(tmp_path, {})
    assert not (tmp_path / "ran").exists()


def test_an_adapter_saves_without_its_base_and_needs_the_same_one(tmp_path):
    whole = run(1, train, None, ADAPTER, use=False)[0].value
    saved = paceline.load_weights(stop(2, None, tmp_path, ADAPTER, save_frozen=False))
    assert set(whole["weights"]) - set(saved) == {n for n in whole["weights"] if "blocks.0" in n}
    other = Recipe(frozen=True, offset=0.1)
    (refused,) = launch(1, train, None, other, folder=tmp_path, save_frozen=False)
    assert "in which 'blocks.0.0.weight' had other values" in refused.error
    assert "pass save_frozen=False" in launch(1, train, None, ADAPTER, folder=tmp_path)[0].error
    assert_resumes(3, "fsdp", tmp_path, 5, whole, ADAPTER, save_frozen=False)


def test_a_base_that_has_changed_is_saved_after_all(tmp_path):
    recipe = Recipe(frozen=True, thaw_at=3)
    whole = run(1, train, None, recipe, use=False)[0].value
    stop(1, None, tmp_path, recipe, save_frozen=False)
    assert_resumes(1, None, tmp_path, 5, whole, recipe, save_frozen=False)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.sampled_from([torch.bfloat16, torch.float32, torch.uint8]), st.integers(0, 1), st.data())
def test_a_digest_is_the_same_however_a_tensor_is_cut_and_sees_a_swap(dtype, dimension, data):
    tensor = torch.arange(35).view(5, 7).to(dtype)
    cut, offsets = data.draw(st.integers(0, 5)), [0, 0]
    offsets[dimension] = cut
    first, second = tensor.tensor_split([cut], dimension)

    def digest(values, offsets=(0, 0)):
        return frozen.digest(Chunk(values, torch.Size(offsets), tensor.shape))

    assert (digest(first) + digest(second, offsets)) % 2**64 == digest(tensor)
    assert digest(tensor.flip(dimension)) != digest(tensor)
