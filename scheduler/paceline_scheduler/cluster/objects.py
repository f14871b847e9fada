"""Reads the API's pods, nodes and disruption budgets into slim records."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from paceline_core import pods
from paceline_core.contract import device_profiles, gang, kueue
from paceline_core.contract.device_profiles import DeviceProfile
from paceline_core.contract.worker import Summary, parse_summary
from paceline_core.gpu_resources import gpus_in
from paceline_core.pods import Json
from paceline_core.quantity import parse_quantity
from paceline_core.times import parse_time
from paceline_scheduler.model import rules, topology
from paceline_scheduler.model.dra.records import ClaimReference, read_references
from paceline_scheduler.model.records import (
    Booking,
    Demand,
    DeviceRules,
    DisruptionBudget,
    Footprint,
    Node,
)
from paceline_scheduler.model.resources import pod_requests, read_resources

T = TypeVar("T")
_INDEX_LABELS = (gang.INDEX, "batch.kubernetes.io/job-completion-index")
_MAX_AVOIDED = 100
# Tell Cluster Autoscaler and Karpenter not to evict a worker to save a node.
KEEP = {
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
    "karpenter.sh/do-not-disrupt": "true",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class GangAnnotations:
    """What a controller's annotations say of the whole gang."""

    size: int = 1
    min_size: int = 1
    workload: str = ""
    script: str = ""
    balances: bool = False
    time_limit: float | None = None
    gradient_bytes: float | None = None
    state_bytes: float = 0
    step_seconds: float | None = None
    devices: DeviceRules = field(default_factory=DeviceRules)
    queued_at: float | None = None
    service_seconds: float = 0
    steps_left: float | None = None
    barred: tuple[tuple[str, float], ...] = ()
    """Nodes, each with the time until which that holds."""
    avoided: tuple[tuple[str, float], ...] = ()
    in_place: bool = False
    generation: int = 0
    """The pod's own, and above 0 for a newcomer."""
    running_since: float | None = None
    move_to: tuple[tuple[str, float], ...] = ()
    """Also the pod's own: a node and a time, if it was asked to move."""
    mistake: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Membership:
    """What only a gang's pods have."""

    gang: str
    index: int | None
    annotations: GangAnnotations
    demand: Demand
    volume_claims: tuple[str, ...]
    may_preempt: bool
    created_at: float
    gated: bool
    foreign_gate: str | None
    narrowable: bool
    """Its node affinity is ours to set."""
    lacks_affinity: bool
    """It has no required node affinity, so while it is gated any may be added."""
    keep: tuple[str, ...]
    """The keys of `KEEP` that its owner has not set."""
    owning_job: str = ""
    """The UID of the Job that says how large the gang is, if one does."""
    obstacle: str = ""
    """Why its resource claims can be met on no node."""
    planned: str | None = None
    planned_at: float = 0
    world_size: int = 0
    waiting: str = ""
    not_growing: str = ""
    evicted: bool = False
    """It is marked to go with its whole gang."""
    summary: Summary | None = None
    user: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class WatchedPod:
    """A pod that holds room on a node, or belongs to a gang."""

    uid: str
    namespace: str
    name: str
    node: str | None
    footprint: Footprint
    claims: tuple[ClaimReference, ...] = ()
    priority: int = 0
    pinned: bool = False
    """A DaemonSet's or a static pod, which would come straight back if it were evicted."""
    terminating: bool = False
    succeeded: bool = False
    failed: bool = False
    member: Membership | None = None

    @property
    def ended(self) -> bool:
        return self.succeeded or self.failed


class GangPod(NamedTuple):
    """A pod that is known to belong to a gang."""

    pod: WatchedPod
    member: Membership

    @property
    def live(self) -> bool:
        return not (self.pod.ended or self.pod.terminating)

    @property
    def is_newcomer(self) -> bool:
        return self.member.annotations.generation > 0

    @property
    def booking(self) -> Booking:
        return Booking(self.node or "", self.pod.footprint)

    @property
    def node(self) -> str | None:
        """Where it is, or is planned to go."""
        return self.pod.node or (None if self.pod.terminating else self.member.planned)


def read_node(body: Json) -> Node:
    spec, status = body.get("spec", {}), body.get("status", {})
    taints = [
        rules.Taint(taint["key"], taint.get("value", ""), taint["effect"])
        for taint in spec.get("taints", ())
        if taint["effect"] != "PreferNoSchedule"
    ]
    # The node controller adds these taints, but only a moment later.
    if spec.get("unschedulable"):
        taints.append(rules.Taint("node.kubernetes.io/unschedulable", "", "NoSchedule"))
    if any(c["type"] == "Ready" and c["status"] != "True" for c in status.get("conditions", ())):
        taints.append(rules.Taint("node.kubernetes.io/not-ready", "", "NoSchedule"))
    metadata = body["metadata"]
    allocatable = read_resources(status.get("allocatable"))
    return Node(sys.intern(metadata["name"]), allocatable, _labels(metadata), tuple(taints))


def read_device_profiles(body: Json) -> list[DeviceProfile]:
    """Empty for a store that is damaged, or that has only a later release's format."""
    return device_profiles.parse_profiles((body.get("data") or {}).get(device_profiles.KEY))


def read_budget(body: Json) -> DisruptionBudget | None:
    if (selector := body["spec"].get("selector")) is None:
        return None
    allowed = body.get("status", {}).get("disruptionsAllowed", 0)
    return DisruptionBudget(body["metadata"]["namespace"], rules.read_selector(selector), allowed)


def read_pod(body: Json) -> WatchedPod | None:
    """None for a pod that holds nothing and is in no gang."""
    metadata, spec = body["metadata"], body["spec"]
    phase, node = body.get("status", {}).get("phase"), spec.get("nodeName")
    in_gang = is_member(body)
    if not in_gang and (node is None or phase in ("Succeeded", "Failed")):
        return None
    footprint = read_footprint(body, worker=in_gang)
    return WatchedPod(
        uid=metadata["uid"],
        namespace=footprint.namespace,
        name=metadata["name"],
        node=node and sys.intern(node),
        footprint=footprint,
        claims=read_references(body),
        priority=spec.get("priority", 0),
        pinned=any(o["kind"] in ("DaemonSet", "Node") for o in metadata.get("ownerReferences", ())),
        terminating="deletionTimestamp" in metadata,
        succeeded=phase == "Succeeded",
        failed=phase == "Failed",
        member=_member(body, footprint) if in_gang else None,
    )


def is_member(body: Json) -> bool:
    ours = body["spec"].get("schedulerName") == gang.SCHEDULER_NAME
    return ours and gang.GANG in body["metadata"].get("labels", {})


def read_footprint(body: Json, *, worker: bool) -> Footprint:
    metadata, spec = body["metadata"], body["spec"]
    namespace = sys.intern(metadata["namespace"])
    holder = pods.cpu_holder(spec, pods.trainer_in(body)) if worker else None
    return Footprint(
        pod_requests(body),
        namespace,
        _labels(metadata),
        rules.read_anti_affinity(spec, namespace),
        pods.threads_of(holder) if holder else 0,
        topology.read_domain_anti_affinity(spec, namespace),
        pods.cpu_limit_of(holder) if holder else 0,
    )


def read_demand(body: Json, footprint: Footprint, devices: DeviceRules) -> Demand:
    rdma = pods.wants_rdma(footprint.requests)
    gpus = gpus_in(footprint.requests)
    # A pod that asks for several kinds gets them all, and is rated by the one it has most of.
    resource = max(sorted(gpus), key=gpus.__getitem__, default=gang.GPU_RESOURCE)
    narrowed = gang.NARROWED in body["metadata"].get("annotations", {})
    node_rules = rules.read_node_rules(body["spec"], narrowed=narrowed)
    return Demand(
        footprint,
        sum(gpus.values()),
        (node_rules,),
        devices,
        rdma,
        resource,
        topology.read_topology_rules(body["spec"], footprint.namespace, footprint.labels),
        rules.unchecked(body["spec"]),
    )


def read_annotations(notes: Mapping[str, str]) -> GangAnnotations:
    def read(key: str, convert: Callable[[str], T], default: T) -> T:
        try:
            return convert(notes[key]) if key in notes else default
        except ValueError as error:
            raise ValueError(f"the annotation {key} is wrong: {str(error)[:200]}") from None

    try:
        if not (size := read(gang.SIZE, _between(1, gang.MAX_SIZE, int), 0)):
            raise ValueError(f"the pods lack the annotation {gang.SIZE}")
        return GangAnnotations(
            size=size,
            min_size=read(gang.MIN_SIZE, _between(1, size, int), size),
            workload=notes.get(gang.WORKLOAD, "")[:63],
            script=notes.get(gang.SCRIPT, "")[:63],
            balances=read(gang.BALANCES, _truth, False),
            time_limit=read(gang.TIME_LIMIT, _between(1, 1e10, float), None),
            gradient_bytes=read(gang.GRADIENT_SIZE, _bytes, None),
            state_bytes=read(gang.STATE_SIZE, _bytes, 0.0),
            step_seconds=read(gang.STEP_SECONDS, _between(1e-9, 86400, float), None),
            devices=DeviceRules(
                read(gang.MIN_DEVICE_MEMORY, _bytes, 0.0),
                read(gang.MIN_COMPUTE_CAPABILITY, _between(0, 100, float), 0),
                read(gang.MIX_DEVICES, _mix, "auto"),
                notes.get(gang.DEVICE_MODEL, "")[:100],
                notes.get(gang.PREFER_DEVICES) == "slowest",
            ),
            queued_at=read(gang.QUEUED_AT, parse_time, None),
            service_seconds=read(gang.SERVICE_SECONDS, _between(0, 1e10, float), 0),
            steps_left=read(gang.STEPS_LEFT, _between(0, 2**63, float), None),
            barred=read(gang.BARRED_NODES, _nodes_until, ()),
            avoided=read(gang.AVOIDED_NODES, _nodes_until, ()),
            in_place=read(gang.IN_PLACE, _truth, False),
            generation=read(gang.GENERATION, _between(1, 2**31, int), 0),
            running_since=read(gang.RUNNING_SINCE, parse_time, None),
            move_to=read(gang.MOVE_TO, _nodes_until, ()),
        )
    except ValueError as error:
        return GangAnnotations(mistake=str(error))


def _member(body: Json, footprint: Footprint) -> Membership:
    metadata, spec = body["metadata"], body["spec"]
    labels, notes = footprint.labels, metadata.get("annotations", {})
    gates = [gate["name"] for gate in spec.get("schedulingGates", ())]
    index = next((labels[key] for key in _INDEX_LABELS if labels.get(key, "").isdecimal()), None)
    job = _owning_job(metadata) if notes.get(gang.SIZE) == gang.SIZE_OF_JOB else None
    annotations = read_annotations(notes | {gang.SIZE: str(gang.MAX_SIZE)} if job else notes)
    if job:  # until the Job has been read
        annotations = replace(annotations, size=1, min_size=1)
    if kueue.MANAGED in labels:  # Kueue evicts a group whose pods do not all become ready
        annotations = replace(annotations, min_size=annotations.size)
    return Membership(
        gang=f"{job['name']}-{job['uid'][:6]}" if job else labels[gang.GANG],
        owning_job=job["uid"] if job else "",
        index=None if index is None else int(index),
        annotations=annotations,
        demand=read_demand(body, footprint, annotations.devices),
        volume_claims=_volume_claims(body),
        may_preempt=spec.get("preemptionPolicy") != "Never",
        created_at=parse_time(metadata["creationTimestamp"]),
        gated=gang.GATE in gates,
        foreign_gate=next((gate for gate in gates if gate != gang.GATE), None),
        narrowable=bool(gates)
        and rules.required_terms(spec) is None
        and rules.depends_on_node_alone(spec),
        lacks_affinity=rules.required_terms(spec) is None,
        keep=tuple(key for key in KEEP if key not in notes),
        waiting=notes.get(gang.WAITING, ""),
        not_growing=notes.get(gang.NOT_GROWING, ""),
        evicted=gang.EVICTED in notes,
        summary=_summary(body),
        user=sys.intern(notes.get(gang.USER, "")[:200]),
        **({} if gates else _plan(notes)),
    )


def _owning_job(metadata: Json) -> Json | None:
    owners = metadata.get("ownerReferences", ())
    return next((each for each in owners if each["kind"] == "Job" and each.get("controller")), None)


def _volume_claims(body: Json) -> tuple[str, ...]:
    names = []
    for volume in body["spec"].get("volumes", ()):
        if "persistentVolumeClaim" in volume:
            names.append(volume["persistentVolumeClaim"]["claimName"])
        elif "ephemeral" in volume:
            names.append(f"{body['metadata']['name']}-{volume['name']}")
    return tuple(names)


def _plan(notes: Mapping[str, str]) -> dict[str, Any]:
    """A plan that cannot be read was not written by us, and counts as none."""
    try:
        return {
            "planned": sys.intern(notes[gang.PLANNED_NODE]),
            "planned_at": parse_time(notes[gang.PLANNED_AT]),
            "world_size": _between(1, gang.MAX_SIZE, int)(notes[gang.WORLD_SIZE]),
        }
    except (KeyError, ValueError):
        return {}


def _summary(body: Json) -> Summary | None:
    name = pods.trainer_in(body)["name"]
    for container in body.get("status", {}).get("containerStatuses", ()):
        if container["name"] == name and (ended := container["state"].get("terminated")):
            return parse_summary(ended.get("message"), ended.get("exitCode", 0))
    return None


def _labels(metadata: Json) -> dict[str, str]:
    return {sys.intern(k): sys.intern(v) for k, v in metadata.get("labels", {}).items()}


def _between(low: float, high: float, convert: Callable[[str], Any]) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        if not low <= (value := convert(text)) <= high:
            raise ValueError(f"{text} is not between {low:g} and {high:g}")
        return value

    return checked


def _bytes(text: str) -> float:
    return float(parse_quantity(text))


def _nodes_until(text: str) -> tuple[tuple[str, float], ...]:
    entries = [entry.strip().partition("=") for entry in text.split(",") if entry.strip()]
    if len(entries) > _MAX_AVOIDED or not all(name and time for name, _, time in entries):
        raise ValueError(f"expected at most {_MAX_AVOIDED} of NODE=TIME, between commas")
    return tuple((name, parse_time(time)) for name, _, time in entries)


def _truth(text: str) -> bool:
    if text not in ("true", "false"):
        raise ValueError(f"{text!r} is not true or false")
    return text == "true"


def _mix(text: str) -> str:
    if text not in ("auto", "always", "never"):
        raise ValueError(f"{text!r} is not auto, always or never")
    return text
