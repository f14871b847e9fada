from pathlib import Path

import pytest

from paceline_core.api import usage_record
from paceline_core.api.usage_record import Row, Span, UsageRecord, Use, total
from paceline_core.times import parse_time

DAY, MARCH = 86400, parse_time("2026-03-01")
ROW = Row("vision", "cv", "system:serviceaccount:cv:ci", "detect", "H100")


def sample(key):
    return usage_record.read({"data": {key: Path(__file__).with_name(key).read_text()}})


def test_the_first_format_opens_and_goes_on():
    record, old = sample("usage.v1.json"), Row("vision", "cv", model="H100")
    assert total(record.between(MARCH, MARCH + 1800)) == {old: Use(3600, 1800, 2700)}
    span = Span(record.through, record.through + 60, [(ROW, Use(60))])
    later = record.extended([span]).extended([span])
    assert total(later.between(0, 2e9)) == {old: Use(7260, 3600, 5400, 60), ROW: Use(60)}


def test_the_second_format_opens_and_a_namespaces_copy_has_only_its_rows():
    record = sample("usage.v2.json")
    own = {ROW: Use(7200, 3600, 5400, 0, 900, 600)}
    assert total(record.between(0, 2e9)) == own | {Row(model="H100"): Use(capacity=28800)}
    assert total(record.of_namespace("cv").between(0, 2e9)) == own


def one_device_for(days):
    """With a new job in each span."""
    starts = range(int(MARCH), int(MARCH) + days * DAY, 1700)
    spans = [Span(at, at + 1700, [(ROW._replace(job=f"j{at}"), Use(1700))]) for at in starts]
    return UsageRecord(since=MARCH, detailed_since=MARCH, through=MARCH).extended(spans)


def held(record, start=0, end=2e9):
    return sum(use.held for _, use in record.between(start, end))


def test_old_spans_are_merged_and_a_month_still_has_its_hours():
    record = one_device_for(100).compact()
    assert len(record.spans) < 140
    assert held(record, MARCH, parse_time("2026-04-01")) == pytest.approx(31 * DAY, abs=1)


def test_a_record_that_would_not_fit_forgets_old_jobs_and_only_at_last_old_hours(monkeypatch):
    record = one_device_for(100)
    monkeypatch.setattr(usage_record, "_MAX_BYTES", 50_000)
    small = record.compact()
    assert held(small) == held(record) and small.spans[-1] == record.spans[-1]
    assert [row for row, _ in small.spans[0].entries] == [ROW._replace(job="")]
    monkeypatch.setattr(usage_record, "_MAX_BYTES", 400)
    small = record.compact()
    assert len(small.model_dump_json()) <= 400 and small.since == small.spans[0].start > MARCH
