"""Kubernetes quantities, parsed exactly."""

import re
from fractions import Fraction
from functools import lru_cache

_SUFFIXES = {
    **{
        name: Fraction(1000) ** power
        for power, name in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)
    },
    **{f"{name}i": Fraction(1024) ** power for power, name in enumerate("KMGTPE", 1)},
}
# The lengths are bounded so that a hostile annotation cannot ask for an enormous number.
PATTERN = (
    r"^\+?([0-9]{1,32}(\.[0-9]{0,32})?|\.[0-9]{1,32})([KMGTPE]i|[numkMGTPE]|[eE][+-]?[0-9]{1,2})?$"
)


@lru_cache(maxsize=4096)
def parse_quantity(value: str | int | float) -> Fraction:
    """The value of a quantity that is not negative, such as `250m`, `1.5Gi` or `1e6`."""
    match = re.fullmatch(PATTERN, str(value))
    if not match:
        raise ValueError(f"{str(value)[:40]!r} is not a quantity such as 500m, 2 or 10Mi")
    number, suffix = Fraction(match[1]), match[3] or ""
    return number * (_SUFFIXES.get(suffix) or Fraction(10) ** int(suffix[1:]))
