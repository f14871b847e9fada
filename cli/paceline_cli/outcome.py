"""What a job's own record says of its training: the loss, where the time went, and what was saved.

The status has these for each attempt that has ended, so they outlast Prometheus and the pods.
"""

from collections.abc import Iterator, Mapping

from paceline_cli.explain import Finding
from paceline_cli.views import duration
from paceline_core.api.status import TrainingJobStatus
from paceline_core.times import parse_time


def findings(
    status: TrainingJobStatus, seconds: float, now: float, phases: Mapping[str, float]
) -> Iterator[Finding]:
    """`seconds` is the job's life so far, and `phases` has the seconds of all its ranks."""
    history = status.history or []
    if losses := [each for each in history if each.loss is not None]:
        lines = (f"{e.loss:.4g} at step {e.step}, as attempt {e.number} ended" for e in losses)
        yield Finding("Loss", "\n".join(lines))
    if metrics := next((each.metrics for each in reversed(history) if each.metrics), None):
        yield Finding("Metrics", "\n".join(f"{k}: {v:.6g}" for k, v in metrics.items()))
    yield Finding("Time", _time(status, seconds, now))
    if whole := sum(phases.values()):
        parts = ", ".join(f"{spent / whole:.0%} {phase}" for phase, spent in phases.items())
        yield Finding("Time in steps", f"{parts}, over all ranks")


def saving(step_seconds: float, even_step_seconds: float, steps: int | None) -> Finding:
    gained = even_step_seconds - step_seconds
    if gained < 0.02 * even_step_seconds:
        return Finding("Saved over even shares", "little or nothing: the shares were about even")
    text = (
        f"about {gained / even_step_seconds:.0%}. A step took {step_seconds:.3g} s, and is "
        f"estimated at {even_step_seconds:.3g} s with even shares, from the ranks' last speeds"
    )
    total = f". At that rate it is {duration(gained * steps)} over {steps} steps" if steps else ""
    return Finding("Saved over even shares", text + total)


def _time(status: TrainingJobStatus, seconds: float, now: float) -> str:
    ran, attempt, history = float(status.service_seconds or 0), status.attempt, status.history or []
    if attempt and attempt.release_time and not attempt.verdict:
        ran += max(0, now - parse_time(attempt.release_time))
    text = (
        f"{duration(seconds)} in all: {duration(min(ran, seconds))} on nodes, and "
        f"{duration(seconds - ran)} queued, suspended or between attempts"
    )
    lost = sum(each.steps_lost or 0 for each in history)
    return f"{text}. Restarts lost {lost} step(s)" if lost else text
