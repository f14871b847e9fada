"""The process's one progress record, and `report`, through which any script adds to it."""

import functools
import operator
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from paceline.common import shutdown
from paceline.common.log import logger
from paceline.hardware import devices
from paceline.reporting import metrics, verdict
from paceline.reporting.progress import Progress
from paceline.reporting.summary import SummaryFile, summarise
from paceline.startup import world
from paceline_core.contract import env, worker
from paceline_core.contract.worker import Outcome

_progress: Progress | None = None
_place: world.World | None = None
_summary = SummaryFile(Path(_path)) if (_path := os.environ.get(env.TERMINATION_LOG)) else None


def report(
    *,
    step: int | None = None,
    total_steps: int | None = None,
    loss: float | torch.Tensor | None = None,
    metrics: Mapping[str, float | torch.Tensor] | None = None,
    saved_step: int | None = None,
    resumed_step: int | None = None,
    gradient_bytes: int | None = None,
) -> None:
    """Tell the cluster how training is going. Pass whatever is known, as often as every step.

    It needs neither `init` nor `prepare`, and never waits for another rank. It waits for the GPU
    only to read a tensor in `metrics`. A prepared loader reports all but those and the loss itself.
    """
    progress = current()
    if step is not None:
        progress.reach(_count("step", step))
    if total_steps is not None:
        progress.total_steps = _count("total_steps", total_steps)
    if loss is not None:
        progress.own_loss.put(loss)
    if metrics:
        progress.metrics = _with_metrics(progress.metrics, metrics)
    if saved_step is not None:
        progress.saved_step, progress.saves_last = _count("saved_step", saved_step), True
    if resumed_step is not None:
        progress.resumed_step = _count("resumed_step", resumed_step)
    if gradient_bytes is not None:
        progress.gradient_bytes = _count("gradient_bytes", gradient_bytes)


def current() -> Progress:
    """The record. The first call starts the metrics server and arranges for the summary."""
    global _progress
    if _progress is None:
        port = _port()
        _progress = _locate()
        if port and _progress.local_rank == 0:
            metrics.serve(_progress, port)
        shutdown.at_exit(functools.partial(verdict.sum_up, _progress))
        if _summary:
            shutdown.at_exit(functools.partial(_summary.write_at_exit, _progress))
    return _progress


def joined(place: world.World) -> None:
    """This process has joined a job. What a script reported before that stands."""
    global _place
    _place = place


def stop() -> None:
    """The session is over. The server and the summary belong to the process, and go on."""
    global _place
    _place = None
    if _progress:
        vars(_progress).update(vars(_locate()))


def fail(error: Exception) -> None:
    """For an error that cannot be raised. The job then fails by its summary, whatever its code."""
    logger.error("this run has failed: %s", error)
    current().has_failed = True
    mark_failed(error)


def mark_interrupted() -> None:
    """Say so now: once one process of a pod exits, its launcher may kill the others."""
    progress = current()
    progress.interrupted = True
    if _summary:
        _summary.write(summarise(progress, Outcome.INTERRUPTED))


def mark_left() -> None:
    """The same, for one without which the others go on."""
    progress = current()
    progress.has_left = True
    if _summary:
        _summary.write(summarise(progress, Outcome.LEFT))


def mark_failed(error: BaseException) -> None:
    """For a process that has lost a peer and saved what it could."""
    if _summary:
        _summary.write(summarise(current(), Outcome.FAILED, error))


def withdraw_failure() -> None:
    """After `mark_failed`, if the others go on with this process."""
    if _summary:
        _summary.withdraw(current().rank)


def leaves_summary() -> bool:
    return _summary is not None


def note_hang() -> None:
    """Keep the summary up to date with the rank that this one waits for."""
    if _summary:
        _summary.suspect(current())


@shutdown.at_exit
def _report_failed_start() -> None:
    """A launcher's own traceback would push the cause out of the end of the log."""
    error = shutdown.crash()
    if _summary and _progress is None and isinstance(error, world.JoinError):
        _summary.write(replace(summarise(_locate(), Outcome.FAILED), error=str(error)))


def _locate() -> Progress:
    """Find this process's place without joining the job: another library may do that later."""
    if place := _place:
        rank, size, local_rank, device = place.rank, place.size, place.local_rank, place.device
    else:
        grouped = dist.is_initialized()
        rank = dist.get_rank() if grouped else int(os.environ.get("RANK") or 0)
        size = dist.get_world_size() if grouped else int(os.environ.get("WORLD_SIZE") or 1)
        local_rank = int(os.environ.get("LOCAL_RANK") or 0)
        device = devices.gpu_in_use() or torch.device("cpu")
    names, seats = {rank: devices.of(device).name}, () if os.environ.get(env.JOINS_AS) else None
    return Progress(rank=rank, world_size=size, local_rank=local_rank, devices=names, seats=seats)


def _port() -> int | None:
    text = os.environ.get(env.METRICS_PORT, "").strip()
    if text and not (text.isdecimal() and 0 < int(text) < 65536):
        raise ValueError(f"{env.METRICS_PORT} must be a port from 1 to 65535, not {text!r}")
    return int(text) if text else None


def _with_metrics(
    known: Mapping[str, float], new: Mapping[str, float | torch.Tensor]
) -> dict[str, float]:
    """One that cannot be kept costs a warning, since it may come at the end of hours of work."""
    found = dict(known)
    for name, value in new.items():
        if not worker.is_metric_name(name):
            _leave_out(name, f"a name is 1 to {worker.MAX_METRIC_NAME} printable ASCII characters")
        elif name not in found and len(found) >= worker.MAX_METRICS:
            _leave_out(name, f"a job keeps at most {worker.MAX_METRICS}")
        else:
            try:
                found[name] = float(value.item() if isinstance(value, torch.Tensor) else value)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                _leave_out(name, "it is not one number")
    return found


@functools.lru_cache(maxsize=256)
def _leave_out(name: object, why: str) -> None:
    logger.warning("the metric %r is not reported: %s", name, why)


def _count(name: str, value: int) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if count < 0:
        raise ValueError(f"{name} must not be negative, but is {count}")
    return count
