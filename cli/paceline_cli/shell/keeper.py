"""Runs as a shell's trainer, on the image's own Python, and ends the job when nobody uses it."""

import contextlib
import os
import sys
import time
from pathlib import Path

# Jupyter and TensorBoard use less than this part of a core while they have nothing to do.
_BUSY = 0.05
_LOOK_SECONDS = 5
_UNENTERED_SECONDS = 120


def ticks_of_others(proc: Path) -> "dict[str, int]":
    """The processor time of each other process in this container, with its ended children's."""
    own, found = (proc / "self/cgroup").read_text(), {}
    for process in proc.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int(process.name) != os.getpid() and (process / "cgroup").read_text() == own:
                fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
                found[process.name] = sum(map(int, fields[11:15]))
    return found


def last_key(terminals: Path) -> float:
    """A terminal's time of access is that of its last input, as `w` shows it."""
    times = [0.0]
    for terminal in terminals.glob("[0-9]*"):
        with contextlib.suppress(OSError):
            times.append(terminal.stat().st_atime)
    return max(times)


def keep(idle_seconds: float) -> str:
    """Returns why it ends."""
    worked = entered = time.time()
    before: dict[str, int] = {}
    while True:
        time.sleep(_LOOK_SECONDS)
        now, ticks = time.time(), ticks_of_others(Path("/proc"))
        spent = sum(max(0, count - before.get(pid, 0)) for pid, count in ticks.items())
        if spent > _BUSY * _LOOK_SECONDS * os.sysconf("SC_CLK_TCK") or (ticks and not before):
            worked = now
        before, entered = ticks, now if ticks else entered
        if now - entered > _UNENTERED_SECONDS:
            return "nobody was in it"
        if ticks and now - max(worked, last_key(Path("/dev/pts"))) > idle_seconds:
            return "it was idle"


if __name__ == "__main__":
    print("The shell has ended, since " + keep(float(sys.argv[1])) + ".")
