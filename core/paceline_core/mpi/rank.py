"""Stands between mpiexec and one rank."""

from __future__ import annotations

import json
import os
import signal
import subprocess
from pathlib import Path

from paceline_core.mpi.pod import FOLDER, ORDERS, STOPPING, TERMINATED, shell_code

# So that a script which knows only torch.distributed runs too.
_AS_TORCH_NAMES_THEM = {
    "RANK": ("OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    "WORLD_SIZE": ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    "LOCAL_RANK": ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
    "LOCAL_WORLD_SIZE": ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
}
# MPICH's UCX takes two pods of one node for one host, and would share memory between them. And a
# container may not let one rank read another's memory. Within a pod it still has its own way.
_MPICH_DEFAULTS = {"UCX_TLS": "^sm", "MPIR_CVAR_CH4_CMA_ENABLE": "0"}


def run() -> int:
    folder = Path(os.environ[FOLDER])
    orders = json.loads((folder / ORDERS).read_text())
    for name, (open_mpi, mpich) in _AS_TORCH_NAMES_THEM.items():
        os.environ[name] = os.environ.get(open_mpi) or os.environ[mpich]
    if "PMI_RANK" in os.environ:
        os.environ.update({**_MPICH_DEFAULTS, **os.environ})
    _print_to_log_of(orders["supervisor"])
    # mpiexec signals the whole process group, and only when it ends a job that failed elsewhere.
    swept: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: swept.append(number))
    code = TERMINATED if (folder / STOPPING).exists() else _run(orders["command"], folder)
    if code and not swept:
        (folder / f"{os.getpid()}.failed").write_text(str(code))
    # While the gang stops, one rank's exit must not make mpiexec kill those that still save.
    return 0 if (folder / STOPPING).exists() else code


def _run(command: list[str], folder: Path) -> int:
    try:
        child = subprocess.Popen(command, close_fds=False)  # MPICH's link to mpiexec is inherited
    except OSError as error:
        os.write(2, f"paceline: cannot run {command[0]!r}: {error.strerror}\n".encode())
        return 127
    record = folder / f"{child.pid}.pid"
    record.touch()
    if (folder / STOPPING).exists():
        child.terminate()
    code = shell_code(child.wait())
    record.rename(record.with_suffix(".ended"))
    return code


def _print_to_log_of(supervisor: int) -> None:
    """Where that cannot be opened, mpiexec carries the output to worker 0's log."""
    for descriptor in (1, 2):
        path = Path(f"/proc/{supervisor}/fd/{descriptor}")
        if os.access(path, os.W_OK) and path.is_fifo():
            os.dup2(os.open(path, os.O_WRONLY), descriptor)
