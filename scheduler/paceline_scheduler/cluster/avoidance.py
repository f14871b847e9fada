"""Joins the nodes that a gang's own pods ask to avoid with those under suspicion for everyone."""

from collections.abc import Iterable
from dataclasses import replace

from paceline_core.api.suspects import Suspects
from paceline_scheduler.cluster.objects import GangAnnotations
from paceline_scheduler.model.records import AnyGang


class Avoidance:
    """As things stand at one moment."""

    def __init__(self, stored: Iterable[Suspects], now: float) -> None:
        suspects = {name: why for each in stored for name, why in each.at(now).items()}
        self._now = now
        self._barred = frozenset(name for name, why in suspects.items() if why.evidence == "jobs")
        # Such a node's other devices may be sound. If they are not, jobs will soon say so.
        self._avoided = tuple(sorted(suspects.keys() - self._barred))

    def apply(self, gang: AnyGang, own: GangAnnotations) -> AnyGang:
        barred = [name for name, until in own.barred if self._now < until]
        avoided = [name for name, until in own.avoided if self._now < until]
        avoided += self._avoided if gang.demand.gpus else ()
        if not (barred or avoided or self._barred):
            return gang
        all_barred = self._barred.union(barred) if barred else self._barred
        return replace(gang, barred=all_barred, avoided=tuple(dict.fromkeys(avoided)))
