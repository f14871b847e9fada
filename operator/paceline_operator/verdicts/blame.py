"""Finds which of a gang's failing workers failed first, and what that failure points at."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from paceline_core.api.spec import RunPolicy
from paceline_core.api.status import Verdict
from paceline_core.times import format_time
from paceline_operator.model import reasons
from paceline_operator.model.pod import Exit, Pod

_LAST_LINES = 20
# The longest that a kubelet usually takes to report an exit.
_REPORT_SECONDS = 15
# What a healthy rank says when another has died.
_ECHO = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|DistNetworkError|ncclRemoteError"
    r"|remote process exited|Read error \["
)


class Cause(NamedTuple):
    """Why an attempt ends, and with which worker that began."""

    outcome: Literal["Succeeded", "Failed", "Disrupted"]
    reason: str
    message: str
    pod: Pod | None = None

    def verdict(self, now: float) -> Verdict:
        return Verdict(
            outcome=self.outcome,
            reason=self.reason,
            message=self.message,
            time=format_time(now),
            worker=self.pod.index if self.pod else None,
            node=self.pod.node if self.pod else None,
        )


class Failure(NamedTuple):
    """A worker that exited with an error, and when the operator first saw that."""

    pod: Pod
    end: Exit
    seen: float

    @property
    def is_echo(self) -> bool:
        summary = self.end.summary
        if summary and not summary.is_unexplained:
            return summary.lost_peer
        return bool(_ECHO.search(self.end.message))

    @property
    def time(self) -> float:
        """Its node's clock is the more exact, unless it is plainly wrong."""
        return self.end.time if -1 <= self.seen - self.end.time <= _REPORT_SECONDS else self.seen


def culprits(failures: Sequence[Failure]) -> list[Failure]:
    """Earliest first, without the ranks that they brought down, which may well exit sooner."""
    found = [each for each in failures if not each.is_echo] or failures
    return sorted(found, key=lambda each: (each.time, each.end.time, each.pod.index))


def find_cause(culprits: Sequence[Failure], gang: Sequence[Pod], policy: RunPolicy) -> Cause:
    """`gang` has the pods of all workers, failed or not."""
    # A worker that has waited long names a rank in case it is killed, and gives no error yet.
    summaries = (pod.exit.summary for pod in gang if pod.exit and pod.exit.summary)
    timed_out = any(each.error and each.hung_rank is not None for each in summaries)
    if timed_out and (hang := find_hang(gang)):
        return hang
    for each in culprits:
        if each.end.script_code in (policy.final_exit_codes or ()):
            message = describe(each, ", which is in finalExitCodes")
            return Cause("Failed", reasons.FINAL_EXIT_CODE, message, each.pod)
    first = culprits[0]
    if first.end.script_code in (policy.free_exit_codes or ()):
        message = describe(first, ", which is in freeExitCodes")
        return Cause("Disrupted", reasons.FREE_EXIT_CODE, message, first.pod)
    summary = first.end.summary
    memory = first.end.reason == "OOMKilled" or (summary is not None and summary.out_of_memory)
    reason = reasons.OUT_OF_MEMORY if memory else reasons.WORKER_FAILED
    return Cause("Failed", reason, describe(first), first.pod)


def find_hang(gang: Sequence[Pod]) -> Cause | None:
    """The rank that most summaries name as hung. Any of them may have its stack."""
    summaries = [pod.exit.summary for pod in gang if pod.exit and pod.exit.summary]
    votes = Counter(each.hung_rank for each in summaries if each.hung_rank is not None)
    if not votes:
        return None
    rank = votes.most_common(1)[0][0]
    best = max((s for s in summaries if s.hung_rank == rank), key=lambda s: bool(s.hung_stack))
    workers = max(pod.world_size or 1 for pod in gang)
    index = rank // max(1, best.world_size // workers)
    pod = next((each for each in gang if each.index == index), None)
    where = f"in {pod.title}" if pod else f"in worker {index}"
    message = f"rank {rank}, {where}, did not arrive where the other ranks waited"
    if best.hung_stack:
        message += f". Its stack:\n{best.hung_stack.rstrip()}"
    return Cause("Failed", reasons.WORKER_HUNG, message, pod)


def describe(failure: Failure, remark: str = "") -> str:
    pod, end, _ = failure
    who = f"init container {end.container} of {pod.title}" if end.container else pod.title
    how = "" if end.reason in ("Error", "Completed") else f" ({end.reason})"
    message = f"{who} exited with code {end.script_code}{how}{remark}"
    if lines := end.message.strip().splitlines()[-_LAST_LINES:]:
        message += ":\n" + "\n".join(lines)
    return message
