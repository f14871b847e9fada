"""Why a job cannot be converted."""

from typing import Any

from paceline_cli.documents import locate


class MistakeError(Exception):
    def __init__(self, holder: Any, key: str, why: str) -> None:
        super().__init__(f"{key} {why}")
        self.place = locate(holder, key)


class RefusalError(Exception):
    """The job is valid, but would not run as it did."""


def number(value: Any, holder: Any, key: str) -> int:
    """`value` was found under `key` in `holder`, perhaps in quotes."""
    if isinstance(value, bool) or not str(value).isdecimal():
        raise MistakeError(holder, key, f"must be a whole number, not {value!r}")
    return int(value)


def take_number(holder: Any, key: str, default: int | None = None) -> int:
    return number(holder.pop(key, default), holder, key)
