"""Brings home what jobs wrote in their checkpoint folders."""

import asyncio
import shutil
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath

from rich import progress
from rich.console import Console

from paceline_cli import output, workers
from paceline_cli.cluster import Cluster
from paceline_cli.download import transfer
from paceline_cli.download.access import Access
from paceline_cli.download.transfer import OutputFile, Sender
from paceline_cli.errors import CliError
from paceline_core.contract import env

_TRIES = 4
_MAX_NAMED = 10


async def run(
    cluster: Cluster, name: str, folder: Path | None, only: Sequence[str], *, sweep: bool = False
) -> list[OutputFile]:
    """With no folder they are only listed. A sweep's paths start with each job's name."""
    jobs = await cluster.sweep(name) if sweep else [await cluster.job(name)]
    if not all(job["spec"].get("checkpoint") for job in jobs):
        raise CliError(
            f"{name} has no claim, so what it writes goes with its pods. Submit it with "
            f"--checkpoint CLAIM, and have it write to {env.CHECKPOINT_DIR}"
        )
    await workers.check_may(cluster, "exec")
    files, problems = [], []
    async with AsyncExitStack() as stack:
        access = Access(cluster, stack)
        for job in jobs:
            own = PurePosixPath(job["metadata"]["name"] if sweep else "")
            found, left = await copy(partial(access.sender, job), folder and folder / own, only)
            files += [replace(file, path=str(own / file.path)) for file in found]
            problems += [f"{own / path}: {why}" for path, why in left.items()]
    if problems:
        more = f"\nand {len(problems) - _MAX_NAMED} more" * (len(problems) > _MAX_NAMED)
        named = "\n".join(problems[:_MAX_NAMED]) + more
        raise CliError(f"{len(files)} files are in {folder}, but not these:\n{named}")
    if only and not files:
        raise CliError(f"no output of {name} matches {' or '.join(only)}; see --list")
    return files


async def copy(
    connect: Callable[[], Awaitable[Sender]], folder: Path | None, only: Sequence[str]
) -> tuple[list[OutputFile], dict[str, str]]:
    """Also says why the others are not there. It tries again after a break or a change."""
    for tries_left in reversed(range(_TRIES)):
        try:
            start = await connect()
            listed, refused = await transfer.listing(start)
            files = [file for file in listed if _matches(file.path, only)]
            left, changed = await _fetch(start, files, folder) if folder else ({}, [])
        except transfer.BrokenError as error:
            if not tries_left:
                raise CliError(f"{error}\nThe same command goes on where this stopped") from None
            await asyncio.sleep(1)
            continue
        except OSError as error:
            raise CliError(f"cannot write {error.filename or folder}: {error.strerror}") from None
        if not changed:
            break
    for path, why in refused.items():
        if _matches(path, only):
            output.tell(f"warning: {path} is left out: {why}")
    if folder and not only:  # parts of files that have since changed or gone
        shutil.rmtree(folder / transfer.PARTIAL, ignore_errors=True)
    left |= {file.path: "it is still being written" for file in changed}
    return [file for file in files if file.path not in left], left


async def _fetch(
    start: Sender, files: Sequence[OutputFile], folder: Path
) -> tuple[dict[str, str], list[OutputFile]]:
    left = {file.path: why for file in files if (why := transfer.obstacle(folder, file))}
    wanted = [f for f in files if f.path not in left and not transfer.is_there(folder, f)]
    if not wanted:
        return left, []
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task("", total=sum(file.size for file in wanted))
        return left, await transfer.fetch(start, wanted, folder, partial(bar.advance, task))


def _matches(path: str, patterns: Sequence[str]) -> bool:
    """A pattern that matches a folder takes all that is in it."""
    names = [path, *map(str, PurePosixPath(path).parents)]
    wanted = [str(PurePosixPath(pattern)) for pattern in patterns]
    return not wanted or any(n == w or fnmatchcase(n, w) for n in names for w in wanted)
