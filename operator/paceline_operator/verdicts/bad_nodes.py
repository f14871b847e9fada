"""Which failures point at a node, and where a job's next attempts should therefore not go.

A script can print anything. So a node is blamed only while the failure does not follow the job.
"""

import re
from collections import Counter
from collections.abc import Sequence

from paceline_core.api.status import Departure, PastAttempt, TrainingJobStatus
from paceline_core.contract import gang
from paceline_core.times import format_time, parse_time
from paceline_operator.model import departures, history, obstacles, reasons
from paceline_operator.model.pod import Pod
from paceline_operator.verdicts import blame
from paceline_operator.verdicts.blame import Cause, Failure

BLAMING = (reasons.NODE_FAILED, reasons.POD_REJECTED)
_MEMORY_SECONDS = 3600
# A kubelet also refuses a pod for passing reasons, such as a race for its last core.
_BARRED_SECONDS = {reasons.NODE_FAILED: _MEMORY_SECONDS, reasons.POD_REJECTED: 600}
_MOST_BLAMED = 3
# From CUDA, NVML, the kernel's driver, the container toolkit and ROCm. An illegal memory access,
# a failed assertion and a failed launch are left out: those are usually the script's.
_DEVICE_ERROR = re.compile(
    r"uncorrectable (ECC|NVLink) error|ECC_?Uncorrectable|NVLink_?Uncorrectable|ECCNotCorrectable"
    r"|double bit ECC|fallen off the bus|GPU.is.lost|GPU requires reset|GPU reset required"
    r"|Xid\b.{0,40}?\b(48|64|74|79|94|95|119|120)\b|over nvlink or a hardware error"
    r"|is/are busy or unavailable|devices are busy or unavailable|cudaErrorDevicesUnavailable"
    r"|system not yet initialized|CUDA unknown error|CUDA error: unknown error"
    r"|Unable to determine the device handle|Failed to initialize NVML: (Unknown|Driver/library)"
    r"|nvidia-container-cli: (device|detection|initialization) error|HW Exception by GPU",
    re.IGNORECASE,
)


def behind_exit(
    culprits: Sequence[Failure], pods: Sequence[Pod], status: TrainingJobStatus, now: float
) -> Cause | None:
    """A cause that spends no retry, if the workers' failures point at one node."""
    broken = [each for each in culprits if _DEVICE_ERROR.search(each.end.message)]
    first = (broken or culprits)[0]
    node = first.pod.node
    if any(each.pod.node != node for each in broken or culprits) or _follows_job(node, status):
        return None
    if broken:
        remark = " after a device error"
    elif earlier := _crashed_there_before(first, pods, status, now):
        remark = f", as worker {earlier.worker} did on that node in attempt {earlier.number}"
    else:
        return None
    return Cause("Disrupted", reasons.NODE_FAILED, blame.describe(first, remark), first.pod)


def blocks_start(stuck: Pod, pods: Sequence[Pod], status: TrainingJobStatus) -> bool:
    """Its node cannot make a sandbox for it, while another node runs a pod like it."""
    if not stuck.obstacle or stuck.obstacle[0] not in obstacles.NODE_REASONS:
        return False
    elsewhere = any(pod.started and pod.node != stuck.node for pod in pods)
    return elsewhere and not _follows_job(stuck.node, status)


def annotations(status: TrainingJobStatus) -> dict[str, str]:
    """For the next pods: those of a new attempt, or a newcomer."""
    past = [e for e in status.history or () if e.node and history.is_current(e, status)]
    alone = [each for each in departures.since_resumed(status) if each.node]
    blamed: list[PastAttempt | Departure] = [*past, *alone]
    crashes = Counter(entry.node for entry in blamed if entry.outcome == "Failed")
    loop = {entry.number for entry in history.streak(status)}
    latest = status.history[-1].number if status.history else None
    barred: dict[str | None, float] = {}
    avoided: dict[str | None, float] = {}
    for each in reversed(alone):
        left = parse_time(each.time)
        if each.reason in BLAMING:
            barred.setdefault(each.node, left + _BARRED_SECONDS[each.reason])
        crashed = each.outcome == "Failed" and (not each.rejoin_time or crashes[each.node] > 1)
        if crashed or each.reason in BLAMING:
            avoided.setdefault(each.node, left + _MEMORY_SECONDS)
    for entry in reversed(past):
        ended = parse_time(entry.end_time)
        if entry.reason in BLAMING:
            barred.setdefault(entry.node, ended + _BARRED_SECONDS[entry.reason])
        # A single crash is soon forgiven: the node may be the job's best.
        crashed = entry.outcome == "Failed" and (entry.number == latest or crashes[entry.node] > 1)
        looping = entry.number in loop and entry.reason not in (
            reasons.DISRUPTED,
            reasons.NODE_LOST,
        )
        if crashed or looping or entry.reason in BLAMING:
            avoided.setdefault(entry.node, ended + _MEMORY_SECONDS)
    return {
        key: ",".join(f"{node}={format_time(until)}" for node, until in nodes.items())
        for key, nodes in ((gang.BARRED_NODES, barred), (gang.AVOIDED_NODES, avoided))
        if nodes
    }


def _follows_job(node: str | None, status: TrainingJobStatus) -> bool:
    """It has blamed too many nodes in a row, or has run out of others and come back to this one."""
    loop: list[PastAttempt | Departure] = [*history.streak(status), *departures.unreplaced(status)]
    blamed = {entry.node for entry in loop if entry.reason == reasons.NODE_FAILED}
    return len(blamed) > 1 if node in blamed else len(blamed) >= _MOST_BLAMED


def _crashed_there_before(
    failure: Failure, pods: Sequence[Pod], status: TrainingJobStatus, now: float
) -> PastAttempt | None:
    """The job's last crash, if it was on the same node and its worker has since left that."""
    node = failure.pod.node
    past = [e for e in status.history or () if now < parse_time(e.end_time) + _MEMORY_SECONDS]
    # Only once: the fastest node is also the first to reach a bug that every rank has.
    if any(entry.node == node and entry.reason == reasons.NODE_FAILED for entry in past):
        return None
    last = next((entry for entry in reversed(past) if entry.outcome == "Failed"), None)
    if not last or (last.node, last.reason) != (node, reasons.WORKER_FAILED) or failure.is_echo:
        return None
    moved = any(pod.index == last.worker and pod.node not in (node, None) for pod in pods)
    return last if moved else None
