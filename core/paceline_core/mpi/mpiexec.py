"""How to ask Open MPI and MPICH for the same thing."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial

from paceline_core.mpi import MPIEXEC
from paceline_core.mpi.pod import PROGRAM, LaunchError

_RANK = [sys.executable, str(PROGRAM), "rank"]


def find() -> Callable[[list[str], int], tuple[list[str], dict[str, str]]]:
    """Gives the command and its environment, from the hosts and the ranks on each."""
    program = shutil.which(os.environ.get(MPIEXEC, "")) or shutil.which("mpiexec")
    if program is None:
        raise LaunchError(
            f"launcher: mpi needs `mpiexec` on the PATH, or its path in {MPIEXEC}. Install Open "
            "MPI or MPICH in the image, from its system's packages or with `pip install mpich`"
        )
    about = subprocess.run([program, "--version"], capture_output=True, text=True)
    return partial(_hydra if "HYDRA" in about.stdout else _open_mpi, program)


def _hydra(program: str, hosts: list[str], each: int) -> tuple[list[str], dict[str, str]]:
    argv = [program, "-launcher", "rsh", "-launcher-exec", str(PROGRAM), "-localhost", hosts[0]]
    argv += ["-hosts", _slots(hosts, each), "-n", str(each * len(hosts))]
    # Each rank keeps its own pod's environment, which names its node and its GPUs.
    return [*argv, "-genvnone", *_RANK], dict(os.environ)


def _open_mpi(program: str, hosts: list[str], each: int) -> tuple[list[str], dict[str, str]]:
    argv = [program, "--host", _slots(hosts, each), "-n", str(each * len(hosts))]
    # It sees the node's cores, and not which of them are the pod's.
    argv += ["--allow-run-as-root", "--map-by", "slot", "--bind-to", "none"]
    settings: dict[str, str] = {}
    for prefix in ("PRTE_MCA_plm_ssh", "OMPI_MCA_plm_rsh"):  # version 5, and those before it
        settings |= {f"{prefix}_agent": str(PROGRAM), f"{prefix}_no_tree_spawn": "1"}
    return [*argv, *_RANK], {**os.environ, **settings}


def _slots(hosts: list[str], each: int) -> str:
    return ",".join(f"{host}:{each}" for host in hosts)
