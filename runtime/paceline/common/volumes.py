"""Whether what is written at a path will be there for the job's next attempt."""

import os
from pathlib import Path

from paceline_core.contract import env

_MOUNTS = Path("/proc/self/mountinfo")
_GO_WITH_THE_POD = "tmpfs", "ramfs", "overlay"


def in_jobs_folder(path: str | os.PathLike[str]) -> bool:
    return _is_in(env.CHECKPOINT_DIR, path)


def _is_in(variable: str, path: str | os.PathLike[str]) -> bool:
    folder = os.environ.get(variable)
    return bool(folder and Path(path).resolve().is_relative_to(Path(folder).resolve()))


def lasts(path: str | os.PathLike[str]) -> bool:
    """For a path that the script chose. Outside a job there is no pod to lose."""
    return outlives_pod(path) or not os.environ.get(env.JOB_UID)


def outlives_pod(path: str | os.PathLike[str]) -> bool:
    """In the job's checkpoint folder, at a URL, or on a volume that is not the pod's own."""
    if in_jobs_folder(path) or "://" in str(path):
        return True
    if _is_in(env.ATTEMPT_DIR, path):
        return False
    lines = _MOUNTS.read_text(errors="replace").splitlines() if _MOUNTS.exists() else []
    mounts = {Path(line.split()[4].replace(r"\040", " ")): line for line in lines}
    place = Path(path).resolve()
    point = next((each for each in (place, *place.parents[:-1]) if each in mounts), None)
    if point is None or "kubernetes.io~empty-dir" in mounts[point]:
        return False
    return mounts[point].partition(" - ")[2].split()[0] not in _GO_WITH_THE_POD
