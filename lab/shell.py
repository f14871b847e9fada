"""Running programs, waiting for them, and showing progress."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

Argv = Sequence[str | Path]


class LabError(Exception):
    """Something failed, and the message says what."""


def run(
    *argv: str | Path,
    stdin: str | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float = 1800,
) -> str:
    """Return the program's output, or raise with the end of it."""
    words = [str(word) for word in argv]
    try:
        done = subprocess.run(
            words,
            input=stdin or "",
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, **(env or {})},
            timeout=timeout,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LabError(str(error)) from None
    if done.returncode:
        output = tail(done.stdout + done.stderr)
        raise LabError(f"`{shlex.join(words)}` exited with {done.returncode}:\n{output}")
    return done.stdout


def persist(*argv: str | Path, tries: int = 3) -> str:
    """`run`, for what is safe to repeat."""
    for _ in range(tries - 1):
        try:
            return run(*argv)
        except LabError as error:
            print(f"Trying again after: {tail(str(error), 3)}", file=sys.stderr)
    return run(*argv)


def succeeds(*argv: str | Path, timeout: float = 20) -> bool:
    try:
        run(*argv, timeout=timeout)
    except LabError:
        return False
    return True


def spawn(argv: Argv, log: Path) -> subprocess.Popen[bytes]:
    """Start a program that may outlive this one."""
    with log.open("ab") as output:
        return subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )


def wait_until(
    ready: Callable[[], object], what: str, timeout: float = 120, every: float = 0.3
) -> None:
    deadline = time.monotonic() + timeout
    while not ready():
        if time.monotonic() > deadline:
            raise LabError(f"waited {timeout:.0f} s for {what}")
        time.sleep(every)


def tail(text: str, lines: int = 25) -> str:
    return "\n".join(text.splitlines()[-lines:])


@contextmanager
def step(title: str) -> Iterator[None]:
    """Report a stage on whole lines, since stages run side by side."""
    started = time.monotonic()
    sys.stderr.write(f"  … {title}\n")
    yield
    sys.stderr.write(f"  ✓ {title} ({time.monotonic() - started:.0f} s)\n")
