"""Telling the loss of a peer from a rank's own faults."""

import re

_LOST = re.compile(
    r"gloo.*(by peer|Read error|Timed out|Broken pipe|pair closure|Connection re|Socket closed)"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted",
    re.DOTALL,
)


class PeerLostError(RuntimeError):
    pass


def is_lost_peer(error: BaseException) -> bool:
    named = isinstance(error, RuntimeError) and bool(_LOST.search(str(error)))
    return named or isinstance(error, PeerLostError)
