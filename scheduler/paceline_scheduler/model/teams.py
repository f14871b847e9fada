"""A team, as its TeamQuota describes it."""

import re
from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True, slots=True)
class Allotment:
    """So many devices of one model, or of any."""

    count: int
    model: str = ""

    def matches(self, name: str) -> bool:
        """By whole words, so that A10 is not taken for A100."""
        return _words(self.model) <= _words(name)


@dataclass(frozen=True, slots=True)
class Team:
    name: str
    namespaces: tuple[str, ...]
    guaranteed: tuple[Allotment, ...] = ()
    limit: tuple[Allotment, ...] = ()
    weight: float = 1

    @classmethod
    def alone(cls, namespace: str) -> "Team":
        """Of a namespace that no TeamQuota names. No TeamQuota can be called so."""
        return cls(f"namespace/{namespace}", (namespace,))


@lru_cache(maxsize=1024)
def _words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[A-Z0-9]+", name.upper()))
