"""Shares what no guarantee takes between teams: by weight, by speed, and by recent use."""

from collections.abc import Iterable, Mapping

from paceline_scheduler.model.records import RunningGang
from paceline_scheduler.queue.ordering import FairShares
from paceline_scheduler.queue.quotas import Quotas

_HALF_LIFE_SECONDS = 6 * 3600
_FORGOTTEN = 1e-3
# Cores and memory decide only between teams that borrow about the same.
_OTHER_RESOURCES = 1e-3


class TeamShares(FairShares):
    """The speed that each team borrows now and has borrowed lately, over its weight."""

    def __init__(
        self, quotas: Quotas, running: Iterable[RunningGang], recent: Mapping[str, float]
    ) -> None:
        super().__init__(quotas.ledger, running)
        self._quotas, self._recent = quotas, recent

    def owner(self, namespace: str) -> str:
        return self._quotas.team(namespace).name

    def of(self, namespace: str) -> float:
        team = self._quotas.team(namespace)
        speed = self._quotas.borrowed_speed(team) + self._recent.get(team.name, 0)
        return (speed + _OTHER_RESOURCES * super().of(namespace)) / team.weight


def averaged(recent: Mapping[str, float], quotas: Quotas, seconds: float) -> dict[str, float]:
    """Each team's recent borrowing, after it has held what it holds now for so long."""
    borrowed = {team.name: quotas.borrowed_speed(team) for team in quotas.holders()}
    kept = 0.5 ** (seconds / _HALF_LIFE_SECONDS)
    names = (name for name in recent if recent[name] > _FORGOTTEN)
    return {
        name: kept * recent.get(name, 0) + (1 - kept) * borrowed.get(name, 0)
        for name in (*names, *borrowed)
    }
