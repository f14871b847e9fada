"""What a pod books on its node, counted as kube-scheduler counts it."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from paceline_core.pods import Json
from paceline_core.quantity import parse_quantity

Resources = dict[str, int]
"""CPU in thousandths of a core; everything else in its own units."""

HOST_PORT = "host port "
"""A host port is a resource of which each node has one."""


def read_resources(quantities: Mapping[str, Any] | None) -> Resources:
    return {
        sys.intern(name): math.ceil(parse_quantity(value) * (1000 if name == "cpu" else 1))
        for name, value in (quantities or {}).items()
    }


def pod_requests(pod: Json) -> Resources:
    spec, status = pod["spec"], pod.get("status", {})
    states = (*status.get("containerStatuses", ()), *status.get("initContainerStatuses", ()))
    # During a resize in place, a container holds the larger of its old and new size.
    held = {state["name"]: _requests(state) for state in states}
    running: Resources = {}
    peak: Resources = {}
    for container in spec.get("initContainers", ()):
        with_sidecars = _plus(running, _requests(container))
        if container.get("restartPolicy") == "Always":
            running = with_sidecars = _plus(running, _lasting(container, held))
        peak = largest(peak, with_sidecars)
    for container in spec["containers"]:
        running = _plus(running, _lasting(container, held))
    total = largest(running, peak) | _requests(spec)
    total = _plus(total, {**read_resources(spec.get("overhead")), "pods": 1})
    return {name: amount for name, amount in total.items() if amount}


def largest(first: Resources, second: Resources) -> Resources:
    return first | {name: max(first.get(name, 0), amount) for name, amount in second.items()}


def _plus(first: Resources, second: Resources) -> Resources:
    return first | {name: first.get(name, 0) + amount for name, amount in second.items()}


def _requests(holder: Json) -> Resources:
    return read_resources((holder.get("resources") or {}).get("requests"))


def _lasting(container: Json, held: Mapping[str, Resources]) -> Resources:
    ports = {
        f"{HOST_PORT}{port['hostPort']}/{port.get('protocol', 'TCP')}": 1
        for port in container.get("ports", ())
        if port.get("hostPort")
    }
    return largest(_requests(container), held.get(container["name"], {})) | ports
