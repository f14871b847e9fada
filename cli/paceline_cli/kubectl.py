"""kubectl carries what the API streams both ways: a terminal, a forwarded port, a job's files."""

import asyncio
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from paceline_cli.errors import CliError


def command(namespace: str, context: str | None, *words: str) -> list[str]:
    if not (program := shutil.which("kubectl")):
        raise CliError("this needs kubectl, and there is none on PATH")
    return [program, f"--namespace={namespace}", *[f"--context={context}"] * bool(context), *words]


@asynccontextmanager
async def running(argv: list[str], **options: Any) -> AsyncIterator[asyncio.subprocess.Process]:
    """The process does not outlive the block."""
    process = await asyncio.create_subprocess_exec(*argv, **options)
    try:
        yield process
    finally:
        # Signalling one that has just ended would reap it, and asyncio would print a complaint.
        if process.returncode is None and not (process.stdout and process.stdout.at_eof()):
            with suppress(ProcessLookupError):
                process.terminate()
        await process.communicate()
