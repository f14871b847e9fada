"""When a peer dies or hangs, the others save the last whole step, and say which rank hung."""

import copy
import os
import shutil
import signal
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import paceline
from lab.device import swap
from lab.device.lagging import LaggingDevice
from paceline.checkpoints import survival
from paceline.checkpoints.boundary import Boundary
from paceline.checkpoints.store import Store
from paceline.job import session
from paceline.reporting import process
from paceline.reporting.progress import Hang
from paceline.reporting.summary import SummaryFile
from paceline.sampling import order, randomness
from paceline.training import watchdog
from paceline.training.hangs import Sighting, blame
from paceline_core.contract import env
from paceline_core.contract.worker import Outcome, parse_summary
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import Points, Stream, mlp, shuffle_shares
from tests.runtime.test_streams import Sharded

SURVIVORS_CHECKPOINT = Path(__file__).parent / "checkpoint-v3-survivor"
POINTS = Points(60)
LOADERS = {
    "shuffled": lambda: DataLoader(Points(), 8, shuffle=True),
    "long": lambda: DataLoader(Points(), 8, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 8),
    "shards": lambda: DataLoader(Sharded(), 8),
}


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def train(folder, *, kind="shuffled", fault=None, group=1, norm=False, extra=None, **options):
    """Seven batches an epoch. A `fault` is a rank, a step, a place in the loop and an action."""
    rank = paceline.init().rank
    torch.manual_seed(0)
    order.WINDOW = 16 if kind == "long" else order.WINDOW
    if not norm:
        shuffle_shares()
    model = mlp(nn.BatchNorm1d(8) if norm else None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    each_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    each_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    counts = {"drawn": 0, "losses": [], "done": torch.zeros(())}
    state = {"optimizer": optimizer, "step": each_step, "epoch": each_epoch, "counts": counts}
    after_update = extra(state, model) if extra else lambda: None
    model, loader = paceline.prepare(model, LOADERS[kind](), balance=not norm)
    paceline.checkpoint(loader, state, directory=folder, **options)

    def pass_by(place):
        if fault and fault[:3] == (rank, loader.step, place):
            fault[3](folder)

    for _ in loader.epochs(3):
        for batch in loader:
            index = batch["index"] if kind == "shards" else batch[2]
            counts["drawn"] += 1
            pass_by("forward")
            F.cross_entropy(model(POINTS.x[index]), POINTS.y[index]).backward()
            if loader.step % group == 0:
                optimizer.step()
                optimizer.zero_grad()
                pass_by("update")
                if fault and fault[2] == "update":
                    dist.barrier()
                each_step.step()
                after_update()
            counts["done"] += 1
            counts["losses"].append(loader.step)
        pass_by("evaluation")
        each_epoch.step()
        dist.barrier()
    return model.state_dict(), counts, process.current().resumed_step


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def assert_goes_on(folder, step, size, ranks_before=3, **options):
    assert saved_steps(folder)[-1] == step
    whole = run(ranks_before, train, None, **options)[0].value
    for rank in run(size, train, folder, **options):
        assert rank.value[2] == step and not rank.logged("may repeat")
        torch.testing.assert_close(rank.value[:2], whole[:2], rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(
    ("rank", "step", "place", "saved", "options"),
    [
        (1, 10, "forward", 9, {}),
        (0, 8, "forward", 7, {}),
        (2, 14, "evaluation", 14, {}),
        (0, 12, "forward", 10, {"group": 5}),
        (0, 11, "forward", 10, {"kind": "long"}),
        (0, 11, "forward", 10, {"kind": "stream"}),
        (1, 12, "forward", 11, {"kind": "shards"}),
    ],
)
def test_a_death_costs_only_the_step_in_hand(tmp_path, rank, step, place, saved, options):
    ended = launch(3, train, tmp_path, fault=(rank, step, place, die), **options)
    assert all(each.exit_code for each in ended)
    assert sum(len(each.logged(f"has saved step {saved}")) for each in ended) == 1
    assert_goes_on(tmp_path, saved, 2, **options)


def test_buffers_go_back_to_before_the_forward_pass_and_faults_may_follow_each_other(tmp_path):
    launch(2, train, tmp_path, norm=True, fault=(1, 4, "forward", die))
    launch(2, train, tmp_path, norm=True, fault=(0, 6, "forward", die))
    assert saved_steps(tmp_path) == [3, 5]
    assert_goes_on(tmp_path, 5, 2, ranks_before=2, norm=True)


def test_a_survivors_checkpoint_still_opens(tmp_path):
    """Rank 0 of three was killed in step 10."""
    shutil.copytree(SURVIVORS_CHECKPOINT, tmp_path, dirs_exist_ok=True)
    assert_goes_on(tmp_path, 9, 1, ranks_before=1)


def test_half_an_update_is_never_saved(tmp_path):
    """The schedule had not yet followed the optimiser."""
    first, _ = launch(2, train, tmp_path, fault=(1, 6, "update", die), every_steps=4)
    assert first.logged("an update and the step's end. The checkpoint of step 4 is still usable")
    assert saved_steps(tmp_path) == [4]


def average_on_rank_0(state, model):
    average = state["average"] = copy.deepcopy(model)

    def update():
        for kept, new in zip(average.parameters(), model.parameters(), strict=True):
            kept.data.lerp_(new.data, 0.1 if dist.get_rank() == 0 else 0.0)

    return update


def best_on_rank_0(state, _):
    best = state["best"] = {"score": 0}
    return lambda: best.update(score=best["score"] + (dist.get_rank() == 0))


@pytest.mark.parametrize(
    ("name", "extra"), [("average", average_on_rank_0), ("best", best_on_rank_0)]
)
def test_what_only_rank_0_keeps_is_not_replaced_by_a_survivors(tmp_path, name, extra):
    _, second = launch(2, train, tmp_path, fault=(0, 10, "forward", die), extra=extra)
    assert second.logged(f"only rank 0 keeps {name!r} up to date") and not saved_steps(tmp_path)
    launch(2, train, tmp_path, fault=(1, 10, "forward", die), extra=extra)
    assert saved_steps(tmp_path) == [9]


def test_a_lost_ranks_random_numbers_are_neither_repeated_nor_another_ranks():
    def state_of(seed):
        torch.manual_seed(seed)
        return randomness.capture(())

    def first_draw(state):
        randomness.restore(state, ())
        randomness.refresh(state, rank=0, step=5)
        return torch.rand(()).item()

    with randomness.kept(()):
        theirs, own = state_of(1), state_of(2)
        torch.rand(3)
        moved = randomness.capture(())
        assert first_draw(randomness.presumed(theirs, own, own)) == first_draw(theirs)
        assert first_draw(randomness.presumed(own, own, moved)) == first_draw(moved)
        fresh = first_draw(randomness.presumed(theirs, own, moved))
        assert fresh not in (first_draw(theirs), first_draw(moved))


def nap_in_the_loader(folder):
    """Until the test is over for the others."""
    deadline = time.monotonic() + 30
    while not [*folder.glob("step-*")] and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.5)
    die(folder)


def watched(folder, *args, timeout=None, **options):
    watchdog.TICK_SECONDS, watchdog.SECONDS_TO_SUSPECT = 0.1, 0.3
    survival.SECONDS_TO_STOP_TOGETHER = 1.0
    process._summary = SummaryFile(folder / f"summary-{dist.get_rank()}")
    if timeout:
        joined = session.current()
        joined.world = replace(joined.world, timeout=timedelta(seconds=timeout))
    (folder / f"pid-{dist.get_rank()}").write_text(str(os.getpid()))
    return train(folder, *args, **options)


def summary_of(folder, rank):
    return parse_summary((folder / f"summary-{rank}").read_text())


def test_a_timeout_names_the_rank_that_hangs_and_shows_its_stack(tmp_path):
    ended = launch(3, watched, tmp_path, timeout=4, fault=(1, 10, "forward", nap_in_the_loader))
    for rank in (0, 2):
        assert "rank 1 did not arrive" in ended[rank].error
        summary = summary_of(tmp_path, rank)
        assert (summary.hung_rank, summary.saved_step, summary.lost_peer) == (1, 9, True)
        assert "in nap_in_the_loader" in summary.hung_stack
    assert saved_steps(tmp_path) == [9]


def name_a_hang_as_the_store_goes():
    dog, posts = watchdog.Watchdog(session.current()), [b"null", b"null"]

    def multi_get(keys):
        if not posts:
            raise RuntimeError("Connection reset by peer")
        return [posts.pop(), posts.pop()]

    dog.close()
    dog._board._store = SimpleNamespace(multi_get=multi_get)
    return dog.name_hang(), dog.name_hang()


def test_a_hang_stays_named_once_the_store_has_gone():
    first, again = run(2, name_a_hang_as_the_store_goes)[1].value
    assert first and again == first


def hang_and_terminate(folder):
    os.kill(int((folder / "pid-1").read_text()), signal.SIGTERM)
    nap_in_the_loader(folder)


def test_sigterm_makes_a_rank_that_is_stuck_save_alone(tmp_path):
    _, stuck = launch(2, watched, tmp_path, fault=(0, 10, "forward", hang_and_terminate))
    summary = summary_of(tmp_path, 1)
    assert (stuck.exit_code, summary.outcome, summary.saved_step) == (143, Outcome.INTERRUPTED, 9)
    assert summary.hung_rank == 0 and "in hang_and_terminate" in summary.hung_stack
    assert_goes_on(tmp_path, 9, 2)


def hang_until_suspected(folder):
    deadline, file = time.monotonic() + 30, folder / "summary-0"
    while not (file.exists() and file.read_text()) and time.monotonic() < deadline:
        time.sleep(0.05)
    shutil.copy(file, folder / "summary-meanwhile")


def dawdling(*_):
    return lambda: time.sleep(0.03)


def test_a_long_wait_is_named_in_case_of_a_kill_and_taken_back_when_it_ends(tmp_path):
    run(2, watched, tmp_path, fault=(1, 2, "forward", hang_until_suspected), extra=dawdling)
    assert summary_of(tmp_path, "meanwhile").hung_rank == 1
    assert summary_of(tmp_path, 0) is None


WAITS, WORKS = Sighting(5, True, "in backward"), Sighting(5, False, "in the loader")


@pytest.mark.parametrize(
    ("sightings", "hang"),
    [
        ([WAITS, WORKS], Hang(1, WORKS.stack)),
        ([WAITS, WORKS, None], Hang(2, None)),
        ([WORKS, Sighting(4, False, "earlier"), WAITS], Hang(1, "earlier")),
        ([WAITS, Sighting(5, True, "in another call"), WAITS], Hang(1, "in another call")),
        ([WAITS, Sighting(5, True, "in another call")], None),
        ([WAITS, WAITS], None),
    ],
)
def test_the_rank_to_blame(sightings, hang):
    assert blame(sightings) == hang


def behind_its_host(folder, fatal_step=None):
    """The device runs only what its host waits for, and sticks in a sum with a dead peer."""
    device = LaggingDevice(steps_behind=1)
    swap.use(device, range(session.current().world.size))
    torch.manual_seed(0)
    model, loader = paceline.prepare(mlp(), LOADERS["shuffled"]())
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cpu", growth_interval=4)
    state = {"optimizer": optimizer, "schedule": schedule, "scaler": scaler}
    paceline.checkpoint(loader, state, directory=folder)
    for x, y, _ in loader.steps(12):
        if (paceline.init().rank, loader.step) == (1, fatal_step):
            die(folder)
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        device.waits.clear()
        scaler.step(optimizer)
        assert len(device.waits) == bool(folder) or loader.step == fatal_step
        scaler.update()
        optimizer.zero_grad()
        schedule.step()
        device.end_step()
    return model.state_dict(), scaler.get_scale()


@pytest.fixture(scope="module")
def undisturbed():
    return run(2, behind_its_host, None)[0].value


def test_a_host_that_waits_for_a_stuck_device_notices_the_death_and_saves(tmp_path, undisturbed):
    first, _ = launch(2, behind_its_host, tmp_path, fatal_step=7)
    assert first.logged("has saved step 6") and "a rank was lost" in first.error
    torch.testing.assert_close(run(2, behind_its_host, tmp_path)[0].value, undisturbed)


def test_or_trains_on_with_no_update_from_the_broken_sum(tmp_path, undisturbed):
    first, _, third = launch(3, behind_its_host, tmp_path, fatal_step=7, env={env.IN_PLACE: 1})
    torch.testing.assert_close([first.value, third.value], [undisturbed] * 2)


def test_keeping_a_live_scaler_does_not_read_it():
    scaler, model = torch.amp.GradScaler("cpu"), mlp()
    scaler.scale(torch.ones(()))
    boundary = Boundary({"model": model, "scaler": scaler})
    with mock.patch.object(torch.Tensor, "item", side_effect=AssertionError("the host waits")):
        boundary.note()
    scaler.update(new_scale=2.0)
    boundary.put_back()
    assert scaler.get_scale() == 2.0**16


def killed_as_it_saves(folder, **options):
    survival.IDLE_SECONDS = 1.0
    if paceline.init().rank == 0:
        Store.add_beside = lambda *_, **__: die(folder)
    return train(folder, **options)


def test_another_survivor_saves_if_the_first_is_killed(tmp_path):
    ended = launch(3, killed_as_it_saves, tmp_path, fault=(1, 10, "forward", die))
    assert ended[2].logged("has saved step 9") and saved_steps(tmp_path) == [9]
