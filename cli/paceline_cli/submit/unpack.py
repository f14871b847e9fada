"""Runs in each worker's init container, on the image's own Python, which may be an old one."""

import base64
import hashlib
import io
import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import uuid
import venv
from contextlib import suppress
from pathlib import Path

ACTIVATOR = "activated"
AS_TEXT = ".base64"
"""Ends the name of a part that came in an annotation."""
SENT = ".paceline-sent-"
"""Starts the name of a file that has the time of each of the project's files, by its path."""
# A pod's spec can replace the image's PATH, but cannot add to it.
_ACTIVATE = """
import os, signal, sys
os.environ["VIRTUAL_ENV"] = sys.prefix
os.environ["PATH"] = os.pathsep.join([os.path.join(sys.prefix, "bin"), *os.get_exec_path()])
signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and so would a shell's pipes
try:
    os.execvp(sys.argv[1], sys.argv[1:])
except OSError as error:
    sys.exit("cannot run %s: %s" % (sys.argv[1], error.strerror))
"""
_PYTHON = re.compile(rb"#!\S*/python[\d.]*\n")


def read(part: Path, digest: str) -> bytes:
    data, text = part.read_bytes() if part.exists() else b"", part.with_suffix(AS_TEXT)
    data = base64.b64decode(text.read_bytes()) if text.exists() else data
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
    code = subprocess.call([*pip, "--disable-pip-version-check", "--requirement", requirements])
    if code:
        sys.exit(code)
    add_program(Path(folder, "bin", ACTIVATOR), _ACTIVATE.encode())
    adopt_programs(Path(folder, "bin"))


def adopt_programs(folder: Path) -> None:
    """The image's own, such as torchrun, name its Python, and so would miss the new packages."""
    for theirs in (Path(site.getuserbase(), "bin"), Path(sysconfig.get_path("scripts"))):
        for program in theirs.glob("*"):
            own = folder / program.name
            with suppress(OSError), program.open("rb") as stream:
                if _PYTHON.fullmatch(stream.readline(256)) and not own.exists():
                    add_program(own, stream.read())


def add_program(file: Path, source: bytes) -> None:
    file.write_bytes(b"#!%s\n%s" % (bytes(file.parent / "python"), source))
    file.chmod(0o755)


def publish(folder: Path, digests: str) -> None:
    """Copy the project to where the outputs are kept, as other workers may be doing.

    Once one copy is whole, the files are the script's, and only those that have gone are put back.
    """
    digest = hashlib.sha256(digests.encode()).hexdigest()
    note, part = folder / f"{SENT}{digest[:20]}", folder / f".paceline-{uuid.uuid4()}"
    # Other code has another time, or Python could take a stale .pyc for it.
    time, sent = 946_684_800 + 2 * int(digest[:6], 16), []
    folder.mkdir(parents=True, exist_ok=True)
    for other in set(folder.glob(f"{SENT}*")) - {note}:
        with suppress(FileNotFoundError):
            other.unlink()
    for parent, folders, files in os.walk("."):
        (folder / parent).mkdir(exist_ok=True)
        for path in (Path(parent, name) for name in files + folders):
            if path.is_symlink() or path.is_file():
                sent.append(path.as_posix())
                if not (note.exists() and os.path.lexists(folder / path)):
                    copy(path, part, time)
                    part.replace(folder / path)
    part.write_text(json.dumps(dict.fromkeys(sent, time)))
    part.replace(note)


def copy(source: Path, target: Path, time: int) -> None:
    shutil.copyfile(source, target, follow_symlinks=False)
    with suppress(OSError):  # some file servers keep neither
        os.utime(target, (time, time), follow_symlinks=False)
        if not target.is_symlink():
            shutil.copymode(source, target)


if __name__ == "__main__":
    unpack(*sys.argv[1:3])
    if sys.argv[3:]:
        install(*sys.argv[3:])
    if os.environ.get("PACELINE_OUTPUTS_DIR"):
        try:
            publish(Path(os.environ["PACELINE_OUTPUTS_DIR"]), sys.argv[2])
        except OSError as error:
            advice = ". If only root may write there, submit with --fs-group GID"
            denied = isinstance(error, PermissionError)
            sys.exit(f"cannot write to the volume for the outputs: {error}{advice * denied}")
