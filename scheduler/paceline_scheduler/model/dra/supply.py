"""Counts devices as resources, so that claims are planned and booked like any other request.

Each set of devices that some gang asks for becomes a resource, of which a node has as many as it
has devices in the set. A request counts against its own set and every set that contains it. Once
kube-scheduler has allocated, the devices that it chose count instead.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from paceline_core.gpu_resources import DRA_DRIVERS
from paceline_core.quantity import parse_quantity
from paceline_scheduler.model.accelerators import partitions
from paceline_scheduler.model.accelerators.record import UNKNOWN_GPU, Accelerator
from paceline_scheduler.model.dra import selectors
from paceline_scheduler.model.dra.records import (
    ClaimReference,
    Device,
    DeviceClass,
    DeviceId,
    DeviceQuery,
    ResourceClaim,
    ResourceSlice,
    published,
)
from paceline_scheduler.model.records import Node
from paceline_scheduler.model.resources import Resources


class Consumer(NamedTuple):
    """A pod that has not ended."""

    uid: str
    namespace: str
    claims: Sequence[ClaimReference]
    in_gang: bool


@dataclass(frozen=True, slots=True)
class PodDevices:
    """What one pod's claims come to."""

    asks: Resources = field(default_factory=dict)
    holds: Resources = field(default_factory=dict)
    """What it was allocated, and what it still asks for."""
    gpus: Mapping[str, int] = field(default_factory=dict)
    unmodelled: tuple[str, ...] = ()
    obstacle: str = ""


@dataclass(frozen=True)
class Supply:
    """The nodes with their devices added, and by UID what pods take of those."""

    nodes: Sequence[Node]
    pods: Mapping[str, PodDevices]


class _DeviceSet(NamedTuple):
    resource: str
    members: frozenset[DeviceId]
    unmodelled: tuple[str, ...] = ()


def count(
    nodes: Sequence[Node],
    slices: Iterable[ResourceSlice],
    classes: Iterable[DeviceClass],
    claims: Iterable[ResourceClaim],
    consumers: Sequence[Consumer],
) -> Supply:
    return _Count(nodes, published(slices), classes, claims, consumers).supply()


def gpus_by_node(slices: Iterable[ResourceSlice]) -> dict[str, list[Accelerator]]:
    """All that are published, whether or not a gang asks for them. The resource is the driver."""
    found: defaultdict[str, Counter[Accelerator]] = defaultdict(Counter)
    for device in published(slices):
        # With passthrough, a GPU is published a second time, for virtual machines.
        if (vendor := DRA_DRIVERS.get(device.id.driver)) and device.figure("type") != "vfio":
            found[device.node][_accelerator(device.id.driver, vendor, device)] += 1
    return {node: [replace(gpu, count=n) for gpu, n in own.items()] for node, own in found.items()}


class _Count:
    def __init__(
        self,
        nodes: Sequence[Node],
        devices: Iterable[Device],
        classes: Iterable[DeviceClass],
        claims: Iterable[ResourceClaim],
        consumers: Sequence[Consumer],
    ) -> None:
        self._nodes, self._consumers = nodes, consumers
        self._devices = {device.id: device for device in devices}
        self._classes = {each.name: each for each in classes}
        self._claims = {(claim.namespace, claim.name): claim for claim in claims}
        self._users = Counter((c.namespace, ref.claim) for c in consumers for ref in c.claims)
        wanted = {
            request.queries
            for consumer in consumers
            if consumer.in_gang
            for claim in self._claims_of(consumer)
            for request in claim.requests
        }
        self._asked = {queries: self._select(queries) for queries in sorted(wanted)}
        drivers = {id.driver for each in self._asked.values() for id in each.members}
        countable = [each for each in self._asked.values() if self._is_countable(each)]
        self._sets = [*countable, *map(self._of_driver, sorted(drivers)), *self._extended()]
        self._containing = {
            each.resource: [other.resource for other in self._sets if _contains(other, each)]
            for each in countable
        }

    def supply(self) -> Supply:
        known = {consumer.uid for consumer in self._consumers}
        # By pod. Under no pod is what evicting one pod would not free.
        held: defaultdict[str, set[DeviceId]] = defaultdict(set)
        for claim in self._claims.values():
            alone = len(claim.reserved_for) == 1 and claim.reserved_for[0] in known
            held[claim.reserved_for[0] if alone else ""] |= claim.allocated or set()
        pods = {
            consumer.uid: self._resolve(consumer, held[consumer.uid])
            for consumer in self._consumers
            if consumer.claims or consumer.uid in held
        }
        allocated = set().union(*held.values())
        unusable = held[""] | ({id for id, d in self._devices.items() if d.tainted} - allocated)
        return Supply(self._with_devices(unusable), pods)

    def _claims_of(self, consumer: Consumer) -> list[ResourceClaim]:
        found = (self._claims.get((consumer.namespace, ref.claim)) for ref in consumer.claims)
        return [claim for claim in found if claim]

    def _select(self, queries: tuple[DeviceQuery, ...]) -> _DeviceSet:
        members: set[DeviceId] = set()
        unmodelled: list[str] = []
        for name, own in queries:
            of_class = self._classes.get(name)
            picked = list(self._devices.values()) if of_class else []
            for expression in (*(of_class.selectors if of_class else ()), *own):
                try:
                    picked = [device for device in picked if selectors.matches(expression, device)]
                except selectors.NotModelledError:
                    unmodelled.append(f"the selector {' '.join(expression.split())[:80]}")
            members.update(device.id for device in picked)
            unmodelled += filter(None, (device.unmodelled for device in picked))
        resource = " or ".join(dict.fromkeys(query.device_class for query in queries)) + " devices"
        if len(queries) > 1 or queries[0].selectors:
            resource += f" that match its selectors ({zlib.crc32(repr(queries).encode()):08x})"
        return _DeviceSet(resource, frozenset(members), tuple(dict.fromkeys(unmodelled)))

    def _is_countable(self, devices: _DeviceSet) -> bool:
        return not any(self._devices[id].unmodelled for id in devices.members)

    def _of_driver(self, driver: str) -> _DeviceSet:
        """Keeps two sets that overlap in part from being given more devices than there are."""
        members = frozenset(id for id in self._devices if id.driver == driver)
        return _DeviceSet(f"devices of the driver {driver}", members)

    def _extended(self) -> list[_DeviceSet]:
        """A class may stand in for a device plugin, on the nodes that have none."""
        offered = {(node.name, r) for node in self._nodes for r, n in node.allocatable.items() if n}
        sets = {}
        for each in self._classes.values():
            if resource := each.extended_resource:
                members = self._select((DeviceQuery(each.name),)).members
                served = (id for id in members if (self._devices[id].node, resource) not in offered)
                sets[resource] = _DeviceSet(resource, frozenset(served))
        return list(sets.values())

    def _resolve(self, consumer: Consumer, held: set[DeviceId]) -> PodDevices:
        holds = Counter({each.resource: len(held & each.members) for each in self._sets})
        if not consumer.in_gang:
            return PodDevices(holds=dict(+holds))
        asks, gpus, unmodelled = Counter[str](), Counter[str](), list[str]()
        for claim in self._claims_of(consumer):
            unmodelled += claim.unmodelled
            shared = self._users[claim.namespace, claim.name] > 1
            if shared or (claim.allocated is not None and claim.reserved_for != (consumer.uid,)):
                unmodelled.append(f"the claim {claim.name}, which is not one pod's own")
                continue
            for queries, number in claim.requests:
                wanted = self._asked[queries]
                unmodelled += wanted.unmodelled
                counted = dict.fromkeys(self._containing.get(wanted.resource, ()), number)
                asks.update(counted)
                holds.update(counted if claim.allocated is None else ())
                if counted and any(id.driver in DRA_DRIVERS for id in wanted.members):
                    gpus[wanted.resource] += number
        notes = tuple(dict.fromkeys(unmodelled))
        return PodDevices(dict(asks), dict(+holds), dict(gpus), notes, self._obstacle(consumer))

    def _obstacle(self, consumer: Consumer) -> str:
        for name, template in consumer.claims:
            if (claim := self._claims.get((consumer.namespace, name))) is None:
                if template:
                    return f"no resource claim has been made from the template {template}"
                return f"the resource claim {name} does not exist"
            for queries, _ in claim.requests:
                if absent := [
                    q.device_class for q in queries if q.device_class not in self._classes
                ]:
                    return f"the device class {absent[0]} does not exist"
        return ""

    def _with_devices(self, unusable: set[DeviceId]) -> list[Node]:
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        gpus: defaultdict[str, Counter[Accelerator]] = defaultdict(Counter)
        for each in self._sets:
            for device in map(self._devices.__getitem__, each.members):
                counts[device.node][each.resource] += device.id not in unusable
                if vendor := DRA_DRIVERS.get(device.id.driver):
                    gpus[device.node][_accelerator(each.resource, vendor, device)] += 1
        return [
            replace(
                node,
                allocatable=node.allocatable | counts[node.name],
                dra_gpus=frozenset(replace(gpu, count=n) for gpu, n in gpus[node.name].items()),
            )
            if node.name in counts
            else node
            for node in self._nodes
        ]


def _contains(outer: _DeviceSet, inner: _DeviceSet) -> bool:
    """An empty set is in no other, so that a gang is told what it really lacks."""
    return outer is inner or (bool(inner.members) and inner.members <= outer.members)


def _accelerator(resource: str, vendor: str, device: Device) -> Accelerator:
    profile = device.figure("profile") or device.figure("partitionProfile")
    major, minor, *_ = (*device.figure("cudaComputeCapability").split("."), "")
    memory = device.capacity.get((device.id.driver, "memory"))
    return Accelerator(
        resource=resource,
        vendor=vendor,
        model=device.figure("productName") or UNKNOWN_GPU,
        partition=partitions.named_in(profile),
        memory=float(parse_quantity(str(memory[1]).lstrip("-"))) if memory else 0,
        capability=float(f"{major}.{minor}") if major.isdecimal() and minor.isdecimal() else 0,
        driver=device.figure("driverVersion"),
    )
