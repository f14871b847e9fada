"""Several traces as teams on one simulated cluster: sharing it, or each on its own part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from bench.simulate.engine import Cluster, Job
from bench.simulate.gavel import TraceJob
from bench.simulate.planned import Paceline
from paceline_scheduler.model.records import Gang
from paceline_scheduler.model.teams import Team
from paceline_scheduler.queue import forecast, team_shares
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Decision, Start, Wait
from paceline_scheduler.queue.snapshot import Snapshot

# A forecast costs as much as many cycles, so only so many of the waits get one.
_FORECAST_ONE_IN = 10


@dataclass
class Observations:
    """In seconds."""

    guaranteed_waits: list[float] = field(default_factory=list)
    """Of each job that was within its team's guarantee when it was submitted."""
    forecasts: list[tuple[float | None, float]] = field(default_factory=list)
    """What was expected as a wait began, if anything, and how long it lasted."""


class Teams(Paceline):
    """The planner with TeamQuotas, and notes of how long jobs wait."""

    def __init__(self, cluster: Cluster, teams: Sequence[Team]) -> None:
        super().__init__(cluster)
        self.seen = Observations()
        self._teams = teams
        self._recent: dict[str, float] = {}
        self._last: tuple[Cycle, float] | None = None
        self._known: set[str] = set()
        self._guaranteed: set[str] = set()
        self._waits: dict[str, tuple[float, float | None] | None] = {}
        """By job, since when it waits and what was expected then. None if it got no forecast."""
        self._waits_begun = 0

    def run_cycle(self, cluster: Cluster, cycle: Cycle) -> list[Decision]:
        self._note_arrivals(cluster, cycle)
        decisions = cycle.decide()
        self._last = cycle, cluster.now
        for start in (each for each in decisions if isinstance(each, Start)):
            self._note_start(cluster.active[start.gang.name], cluster.now)
        if self._teams:
            self._note_waits(cycle, decisions, cluster.now)
        return decisions

    def snapshot(self, now: float) -> Snapshot:
        if self._last and self._teams:
            cycle, then = self._last
            self._recent = team_shares.averaged(self._recent, cycle.quotas, now - then)
        return replace(super().snapshot(now), teams=self._teams, recently_borrowed=self._recent)

    def _note_arrivals(self, cluster: Cluster, cycle: Cycle) -> None:
        """A job is within the guarantee if that also has room for its team's others that wait."""
        arrived = [self.gangs[name] for name in cluster.active.keys() - self._known]
        self._known.update(gang.name for gang in arrived)
        for gang in arrived:
            idle = (
                job for job in cluster.active.values() if not job.nodes or job.name in self._saving
            )
            wanted = sum(job.trace.gpus for job in idle if job.trace.team == gang.namespace)
            if cycle.quotas.within_guarantee(_of_size(gang, wanted)):
                self._guaranteed.add(gang.name)

    def _note_start(self, job: Job, now: float) -> None:
        if job.name in self._guaranteed:
            self._guaranteed.remove(job.name)
            self.seen.guaranteed_waits.append(now - job.trace.arrival)
        if wait := self._waits.pop(job.name, None):
            self.seen.forecasts.append((wait[1], now - wait[0]))

    def _note_waits(self, cycle: Cycle, decisions: Sequence[Decision], now: float) -> None:
        waits = [each for each in decisions if isinstance(each, Wait)]
        for name in [w.gang.name for w in waits if w.gang.name not in self._waits]:
            self._waits_begun += 1
            self._waits[name] = None
            if self._waits_begun % _FORECAST_ONE_IN == 0:
                starts = forecast.expected_starts(cycle)
                self._waits[name] = now, next((s for other, s in starts if other == name), None)


def _of_size(gang: Gang, size: int) -> Gang:
    return replace(gang, size=size, min_size=size)


def replay(
    jobs: Sequence[TraceJob], gpus: Mapping[str, int], per_node: int, teams: Sequence[Team]
) -> tuple[dict[str, list[float]], Observations]:
    """Each team's completion times, and what was seen of the waits."""
    cluster = Cluster(gpus, per_node)
    policy, times = Teams(cluster, teams), dict[str, list[float]]()
    for job in cluster.replay(sorted(jobs, key=lambda job: job.arrival), policy):
        times.setdefault(job.trace.team, []).append((job.finished or 0) - job.trace.arrival)
    return times, policy.seen
