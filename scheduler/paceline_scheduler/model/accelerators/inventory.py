"""Lists a node's accelerators.

The node's resources say how many a pod may ask for. Its labels say how they are divided and shared.
What each device is comes from the agent, else from the labels, else from the catalogue.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from paceline_core.gpu_resources import NVIDIA, gpus_in, vendor_of
from paceline_core.measurements import DeviceGroup, Telemetry
from paceline_scheduler.model.accelerators import catalogue, labels, partitions
from paceline_scheduler.model.accelerators.labels import Labelled, Labels
from paceline_scheduler.model.accelerators.ratings import Ratings
from paceline_scheduler.model.accelerators.record import PCIE, UNKNOWN_GPU, Accelerator, model_name


class Inventory:
    """Reads nodes under one set of ratings. Nodes that are alike are read only once."""

    def __init__(self, ratings: Ratings) -> None:
        self._ratings = ratings
        self._known: dict[object, tuple[Accelerator, ...]] = {}

    def of(
        self, allocatable: Mapping[str, int], node_labels: Labels, telemetry: Telemetry
    ) -> tuple[Accelerator, ...]:
        offered = {name: count for name, count in gpus_in(allocatable).items() if count > 0}
        if not offered and not telemetry.groups:
            return ()
        relevant = {k: v for k, v in node_labels.items() if k.startswith(labels.PREFIXES)}
        key = (*offered.items(), *relevant.items(), telemetry)
        if key not in self._known:
            self._known[key] = tuple(self._read(offered, relevant, telemetry))
        return self._known[key]

    def rated(self, published: Iterable[Accelerator], seen: Telemetry) -> list[Accelerator]:
        """Those that a DRA driver describes, with what only the agent knows of them."""
        rated = []
        for gpu in published:
            alike = [g for g in seen.groups if model_name(g.model) == model_name(gpu.model)]
            link = min((group.link for group in alike), default=0) or PCIE
            gpu = replace(
                gpu,
                link=min(link, PCIE) if gpu.partition else link,
                health=min((group.health for group in alike), default=1),
                memory_errors=any(group.memory_errors for group in alike),
            )
            rated.append(self._ratings.rated(gpu))
        return rated

    def _read(
        self, offered: Mapping[str, int], node_labels: Labels, telemetry: Telemetry
    ) -> list[Accelerator]:
        found = []
        for resource, count in sorted(offered.items()):
            labelled = labels.read(node_labels, resource, offered)
            seen = telemetry if vendor_of(resource) == NVIDIA else Telemetry()
            found += self._behind(resource, count, labelled, seen)
        if all(each.vendor != NVIDIA for each in found):  # the device plugin is not running
            silent = Labelled(models={})
            found += [self._one("", int(group.count), silent, group) for group in telemetry.groups]
        return found

    def _behind(
        self, resource: str, count: int, labelled: Labelled, seen: Telemetry
    ) -> list[Accelerator]:
        """What a pod that asks for this resource may get: one entry for each model."""
        if not (groups := _serving(labelled, seen.groups)):
            groups = _from_labels(labelled)
            lost = seen.lost > 0
        else:
            answering = sum(_units(group, labelled.partition) for group in groups)
            if not labelled.replicas:
                replicas, rest = divmod(count, answering + seen.lost)
                labelled = replace(labelled, replicas=1 if rest else replicas)
            lost = seen.lost > 0 and count > answering * labelled.replicas
        counts = _apportion(count, [group.count for group in groups])
        return [
            replace(self._one(resource, part, labelled, group), lost=lost)
            for group, part in zip(groups, counts, strict=True)
        ]

    def _one(
        self, resource: str, count: int, labelled: Labelled, group: DeviceGroup
    ) -> Accelerator:
        model = group.model or next(iter(labelled.models), UNKNOWN_GPU)
        listed = catalogue.look_up(model)
        whole_memory = group.memory or labelled.memory or _usual_memory(model)
        partition, memory = labelled.partition, whole_memory
        if partition:
            memory = labelled.partition_memory or partitions.memory(partition, whole_memory)
        elif group.mig_instances and resource:
            each, memory = max(1, int(group.mig_instances / group.count)), group.mig_memory
            partition = partitions.mig_profile(model, each, memory, whole_memory)
        replicas, link = max(1, labelled.replicas), group.link or PCIE
        accelerator = Accelerator(
            resource=resource,
            count=count,
            vendor=vendor_of(resource) or NVIDIA,
            model=model,
            partition=partition,
            replicas=replicas,
            memory=memory / replicas if labelled.enforced else memory,
            capability=group.capability
            or labelled.capability
            or (listed.capability if listed else 0),
            driver=group.driver or labelled.driver,
            link=min(link, PCIE) if partition else link,  # MIG instances cannot use NVLink
            health=group.health,
            memory_errors=group.memory_errors > 0,
        )
        return self._ratings.rated(accelerator, whole_memory)


def _serving(labelled: Labelled, groups: Sequence[DeviceGroup]) -> list[DeviceGroup]:
    """Which devices a resource draws on. The agent may not be allowed to see MIG instances, and
    the labels may be missing."""
    split = [group for group in groups if group.mig_instances]
    whole = [group for group in groups if not group.mig_instances]
    if not labelled.partition:
        return whole or split
    named = [group for group in split or whole if model_name(group.model) in labelled.models]
    return named or split or whole


def _from_labels(labelled: Labelled) -> list[DeviceGroup]:
    """Labels give one memory size for all of a node's models, so with several it is not used."""
    several = len(labelled.models) > 1
    return [
        DeviceGroup(model=model, count=count, memory=_usual_memory(model) if several else 0)
        for model, count in sorted(labelled.models.items())
    ]


def _usual_memory(model: str) -> float:
    if listed := catalogue.look_up(model):
        return listed.gibibytes * catalogue.GIB
    named = re.search(r"\b([0-9]{1,4})GB\b", model_name(model).upper())
    return int(named[1]) * catalogue.GIB if named else 0


def _units(group: DeviceGroup, partition: str) -> int:
    """How many devices or MIG instances the group can give. If they are not seen, the most."""
    per_device = int(1 / partitions.share(group.model, partition) + 1e-9)
    return max(1, int(group.mig_instances or group.count * per_device))


def _apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers in proportion to the weights, with the given sum."""
    parts: list[int] = []
    left = sum(weights)
    for weight in weights:
        parts.append(round((total - sum(parts)) * weight / left))
        left -= weight
    return parts
