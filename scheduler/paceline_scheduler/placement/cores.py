"""How much processor time the kernel gives a pod beside the other work on its node.

While cores are idle, a pod gets what its threads and its limit allow. Once none is, the kernel
divides them in proportion to the pods' CPU requests, and passes on what a pod does not use.
"""

import heapq
import math
from collections.abc import Iterable
from typing import NamedTuple

from paceline_scheduler.model.records import Footprint
from paceline_scheduler.placement.ledger import Host

# In thousandths of a core, as for a pod that requests none.
_LEAST_WEIGHT = 2


class _Claim(NamedTuple):
    cores: float
    weight: float


def granted(host: Host, pod: Footprint, workers: int) -> float:
    """The cores that so many such pods get together. They must not be booked on the host."""
    own, profile = _claim(pod, workers), host.profile
    if own.cores <= profile.cores - profile.busy_cores - host.threads:
        return own.cores
    rivals = [_claim(each, 1) for each in host.tenants if each.threads]
    if profile.busy_cores:
        rivals.append(_load(host, own))
    return _share(profile.cores, own, rivals)


def _claim(pod: Footprint, count: int) -> _Claim:
    cores = min(max(1, pod.threads), pod.cpu_limit or math.inf)
    return _Claim(count * cores, count * max(_LEAST_WEIGHT, pod.requests.get("cpu", 0)))


def _load(host: Host, own: _Claim) -> _Claim:
    """The agent sees how busy a node is, but not with whom. So the pods that weigh most are taken
    to be at work, or with no other pod there, threads that weigh as much as the gang's."""
    profile = host.profile
    threads = profile.busy_cores / min(1, profile.cores)
    others = (_claim(each, 1).weight for each in host.tenants if not each.threads)
    weight = sum(heapq.nlargest(math.ceil(round(threads, 1)), others))
    return _Claim(profile.busy_cores, weight or threads * own.weight / own.cores)


def _share(cores: float, own: _Claim, rivals: Iterable[_Claim]) -> float:
    """Weighted max-min fairness: first serve those that want less than their part."""
    modest_first = sorted(rivals, key=lambda rival: rival.cores / rival.weight)
    weight = own.weight + sum(rival.weight for rival in modest_first)
    for rival in modest_first:
        if rival.cores > cores * rival.weight / weight:
            break
        cores, weight = cores - rival.cores, weight - rival.weight
    return min(own.cores, cores * own.weight / weight)
