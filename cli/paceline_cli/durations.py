"""Lengths of time as users write them."""

import re

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def seconds(text: str) -> float | None:
    """Of a text such as 90m or 1.5h. None if it is anything else."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhdw])", text)
    return float(found[1]) * _UNITS[found[2]] if found else None
