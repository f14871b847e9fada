"""Watches the objects of Dynamic Resource Allocation, and adds claimed devices to pods."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from paceline_core.kube import Kube, path
from paceline_core.mirror import Mirror
from paceline_scheduler.cluster.objects import WatchedPod
from paceline_scheduler.model.dra import records, supply
from paceline_scheduler.model.dra.supply import Consumer, PodDevices, Supply
from paceline_scheduler.model.records import Node
from paceline_scheduler.model.resources import largest

_GROUP = "resource.k8s.io/v1"
_UNREAD = PodDevices(obstacle="its resource claims have not been read yet")
_UNSERVED = PodDevices(unmodelled=(f"any, since this cluster has no {_GROUP}",))


class DeviceWatches:
    """`changed` is called when any of the objects does."""

    def __init__(self, kube: Kube, changed: Callable[[object, object], None]) -> None:
        def watch(resource: str, read: Callable[[Any], Any]) -> Mirror[Any]:
            return Mirror(kube, path(resource, group=_GROUP), read, changed)

        self.slices: Mirror[records.ResourceSlice] = watch("resourceslices", records.read_slice)
        self.classes: Mirror[records.DeviceClass] = watch("deviceclasses", records.read_class)
        self.claims: Mirror[records.ResourceClaim] = watch("resourceclaims", records.read_claim)
        self.rules: Mirror[records.TaintRule] = watch("devicetaintrules", records.read_taint_rule)
        self.mirrors = self.slices, self.classes, self.claims, self.rules

    def count(self, nodes: Sequence[Node], pods: Iterable[WatchedPod]) -> Callable[[], Supply]:
        """Copies what the watches show. What it returns is slow, and may run in another thread."""
        if self.claims.absent:
            return partial(Supply, nodes, {pod.uid: _UNSERVED for pod in pods if pod.claims})
        if not (self.classes.records or self.claims.records):
            pods = (pod for pod in pods if pod.claims)
        if not all(mirror.loaded.is_set() for mirror in self.mirrors):
            return partial(Supply, nodes, {})
        consumers = [
            Consumer(pod.uid, pod.namespace, pod.claims, bool(pod.member))
            for pod in pods
            if not pod.ended
        ]
        slices = records.under_rules(self.slices.records.values(), [*self.rules.records.values()])
        classes = list(self.classes.records.values())
        return partial(
            supply.count, nodes, slices, classes, list(self.claims.records.values()), consumers
        )


def with_devices(pod: WatchedPod, devices: PodDevices | None) -> WatchedPod:
    """`devices` is None if the pod had no claim when they were last counted, or was not there."""
    if devices is None and not pod.claims:
        return pod
    devices, requests, member = devices or _UNREAD, pod.footprint.requests, pod.member
    if member and pod.claims:
        demand = member.demand
        demand = replace(
            demand,
            footprint=replace(demand.footprint, requests=largest(requests, devices.asks)),
            gpus=demand.gpus + sum(devices.gpus.values()),
            gpu_resource=max(
                devices.gpus, key=devices.gpus.__getitem__, default=demand.gpu_resource
            ),
            unmodelled=devices.unmodelled,
            unchecked="its resource claims" if devices.unmodelled else demand.unchecked,
        )
        member = replace(member, demand=demand, obstacle=devices.obstacle)
    footprint = replace(pod.footprint, requests=largest(requests, devices.holds))
    return replace(pod, footprint=footprint, member=member)
