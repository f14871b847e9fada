"""Numbers and times, as the cells of an edge list spell them."""

import math
import re
import unicodedata
from datetime import UTC, datetime
from decimal import Decimal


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


def whole(text: str) -> str | None:
    """A whole number's digits. Data frames write 7 as 7.0, and NumPy as 7.00e+00."""
    if re.fullmatch(r"\d+(\.0+)?", text):
        return unicodedata.normalize("NFKC", text.partition(".")[0])
    if re.fullmatch(r"\d(\.\d+)?[eE]\+\d\d?", text):
        value = Decimal(text)
        # 1.2E+15 has lost digits, and may stand for many ids.
        if value == int(value) and int(value.as_tuple().exponent) <= 0:
            return str(int(value))
    return None
