"""Tables for a terminal. Every cell is plain text, whatever a job or a worker calls itself."""

import time
from collections.abc import Mapping, Sequence

from rich.console import Group, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from paceline_cli.columns import Columns
from paceline_cli.ranking import BY_LOSS, Ranking
from paceline_cli.readings import Node
from paceline_core.contract import sweep
from paceline_core.measurements import RankMeasurement
from paceline_core.pods import Json
from paceline_core.times import parse_time
from paceline_scheduler.model.accelerators.record import Accelerator

_BAR = 24


def jobs(found: Sequence[Json], ranking: Ranking = BY_LOSS) -> Columns:
    swept = [job["metadata"].get("annotations", {}).get(sweep.VALUES, "") for job in found]
    headings = "NAMESPACE", "NAME", "STATE", "WORKERS", "PROGRESS", "LEFT", "RESTARTS", "AGE"
    if not any(swept):
        return Columns(headings, map(_job_cells, found))
    pairs = zip(found, swept, strict=True)
    rows = ((*_job_cells(job), ranking.text(job), values) for job, values in pairs)
    return Columns((*headings, ranking.metric.upper(), "VALUES"), rows)


def _job_cells(job: Json) -> tuple[str, ...]:
    metadata, status = job["metadata"], job.get("status", {})
    progress = status.get("progress", {})
    return (
        metadata["namespace"],
        metadata["name"],
        state(status),
        f"{status.get('active', 0)}/{job['spec']['workers']}",
        progress.get("done") or _step(progress) or "-",
        duration(progress.get("secondsLeft") if status.get("state") == "Running" else None),
        str(status.get("attempt", {}).get("number", 0)),
        duration(time.time() - parse_time(metadata["creationTimestamp"])),
    )


def nodes(found: Sequence[Node]) -> RenderableType:
    measured = "CORES", "BUSY", "CORE GFLOP/s", "FREE GiB", "LINK Gbit/s", "RDMA"
    table = Columns(
        ("NODE", *measured, "GPUS", "RATING", "FREE GPUS", "STATE"), map(_node_cells, found)
    )
    notes = [
        Text("{0} is under suspicion until {until}: {message}".format(node.name, **node.suspicion))
        for node in found
        if node.suspicion
    ]
    if idle := [f"{node.idle_gpus} on {node.name}" for node in found if node.idle_gpus]:
        notes.append(Text(f"GPUs that are held, and idle for five minutes: {', '.join(idle)}"))
    return Group(table, *notes)


def _node_cells(node: Node) -> tuple[str, ...]:
    return (
        node.name,
        _number(node.cores),
        _number(node.busy_cores),
        _number(node.core_flops, 1e9),
        _number(node.memory_free, 2**30),
        _number(node.link, 1.25e8),
        _number(node.rdma, 1.25e8),
        _gpus(node),
        _ratings(node),
        _free_gpus(node),
        _node_state(node),
    )


def top(job: Json, ranks: Sequence[RankMeasurement]) -> RenderableType:
    status = job.get("status", {})
    progress, cells = status.get("progress", {}), [state(status)]
    if total := progress.get("totalSteps"):
        cells.append(("━" * (_BAR * min(progress["step"], total) // total)).ljust(_BAR, "┄"))
    cells.append(_step(progress))
    if "secondsLeft" in progress:
        cells.append(f"{duration(progress['secondsLeft'])} left")
    if saved := [rank.padding_saved for rank in ranks if rank.padding_saved]:
        cells.append(f"{_percent(sum(saved) / len(saved))} of tokens saved as padding")
    name = Segment(job["metadata"]["name"], Style(bold=True))
    heading = Segments([name, Segment("  ".join(["", *cells]).rstrip() + "\n")])
    phases = "COMPUTE", "COMMUNICATION", "WAITING", "LOADING DATA"
    headings = "RANK", "NODE", "SHARE", "SAMPLES/S", *phases
    return Group(heading, Columns(headings, map(_rank_cells, ranks)), "") if ranks else heading


def _rank_cells(rank: RankMeasurement) -> tuple[str, ...]:
    parts = map(_percent, (rank.compute, rank.communication, rank.waiting, rank.loading))
    return str(rank.rank), rank.node, _percent(rank.share), _number(rank.speed), *parts


def listing(rows: Sequence[Mapping[str, str]]) -> Columns:
    """Each row has its cells by heading."""
    return Columns([*rows[0]], ([*row.values()] for row in rows))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"


def state(status: Json) -> str:
    ends = (each["reason"] for each in status.get("conditions", ()) if each["type"] == "Failed")
    return "Cancelled" if "Cancelled" in ends else str(status.get("state", "Pending"))


def _gpus(node: Node) -> str:
    lost = [f"{node.gpus_lost} lost"] if node.gpus_lost else []
    return ", ".join([*map(_accelerator, node.accelerators), *lost]) or "-"


def _free_gpus(node: Node) -> str:
    free = node.free_gpus or {}
    cells = (f"{count} {name}" if len(free) > 1 else str(count) for name, count in free.items())
    return ", ".join(cells) or "-"


def _node_state(node: Node) -> str:
    if node.ready is None:
        return "-"
    troubles = {"cordoned": node.cordoned, "not ready": not node.ready}
    return ", ".join(word for word, applies in troubles.items() if applies) or "ready"


def _ratings(node: Node) -> str:
    if node.accelerators:
        return ", ".join(f"{each.rating:.3g} ({each.basis})" for each in node.accelerators)
    flops = node.profiled_cpu_flops
    return f"{_number(flops, 1e9)} GFLOP/s (measured)" if flops else "-"


def _accelerator(gpu: Accelerator) -> str:
    notes = {
        f"shared by {gpu.replicas}": gpu.replicas > 1,
        "throttled": gpu.health < 1,
        "memory errors": gpu.memory_errors,
    }
    text = f"{gpu.count} {gpu.model} {gpu.partition}".rstrip()
    return text + "".join(f" ({note})" for note, applies in notes.items() if applies)


def _step(progress: Json) -> str:
    """The total is known only if the script loops over `loader.epochs`, or reports it."""
    total = f" of {progress['totalSteps']}" if progress.get("totalSteps") else ""
    return f"step {progress['step']}{total}" if "step" in progress else ""


def _number(value: float | None, unit: float = 1) -> str:
    if value is None:
        return "-"
    return f"{value / unit:.0f}" if value / unit >= 100 else f"{value / unit:.2f}"


def _percent(part: float | None) -> str:
    return "-" if part is None else f"{part:.0%}"
