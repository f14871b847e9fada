"""Changing how one object of another library behaves, and nothing else about it."""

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


class Attributes:
    """Some attributes of an object, as a state of their own."""

    def __init__(self, owner: object, *names: str) -> None:
        self._owner, self._names = owner, [name for name in names if hasattr(owner, name)]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self._owner, name) for name in self._names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self._owner, name, value)
