"""A worker's pod is deleted and replaced on the lab, with a restart or in place."""

import time
from functools import partial

from bench.harness import interleave
from lab import cluster
from lab.faults import endure
from lab.trial import Trial
from lab.user import new_user


def seconds_lost(rounds: int) -> dict[bool, list[float]]:
    """By whether the job regroups."""
    with cluster.running() as lab:
        ways = {in_place: partial(_leave_and_join, lab, in_place) for in_place in (False, True)}
        return interleave(ways, rounds=rounds, warmup=0)


def _leave_and_join(lab: cluster.Lab, in_place: bool) -> float:
    """With restarts, the gang waits for the new pod, so one restart serves for both changes."""
    with new_user(lab) as user:
        trial = Trial(user, in_place=in_place)
        trial.settle()
        trial.next_step(time.time() + 5, 0)
        began = time.time()
        endure(trial, "pod_deleted")
        return trial.seconds_lost(began)
