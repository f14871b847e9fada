"""Installs a peer in a folder of its own, since its wheels may ask for other builds than ours."""

import hashlib
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from bench.harness import OUTPUT
from lab.shell import LabError, tail


def install(name: str, packages: Sequence[str]) -> Path:
    """The folder to put on the path. Raises LabError if pip fails."""
    folder = OUTPUT / f"{name.lower()}-{hashlib.sha256(repr(packages).encode()).hexdigest()[:8]}"
    if not folder.exists():
        print(f"Installing {name} into {folder}", flush=True)
        draft = folder.with_suffix(".part")
        shutil.rmtree(draft, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", str(draft)]
        done = subprocess.run([*pip, *packages], capture_output=True, text=True, check=False)
        if done.returncode:
            raise LabError(f"pip could not install {name}:\n{tail(done.stderr, 10)}")
        draft.rename(folder)
    return folder
