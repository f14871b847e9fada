"""PyTorch for the demo's pods, in a folder that they mount.

Building the training image and loading it into the nodes would take three times as long.
"""

import os
import shutil

from lab.backend import Backend
from lab.paths import BUILD, ROOT, RUN
from lab.shell import step

SHARED, ON_NODES = RUN / "shared/packages", "/var/lib/shared/packages"
_FOLDER = BUILD / "demo-packages"
# pip's own indexes are asked first, since a mirror may be all that can be reached. Only the modules
# that training imports are compiled: a slow node would take a minute for that.
_INSTALL = """
pip="pip install --quiet --no-cache-dir --no-compile --upgrade --target /out {torch}+cpu numpy"
$pip || $pip --extra-index-url https://download.pytorch.org/whl/cpu
PYTHONPATH=/out python -c "import torch._dynamo, torch.distributed.fsdp"
"""


def install(backend: Backend) -> None:
    lines = (ROOT / "requirements/train.txt").read_text().splitlines()
    (torch,) = (line for line in lines if line.startswith("torch=="))
    if not (stamp := _FOLDER / f"{torch}.done").exists():
        with step("installing PyTorch for the workers"):
            shutil.rmtree(_FOLDER, ignore_errors=True)
            _FOLDER.mkdir(parents=True)
            backend.run_in_base(_INSTALL.format(torch=torch), _FOLDER)
            stamp.touch()


def share() -> None:
    """Show them to the nodes of a running lab."""
    if not SHARED.exists():
        shutil.copytree(_FOLDER, SHARED, copy_function=os.link)
