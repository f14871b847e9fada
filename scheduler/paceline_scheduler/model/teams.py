"""A team, as its TeamQuota describes it."""

from dataclasses import dataclass

from paceline_scheduler.model.accelerators.record import is_named


@dataclass(frozen=True, slots=True)
class Allotment:
    """So many devices of one model, or of any."""

    count: int
    model: str = ""

    def matches(self, name: str) -> bool:
        return is_named(name, self.model)


@dataclass(frozen=True, slots=True)
class Team:
    name: str
    namespaces: tuple[str, ...]
    guaranteed: tuple[Allotment, ...] = ()
    limit: tuple[Allotment, ...] = ()
    weight: float = 1
    exempt_pods: bool = False
    """No other team's guarantee evicts its pods that are in no gang."""

    @classmethod
    def alone(cls, namespace: str) -> "Team":
        """Of a namespace that no TeamQuota names. No TeamQuota can be called so."""
        return cls(f"namespace/{namespace}", (namespace,))
