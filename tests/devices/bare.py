"""A Python with only the packages that a GPU machine needs, linked from this one's."""

import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACKAGES = (
    "accelerate",
    "hypothesis",
    "lightning",
    "numpy",
    "prometheus-client",
    "pytest",
    "torch",
    "torch-geometric",
    "transformers",
)
# Only the newest typer asks for it, which transformers needs for its command line alone.
_LEFT_OUT = "pydantic"


def make(folder):
    """Returns the interpreter. Nothing is downloaded or copied."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    site = Path(sysconfig.get_path("purelib", "venv", vars={"base": folder}))
    tops = {
        file.parts[0]: found.locate_file(file.parts[0])
        for found in map(metadata.distribution, _with_dependencies(PACKAGES))
        for file in found.files
    }
    for name in tops.keys() - {"..", "__pycache__"}:
        (site / name).symlink_to(tops[name])
    return Path(folder, "bin", "python")


def _with_dependencies(names):
    seen, waiting = set(), [(name, "") for name in names]
    while waiting:
        name, extra = waiting.pop()
        if (name, extra) in seen or name == _LEFT_OUT:
            continue
        seen.add((name, extra))
        for needed in map(Requirement, metadata.requires(name) or ()):
            if not needed.marker or needed.marker.evaluate({"extra": extra}):
                waiting += [(canonicalize_name(needed.name), e) for e in ("", *needed.extras)]
    return {name for name, _ in seen}
