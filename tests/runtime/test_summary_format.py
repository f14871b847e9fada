import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_core.contract.worker import (
    SUMMARY_MAX_BYTES,
    Outcome,
    RankSummary,
    Summary,
    parse_summary,
)

VERSION_1 = (
    '{"paceline":1,"outcome":"interrupted","rank":1,"world_size":2,"out_of_memory":false,'
    '"device":"cpu","step":40,"total_steps":90,"saved_step":40,"resumed_step":12,"loss":0.25,'
    '"step_seconds":0.5,"global_batch":128,"gradient_bytes":4096,"balanced":true,'
    '"ranks":[[1,0.25,70.0],[0,0.75,210.0]]}'
)

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=8,
)


def test_a_version_1_summary_still_opens():
    summary = Summary(
        outcome=Outcome.INTERRUPTED,
        rank=1,
        world_size=2,
        device="cpu",
        step=40,
        total_steps=90,
        saved_step=40,
        resumed_step=12,
        loss=0.25,
        step_seconds=0.5,
        global_batch=128,
        gradient_bytes=4096,
        balanced=True,
        ranks=(RankSummary(0, 0.75, 210.0), RankSummary(1, 0.25, 70.0)),
    )
    assert parse_summary(VERSION_1) == summary
    assert parse_summary(summary.encode()) == summary


def test_a_later_version_is_read_for_what_is_known():
    summary = parse_summary('{"paceline":7,"outcome":"paused","step":3,"new":{}}')
    assert (summary.outcome, summary.step) == (Outcome.UNKNOWN, 3)


@pytest.mark.parametrize(
    "message", [None, "", "Traceback", "[]", "{}", '{"step":1}', VERSION_1[:50], "[" * 100_000]
)
def test_other_messages_are_not_summaries(message):
    assert parse_summary(message) is None


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(st.sampled_from([*json.loads(VERSION_1), "metrics"][1:]), json_values))
def test_any_values_give_a_summary_that_can_be_written_again(values):
    summary = parse_summary(json.dumps({"paceline": 1, **values}))
    assert parse_summary(summary.encode()).outcome == summary.outcome


@pytest.mark.parametrize("size", [1, 64, 20_000])
@pytest.mark.parametrize("detail", ["no", "x" * 50_000, "😀\n" * 5_000], ids=len)
def test_it_fits_and_keeps_the_writer_and_the_exception(size, detail):
    frames = '  File "train.py", line 1\n    step()\n' * 200
    text = Summary(
        outcome=Outcome.FAILED,
        rank=size - 1,
        world_size=size,
        error=f"Traceback (most recent call last):\n{frames}ValueError: {detail}",
        loss=float("nan"),
        metrics={str(n).rjust(40, '"'): -1.2345678e-100 for n in range(16)},
        ranks=tuple(RankSummary(rank, 1 / size, 1234.5678) for rank in range(size)),
    ).encode()
    summary = parse_summary(text)
    assert len(text.encode()) <= SUMMARY_MAX_BYTES
    assert f"ValueError: {detail[:2]}" in summary.error
    assert summary.ranks[-1].rank == size - 1
    assert summary.loss is None
