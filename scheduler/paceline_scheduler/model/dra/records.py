"""The objects of `resource.k8s.io/v1`, as slim records."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from paceline_core.pods import Json

Value = tuple[str, str | int | bool | tuple[str | int | bool, ...]]
"""A type, such as `string`, `version` or the list `ints`, and what the driver wrote."""


class DeviceId(NamedTuple):
    driver: str
    pool: str
    name: str


@dataclass(frozen=True, slots=True)
class Device:
    """One device that a driver publishes. Its figures are by domain and name."""

    id: DeviceId
    node: str
    """Empty for one that several nodes can reach."""
    attributes: Mapping[tuple[str, str], Value]
    capacity: Mapping[tuple[str, str], Value]
    tainted: bool = False
    unmodelled: str = ""
    """Why counting such devices would be wrong."""

    def figure(self, name: str) -> str:
        """One of its own driver's. Empty if there is none."""
        key = self.id.driver, name
        return str((self.attributes.get(key) or self.capacity.get(key) or ("", ""))[1])


@dataclass(frozen=True, slots=True)
class ResourceSlice:
    pool: tuple[str, str]
    generation: int
    slice_count: int
    devices: tuple[Device, ...]


@dataclass(frozen=True, slots=True)
class DeviceClass:
    name: str
    selectors: tuple[str, ...]
    extended_resource: str = ""


class TaintRule(NamedTuple):
    """The devices that an administrator has tainted. None stands for any."""

    driver: str | None
    pool: str | None
    name: str | None

    def selects(self, device: DeviceId) -> bool:
        return all(wanted in (None, own) for wanted, own in zip(self, device, strict=True))


class DeviceQuery(NamedTuple):
    """Picks the devices that match a class, and then these expressions."""

    device_class: str
    selectors: tuple[str, ...] = ()


class DeviceRequest(NamedTuple):
    """So many devices, each of which matches one of the queries."""

    queries: tuple[DeviceQuery, ...]
    devices: int


@dataclass(frozen=True, slots=True)
class ResourceClaim:
    namespace: str
    name: str
    requests: tuple[DeviceRequest, ...]
    unmodelled: tuple[str, ...] = ()
    allocated: frozenset[DeviceId] | None = None
    """Without those that it only administers."""
    reserved_for: tuple[str, ...] = ()
    """UIDs of pods."""


class ClaimReference(NamedTuple):
    """One of a pod's `resourceClaims`."""

    claim: str
    """Empty until it has been made from its template."""
    template: str = ""


def read_slice(body: Json) -> ResourceSlice:
    spec, pool = body["spec"], body["spec"]["pool"]
    devices = tuple(_device(spec, each) for each in spec.get("devices") or ())
    key = spec["driver"], pool["name"]
    return ResourceSlice(key, pool["generation"], pool["resourceSliceCount"], devices)


def read_class(body: Json) -> DeviceClass:
    spec = body["spec"]
    name = body["metadata"]["name"]
    return DeviceClass(name, _expressions(spec), spec.get("extendedResourceName", ""))


def read_claim(body: Json) -> ResourceClaim:
    asked, status = body["spec"].get("devices", {}), body.get("status", {})
    requests = asked.get("requests", ())
    allocated = None
    if allocation := status.get("allocation"):
        results = (r for r in allocation["devices"].get("results", ()) if not r.get("adminAccess"))
        allocated = frozenset(DeviceId(r["driver"], r["pool"], r["device"]) for r in results)
    return ResourceClaim(
        body["metadata"]["namespace"],
        body["metadata"]["name"],
        tuple(_request(r) for r in requests if not r.get("exactly", {}).get("adminAccess")),
        tuple(dict.fromkeys(_unmodelled(asked))),
        allocated,
        tuple(each["uid"] for each in status.get("reservedFor", ())),
    )


def read_references(pod: Json) -> tuple[ClaimReference, ...]:
    statuses = pod.get("status", {}).get("resourceClaimStatuses", ())
    made = {each["name"]: each.get("resourceClaimName", "") for each in statuses}
    return tuple(
        ClaimReference(
            each.get("resourceClaimName") or made.get(each["name"], ""),
            each.get("resourceClaimTemplateName", ""),
        )
        for each in pod["spec"].get("resourceClaims", ())
    )


def read_taint_rule(body: Json) -> TaintRule | None:
    """None for one that keeps no claim from any device."""
    spec = body["spec"]
    if (selector := spec.get("deviceSelector")) is None or not _bars(spec["taint"]):
        return None
    return TaintRule(*(selector.get(key) for key in ("driver", "pool", "device")))


def under_rules(slices: Iterable[ResourceSlice], rules: Sequence[TaintRule]) -> list[ResourceSlice]:
    def marked(device: Device) -> Device:
        return replace(device, tainted=True) if any(r.selects(device.id) for r in rules) else device

    return [replace(s, devices=tuple(map(marked, s.devices))) if rules else s for s in slices]


def _bars(taint: Json) -> bool:
    return taint["effect"] in ("NoSchedule", "NoExecute")


def published(slices: Iterable[ResourceSlice]) -> list[Device]:
    """Of each pool's highest generation, once all of its slices are there."""
    pools: dict[tuple[str, str], list[ResourceSlice]] = {}
    for each in slices:
        pools.setdefault(each.pool, []).append(each)
    devices: list[Device] = []
    for pool in pools.values():
        newest = max(each.generation for each in pool)
        current = [each for each in pool if each.generation == newest]
        if len(current) == current[0].slice_count:
            devices += (device for each in current for device in each.devices)
    return devices


def _device(spec: Json, body: Json) -> Device:
    driver = sys.intern(spec["driver"])

    def qualified(key: str) -> tuple[str, str]:
        domain, _, name = key.rpartition("/")
        return sys.intern(domain or driver), sys.intern(name)

    attributes, capacity = body.get("attributes", {}), body.get("capacity", {})
    node = sys.intern(spec.get("nodeName") or body.get("nodeName", ""))
    divisible = body.get("consumesCounters") or body.get("allowMultipleAllocations")
    return Device(
        DeviceId(driver, spec["pool"]["name"], body["name"]),
        node,
        {qualified(key): _value(typed) for key, typed in attributes.items()},
        {qualified(key): ("quantity", each["value"]) for key, each in capacity.items()},
        any(map(_bars, body.get("taints", ()))),
        "devices that are divided on demand" if divisible else "" if node else "devices on no node",
    )


def _value(typed: Json) -> Value:
    kind, value = next(iter(typed.items()))
    return kind, tuple(value) if isinstance(value, list) else value


def _request(body: Json) -> DeviceRequest:
    options = body.get("firstAvailable") or [body["exactly"]]
    queries = tuple(DeviceQuery(each["deviceClassName"], _expressions(each)) for each in options)
    return DeviceRequest(queries, min(each.get("count", 1) for each in options))


def _expressions(holder: Json) -> tuple[str, ...]:
    return tuple(each["cel"]["expression"] for each in holder.get("selectors", ()))


def _unmodelled(asked: Json) -> Iterator[str]:
    if asked.get("constraints"):
        yield "constraints"
    for request in asked.get("requests", ()):
        exactly = request.get("exactly", {})
        if "firstAvailable" in request:
            yield "firstAvailable"
        if exactly.get("allocationMode") == "All":
            yield "allocationMode All"
        yield from (key for key in ("adminAccess", "capacity", "tolerations") if exactly.get(key))
