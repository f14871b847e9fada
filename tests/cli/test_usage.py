import csv

import pytest

from paceline_cli import usage
from paceline_cli.errors import CliError
from paceline_core.api.usage_record import Row, Use
from paceline_core.times import parse_time

NOW = parse_time("2026-03-08")


def test_a_period_is_given_by_dates_or_times_ago_and_ends_by_now():
    assert usage.period("2026-03-01", "1d", NOW) == (NOW - 7 * 86400, NOW - 86400)
    assert usage.period("90m", "2027-01-01", NOW) == (NOW - 5400, NOW)


@pytest.mark.parametrize(("since", "until"), [("soon", None), ("1h", "2h"), ("999w", None)])
def test_a_period_that_makes_no_sense_is_refused(since, until):
    with pytest.raises(CliError, match="--since"):
        usage.period(since, until, NOW)


def test_a_name_stays_text_in_a_spreadsheet():
    keys = usage.read_keys("team,namespace,model")
    entry = Row(namespace="n", model='=HYPERLINK("x"), 2'), Use(held=5400)
    text = usage.as_csv(usage.lines([entry], keys), keys)
    assert text.splitlines()[0] == usage.as_csv([], keys)
    (row,) = csv.DictReader(text.splitlines())
    assert (row["model"], row["device_hours"]) == ('\'=HYPERLINK("x"), 2', "1.5")


def test_hours_add_up_by_any_keys_and_only_a_model_has_a_capacity():
    entries = [
        (Row("vision", "a", "u1", "train", "H100"), Use(held=7200, idle=1800)),
        (Row("speech", "b", "u1", "train", "H100"), Use(held=3600, waited=900)),
        (Row(model="H100"), Use(capacity=36000)),
    ]

    def by(keys, *columns):
        return [[line[c] for c in columns] for line in usage.lines(entries, usage.read_keys(keys))]

    figures = "capacity_hours", "device_hours", "idle_hours", "waited_hours"
    assert by("model", *figures) == [[10, 3, 0.5, 0.25]]
    assert by(" User", "user", "device_hours") == [["u1", 3]]
    assert by("job", "namespace", "job") == [["a", "train"], ["b", "train"]]
    with pytest.raises(CliError, match="--by takes"):
        usage.read_keys("gpu")
