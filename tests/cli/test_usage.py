import csv

import pytest

from paceline_cli import usage
from paceline_cli.errors import CliError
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
    text = usage.as_csv([usage.Use("", "n", '=HYPERLINK("x"), 2', 1.5, 0, 1, 0)])
    (row,) = csv.DictReader(text.splitlines())
    assert (row["model"], row["device_hours"]) == ('\'=HYPERLINK("x"), 2', "1.5")
