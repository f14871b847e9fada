"""Any script equals one process in float64, under shares that change, or is refused by name."""

import traceback

import pytest
import torch

import paceline
from tests.runtime.generated import Run, Script
from tests.runtime.ranks import run
from tests.runtime.scripts import plain, shuffle_shares

SCRIPTS_A_RUN = 25
QUICK = 5
"""Among its scripts is one that resumes with a gradient that was only zeroed."""


def alone(seeds):
    return {seed: Run(Script.drawn(seed), plain, None).train() for seed in seeds}


def spread(seeds, folder, *, killed):
    """With `killed`, only the first part of the scripts that are to resume."""
    results = {}
    for seed in seeds:
        script = Script.drawn(seed)
        if killed and not script.resumes:
            continue
        shuffle_shares()
        try:
            started = Run(script, paceline.prepare, folder / str(seed) if script.resumes else None)
            results[seed] = started.train(until=script.killed_at if killed else None)
        except RuntimeError as error:
            raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
            if not (script.may_be_refused and "/paceline/guards/" in raised_in):
                error.add_note(f"in seed {seed}: {script}")
                raise
            results[seed] = str(error)
        for participant in started.loader._loop.participants:
            if writer := getattr(participant, "_writer", None):
                writer.wait()
        started.epochs = None
        torch.distributed.barrier()
    return results


@pytest.mark.parametrize(
    "first", [pytest.param(n, marks=[] if n == QUICK else pytest.mark.long) for n in range(16)]
)
def test_a_script_gives_the_result_of_one_process(first, tmp_path):
    seeds = range(first * SCRIPTS_A_RUN, (first + 1) * SCRIPTS_A_RUN)
    before, after = [(2, 3), (3, 2), (1, 4), (4, 2)][first % 4]
    expected = run(1, alone, seeds)[0].value
    run(before, spread, seeds, tmp_path, killed=True)
    wrong, exact = [], set()
    for rank in run(after, spread, seeds, tmp_path, killed=False):
        for seed, found in rank.value.items():
            if isinstance(found, str):
                assert "Make it, or its module, an attribute of the model" in found
                continue
            try:
                torch.testing.assert_close(found, expected[seed], rtol=1e-8, atol=1e-10)
                exact.add(seed)
            except AssertionError:
                wrong.append(f"seed {seed}: {Script.drawn(seed)}")
    assert not wrong, "\n".join(sorted(set(wrong)))
    assert len(exact) >= 0.4 * SCRIPTS_A_RUN
