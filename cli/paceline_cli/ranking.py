"""The order of a sweep's jobs, by the loss in their own records."""

from collections.abc import Iterable

from paceline_core.pods import Json


def loss_of(job: Json) -> float | None:
    """That of the last attempt that trained. One that diverged has none, whatever came before."""
    history = job.get("status", {}).get("history", ())
    last: Json = next((each for each in reversed(history) if "step" in each), {})
    return last.get("loss")


def best_first(jobs: Iterable[Json]) -> list[Json]:
    """Those without a loss come last, in the order that they had."""
    return sorted(jobs, key=lambda job: (loss_of(job) is None, loss_of(job) or 0))
