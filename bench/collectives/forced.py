"""An MPI library's own call with each of its algorithms forced, within one launch.

mpi4py lacks MPI's tools interface, through which a running process changes such settings.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial

from mpi4py import MPI

Call = Callable[[], object]

_SEGMENT_BYTES = 32 << 10
"""Small enough to need no handshake."""
# Each library numbers its algorithms from 1, in this order. A dash is one that does not apply.
_OPEN_MPI = {
    "all_reduce": ("allreduce", "linear nonoverlapping doubling ring segmented_ring rabenseifner"),
    "broadcast": ("bcast", "linear chain pipeline split binary binomial knomial scatter ring"),
    "reduce_scatter": ("reduce_scatter_block", "linear doubling halving butterfly"),
}
_MPICH = {
    "all_reduce": ("ALLREDUCE", "nb - doubling multiplying scatter tree recexch ring k_scatter"),
    "broadcast": ("BCAST", "binomial nb - scatter ring pipelined_tree tree"),
    "reduce_scatter": ("REDUCE_SCATTER_BLOCK", "noncommutative doubling pairwise halving nb"),
}
_library = ctypes.CDLL(MPI.__file__)


def algorithms(operation: str, bind: Callable[[MPI.Intracomm], Call]) -> dict[str, Call]:
    """Collective. The call that `bind` makes of a communicator, under each algorithm."""
    found: dict[str, Call] = {}
    for name, settings in _settings(operation):
        with _set(settings):  # Open MPI reads them as it makes a communicator, and MPICH in a call.
            found[name] = partial(_call, bind(MPI.COMM_WORLD.Dup()), settings)
    return found


def _call(call: Call, settings: Mapping[str, int]) -> None:
    with _set(settings):
        call()


def _settings(operation: str) -> Iterator[tuple[str, dict[str, int]]]:
    if MPI.get_vendor()[0] == "MPICH":
        stem, names = _MPICH[operation]
        variable = f"MPIR_CVAR_{stem}_INTRA_ALGORITHM"
        segments = [f"MPIR_CVAR_{stem}_TREE_PIPELINE_CHUNK_SIZE"] if "tree" in names else []
    else:
        stem, names = _OPEN_MPI[operation]
        variable = f"coll_tuned_{stem}_algorithm"
        segments = [f"{variable}_segmentsize"]
    for number, name in enumerate(names.split(), start=1):
        if name != "-":
            yield name, {variable: number, **dict.fromkeys(segments, _SEGMENT_BYTES)}


@contextmanager
def _set(settings: Mapping[str, int]) -> Iterator[None]:
    before = {name: _swap(name, value) for name, value in settings.items()}
    yield
    for name, value in before.items():
        _swap(name, value)


def _swap(name: str, value: int) -> int:
    old = ctypes.c_int()
    _tool("cvar_read", _handle(name), ctypes.byref(old))
    _tool("cvar_write", _handle(name), ctypes.byref(ctypes.c_int(value)))
    return old.value


@cache
def _handle(name: str) -> ctypes.c_void_p:
    index, unused, handle = ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    _tool("init_thread", MPI.Query_thread(), ctypes.byref(unused))
    _tool("cvar_get_index", name.encode(), ctypes.byref(index))
    _tool("cvar_handle_alloc", index, None, ctypes.byref(handle), ctypes.byref(unused))
    return handle


def _tool(function: str, *arguments: object) -> None:
    if code := getattr(_library, f"MPI_T_{function}")(*arguments):
        raise RuntimeError(f"MPI_T_{function}{arguments} failed with {code}")
