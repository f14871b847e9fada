"""What holds for every way in: the stock run's result, whatever happens to the job."""

import importlib
import signal

import pytest

from paceline.trainers import run as runs
from tests.trainers.scripts import (
    TOLERANCES,
    WAYS,
    assert_same,
    both,
    on_ranks,
    terminate_at,
    train,
)

TRAINERS = [way for way in WAYS if way != "ddp"]
NEEDS_IN = {"accelerate": "prepared_loaders", "lightning": "strategy", "trainer": "trainer"}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    done = {}

    def of(way):
        if way not in done:
            done[way] = on_ranks(3, both, WAYS[way], tmp_path_factory.mktemp(way))
        return done[way]

    return of


def saving_often(*args, **options):
    runs.SECONDS_BETWEEN_SAVES = 0
    return train(*args, **options)


@pytest.mark.parametrize("way", WAYS)
def test_moving_shares_give_the_stock_parameters_and_are_reported(undisturbed, way):
    for rank in undisturbed(way):
        stock, ours = rank.value
        assert ours.moved and not stock.shares
        assert_same(stock, ours, TOLERANCES[way])
        progress = ours.progress
        assert progress["step"] == len(ours.shares)
        assert progress["total_steps"] == progress["step"]
        assert progress["global_batch"] == sum(ours.shares[0]) and progress["balanced"]
        assert len(progress["ranks"]) == 3
        assert all(each.samples_per_second > 0 for each in progress["ranks"])


@pytest.mark.parametrize("way", WAYS)
def test_sigterm_saves_at_one_step_and_the_next_attempt_goes_on(undisturbed, way, tmp_path):
    stock, whole = undisturbed(way)[0].value
    job = (train, WAYS[way], True, tmp_path / "output")
    folder = tmp_path / "saves"
    stopped = on_ranks(3, *job, folder=folder, fault=terminate_at(7), must_succeed=False)
    assert [rank.exit_code for rank in stopped] == [143] * 3, stopped
    assert stopped[0].logged("stopping on SIGTERM: step 8 is saved")
    for rank in on_ranks(3, *job, folder=folder):
        assert_same(stock, rank.value, TOLERANCES[way])
        assert rank.value.progress["resumed_step"] == 8
        assert len(rank.value.shares) == len(whole.shares) - 8


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("script", "lost"), [(saving_often, 1), (train, 0)])
def test_a_kill_and_a_resume_on_fewer_ranks_keep_the_global_batch(
    undisturbed, way, script, lost, tmp_path
):
    """Without periodic saves, it is a survivor that has saved."""
    stock, whole = undisturbed(way)[0].value
    job = (WAYS[way], True, tmp_path / "output")
    folder, fault = tmp_path / "saves", (lost, 5, signal.SIGKILL)
    killed = on_ranks(3, script, *job, folder=folder, fault=fault, must_succeed=False)
    assert all(rank.exit_code for rank in killed)
    assert not any(rank.logged("cannot save") for rank in killed), killed
    resumed = on_ranks(2, train, *job, folder=folder)
    assert resumed[0].logged("the global batch stays that of 3 ranks, now on 2")
    for rank in resumed:
        assert_same(stock, rank.value, TOLERANCES[way])
        assert rank.value.progress["resumed_step"] == 4
        assert {*map(sum, rank.value.shares)} <= {*map(sum, whole.shares)}


@pytest.mark.parametrize("way", ["lightning", "trainer"])
def test_with_no_checkpoint_folder_a_stop_is_saved_in_the_trainers_own(undisturbed, way, tmp_path):
    job = (train, WAYS[way], True, tmp_path)
    on_ranks(3, *job, fault=terminate_at(1), must_succeed=False)
    assert (tmp_path / "paceline-run-0" / "resume.json").exists()
    resumed = on_ranks(3, *job)[0].value
    assert_same(undisturbed(way)[0].value[0], resumed, TOLERANCES[way])
    assert resumed.progress["resumed_step"] == 2
    assert not (tmp_path / "paceline-run-0").exists()


@pytest.mark.parametrize("way", WAYS)
def test_one_process_trains_as_it_would_have(way, tmp_path):
    (alone,) = on_ranks(1, both, WAYS[way], tmp_path)
    assert_same(*alone.value)
    assert alone.value[1].shares


def test_what_a_script_logs_and_gathers_is_as_before(undisturbed):
    stock, ours = undisturbed("lightning")[0].value
    assert ours.extra[0] == pytest.approx(stock.extra[0], rel=1e-9)
    assert ours.extra[1] == pytest.approx(stock.extra[1], rel=1e-9)
    stock, ours = undisturbed("accelerate")[0].value
    assert ours.extra[0] == stock.extra[0] and ours.extra[1].allclose(stock.extra[1])
    stock, ours = undisturbed("trainer")[0].value
    for theirs, own in zip(stock.extra[:-1], ours.extra[:-1], strict=True):
        assert own == pytest.approx(theirs, rel=1e-3)


def without_a_private_name(way, folder):
    module = importlib.import_module(f"paceline.trainers.{NEEDS_IN[way]}")
    module._NEEDS += " _renamed"
    return both(WAYS[way], folder)


@pytest.mark.parametrize("way", TRAINERS)
def test_a_trainer_that_lacks_a_private_name_is_left_alone_and_the_name_is_told(way, tmp_path):
    first, _ = on_ranks(2, without_a_private_name, way, tmp_path)
    assert len(first.logged("._renamed, which Paceline needs")) == 1
    assert not first.value[1].shares
    assert_same(*first.value)
