from pathlib import Path

import pytest

from paceline_core.api import usage_record
from paceline_core.api.usage_record import UsageRecord
from paceline_core.prometheus import Sample
from paceline_core.times import parse_time

ROW, DAY, MARCH = "vision/cv/H100", 86400, parse_time("2026-03-01")
LABELS = {"team": "vision", "namespace": "cv", "model": "H100"}


def held(**by_scheduler):
    return [[Sample(LABELS | {"instance": f"{k}:8080"}, v) for k, v in by_scheduler.items()]]


def reopened(record):
    return usage_record.read({"data": {usage_record.KEY: record.compact().model_dump_json()}})


def test_the_first_format_opens_and_goes_on():
    text = Path(__file__).with_name(usage_record.KEY).read_text()
    record = usage_record.read({"data": {usage_record.KEY: text}})
    assert record.between(MARCH, MARCH + 1800) == {ROW: [3600, 1800, 2700, 0]}
    later = record.advance(held(a=7300), record.through + 60)
    assert later.between(MARCH, MARCH + DAY) == {ROW: [7300, 3600, 5400, 60]}


@pytest.mark.parametrize(
    ("readings", "seconds"),
    [
        ([{"a": 160}, {}, {"a": 220}], 120),
        ([{"a": 160}, {"a": 10}, {"a": 70}], 130),
        ([{"a": 160}, {"a": 170, "b": 20}, {"b": 80}], 150),
        ([{"a": 160}, {"a": 150}, {"a": 220}], 120),
    ],
    ids=["Prometheus restarts", "the scheduler restarts", "another leads", "a replica lags"],
)
def test_each_second_counts_once(readings, seconds):
    record = UsageRecord.begin(held(a=100), MARCH)
    for minute, values in enumerate(readings, 1):
        record = reopened(record.advance(held(**values), MARCH + 60 * minute))
    assert record.between(MARCH, MARCH + DAY)[ROW][0] == seconds


def one_device_for(days):
    record = UsageRecord.begin(held(a=0), MARCH)
    for seconds in range(1700, days * DAY, 1700):
        record = record.advance(held(a=seconds), MARCH + seconds)
    return record


def test_old_spans_are_merged_and_a_month_still_has_its_hours():
    record = reopened(one_device_for(100))
    assert len(record.spans) < 140
    march = record.between(MARCH, parse_time("2026-04-01"))[ROW][0]
    assert march == pytest.approx(31 * DAY, abs=1)


def test_a_record_that_would_not_fit_turns_coarse_and_then_loses_its_oldest(monkeypatch):
    record = one_device_for(100)
    monkeypatch.setattr(usage_record, "_MAX_BYTES", 2000)
    assert record.compact().between(0, record.through) == record.between(0, record.through)
    monkeypatch.setattr(usage_record, "_MAX_BYTES", 250)
    small = record.compact()
    assert len(small.model_dump_json()) <= 250 and small.since == small.spans[0].start > MARCH
