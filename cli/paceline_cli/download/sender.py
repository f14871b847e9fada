"""Runs in a pod that has the job's claim, on the image's own Python, which may be an old one."""

import contextlib
import glob
import json
import os
import stat
import sys
import time
from pathlib import Path

WHOLE, CHANGED = b"=", b"!"
CHUNK = 1 << 20
ATTEMPT = "-attempt-"


def folders_of(roots: "list[Path]") -> "list[tuple[Path, Path]]":
    """The one whose copy wins comes first. Each has a name for its files that lose.

    The roots are the working folder, if it is kept, and the checkpoint folder. A worker that has
    a claim of its own has a working folder for each attempt.
    """
    attempts = dict(enumerate(roots[:-1]))
    for first in roots[:-1]:
        for later in first.parent.glob(f"{glob.escape(first.name)}{ATTEMPT}[0-9]*"):
            with contextlib.suppress(ValueError):
                attempts[int(later.name.rpartition(ATTEMPT)[2])] = later
    named = [(attempts[n], Path(f"paceline{ATTEMPT}{n}")) for n in sorted(attempts, reverse=True)]
    return [*named, (roots[-1], Path("paceline-checkpoints"))]


def outputs(roots: "list[Path]") -> "dict[str, Path]":
    """The files and links by the paths that the script gave them, without the project's own.

    A folder that cannot be read counts as a file.
    """
    found: dict[str, Path] = {}
    for root, aside in folders_of(roots):
        files = set(found)
        taken = files | {parent.as_posix() for name in files for parent in Path(name).parents}
        for path in written(root):
            name = path.relative_to(root)
            clash = name.as_posix() in taken or any(p.as_posix() in files for p in name.parents)
            found[(aside / name if clash else name).as_posix()] = path
    return found


def written(root: Path) -> "list[Path]":
    sent: dict[str, int] = {}
    for note in root.glob(".paceline-sent-*"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            sent.update(json.loads(note.read_text()))
    paths: list[Path] = []
    unreadable: list[OSError] = []
    for folder, folders, files in os.walk(root, onerror=unreadable.append):
        folders[:] = [name for name in folders if name != "__pycache__"]
        links = [name for name in folders if Path(folder, name).is_symlink()]
        paths += [Path(folder, n) for n in sorted(files + links) if not n.startswith(".paceline-")]
    changed = []
    for path in (*paths, *(Path(error.filename) for error in unreadable)):
        with contextlib.suppress(FileNotFoundError):
            if sent.get(path.relative_to(root).as_posix()) != time_of(path):
                changed.append(path)
    return changed


def time_of(path: Path) -> float:
    try:
        return path.lstat().st_mtime
    except PermissionError:  # in a folder that may be listed but not entered
        return 0


def list_files(roots: "list[Path]") -> None:
    """A line for each: its path, then its size and time, or else why it cannot be sent."""
    inside = {root.resolve() for root, _ in folders_of(roots)}
    for name, path in outputs(roots).items():
        try:
            found = path.stat()
            facts: list[object] = [found.st_size, found.st_mtime_ns]
            if not os.access(path, os.R_OK):
                facts = ["the job's user may not read it"]
            elif not (stat.S_ISREG(found.st_mode) and inside.intersection(path.resolve().parents)):
                facts = ["it is neither a file nor a link to one of the job's"]
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not path.is_symlink():
                continue
            facts = [error.strerror]
        print(json.dumps([name, *facts]))
    print("null")  # a list that was cut short lacks this


def link(paths: "list[Path]") -> None:
    """In the first folder, to the outputs in the others."""
    for name, path in outputs(paths[1:]).items():
        (paths[0] / name).parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (paths[0] / name).symlink_to(path)


def send(roots: "list[Path]") -> None:
    """Exactly the bytes that were asked for, and after each file whether it stayed the same."""
    out, paths = sys.stdout.buffer, outputs(roots)
    for name, offset, size, modified in json.loads(sys.stdin.buffer.readline()):
        left, same = size - offset, False
        try:
            file = paths[name].open("rb")
        except (OSError, KeyError):
            pass
        else:
            with file:
                file.seek(offset)
                while left:
                    data = file.read(min(left, CHUNK))
                    if not data:
                        break
                    out.write(data)
                    left -= len(data)
                now = os.fstat(file.fileno())
                same = not left and (now.st_size, now.st_mtime_ns) == (size, modified)
        while left:
            left -= out.write(bytes(min(left, CHUNK)))
        out.write(WHOLE if same else CHANGED)
    out.flush()
    sys.stdin.buffer.readline()  # some runtimes drop what is still under way when a process ends


def stand_by(seconds: float) -> None:
    """As a pod's first process: end once no other has run for so long."""
    last = time.monotonic()
    while time.monotonic() - last < seconds:
        time.sleep(1)
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if b"\0send\0" in (process / "cmdline").read_bytes():
                    last = time.monotonic()


if __name__ == "__main__":
    if sys.argv[1] == "stand-by":
        stand_by(float(sys.argv[2]))
    else:
        {"list": list_files, "send": send, "link": link}[sys.argv[1]](list(map(Path, sys.argv[2:])))
