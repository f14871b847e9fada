"""Cutting the lines of a table into fields, and reading times and numbers."""

import csv
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

_DELIMITERS = ("\t", ";", ",", "|", None)
_WORD = re.compile(
    r'"(?P<quoted>[^"]*)"(?!\S)'
    r"|(?P<plain>\d{4}[-/]\d\d[-/]\d\d \d\d:\d\d\S*(?: UTC| [+-]\d\d:?\d\d)?(?!\S)|\S+)"
)


def find_delimiter(lines: Sequence[str]) -> str | None:
    """The one that cuts most lines into three filled fields or more. None stands for blanks."""

    def rows(delimiter: str | None) -> int:
        return sum(sum(map(bool, split(line, delimiter))) >= 3 for line in lines)

    return max(_DELIMITERS, key=rows)


def split(line: str, delimiter: str | None) -> list[str]:
    """Empty fields at the end are left off."""
    if delimiter is None:
        if '"' not in line and ":" not in line:
            return line.split()
        return [(word["plain"] or word["quoted"]).strip() for word in _WORD.finditer(line)]
    fields = line.split(delimiter)
    if '"' in line:
        with suppress(csv.Error):
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def number(text: str) -> float | None:
    if "," in text and re.fullmatch(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))", text):
        text = text.replace(",", ".")  # A decimal comma. "1,200" might be a thousand.
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in text else None


def date(text: str) -> float | None:
    """An ISO 8601 time as Unix time. Without a zone it is in UTC."""
    if text[4:5] == "/":  # With the year first, slashes leave no doubt.
        text = text.replace("/", "-", 2)
    try:
        moment = datetime.fromisoformat(text.removesuffix(" UTC"))
    except ValueError:
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def is_time(text: str) -> bool:
    return number(text) is not None or date(text) is not None
