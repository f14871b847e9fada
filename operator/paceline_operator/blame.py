"""Finds which of a gang's failing workers failed first, and what that failure points at."""

import re
from collections.abc import Sequence

from paceline_operator import reasons
from paceline_operator.pod import Exit, Pod

_LAST_LINES = 20
# What a healthy rank says when another has died.
_ECHO = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|DistNetworkError|ncclRemoteError"
    r"|remote process exited|Read error \["
)


def first_failure(failed: Sequence[tuple[Pod, Exit]]) -> tuple[str, str]:
    return _failure(*min(failed, key=_order))


def _order(failure: tuple[Pod, Exit]) -> tuple[bool, float, int]:
    """A slow culprit can take longer to exit than the ranks that it brought down."""
    pod, end = failure
    echo = end.summary.lost_peer if end.summary else bool(_ECHO.search(end.message))
    return echo, end.time, pod.index


def _failure(pod: Pod, end: Exit) -> tuple[str, str]:
    who = f"init container {end.container} of {pod.title}" if end.container else pod.title
    how = "" if end.reason == "Error" else f" ({end.reason})"
    message = f"{who} exited with code {end.code}{how}"
    if lines := end.message.strip().splitlines()[-_LAST_LINES:]:
        message += ":\n" + "\n".join(lines)
    memory = end.reason == "OOMKilled" or (end.summary is not None and end.summary.out_of_memory)
    return reasons.OUT_OF_MEMORY if memory else reasons.WORKER_FAILED, message
