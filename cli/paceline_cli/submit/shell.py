"""Tells a shell script from a Python one."""

import posixpath
import re
from pathlib import Path

from paceline_cli.errors import CliError

_SHELL = re.compile(r"(ba|da|k|z)?sh")


def interpreter(script: Path) -> list[str]:
    """The shell and its options, or nothing for Python. The image may keep it in another folder
    than this machine does, so it is looked up by name."""
    try:
        with script.open("rb") as stream:
            line = stream.readline(256).decode(errors="replace")
    except OSError as error:
        raise CliError(f"cannot read {script}: {error.strerror}") from None
    words = line[2:].split() if line.startswith("#!") and script.suffix != ".py" else []
    while words and posixpath.basename(words[0]) in ("env", "-S"):
        del words[0]
    if words and _SHELL.fullmatch(name := posixpath.basename(words[0])):
        shell = [name, *words[1:]]
    else:
        shell = ["bash"] if not words and script.suffix in (".sh", ".bash") else []
    if shell and line.endswith("\r\n"):
        raise CliError(f"{script} has Windows line ends, which a shell cannot run; save it with LF")
    return shell
