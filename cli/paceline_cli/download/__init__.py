"""Brings home what jobs wrote in their working folders and their checkpoint folders."""

import asyncio
import shutil
import sys
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import aclosing
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath

from rich import progress
from rich.console import Console

from paceline_cli import output, outputs, workers
from paceline_cli.cluster import Cluster
from paceline_cli.download import transfer
from paceline_cli.download.access import Access
from paceline_cli.download.transfer import OutputFile, Sender
from paceline_cli.errors import CliError
from paceline_core.api.outputs import place_of
from paceline_core.pods import Json

_TRIES = 4
_MAX_NAMED = 10


async def run(
    cluster: Cluster,
    name: str,
    folder: Path | None,
    only: Sequence[str],
    *,
    sweep: bool = False,
    worker: int | None = None,
) -> list[OutputFile]:
    """With no folder they are only listed. A sweep's paths start with each job's name."""
    jobs = await cluster.sweep(name) if sweep else [await cluster.job(name)]
    if not all(map(place_of, jobs)):
        raise CliError(
            f"{name} keeps no outputs, so what it writes goes with its pods. A submitted job keeps "
            "them without --discard-outputs, and any other with spec.outputs"
        )
    await workers.check_may(cluster, "exec")
    files, problems = [], []
    async with aclosing(Access(cluster)) as access:
        for job in jobs:
            own, taken = PurePosixPath(job["metadata"]["name"] if sweep else ""), set[str]()
            for claim in (claims := await _claims(cluster, job, worker)):
                connect = partial(access.sender, job, claim)
                last = claim is claims[-1]
                found, left = await copy(connect, folder and folder / own, only, taken, last=last)
                taken |= {*left, *(file.path for file in found)}
                files += [replace(file, path=str(own / file.path)) for file in found]
                problems += [f"{own / path}: {why}" for path, why in left.items()]
    if problems:
        more = f"\nand {len(problems) - _MAX_NAMED} more" * (len(problems) > _MAX_NAMED)
        named = "\n".join(problems[:_MAX_NAMED]) + more
        raise CliError(f"{len(files)} files are in {folder}, but not these:\n{named}")
    if only and not files:
        raise CliError(f"no output of {name} matches {' or '.join(only)}; see --list")
    return files


async def _claims(cluster: Cluster, job: Json, worker: int | None) -> list[Json]:
    """Those that may hold something. To read one that is not bound would choose its node."""
    workers.check_index(job, worker)
    if "attempt" not in job.get("status", {}) and "path" not in job["spec"].get("checkpoint", {}):
        return []
    claims = await outputs.claims_of(cluster, job)
    if not claims and workers.has_run(job):
        raise CliError(f"the claim that had the outputs of {job['metadata']['name']} is gone")
    wanted = (c for c in claims if worker is None or outputs.worker_of(c) in (None, worker))
    return [claim for claim in wanted if claim["spec"].get("volumeName")]


async def copy(
    connect: Callable[[], Awaitable[Sender]],
    folder: Path | None,
    only: Sequence[str],
    taken: Collection[str] = (),
    *,
    last: bool = True,
) -> tuple[list[OutputFile], dict[str, str]]:
    """Also says why the others are not there. It tries again after a break or a change.

    `taken` has the paths of which an earlier worker's copy wins. If `last`, no worker follows.
    """
    for tries_left in reversed(range(_TRIES)):
        try:
            start = await connect()
            listed, refused = await transfer.listing(start)
            chosen = [file for file in listed if _matches(file.path, only)]
            files = [file for file in chosen if file.path not in taken]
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
    if folder and last and not only:  # parts of files that have since changed or gone
        shutil.rmtree(folder / transfer.PARTIAL, ignore_errors=True)
    if twice := len(chosen) - len(files):
        output.tell(f"an earlier worker wrote {twice} of these files too; --worker picks one's own")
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
