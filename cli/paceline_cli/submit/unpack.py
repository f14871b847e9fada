"""Runs in each worker's init container, on the image's own Python, which may be an old one."""

import hashlib
import io
import site
import subprocess
import sys
import tarfile
import venv
from pathlib import Path


def read(part: Path, digest: str) -> bytes:
    data = part.read_bytes() if part.exists() else b""
    if not hashlib.sha256(data).hexdigest().startswith(digest):
        sys.exit("the project's ConfigMaps no longer hold what was submitted; submit it again")
    return data


def unpack(folder: str, digests: str) -> None:
    packed = b"".join(read(Path(folder, f"part-{each}"), each) for each in digests.split(","))
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        archive.extraction_filter = lambda member, _: member  # links may lead to volumes
        archive.extractall()


def install(requirements: str, folder: str) -> None:
    """Into an environment on top of the image's, so that pip keeps its torch and needs no root."""
    venv.create(folder, symlinks=True)
    theirs = [site.getusersitepackages(), *site.getsitepackages()]
    lines = (f"import site; site.addsitedir({each!r})\n" for each in theirs)
    (next(Path(folder).glob("lib/*/site-packages")) / "image.pth").write_text("".join(lines))
    pip = [f"{folder}/bin/python", "-m", "pip", "install", "--no-cache-dir"]
    sys.exit(subprocess.call([*pip, "--disable-pip-version-check", "--requirement", requirements]))


if __name__ == "__main__":
    unpack(*sys.argv[1:3])
    if sys.argv[3:]:
        install(*sys.argv[3:])
