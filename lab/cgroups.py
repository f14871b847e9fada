"""Version 1 control groups below the one that this process runs in.

A group is also the record of what was started: the kernel lists its processes, so stopping them
cannot hit a stranger that was given a recycled id.
"""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lab.shell import Argv, LabError, wait_until

_ROOT = Path("/sys/fs/cgroup")
# Short, so that a slow node is evenly slow and not fast in bursts.
PERIOD_US = 10_000
_ENTER = (
    'while [ "$1" != -- ]; do echo $$ > "$1/cgroup.procs" || exit; shift; done; shift; exec "$@"'
)


def available() -> bool:
    return os.access(_ROOT / "cpu" / "cpu.cfs_quota_us", os.W_OK)


def hierarchies() -> dict[str, str]:
    """This process's group in each hierarchy, by the controllers that are mounted together."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {controllers: path for _, controllers, path in rows if controllers}


@dataclass(frozen=True)
class Cgroup:
    """One group of the same name in each of some hierarchies."""

    folders: tuple[Path, ...]

    @classmethod
    def below_current(cls, name: str, *, only: Iterable[str] | None = None) -> "Cgroup":
        """Name a group, in the hierarchies of the given controllers or else in all."""
        wanted = set(only or ())
        return cls(
            tuple(
                _ROOT / controllers.removeprefix("name=") / path.lstrip("/") / name
                for controllers, path in hierarchies().items()
                if not wanted or wanted & set(controllers.split(","))
            )
        )

    def child(self, name: str) -> "Cgroup":
        return Cgroup(tuple(folder / name for folder in self.folders))

    def only_cpu(self) -> "Cgroup":
        """The group in the hierarchy that holds quotas. This group must exist."""
        return Cgroup(tuple(f for f in self.folders if (f / "cpu.cfs_quota_us").exists()))

    def create(self) -> "Cgroup":
        for folder in self.folders:
            folder.mkdir(exist_ok=True)
            # A cpuset group admits no process until it has processors and memory.
            for setting in ("cpuset.cpus", "cpuset.mems"):
                if (folder / setting).exists():
                    (folder / setting).write_text((folder.parent / setting).read_text())
        return self

    def exists(self) -> bool:
        return all(folder.exists() for folder in self.folders)

    def command(self, argv: Argv) -> list[str]:
        return ["sh", "-c", _ENTER, "-", *map(str, self.folders), "--", *map(str, argv)]

    def limit_cpu(self, cores: float | None) -> None:
        """None lifts the limit."""
        (folder,) = self.only_cpu().folders
        (folder / "cpu.cfs_period_us").write_text(str(PERIOD_US))
        (folder / "cpu.cfs_quota_us").write_text(str(round(cores * PERIOD_US) if cores else -1))

    def processes(self) -> set[int]:
        found: set[int] = set()
        for group in self._groups():
            with suppress(OSError):
                found.update(map(int, (group / "cgroup.procs").read_text().split()))
        return found

    def find(self, program: str) -> tuple[int, list[str]]:
        """The id and the command line of the group's process that runs this program."""
        for pid in self.processes():
            with suppress(OSError):
                argv = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]
                if argv and Path(argv[0]).name == program:
                    return pid, argv
        raise LabError(f"{program} does not run in {self.folders[0]}")

    def destroy(self) -> None:
        """Kill every process in the group and below it, and remove them all."""
        wait_until(self._try_destroy, f"the processes in {self.folders[0]} to end", timeout=60)

    def _try_destroy(self) -> bool:
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for group in self._groups():
            with suppress(OSError):
                # A frozen process does not die until it thaws.
                if (group / "freezer.state").exists():
                    (group / "freezer.state").write_text("THAWED")
                group.rmdir()
        return not any(folder.exists() for folder in self.folders)

    def _groups(self) -> list[Path]:
        """Children before their parents."""
        return [Path(top) for root in self.folders for top, _, _ in os.walk(root, topdown=False)]
