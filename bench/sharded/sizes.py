"""The largest model that really trains on ranks whose memory limits differ."""

import bisect
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bench.ranks import Cluster, Node, cluster
from lab import cgroups
from lab.cgroups import Cgroup
from lab.shell import Argv, LabError

LIMITS = [n * (192 << 20) for n in (4, 2, 1)]
"""Above what a rank takes to train a model of no size."""

PROMPT_FREEING = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
"""Left alone, glibc keeps hundreds of MB of freed tensors."""

_WAYS = "ddp", "shard_optimizer", "fsdp", "shard_model", "zero"
_LAYERS = range(5, 84)
_REFUSAL = "the model does not fit"
# As in a container, the rank is in its group from the start, and sees that as the root.
_CONFINE = """
import os, sys
group = f"{sys.argv[1]}/{os.environ['RANK']}"
with open(f"{group}/cgroup.procs", "w") as members:
    members.write(str(os.getpid()))
then = 'mount --bind "$0" /sys/fs/cgroup/memory && exec "$@"'
os.execvp("unshare", ["unshare", "--mount", "sh", "-c", then, group, sys.executable, *sys.argv[2:]])
"""


def largest_models() -> dict[str, int]:
    """In layers, by the way of training."""
    if not cgroups.available():
        raise LabError("this case limits memory, which needs root and cgroup v1")
    with cluster([Node()] * len(LIMITS)) as nodes:
        return {way: _largest(nodes, way) for way in _WAYS}


def trains_within(nodes: Cluster, limits: Sequence[int], arguments: Argv) -> bool:
    """Whether Python runs on ranks with so many bytes each, and is neither killed nor refused."""
    with _groups(nodes) as folders:
        for folder, limit in zip(folders, limits, strict=True):
            (folder / "memory.limit_in_bytes").write_text(str(limit))
            (folder / "memory.swappiness").write_text("0")
        try:
            _run(nodes, folders, arguments)
        except LabError as error:
            kills = (folder / "memory.oom_control" for folder in folders)
            if _REFUSAL not in str(error) and all("oom_kill 0" in f.read_text() for f in kills):
                raise
            return False
    return True


def _largest(nodes: Cluster, way: str) -> int:
    with _groups(nodes) as folders:
        _run(nodes, folders, _stack(way, 0))
        idle = [int((folder / "memory.max_usage_in_bytes").read_text()) for folder in folders]

    def runs_out(layers: int) -> bool:
        return not trains_within(nodes, [*map(operator.add, idle, LIMITS)], _stack(way, layers))

    fitting = bisect.bisect_left(_LAYERS, True, key=runs_out)
    if not 0 < fitting < len(_LAYERS):
        raise LabError(f"the largest model under {way} is not within {_LAYERS} layers")
    return _LAYERS[fitting - 1]


def _stack(way: str, layers: int) -> Argv:
    return ["-m", "bench.sharded.stack", way, str(layers)]


def _run(nodes: Cluster, folders: list[Path], arguments: Argv) -> None:
    rank = ["-c", _CONFINE, str(folders[0].parent), *arguments]
    nodes.run(rank, env=PROMPT_FREEING, timeout=180)


@contextmanager
def _groups(nodes: Cluster) -> Iterator[list[Path]]:
    group = Cgroup.below_current(nodes.name, only=["memory"])
    try:
        yield [
            group.create().child(str(rank)).create().folders[0] for rank in range(len(nodes.nodes))
        ]
    finally:
        group.destroy()
