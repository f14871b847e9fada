"""Runs in a pod that has the job's claim, on the image's own Python, which may be an old one."""

import contextlib
import json
import os
import stat
import sys
import time
from pathlib import Path

WHOLE, CHANGED = b"=", b"!"
CHUNK = 1 << 20


def list_files(root: Path) -> None:
    """A line for each: its path, then its size and time, or else why it cannot be sent."""

    def say(path: Path, *facts: object) -> None:
        print(json.dumps([path.relative_to(root).as_posix(), *facts]))

    def unreadable(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            say(Path(error.filename), error.strerror)

    inside = root.resolve()
    for folder, folders, files in os.walk(root, onerror=unreadable):
        links = [name for name in folders if Path(folder, name).is_symlink()]
        for path in (Path(folder, name) for name in sorted(files + links)):
            try:
                found = path.stat()
                if not (stat.S_ISREG(found.st_mode) and inside in path.resolve().parents):
                    say(path, "it is neither a file nor a link to one of the job's")
                elif not os.access(path, os.R_OK):
                    say(path, "the job's user may not read it")
                else:
                    say(path, found.st_size, found.st_mtime_ns)
            except OSError as error:
                unreadable(error)
    print("null")  # a list that was cut short lacks this


def send(root: Path) -> None:
    """Exactly the bytes that were asked for, and after each file whether it stayed the same."""
    out = sys.stdout.buffer
    for name, offset, size, modified in json.loads(sys.stdin.buffer.readline()):
        left, same = size - offset, False
        try:
            file = (root / name).open("rb")
        except OSError:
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
        {"list": list_files, "send": send}[sys.argv[1]](Path(sys.argv[2]))
