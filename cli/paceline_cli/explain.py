"""Why a job waits, why it went where it did, and what limits it now."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from paceline_cli import outputs, queue, readings
from paceline_cli.cluster import Cluster
from paceline_cli.readings import Node
from paceline_cli.workers import has_run, members
from paceline_core import pods
from paceline_core.kube import ApiError
from paceline_core.measurements import RankMeasurement
from paceline_core.pods import Json
from paceline_core.prometheus import PrometheusError

# A part of the time below this is not worth a user's attention.
_NOTABLE = 0.2
# For each condition and status that says something of the present, what it is the answer to.
_DEPARTURES = 5
_TOPICS = {
    ("Failed", "True"): "Failed",
    ("Succeeded", "True"): "Succeeded",
    ("Suspended", "True"): "Suspended",
    ("Restarting", "True"): "Restarting",
    ("Restarting", "False"): "Last restart",
    ("Created", "False"): "No pods",
    ("Scheduled", "False"): "Waiting",
    ("Scheduled", "True"): "Placed on",
    ("Running", "False"): "Not started",
    ("Running", "True"): "Running",
}
_ONLY_IN = {
    "Last restart": ("Running",),
    "No pods": ("Pending",),
    "Waiting": ("Queued", "Starting"),
    "Not started": ("Starting",),
}


@dataclass(frozen=True)
class Finding:
    topic: str
    text: str


async def explain(cluster: Cluster, job: Json) -> list[Finding]:
    found = list(from_status(job))
    if has_run(job) and (where := await outputs.describe(cluster, job)):
        found.append(Finding("Outputs", where))
    state = job.get("status", {}).get("state")
    if state == "Queued":
        found.append(Finding("Expected start", await _expected_start(cluster, job)))
    if state == "Running":
        try:
            ranks, nodes = await readings.ranks(cluster, job), await readings.known_nodes(cluster)
        except PrometheusError as error:
            return [*found, Finding("Limit", f"unknown, since Prometheus cannot be read: {error}")]
        found += from_readings(job, ranks, nodes)
    return found


async def _expected_start(cluster: Cluster, job: Json) -> str:
    try:
        waiting = await queue.of_job(cluster, job)
    except ApiError as error:
        return f"unknown, since the queue cannot be read: {error}"
    if waiting is None:
        return "unknown, since the scheduler has not listed it yet"
    if waiting.place is None:
        return "unknown, since it does not wait for other jobs to end"
    place = f"from place {waiting.place} in the cluster's queue"
    if waiting.expected_start is None:
        return f"unknown, {place}: the jobs in its way report no time left, or it is too far back"
    words = queue.start_in_words(waiting, cluster.kube.clock.now())
    return f"{words}, at {waiting.expected_start}, {place}"


def from_status(job: Json) -> Iterator[Finding]:
    status = job.get("status")
    if not status:
        yield Finding("No pods", "the operator has not seen this job; run `paceline doctor`")
        return
    conditions = {(c["type"], c["status"]): c["message"] for c in status.get("conditions", ())}
    for key, topic in _TOPICS.items():
        if key in conditions and status["state"] in _ONLY_IN.get(topic, [status["state"]]):
            yield Finding(topic, conditions[key])
    for entry in status.get("history", ()):
        if entry["outcome"] != "Succeeded":
            yield Finding(f"Attempt {entry['number']}", _past(entry))
    for entry in status.get("departures", ())[-_DEPARTURES:]:
        yield Finding(f"Worker {entry['worker']}", _departure(entry))


def _departure(entry: Json) -> str:
    back = f", replaced at {entry['rejoinTime']}" if "rejoinTime" in entry else ""
    when = f"at {entry['time']} in attempt {entry['attempt']}"
    return f"{entry['reason']} {when}{back}; {_headline(entry)}"


def _headline(entry: Json) -> str:
    return str(entry["message"]).partition("\n")[0].removesuffix(":")


def _past(entry: Json) -> str:
    where = f" on {', '.join(entry['nodes'])}" if entry.get("nodes") else ""
    text = f"{entry['reason']} at {entry['endTime']}{where}"
    if "stepsLost" in entry:
        text += f", back to step {entry.get('savedStep', 0)} with {entry['stepsLost']} lost"
    return f"{text}; {_headline(entry)}"


def from_readings(
    job: Json, ranks: Sequence[RankMeasurement], nodes: Sequence[Node]
) -> Iterator[Finding]:
    workers = members(job)
    used = [node for node in nodes if any(each.get("node") == node.name for each in workers)]
    yield Finding("Limit", _limit(ranks, used))
    trainer = pods.trainer_of(job["spec"]["template"]["spec"])
    held = pods.gpus_of(trainer) * len(workers)
    if ranks and len(ranks) < held:
        text = f"it holds {held} GPUs and has {len(ranks)} ranks. Start it with torchrun"
        yield Finding("Unused GPUs", text)
    elif not held and any(node.accelerators for node in used):
        yield Finding("Unused GPUs", "its nodes have GPUs, but it asks for none")
    asked = trainer.get("resources", {}).get("limits", ())
    if len(used) > 1 and all(node.rdma for node in used) and not pods.wants_rdma(asked):
        text = "all its nodes have RDMA ports, but it asks for none, so gradients travel over TCP"
        yield Finding("Unused RDMA", text)
    for node in used:
        if held and any(each.health < 1 for each in node.accelerators):
            yield Finding("Slowed GPU", f"heat or a fault lowers a GPU's clock on {node.name}")


def _limit(ranks: Sequence[RankMeasurement], nodes: Sequence[Node]) -> str:
    timed = [rank for rank in ranks if rank.compute is not None]
    if not timed:
        return "unknown: no rank reports its times yet. Only `paceline.prepare` measures them"
    waiting = fmean(rank.waiting or 0 for rank in timed)
    talking = fmean(rank.communication or 0 for rank in timed)
    loading = fmean(rank.loading or 0 for rank in timed)
    # The others' waiting for a starved rank has the same cause.
    starved = max(timed, key=lambda rank: rank.loading or 0)
    if (part := starved.loading or 0) > max(talking, starved.waiting or 0, _NOTABLE):
        return (
            f"the data. Rank {starved.rank} on {starved.node} waits for data {part:.0%} of its "
            "time. Give the DataLoader more num_workers and the job more CPU, or use faster storage"
        )
    if waiting > max(talking, _NOTABLE):
        last = max(timed, key=lambda rank: rank.compute or 0)
        return (
            f"rank {last.rank} on {last.node}. Ranks wait {waiting:.0%} of their time, mostly for "
            "it. Look at that node's load"
        )
    if talking > _NOTABLE:
        narrowest = min(((node.link, node.name) for node in nodes if node.link), default=None)
        link = (
            f" The narrowest link is {narrowest[1]}'s, at {narrowest[0] / 1.25e8:.2g} Gbit/s."
            if narrowest
            else ""
        )
        return (
            f"the gradient exchange, which takes {talking:.0%} of the time.{link} A larger batch, "
            "accumulation or wire_dtype would lower that"
        )
    computing = 1 - waiting - talking - loading
    return f"compute, which takes {computing:.0%} of the time. More devices would help"
