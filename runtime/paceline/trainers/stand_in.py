"""Changing how one object of another library behaves, and nothing else about it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def twin(original: T, subclass: type[T]) -> T:
    """An object of another class, with the very same attributes."""
    other = object.__new__(subclass)
    other.__dict__ = vars(original)
    return other


def iterating_as(loader: T, iterate: Callable[[], Iterator[Any]]) -> T:
    members = {"__iter__": lambda _: iterate(), "__module__": type(loader).__module__}
    return twin(loader, type(type(loader).__name__, (type(loader),), members))


@contextlib.contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """Inside, this one object has these attributes or methods."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)
