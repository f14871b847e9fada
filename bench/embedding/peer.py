"""Installs TorchRec in a folder of its own, since its wheels ask for another build of torch."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from bench.harness import OUTPUT
from lab.shell import LabError, tail

PACKAGES = (
    *("torchrec==1.8.0", "fbgemm-gpu-cpu==1.8.0", "tensordict==0.15.7", "torchmetrics==1.9.0"),
    *("cloudpickle==3.1.3", "importlib-metadata==10.2.0", "iopath==0.1.10", "portalocker==4.5.0"),
    *("lightning-utilities==0.15.3", "mypy-extensions==1.2.0", "pyre-extensions==0.0.32"),
    *("pyvers==0.2.3", "tqdm==4.70.2", "typing-inspect==0.9.0", "zipp==4.1.2"),
)


def install() -> Path:
    """The folder to put on the path. Raises LabError if pip fails."""
    folder = OUTPUT / f"torchrec-{hashlib.sha256(repr(PACKAGES).encode()).hexdigest()[:8]}"
    if not folder.exists():
        print(f"Installing TorchRec into {folder}", flush=True)
        draft = folder.with_suffix(".part")
        shutil.rmtree(draft, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", str(draft)]
        done = subprocess.run([*pip, *PACKAGES], capture_output=True, text=True, check=False)
        if done.returncode:
            raise LabError(f"pip could not install TorchRec:\n{tail(done.stderr, 10)}")
        draft.rename(folder)
    return folder
