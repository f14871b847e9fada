"""Evaluates device selectors, which are CEL with Kubernetes' quantities and versions."""

import re
from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any

import celpy
from celpy import celtypes

from paceline_core.quantity import parse_quantity
from paceline_scheduler.model.dra.records import Device, Value

# Users write selectors, and a loop that is cheap in kube-scheduler could take minutes here.
_LOOPS = re.compile(r"\.\s*(all|exists|exists_one|filter|map|reduce)\s*\(")
_LONGEST = 2000
# With these, an expression may read a figure that it does not name.
_INDIRECT = ("+", "size", "\\")

_Figures = tuple[tuple[tuple[str, str], Value], ...]


class NotModelledError(Exception):
    """The expression is beyond what is evaluated here."""


def matches(expression: str, device: Device) -> bool:
    """Devices that agree in all that the expression names share one evaluation."""
    everything = any(sign in expression for sign in _INDIRECT)
    attributes, capacity = (
        tuple(each for each in figures.items() if everything or each[0][1] in expression)
        for figures in (device.attributes, device.capacity)
    )
    if (answer := _evaluate(expression, device.id.driver, attributes, capacity)) is None:
        raise NotModelledError(expression)
    return answer


@lru_cache(maxsize=65536)
def _evaluate(
    expression: str, driver: str, attributes: _Figures, capacity: _Figures
) -> bool | None:
    if len(expression) > _LONGEST or _LOOPS.search(expression):
        return None
    try:
        device = {
            "driver": celtypes.StringType(driver),
            "attributes": _by_domain(attributes),
            "capacity": _by_domain(capacity),
        }
        answer = _program(expression).evaluate({"device": _map(device)})
    except Exception:  # the library lets Python's own errors through, beside its two
        return None
    return bool(answer) if isinstance(answer, celtypes.BoolType | bool) else None


@lru_cache(maxsize=1024)
def _program(expression: str) -> celpy.Runner:
    environment = celpy.Environment()
    return environment.program(environment.compile(expression), _FUNCTIONS)


class _Domains(celtypes.MapType):
    """As in Kubernetes, a domain of which a device says nothing is empty."""

    def __missing__(self, domain: object) -> celtypes.MapType:
        return celtypes.MapType()


class _Version(tuple[int, ...]):
    """Major, minor and patch, and then 0 for a pre-release."""


def _by_domain(figures: Iterable[tuple[tuple[str, str], Value]]) -> _Domains:
    domains: dict[str, dict[str, Any]] = {}
    for (domain, name), (kind, value) in figures:
        domains.setdefault(domain, {})[name] = _TYPES[kind](value)
    return _Domains(_map({domain: _map(named) for domain, named in domains.items()}))


def _map(values: Mapping[str, Any]) -> celtypes.MapType:
    return celtypes.MapType({celtypes.StringType(key): value for key, value in values.items()})


def _quantity(text: str) -> Fraction:
    return parse_quantity(str(text))


def _version(text: str) -> _Version:
    numbers, _, pre_release = text.partition("+")[0].partition("-")
    return _Version((*map(int, numbers.split(".")), not pre_release))


_TYPES: dict[str, Any] = {
    "string": celtypes.StringType,
    "int": celtypes.IntType,
    "bool": celtypes.BoolType,
    "version": _version,
    "quantity": _quantity,
}
_FUNCTIONS: dict[str, Any] = {
    "quantity": _quantity,
    "semver": _version,
    "compareTo": lambda a, b: celtypes.IntType((a > b) - (a < b)),
    "isGreaterThan": lambda a, b: celtypes.BoolType(a > b),
    "isLessThan": lambda a, b: celtypes.BoolType(a < b),
    "major": lambda version: celtypes.IntType(version[0]),
    "minor": lambda version: celtypes.IntType(version[1]),
    "patch": lambda version: celtypes.IntType(version[2]),
    "lowerAscii": lambda text: celtypes.StringType(text.lower()),
    "upperAscii": lambda text: celtypes.StringType(text.upper()),
}
