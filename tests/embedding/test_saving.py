"""Checkpoints at any world size, and exports."""

import errno
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import paceline
from paceline import embedding
from paceline.embedding import files, old_rows
from paceline.embedding.store import Store
from tests.embedding.scripts import (
    DIM,
    Case,
    Run,
    assert_as_one_process,
    data,
    each_id,
    fit_and_save,
    new_table,
    usual,
)
from tests.support import public_data

STORED = Path(__file__).parent / "stored"


def stop_and_resume(ranks, case, folder, sizes, stop_at, ratio=1):
    before = ranks(sizes[0]).run(fit_and_save, case, folder, stop_at)
    # With another seed: the first values of rows yet to be made come from the checkpoint.
    after = ranks(sizes[1], ratio).run(fit_and_save, case, folder, None, 99)
    assert len(before[0]["losses"]) == stop_at + 1
    for result in after:
        result["losses"] = torch.cat([before[0]["losses"], result["losses"]])
        result["first"] = before[0]["first"]
    assert_as_one_process(ranks, case, after)


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        (Case("SparseAdam", tight=True), (2, 3)),
        (Case("Adagrad", stream=True, table={"memory_bytes": 0, "cache_rows": 40}), (2, 3)),
        (Case("SGD", ahead=False), (3, 1)),
        (Case("SparseAdam", table={"exchange": "early"}), (2, 3)),
    ],
)
def test_a_resume_at_another_size_changes_nothing(ranks, tmp_path, case, sizes):
    stop_and_resume(ranks, case, tmp_path, sizes, stop_at=2)


def test_a_resume_on_ranks_of_other_speeds_divides_the_rows_anew(ranks, tmp_path):
    stop_and_resume(ranks, Case("SparseAdam", tight=True), tmp_path, (3, 3), stop_at=2, ratio=4)


def test_a_resume_on_criteo(ranks, tmp_path):
    case = Case(log=public_data("ctr/criteo_sample.csv"), batch=256, epochs=1, tight=True)
    stop_and_resume(ranks, case, tmp_path, (2, 3), stop_at=3)


def save_often(case, folder):
    return fit_and_save(case, folder, every_steps=5)


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, ranks(2).run(save_often, Case(), folder)[0]


@pytest.mark.parametrize("name", ["table-0-rank-0.ids.npy", "table-0-rank-1.rows.npy"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"x")])
def test_a_damaged_shard_falls_back_to_the_checkpoint_before(ranks, saved, tmp_path, name, damage):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    damage(tmp_path / "step-000000014" / name)
    [result] = ranks(1).run(fit_and_save, Case(), tmp_path)
    torch.testing.assert_close(result["losses"], saved[1]["losses"][10:])
    torch.testing.assert_close(result["rows"], saved[1]["rows"])


def handed_on(*args):
    with mock.patch.dict("os.environ", PACELINE_HANDED_ON="1"):
        return fit_and_save(*args)


def test_a_checkpoint_of_another_optimiser_is_refused(ranks, saved):
    for error in ranks(2).attempt(handed_on, Case("SparseAdam"), saved[0]):
        assert isinstance(error, paceline.CheckpointError)
        assert "trained with Adagrad, not SparseAdam" in str(error)


def save_with_a_fault(folder, code):
    """Rank 1 fails once in the third save."""
    write, calls = files.Frozen.write, []

    def failing(*args):
        calls.append(write(*args))
        if len(calls) == 3 and paceline.init().rank == 1:
            raise OSError(code, "no luck")
        return calls[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files.Frozen, "write", failing)
        fit_and_save(Case(), folder, every_steps=4, keep=9)


@pytest.mark.parametrize(("code", "steps"), [(errno.EIO, [4, 8, 14]), (errno.ENOSPC, [8, 12, 14])])
def test_a_shard_that_cannot_be_written_costs_one_checkpoint(ranks, tmp_path, code, steps):
    ranks(2).run(save_with_a_fault, tmp_path, code)
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("step-*")) == steps
    assert not list(tmp_path.glob(".writer-*/*"))


def save_while_training(case, folder, room):
    """No row of step 4's checkpoint is written until five more steps have been trained."""
    write, train_on, trained = files.Frozen.write, Run.train_on, threading.Event()

    def late(*args):
        assert trained.wait(30), "training waits for the save"
        return write(*args)

    def train(run, *batch):
        if run.loader.step == 4:
            run.loader.save()
        train_on(run, *batch)
        if run.loader.step == 9:
            trained.set()

    def full(*_):
        raise OSError(errno.ENOSPC, "no room")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files.Frozen, "write", late)
        patch.setattr(Run, "train_on", train)
        patch.setattr(old_rows, "_MEMORY_BYTES", 500)
        if not room:
            patch.setattr(Store, "_grow_file", full)
        return fit_and_save(case, folder)


@pytest.mark.parametrize(
    "case", [Case("SparseAdam", tight=True), Case("Adagrad", table={"exchange": "early"})]
)
def test_training_goes_on_during_a_save_and_does_not_change_it(ranks, tmp_path, case):
    whole, _ = ranks(2).run(save_while_training, case, tmp_path, True)
    shutil.rmtree(tmp_path / "step-000000014")
    [resumed] = ranks(1).run(fit_and_save, case, tmp_path)
    torch.testing.assert_close(resumed["losses"], whole["losses"][4:])
    torch.testing.assert_close(resumed["rows"], whole["rows"])


def test_no_room_for_the_rows_that_change_costs_only_that_save(ranks, tmp_path):
    results = ranks(2).run(save_while_training, Case(), tmp_path, False)
    assert_as_one_process(ranks, Case(), results)
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-000000014"]


def train_and_export(case, folder):
    usual(run := Run(case))
    run.table.export(folder)
    return run.all_rows(), look_up_unseen(run.table)


@torch.no_grad()
def look_up_unseen(table):
    return table(torch.arange(1000, 1006).view(2, 3))


def serve(case, folder):
    table = new_table(case, seed=5).to(case.dtype).eval()
    table.load(folder)
    with torch.inference_mode():
        return table(each_id(case)), look_up_unseen(table)


@pytest.fixture(scope="module")
def exported(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported") / "table"
    ranks(1).run(train_and_export, Case(epochs=1), folder)  # An earlier export is replaced.
    return folder, ranks(3).run(train_and_export, Case(tight=True), folder)[0]


def read_with_numpy(folder, ids):
    """As the manual says to."""
    rows = dict(
        zip(np.load(folder / "ids.npy").tolist(), np.load(folder / "rows.npy"), strict=True)
    )
    stride = np.arange(ids.shape[1], dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    found = (ids.numpy().view(np.uint64) + stride).view(np.int64)
    return torch.tensor(np.array([[rows[key] for key in row] for row in found.tolist()])), len(rows)


def test_an_export_needs_only_numpy(exported):
    rows, count = read_with_numpy(exported[0], each_id(Case()))
    assert torch.equal(rows, exported[1][0])
    assert count == sum(len(column.unique()) for column in data(Case())[0].T)
    assert [path.name for path in exported[0].parent.iterdir()] == ["table"]


@pytest.mark.parametrize("size", [1, 2])
def test_an_export_loads_at_any_size(ranks, exported, size):
    for served in ranks(size).run(serve, Case(), exported[0]):
        torch.testing.assert_close(served, exported[1], rtol=0, atol=0)


def train_on_from(folder):
    table = new_table(Case(ahead=False))
    table.load(folder)
    rows, ids = embedding.Adagrad(table.double(), lr=0.5), each_id(Case())[:1]
    before = table(ids)
    before.sum().backward()
    rows.step()
    return before.detach(), torch.no_grad()(table)(ids)


def test_training_goes_on_from_an_export_with_a_new_optimiser(ranks, exported):
    for before, after in ranks(2).run(train_on_from, exported[0]):
        torch.testing.assert_close(before, exported[1][0][:1], rtol=0, atol=1e-6)
        torch.testing.assert_close(after, before - 0.5)


def edit_settings(**changes):
    def edit(folder):
        settings = json.loads((folder / "table.json").read_text())
        (folder / "table.json").write_text(json.dumps(settings | changes))

    return edit


def fail_to_load(good, bad):
    table = new_table(Case()).double().eval()
    table.load(good)
    with pytest.raises(Exception) as failure:
        table.load(bad)
    return str(failure.value), torch.no_grad()(table)(each_id(Case()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "is not an exported table"),
        (edit_settings(version=2), "format version 2"),
        (edit_settings(dim=4), f"dim=4, not {DIM}"),
        (edit_settings(fields=None), "fields=None, not 3"),
        (edit_settings(seed="one"), "seed='one'"),
        (lambda folder: (folder / "table.json").write_text("[]"), "not a JSON object"),
        (lambda folder: (folder / "rows.npy").write_bytes(b""), "not a whole NumPy array"),
        (lambda folder: np.save(folder / "ids.npy", [1, 2]), "must hold floats of shape (2, 5)"),
        (lambda folder: np.save(folder / "ids.npy", [1.5]), "must hold a row of integers"),
        (lambda f: np.save(f / "ids.npy", np.load(f / "ids.npy") * 0), "the id 0 has two rows"),
    ],
)
def test_a_bad_export_is_named_and_the_rows_stay(ranks, exported, tmp_path, damage, message):
    damage(shutil.copytree(exported[0], tmp_path / "bad"))
    for error, rows in ranks(2).run(fail_to_load, exported[0], tmp_path / "bad"):
        assert message in error and torch.equal(rows, exported[1][0])


def export_empty(folder):
    new_table(Case()).export(folder)


def test_an_export_overwrites_nothing_else(ranks, tmp_path):
    (tmp_path / "notes").write_text("mine")
    for error in ranks(2).attempt(export_empty, tmp_path):
        assert "holds more than an exported table" in str(error)
    ranks(2).run(export_empty, tmp_path / "new" / "table")
    assert np.load(tmp_path / "new" / "table" / "rows.npy").shape == (0, DIM)
    assert (tmp_path / "notes").read_text() == "mine"


def test_the_stored_formats_still_open(ranks, tmp_path):
    """Two ranks wrote the checkpoint at step 3 of this case, and the export at its end."""
    case = replace(Case("SparseAdam"), stream=True, epochs=1)
    shutil.copytree(STORED / "checkpoint-v2", tmp_path, dirs_exist_ok=True)
    [resumed] = ranks(1).run(fit_and_save, case, tmp_path, None, 99)
    [(rows, unseen)] = ranks(1).run(serve, case, STORED / "export-v1")
    assert len(resumed["losses"]) == 4
    torch.testing.assert_close(resumed["rows"], rows)
    assert unseen[0, 0].tolist() == pytest.approx(
        [0.17508946, -0.24892151, -0.21094304, -0.46293297, -0.30534214]
    )


def export_over_remains(folder):
    table = embedding.Embedding(2)
    table.export(folder / "rows")
    (folder / "rows").rename(folder / ".rows-0123abcd-replaced")
    for name in (".rows-89abcdef", ".rows-of-another", ".other-89abcdef"):
        (folder / name).mkdir()
        (folder / name / "rows.npy").write_bytes(b"half")
    table.export(folder / "rows")


def test_an_export_clears_what_killed_ones_left(ranks, tmp_path):
    ranks(1).run(export_over_remains, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "rows",
        ".rows-of-another",
        ".other-89abcdef",
    }
