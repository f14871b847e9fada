"""The order of a sweep's jobs, by the loss or a metric in their own records."""

from collections.abc import Sequence
from dataclasses import dataclass

from paceline_cli.errors import CliError
from paceline_core.pods import Json

LOSS = "loss"


def results_of(job: Json) -> dict[str, float]:
    """Of the last attempt that trained. One that diverged has no loss, whatever came before."""
    history = job.get("status", {}).get("history", ())
    last: Json = next((each for each in reversed(history) if each.keys() & {"step", "metrics"}), {})
    return {**last.get("metrics", {}), **({LOSS: last[LOSS]} if LOSS in last else {})}


@dataclass(frozen=True)
class Ranking:
    metric: str = LOSS
    highest_first: bool = False

    @classmethod
    def of(cls, lowest: str | None, highest: str | None) -> "Ranking":
        if lowest and highest:
            raise CliError("rank by the lowest or by the highest, not by both")
        return cls(highest or lowest or LOSS, bool(highest))

    def value(self, job: Json) -> float | None:
        return results_of(job).get(self.metric)

    def text(self, job: Json) -> str:
        return "-" if (value := self.value(job)) is None else f"{value:.6g}"

    def best_first(self, jobs: Sequence[Json]) -> list[Json]:
        """Those without a value come last, in the order that they had."""
        known = {name for job in jobs for name in results_of(job)}
        under_way = any("completionTime" not in job.get("status", {}) for job in jobs)
        if self.metric not in (LOSS, *known) and not under_way:
            raise CliError(
                f"no job reported {self.metric!r}; they have: {', '.join(sorted(known)) or 'none'}"
            )
        sign = -1 if self.highest_first else 1
        return sorted(jobs, key=lambda j: (self.value(j) is None, sign * (self.value(j) or 0)))


BY_LOSS = Ranking()
