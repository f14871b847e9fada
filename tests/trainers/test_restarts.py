"""However a job is stopped or resized, it ends as the undisturbed run does."""

import re
import shutil
from dataclasses import replace

import pytest
import torch

from tests.trainers import restarts
from tests.trainers.restarts import Script, Stop
from tests.trainers.scripts import TOLERANCES, assert_same, lightning, on_ranks, train


def attempt(script, folder, number, ranks, stop=None):
    job = {"PACELINE_JOB_UID": "job", "PACELINE_ATTEMPT": number}
    return on_ranks(
        *(ranks, train, restarts.run, True, script, folder / "ours", stop),
        fault=stop and stop.fault(ranks),
        folder=folder / "saves",
        variables=job,
        must_succeed=not stop,
    )


def files_in(folder):
    """Not a logger's, which opens a new folder in each process."""
    files = (path for path in folder.rglob("*") if path.suffix in (".pt", ".ckpt", ".safetensors"))
    found = {str(p.relative_to(folder)): p for p in files if p.name != "paceline.pt"}
    # An attempt that dies before any save uses up a version. All saves must still be in one.
    if len({*re.findall(r"fold-0/lightning_logs/version_\d+", " ".join(found))}) == 1:
        return {re.sub(r"(fold-0/\w+/version)_\d+", r"\1", name): p for name, p in found.items()}
    return found


def check(script, folder):
    """Returns the steps from which its attempts resumed."""
    whole = on_ranks(script.ranks, train, restarts.run, False, script, folder / "stock")[0].value
    ranks, resumed, runs = script.ranks, [], script.folds * (1 + script.trains_on)
    for number, stop in enumerate((*script.stops, None)):
        ended = attempt(script, folder, number, ranks, stop)
        resumed += ended[0].logged("resuming from")
        assert not any("CheckpointError" in (rank.error or "") for rank in ended), ended
        # A run that begins at another size is another run: that is, one with no checkpoint.
        has_saved = len({path.parent for path in folder.glob("saves/**/step-*")}) == runs
        if stop and has_saved and (script.way != "plain" or not script.patience):
            ranks = stop.ranks_after
        if stop and script.loses_outputs:
            shutil.rmtree(folder / "ours", ignore_errors=True)
    ours = ended[0].value
    assert ours.extra == whole.extra
    assert_same(whole, ours, TOLERANCES.get(script.way, 1e-9))
    if not script.loses_outputs:
        theirs, own = files_in(folder / "stock"), files_in(folder / "ours")
        assert own.keys() == theirs.keys()
        for name in (name for name in own if "epoch-" in name):
            torch.testing.assert_close(torch.load(own[name]), torch.load(theirs[name]))
    return resumed


def stopped(way, *stops, **features):
    return Script(way, tuple(Stop(*stop) for stop in stops), **features)


END = "dies at the end", 0, 2
KNOWN = {
    "the Trainer's best, patience and rotation": stopped(
        "trainer", ("sigterm", 9, 2), ("all die", 7, 2), END, patience=3, schedule="plateau"
    ),
    "a best checkpoint that went with the pod": stopped(
        "trainer", ("sigterm", 12, 1), schedule="by processes", loses_outputs=True, divides="steps"
    ),
    "Lightning's best, patience and plateau": stopped(
        "lightning", ("sigterm", 20, 2), END, patience=3, schedule="plateau", logger=True
    ),
    "a mean that Lightning logs over the epoch in which a rank is lost": stopped(
        "lightning", ("one dies", 19, 3), ranks=3
    ),
    "Accelerate's epochs, files and schedule": stopped(
        "accelerate",
        ("sigterm", 14, 1),
        ("dies at the end", 0, 1),
        patience=3,
        schedule="by processes",
    ),
    "a batch that the script divides between the processes": stopped(
        "accelerate", ("sigterm", 14, 1), schedule="by processes", divides="batch"
    ),
    "a plain loop's folds and early stop": stopped(
        "plain", ("sigterm", 8, 2), END, patience=1, folds=2
    ),
}


@pytest.mark.parametrize("case", KNOWN)
def test_what_a_restart_used_to_lose(tmp_path, case):
    assert check(KNOWN[case], tmp_path)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 300))]
)
def test_a_generated_script_ends_as_if_undisturbed(tmp_path, seed):
    script = restarts.generate(seed)
    print(script)
    check(script, tmp_path)


def test_a_run_that_had_finished_trains_no_step(tmp_path):
    script = replace(KNOWN["the Trainer's best, patience and rotation"], ranks=1)
    first, again = (attempt(script, tmp_path, number, 1)[0].value for number in range(2))
    assert first.shares and not again.shares and again.extra == first.extra


@pytest.mark.long
@pytest.mark.parametrize("way", restarts.WAYS)
@pytest.mark.parametrize("batch", [17, 44, 55])
def test_random_masks_folds_and_a_second_call_on_one_process(tmp_path, way, batch):
    stops = ("sigterm", batch, 1), ("sigterm", 18, 1), ("dies at the end", 0, 1)
    assert check(stopped(way, *stops, ranks=1, dropout=True, trains_on=True, folds=2), tmp_path)


def test_a_finished_fit_that_is_handed_on_trains_for_longer(tmp_path):
    def fit(use, epochs, **job):
        return on_ranks(1, train, lightning, use, tmp_path, max_epochs=epochs, **job)[0].value

    fit(True, 1, folder=tmp_path)
    longer = fit(True, 2, folder=tmp_path, variables={"PACELINE_HANDED_ON": 1})
    assert longer.progress["resumed_step"] == len(longer.shares)
    assert_same(fit(False, 2), longer)
