from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kubernetes.utils import parse_quantity as official

from paceline_core.quantity import PATTERN, parse_quantity


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("100m", Fraction(1, 10)),
        (".5", Fraction(1, 2)),
        ("5.", 5),
        ("+1.5Gi", 3 << 29),
        ("1E", 10**18),
        ("1E3", 1000),
        ("12e-3", Fraction(12, 1000)),
        ("9007199254740993", 2**53 + 1),
        (0.1, Fraction(1, 10)),
        (2, 2),
    ],
)
def test_every_spelling_is_exact(text, value):
    assert parse_quantity(text) == value


@given(st.from_regex(PATTERN, fullmatch=True))
def test_it_agrees_with_the_official_client(text):
    assert float(parse_quantity(text)) == pytest.approx(float(official(text)))


@pytest.mark.parametrize(
    "text", ["", "10MB", "1K", "1 Gi", "-1", "1e999999999", "nan", "1\n", "\uff11"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(text)
