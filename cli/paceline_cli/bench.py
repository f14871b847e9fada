"""`paceline bench`: measurements of the user's own cluster."""

import importlib.util
import json
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Column, Table

from paceline_cli.errors import CliError

if TYPE_CHECKING:
    from paceline.collectives.survey import SurveyedCall

app = typer.Typer(no_args_is_help=True)

_FORMAT_VERSION = 1


class Operation(StrEnum):
    all_reduce = "all_reduce"
    broadcast = "broadcast"
    reduce_scatter = "reduce_scatter"


@app.callback()
def bench() -> None:
    """Measure your own cluster."""


@app.command()
def collectives(
    sizes: Annotated[str, typer.Option(help="Sizes of the float32 tensor.")] = (
        "4KiB,256KiB,4MiB,25MiB"
    ),
    operation: Annotated[Operation, typer.Option(help="The collective.")] = Operation.all_reduce,
    rounds: Annotated[int, typer.Option(min=1, help="Samples of each algorithm.")] = 5,
    output: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Rank 0 writes all samples here, as JSON.")
    ] = None,
) -> None:
    """Time every algorithm between the ranks. Run it under torchrun, mpiexec or a TrainingJob."""
    if importlib.util.find_spec("torch") is None:
        raise CliError("this command needs PyTorch: pip install 'paceline[torch]'")
    import paceline
    from paceline.collectives.communicator import shared
    from paceline.collectives.survey import survey

    byte_counts = [_parse_size(text) for text in sizes.split(",")]
    try:
        place = paceline.init()
        comm = shared(place.device.type == "cuda")
    except (RuntimeError, ValueError, TimeoutError) as error:
        raise CliError(error) from None
    if place.size < 2:
        raise CliError(
            "this needs two or more ranks, for example: "
            "torchrun --nproc-per-node 2 --no-python paceline bench collectives"
        )
    console = Console(quiet=place.rank != 0, highlight=False)
    console.width = max(console.width, 110)  # a pod's log has no terminal to ask
    links = comm.tuner.links()
    console.print(
        f"{place.size} ranks over {place.backend} on {comm.transport.device.type}: {links}"
    )
    timings: list[SurveyedCall] = []
    for nbytes in byte_counts:
        found = list(survey(comm, links, operation.value, nbytes, rounds))
        console.print("", _table(found))
        timings += found
    if output and place.rank == 0:
        record = {"version": _FORMAT_VERSION, "backend": place.backend, "links": asdict(links)}
        try:
            output.write_text(json.dumps({**record, "timings": list(map(asdict, timings))}) + "\n")
        except OSError as error:
            raise CliError(f"cannot write {output}: {error.strerror}") from None


def _parse_size(text: str) -> int:
    from paceline.collectives.plan import parse_bytes

    try:
        nbytes = parse_bytes(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--sizes") from None
    if nbytes < 4:
        raise typer.BadParameter(f"{text} holds no float32", param_hint="--sizes")
    return nbytes


def _table(timings: "list[SurveyedCall]") -> Table:
    from paceline.collectives.plan import format_bytes

    figures = (Column(name, justify="right") for name in ("ms", "bus Gbit/s", "vs library"))
    table = Table(
        f"{timings[0].operation} of {format_bytes(timings[0].nbytes)}", *figures, box=None
    )
    library = median(timings[0].samples)
    for timing in timings:
        seconds = median(timing.samples)
        table.add_row(
            f"chosen: {timing.plan}" if timing.tuned else timing.plan,
            f"{seconds * 1e3:.3f}",
            f"{timing.bus_bytes_per_second * 8e-9:.3f}",
            f"{library / seconds:.2f}x",
            style="bold" if timing.tuned else None,
        )
    return table
