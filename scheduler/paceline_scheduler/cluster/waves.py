"""Tells a gang's waves apart. A Job with more completions than parallelism makes new pods as the
first succeed, under the same label, and each wave is a gang of its own."""

from collections.abc import Sequence

from paceline_scheduler.cluster.objects import GangPod


def current(workers: Sequence[GangPod]) -> tuple[list[GangPod], int]:
    """The pods of the waves that have not succeeded yet, and how many workers came before them."""
    done = sorted((w for w in workers if w.pod.succeeded), key=lambda w: w.member.planned_at)
    before = 0
    while before < len(done) and 0 < (size := done[before].member.world_size) <= len(done) - before:
        before += size
    if not before:
        return list(workers), 0
    past = {worker.pod.uid for worker in done[:before]}
    return [w for w in workers if w.pod.uid not in past and not _is_spare(w, done[0])], before


def _is_spare(worker: GangPod, first: GangPod) -> bool:
    """It was left out of an elastic gang, and must never start."""
    member = worker.member
    if member.index is not None:
        return member.index < member.annotations.size
    left_out = first.member.world_size < member.annotations.size
    return left_out and member.created_at <= first.member.planned_at
