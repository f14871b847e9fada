"""What a worker tells the rest of the system: its metrics, and the summary that it leaves.

Prometheus adds `namespace`, `pod`, `node` and `training_job` to every series. A value that the
script never made known has no series, so a reader must treat each one as optional.
"""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

RANK_LABEL = "rank"
DEVICE_LABEL = "device"
PHASE_LABEL = "phase"
TABLE_LABEL = "table"
PATH_LABEL = "path"
STAGE_LABEL = "stage"
NAME_LABEL = "name"


class Phase(StrEnum):
    """Where a rank's time goes. They add up to its time in the training loop."""

    COMPUTE = "compute"
    COMMUNICATION = "communication"
    """The part of the gradient exchange that the backward pass did not hide."""
    WAITING = "waiting"
    """Idle until the last rank has its gradients."""
    LOADING = "loading"
    """Waiting for the loader's next batch."""


# One series for each rank, labelled `rank`, served by that rank's pod. A process keeps its number
# while others come and go. One that is to join serves nothing until it has.

INFO = "paceline_worker_info"
"""Always 1. The label `device` is `cpu`, or the GPU's model as its driver names it."""

SPEED = "paceline_worker_samples_per_second"
"""Gauge. Samples for each second of compute and loading lately, without waits for other ranks."""

SHARE = "paceline_worker_batch_share_ratio"
"""Gauge. The rank's part of the global batch, from 0 to 1."""

PADDING_SAVED = "paceline_worker_padding_saved_ratio"
"""Gauge. The part of the stock run's tokens that were padding, and that were not computed."""

SAMPLES = "paceline_worker_samples_total"
"""Counter. Samples that the rank has trained on in this attempt."""

TIME = "paceline_worker_time_seconds_total"
"""Counter, with the label `phase`."""

# One series for each rank and embedding table, labelled `rank` and `table`.

TABLE_ROWS = "paceline_embedding_rows"
"""Gauge. Rows that the rank owns."""

TABLE_HITS = "paceline_embedding_cache_hits_total"
"""Counter. Distinct rows of a training batch that were in the rank's cache."""

TABLE_MISSES = "paceline_embedding_cache_misses_total"
"""Counter. Those that were not, new rows included."""

TABLE_HIT_RATIO = "paceline_embedding_cache_hit_ratio"
"""Gauge. Hits over hits and misses, in this attempt."""

TABLE_MOVED = "paceline_embedding_moved_bytes_total"
"""Counter. The label `path` is `to_cache`, `to_host` or `network`."""

TABLE_STALLS = "paceline_embedding_stall_seconds_total"
"""Counter. Time that training waited. The label `stage` is `loading` or `cache`."""

# One series for the job, served by the pod of the lowest rank.

STEP = "paceline_job_step"
"""Gauge. Steps done, those before a resume included."""

TOTAL_STEPS = "paceline_job_planned_steps"
"""Gauge. The step at which training ends."""

LOSS = "paceline_job_loss"
"""Gauge. The last loss that the script reported."""

METRIC = "paceline_job_metric"
"""Gauge, with the label `name`. The last value that rank 0 reported under that name."""

MAX_METRICS, MAX_METRIC_NAME = 16, 40

STEP_SECONDS = "paceline_job_step_duration_seconds"
"""Gauge. The median wall time of recent steps."""

LAST_STEP_TIME = "paceline_job_last_step_timestamp_seconds"
"""Gauge. When the last step ended, in Unix time."""

GLOBAL_BATCH = "paceline_job_global_batch_samples"
"""Gauge. Samples a step, over all ranks."""

GRADIENT_BYTES = "paceline_job_gradient_bytes"
"""Gauge. The size of the gradients that a step sums across ranks."""

GATHERED_BYTES = "paceline_job_gathered_bytes"
"""Gauge. All that a sharded job's step gathers, beside scattering its gradients once."""

SHARDED_BYTES = "paceline_job_sharded_bytes"
"""Gauge. The state that is divided between the ranks, so that fewer ranks each hold more."""

UNIT_BYTES = "paceline_job_unit_bytes"
"""Gauge. The working room that each rank needs beside its part of the state and its activations.

Only a job whose state is divided by each rank's memory has it. Without it, the parts are equal.
"""

BALANCED = "paceline_job_balanced"
"""Gauge. 1 if shares follow speed, 0 if every rank takes the same."""

ALLREDUCE = "paceline_job_allreduce_info"
"""Always 1. The labels `algorithm`, `segment_bytes`, `depth` and `bucket_bytes` are the tuner's."""

SAVED_STEP = "paceline_job_saved_step"
"""Gauge. The step of the newest complete checkpoint."""

RESUMABLE = "paceline_job_resumable"
"""Gauge. 1 if the runtime saves in the job's checkpoint folder, and would resume from there."""

RESUMED_STEP = "paceline_job_resumed_step"
"""Gauge. The step of the checkpoint from which this attempt started."""

REGROUPS = "paceline_job_regroups"
"""Gauge. 1 while single workers can leave and join, and the others train on."""

REGROUP_SECONDS = "paceline_job_regroup_duration_seconds"
"""Gauge. For how long training stood still when workers last came or went."""

SUMMARY_VERSION = 1
"""Stored under the key `paceline`. Later versions may add keys, and never change one's meaning."""

SUMMARY_MAX_BYTES = 2048
"""Kubernetes keeps 4 KiB of a message, and less in a pod of more than three containers."""

INTERRUPTED_EXIT_CODE = 143
"""A process's exit code after it stopped on SIGTERM. torchrun hides it: read the summary."""


class Outcome(StrEnum):
    FINISHED = "finished"
    """The process came to its end with no exception. It does not know its own exit code."""
    INTERRUPTED = "interrupted"
    """Some rank got SIGTERM and all stopped. The work is safe if `saved_step` equals `step`."""
    LEFT = "left"
    """It has left the others, who train on. Or it was to join, and found nobody to take it in."""
    FAILED = "failed"
    UNKNOWN = "unknown"
    """Never written. It stands for an outcome that a later release added."""


@dataclass(frozen=True)
class RankSummary:
    rank: int
    share: float
    samples_per_second: float


@dataclass(frozen=True, kw_only=True)
class Summary:
    """How one pod's processes ended. Most fields hold the last value of the metric named alike.

    A worker has failed if its exit code says so, or if its summary is `failed` with an error.
    """

    outcome: Outcome
    rank: int = 0
    """The writer. In a pod of several processes, the first to fail."""
    world_size: int = 1
    error: str | None = None
    """For `failed`: the end of the traceback, with the exception's type and text last."""
    out_of_memory: bool = False
    """The failure was the device running out of memory, or a model refused for its size."""
    lost_peer: bool = False
    """The failure was a broken connection to another rank, so its cause lies with that rank."""
    hung_rank: int | None = None
    """The rank that did not arrive where the others waited. It may be the writer itself."""
    hung_stack: str | None = None
    """That rank's stack, with the innermost frame last."""
    device: str | None = None
    step: int | None = None
    total_steps: int | None = None
    saved_step: int | None = None
    resumed_step: int | None = None
    loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    step_seconds: float | None = None
    global_batch: int | None = None
    gradient_bytes: int | None = None
    gathered_bytes: int | None = None
    sharded_bytes: int | None = None
    unit_bytes: int | None = None
    balanced: bool = False
    ranks: tuple[RankSummary, ...] = ()
    """Every rank, or in a large job as many as fit, from the writer onwards."""

    @property
    def is_unexplained(self) -> bool:
        """Whether it failed, and only its log can say why."""
        return self.outcome == Outcome.FAILED and not (self.error or self.lost_peer)

    def encode(self) -> str:
        """One line of ASCII JSON, never longer than `SUMMARY_MAX_BYTES`."""
        ranks = sorted(self.ranks, key=lambda entry: (entry.rank < self.rank, entry.rank))
        summary = replace(self, ranks=tuple(ranks[:128]), device=self.device and self.device[:64])
        stack = _fit(summary.hung_stack, SUMMARY_MAX_BYTES // 2)
        room = SUMMARY_MAX_BYTES // (8 if stack else 2)
        summary = replace(summary, error=_fit(summary.error, room), hung_stack=stack)
        while len(text := _dump(summary)) > SUMMARY_MAX_BYTES and (
            summary.ranks or summary.metrics
        ):
            if summary.metrics and not summary.ranks[1:]:
                summary = replace(summary, metrics=dict([*summary.metrics.items()][:-1]))
            else:
                summary = replace(summary, ranks=summary.ranks[:-1])
        return text


def is_metric_name(name: object) -> bool:
    if not isinstance(name, str):
        return False
    return 0 < len(name) <= MAX_METRIC_NAME and name.isascii() and name.isprintable()


def parse_summary(message: str | None, exit_code: int = 0) -> Summary | None:
    """Read a termination message. None if it is anything else, such as the end of a log.

    Never raises: the text comes from a user's container. Unknown keys are ignored, and a value of
    the wrong type, out of range or not finite counts as absent.
    """
    try:
        data = json.loads(message or "")
    except (ValueError, RecursionError):
        return None
    if not isinstance(data, dict) or not _count(data.get("paceline")):
        return None
    outcome = data.get("outcome")
    if exit_code and outcome == Outcome.FINISHED:
        outcome = Outcome.FAILED
    return Summary(
        outcome=Outcome(outcome) if outcome in tuple(Outcome) else Outcome.UNKNOWN,
        rank=_count(data.get("rank")) or 0,
        world_size=_count(data.get("world_size")) or 1,
        error=_text(data.get("error")),
        out_of_memory=data.get("out_of_memory") is True,
        lost_peer=data.get("lost_peer") is True,
        hung_rank=_count(data.get("hung_rank")),
        hung_stack=_text(data.get("hung_stack")),
        device=_text(data.get("device")),
        step=_count(data.get("step")),
        total_steps=_count(data.get("total_steps")),
        saved_step=_count(data.get("saved_step")),
        resumed_step=_count(data.get("resumed_step")),
        loss=_number(data.get("loss"), low=-math.inf),
        metrics=_metrics(data.get("metrics")),
        step_seconds=_number(data.get("step_seconds")),
        global_batch=_count(data.get("global_batch")),
        gradient_bytes=_count(data.get("gradient_bytes")),
        gathered_bytes=_count(data.get("gathered_bytes")),
        sharded_bytes=_count(data.get("sharded_bytes")),
        unit_bytes=_count(data.get("unit_bytes")),
        balanced=data.get("balanced") is True,
        ranks=_ranks(data.get("ranks")),
    )


def _fit(text: str | None, size: int) -> str | None:
    while text and len(json.dumps(text)) > size:
        text = _shorten(text)
    return text


def _shorten(text: str) -> str:
    """Drop the outermost frame, or once the text is a few lines, its end."""
    lines = text.split("\n")
    if lines[0].startswith((" ", "Traceback")) and len(lines) > 1:
        return "\n".join(lines[1:])
    return text[: len(text) * 3 // 4]


def _dump(summary: Summary) -> str:
    data: dict[str, Any] = {"paceline": SUMMARY_VERSION, **asdict(summary)}
    data["loss"] = _rounded(summary.loss)
    data["metrics"] = {k: float(f"{v:.7g}") for k, v in _metrics(summary.metrics).items()} or None
    data["step_seconds"] = _rounded(summary.step_seconds)
    data["ranks"] = [
        [entry.rank, _rounded(entry.share), _rounded(entry.samples_per_second)]
        for entry in summary.ranks
    ]
    present = {key: value for key, value in data.items() if value is not None}
    return json.dumps(present, separators=(",", ":"))


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and abs(value) < 1e300 else None


def _text(value: object) -> str | None:
    # JSON can spell half a surrogate pair, which no later encoder would accept.
    return value.encode(errors="replace").decode() if isinstance(value, str) else None


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**63 else None


def _number(value: object, *, low: float = 0.0) -> float | None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return float(value) if abs(value) < 1e300 and value >= low else None


def _metrics(value: object) -> dict[str, float]:
    given = value.items() if isinstance(value, dict) else ()
    numbers = ((name, _number(each, low=-math.inf)) for name, each in given if is_metric_name(name))
    return dict([(name, number) for name, number in numbers if number is not None][:MAX_METRICS])


def _ranks(value: object) -> tuple[RankSummary, ...]:
    found = {}
    for entry in value if isinstance(value, list) else ():
        if isinstance(entry, list) and len(entry) >= 3:
            rank, share, speed = _count(entry[0]), _number(entry[1]), _number(entry[2])
            if rank is not None and share is not None and share <= 1 and speed is not None:
                found[rank] = RankSummary(rank, share, speed)
    return tuple(found[rank] for rank in sorted(found))
