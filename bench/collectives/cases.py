"""What is measured: each case is one launch of four ranks."""

from dataclasses import dataclass

from bench.ranks import Node
from lab.mpi import MPICH, OPEN_MPI, Mpi

KIB, MIB = 1 << 10, 1 << 20
STANDARD = 25 * MIB
SWEEP = (4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, STANDARD, 100 * MIB)

SHAPES = {
    "even": [Node(link=1e9)] * 4,
    "slow": [*[Node(link=2e9)] * 3, Node(link=400e6)],
    "paired": [Node(link=1e9, ranks=2)] * 2,
}
LIBRARIES: dict[str, Mpi | None] = {"gloo": None, "openmpi": OPEN_MPI, "mpich": MPICH}


@dataclass(frozen=True)
class Case:
    shape: str
    library: str
    tasks: tuple[str, ...]
    """`training`, or a collective and its size in bytes, as in `broadcast:4096`."""


def _all_reduce(*sizes: int) -> tuple[str, ...]:
    return tuple(f"all_reduce:{size}" for size in sizes)


_OTHERS = (f"broadcast:{STANDARD}", f"reduce_scatter:{STANDARD}")

CASES = {
    "even-gloo": Case("even", "gloo", (*_all_reduce(*SWEEP), *_OTHERS)),
    "slow-gloo": Case("slow", "gloo", _all_reduce(*SWEEP)),
    "even-openmpi": Case("even", "openmpi", (*_all_reduce(*SWEEP), *_OTHERS)),
    "slow-openmpi": Case("slow", "openmpi", _all_reduce(*SWEEP)),
    "even-mpich": Case("even", "mpich", (*_all_reduce(STANDARD), *_OTHERS)),
    "slow-mpich": Case("slow", "mpich", _all_reduce(STANDARD)),
    "paired-gloo": Case("paired", "gloo", _all_reduce(STANDARD)),
    "training": Case("slow", "gloo", ("training",)),
}


def wire_seconds(shape: str, nbytes: int) -> float:
    """The least time in which the links can carry an allreduce, packet headers aside.

    Every rank moves the tensor at least once each way, and four ranks move six tensors in all.
    """
    rates = [node.link / 8 for node in SHAPES[shape] if node.link]
    return max(nbytes / min(rates), 2 * (len(rates) - 1) * nbytes / sum(rates))
