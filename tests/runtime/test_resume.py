"""Stopping, killing and resizing a job changes neither its result nor the samples that it sees."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

import paceline
from paceline.checkpoints import run_folder
from paceline.checkpoints.store import Store
from paceline.reporting import process
from paceline.sampling import divider, order
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import Points, Stream, batches_of, mlp, shuffle_shares

VERSION_1 = Path(__file__).parent / "checkpoint-v1"
EPOCHS = 3


class Private:
    """A sampler whose state no checkpoint can reach."""

    def __init__(self, data):
        self.dice, self.count = random.Random(7), len(data)

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(self.dice.sample(range(self.count), self.count))


def loader_of(kind):
    points = Points()
    return {
        "shuffled": lambda: DataLoader(points, 8, shuffle=True),
        "workers": lambda: DataLoader(points, 8, shuffle=True, num_workers=2),
        "generator": lambda: DataLoader(
            points, 8, sampler=RandomSampler(points, generator=torch.Generator().manual_seed(3))
        ),
        "long": lambda: DataLoader(points, 8, shuffle=True),
        "private": lambda: DataLoader(points, 8, sampler=Private(points)),
        "stream": lambda: DataLoader(Stream(), 8),
    }[kind]()


def train(folder, *, kind="shuffled", fault=None, group=1, noisy=False, use=True, **options):
    """Seven batches an epoch. Each rank notes its samples in a file, which outlives a kill."""
    rank = paceline.init().rank
    torch.manual_seed(0)
    random.seed(rank)
    np.random.seed(rank)
    order.WINDOW = 16 if kind == "long" else order.WINDOW
    model, loader = mlp(nn.Dropout() if noisy else None), loader_of(kind)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
    counters = {"step": 0}
    if use:
        if not noisy:
            shuffle_shares()
        model, loader = paceline.prepare(model, loader, balance=not noisy)
        state = {"optimizer": optimizer, "schedule": schedule, "counters": counters}
        paceline.checkpoint(loader, state, directory=folder / "saves", **options)
    for _ in loader.epochs(EPOCHS) if use else range(EPOCHS):
        for x, y, index in loader:
            counters["step"] += 1
            note = {"step": counters["step"], "rank": rank, "samples": index.tolist()}
            with (folder / f"seen-{os.environ['MASTER_PORT']}-{rank}").open("a") as file:
                print(json.dumps(note), file=file)
            noise = random.random() + np.random.rand() if noisy else 0
            F.cross_entropy(model(x + noise), y).backward()
            if counters["step"] % group == 0:
                optimizer.step()
                optimizer.zero_grad()
            if fault and fault[:2] == (rank, counters["step"]):
                fault[2](folder)
        schedule.step()
    return model.state_dict(), process.current().saved_step


def terminate(folder):
    """As torchrun does: to the whole process group."""
    os.killpg(0, signal.SIGTERM)


def kill_after_step_8_is_saved(folder):
    deadline = time.monotonic() + 30
    while not (folder / "saves" / "step-000000008").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


def start_a_later_attempt(folder):
    Store(folder / "saves")


def take_seen(folder):
    """The batches of the run that has just ended, by step."""
    notes = []
    for path in sorted(folder.glob("seen-*")):
        notes.append([json.loads(line) for line in path.read_text().splitlines()])
        path.unlink()
    notes = [own[: min(map(len, notes))] for own in notes]
    batches = batches_of([note["samples"] for note in own] for own in notes)
    return dict(zip((note["step"] for note in notes[0]), batches, strict=True)) if notes else {}


def undisturbed(folder, **options):
    return run(1, train, folder, use=False, **options)[0].value[0], take_seen(folder)


def assert_same(ranks, parameters):
    for rank in ranks:
        torch.testing.assert_close(rank.value[0], parameters, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("kind", ["shuffled", "workers"])
def test_a_kill_and_a_resume_from_three_ranks_to_two(tmp_path, kind):
    parameters, batches = undisturbed(tmp_path, kind=kind)
    fault = (1, 11, kill_after_step_8_is_saved)
    first = launch(3, train, tmp_path, kind=kind, fault=fault, every_steps=4)
    assert [rank.exit_code for rank in first] == [1, -signal.SIGKILL, 1]
    take_seen(tmp_path)
    second = run(2, train, tmp_path, kind=kind, every_steps=4)
    assert second[0].logged("step 11, batch 4 of epoch 1, world size 2 (was 3)")
    assert take_seen(tmp_path) == {step: batches[step] for step in range(12, 22)}
    assert_same(second, parameters)
    assert [rank.value[1] for rank in second] == [21, 21]


@pytest.mark.parametrize(
    ("kind", "sizes", "rank", "step"),
    [
        ("shuffled", (3, 2), 2, 3),
        ("shuffled", (2, 3), 0, 6),
        ("shuffled", (1, 2), 0, 7),
        ("shuffled", (2, 1), 1, 12),
        ("workers", (2, 3), 1, 9),
        ("generator", (2, 1), 1, 9),
        ("long", (2, 3), 1, 8),
        ("stream", (3, 2), 1, 9),
    ],
)
def test_sigterm_to_one_rank_stops_all_and_loses_no_step(tmp_path, kind, sizes, rank, step):
    parameters, batches = undisturbed(tmp_path, kind=kind)
    first = launch(sizes[0], train, tmp_path, kind=kind, fault=(rank, step, terminate))
    assert [(rank.error, rank.exit_code) for rank in first] == [(None, 143)] * sizes[0]
    before = take_seen(tmp_path)
    assert first[0].logged(f"stopping on SIGTERM: step {max(before)} is saved")
    assert step <= max(before) <= step + 1
    second = run(sizes[1], train, tmp_path, kind=kind)
    assert [*before.items(), *take_seen(tmp_path).items()] == list(batches.items())
    assert_same(second, parameters)
    assert not second[0].logged("may repeat")


def test_a_stop_waits_for_the_end_of_an_accumulation(tmp_path):
    parameters, _ = undisturbed(tmp_path, group=5)
    first = launch(2, train, tmp_path, group=5, fault=(1, 6, terminate))
    assert first[0].logged("step 10 is saved")
    assert_same(run(3, train, tmp_path, group=5), parameters)


def test_an_epoch_is_completed_exactly_whatever_the_sampler(tmp_path):
    launch(3, train, tmp_path, kind="private", fault=(1, 9, terminate))
    seen = take_seen(tmp_path)
    run(2, train, tmp_path, kind="private")
    seen |= take_seen(tmp_path)
    for first in (1, 8, 15):
        epoch = [index for step in range(first, first + 7) for index in seen[step]]
        assert sorted(epoch) == list(range(50))


def test_every_ranks_random_state_comes_back(tmp_path):
    (tmp_path / "whole").mkdir()
    whole = run(2, train, tmp_path / "whole", noisy=True)
    launch(2, train, tmp_path, noisy=True, fault=(1, 9, terminate))
    assert_same(run(2, train, tmp_path, noisy=True), whole[0].value[0])


def shares_on_devices(folder, cores, steps, *, in_ddp):
    """Each rank takes as long as its quota would make it."""
    rank = paceline.init().rank
    divider.cpu_quota = lambda: cores[rank]
    model, points = mlp(), Points(480)
    model[0].register_forward_hook(lambda _, __, x: time.sleep(len(x) * 2e-4 / cores[rank]))
    loader = DataLoader(points, 48)
    if in_ddp:
        model = nn.parallel.DistributedDataParallel(model)
        loader = DataLoader(points, 24, sampler=DistributedSampler(points))
    model, loader = paceline.prepare(model, loader)
    optimizer, shares = torch.optim.SGD(model.parameters(), 0.1), []
    paceline.checkpoint(loader, {"optimizer": optimizer}, directory=folder)
    for x, y, _ in loader.steps(steps):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        shares.append(loader.shares)
    return shares


@pytest.mark.parametrize("in_ddp", [False, True])
def test_a_restart_begins_from_the_shares_that_its_kinds_of_device_had(tmp_path, in_ddp):
    def shares(cores, steps):
        env = {"PACELINE_HANDED_ON": "1"}
        return run(2, shares_on_devices, tmp_path, cores, steps, in_ddp=in_ddp, env=env)[0].value

    fast, slow = shares((1, 0.1), 24)[-1]
    assert fast > 30
    assert shares((0.1, 1), 28)[3 if in_ddp else 0] == (slow, fast)
    assert shares((0.2, 1), 32)[3 if in_ddp else 0] == (24, 24)


def test_a_finished_job_that_starts_again_trains_no_more(tmp_path):
    first = run(2, train, tmp_path, every_seconds=1e-6, keep=2)
    assert len(list(tmp_path.glob("saves/step-*"))) == 2
    take_seen(tmp_path)
    assert_same(run(1, train, tmp_path), first[0].value[0])
    assert take_seen(tmp_path) == {}


def two_phases(folder, stop_at):
    model, loader = paceline.prepare(mlp(), DataLoader(Points(), 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    paceline.checkpoint(loader, {"optimizer": optimizer}, directory=folder)
    steps = []
    for last in (1, 3):
        for _ in loader.epochs(last):
            for x, y, _ in loader:
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
                steps.append(loader.step)
                if loader.step == stop_at:
                    terminate(folder)
    return steps, signal.getsignal(signal.SIGTERM)


@pytest.mark.parametrize(("stop_at", "next_step"), [(6, 8), (10, 12)])
def test_training_in_two_phases_stops_and_resumes_in_either(tmp_path, stop_at, next_step):
    assert launch(1, two_phases, tmp_path, stop_at)[0].exit_code == 143
    steps, handler = run(1, two_phases, tmp_path, None)[0].value
    assert steps == list(range(next_step, 22)) and handler == signal.SIG_DFL


def test_a_worker_that_was_replaced_stops(tmp_path):
    [rank] = launch(1, train, tmp_path, fault=(0, 1, start_a_later_attempt), every_steps=2)
    assert "has taken over" in rank.error
    assert not list(tmp_path.glob("saves/step-*"))


def test_a_version_1_checkpoint_still_opens(tmp_path):
    """It was written by three ranks that got SIGTERM in step 9."""
    parameters, _ = undisturbed(tmp_path)
    shutil.copytree(VERSION_1, tmp_path / "saves")
    ranks = run(2, train, tmp_path)
    assert ranks[0].logged("step 10, batch 3 of epoch 1, world size 2 (was 3)")
    assert_same(ranks, parameters)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_code(tmp_path):
    Store(tmp_path / "saves").add(
        {"state": Payload(tmp_path / "ran")}, step=1, world_size=1, keep=1
    )
    for rank in launch(2, train, tmp_path):
        assert "could run code" in rank.error
    assert not (tmp_path / "ran").exists()


def misuse(folder):
    """Returns the error that each mistake gets."""

    def attempt(*, model=mlp, samples=50, state=None, epochs=True, **options):
        run_folder.taken.clear()  # As in a new process.
        model, loader = paceline.prepare(model(), DataLoader(Points(samples), 8))
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)
        usual = {"optimizer": optimizer, "schedule": schedule, "counters": {}}
        try:
            options = {"directory": folder / "saves", **options}
            paceline.checkpoint(loader, usual if state is None else state, **options)
            for _ in loader.epochs(2) if epochs else range(2):
                for x, y, _ in loader:
                    F.cross_entropy(model(x), y).backward()
                    optimizer.step()
        except (TypeError, ValueError, RuntimeError) as error:
            return str(error)
        return None

    return {
        "does not fit this script": attempt(model=lambda: mlp(nn.Linear(8, 8))),
        "it holds": attempt(state={}),
        "now has 60": attempt(samples=60),
        "loader.epochs(count)": attempt(epochs=False),
        "put the value in a dict": attempt(state={"best": 0.5}),
        "cannot hold": attempt(state={"extra": {"path": folder}}),
        "keep must be": attempt(keep=0),
        "every_seconds must be": attempt(every_seconds=0),
        "cannot keep checkpoints in": attempt(directory=folder / "file" / "below"),
        None: attempt(state={}, directory=folder / "other"),
    }


def test_mistakes_are_named_on_every_rank_and_lose_nothing(tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "saves")
    (tmp_path / "file").touch()
    ranks = run(2, misuse, tmp_path)
    for rank in ranks:
        assert rank.value.pop(None) is None
        for expected, message in rank.value.items():
            assert expected in message
    assert ranks[0].logged("the optimiser is not in the state")
    assert [path.name for path in tmp_path.glob("saves/step-*")] == ["step-000000010"]
