"""A full cluster with a deep queue, on a real control plane: what it costs when one job ends.

The nodes are those of Alibaba's GPU cluster trace of 2023, and the gangs are shaped like its pods.
"""

import csv
import json
import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from urllib.request import urlopen

from bench.scale import fleet
from lab.api import Api
from lab.control_plane import ControlPlane
from lab.services import Services
from lab.shell import wait_until
from paceline_core.contract import control, gang
from paceline_core.pods import Json

WAITING, NAMESPACES, FINISHES = 2000, 20, 5
_MODEL = "nvidia.com/gpu.product"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# Longer than two idle cycles, so that every message has settled.
_WATCH_SECONDS = 15

Row = dict[str, str]


def read_trace() -> tuple[list[Row], list[Row]]:
    """The nodes, and the pods that ask for GPUs."""
    folder = Path(os.environ.get("PACELINE_DATA", "")) / "cluster"
    files = [folder / "openb_node_list_gpu_node.csv", folder / "openb_pod_list_gpuspec33.csv"]
    if not all(file.exists() for file in files):
        sys.exit("Set PACELINE_DATA to a folder that holds Alibaba's files: see CONTRIBUTING.md.")
    nodes, pods = (list(csv.DictReader(file.read_text().splitlines())) for file in files)
    return nodes, [row for row in pods if row["num_gpu"] != "0"]


def node_of(row: Row) -> Json:
    room = _resources(row, row["gpu"]) | {"pods": "110"}
    labels = {"kubernetes.io/hostname": row["sn"], _MODEL: row["model"]}
    status = {"capacity": room, "allocatable": room}
    return {"metadata": {"name": row["sn"], "labels": labels}, "status": status}


def running_pods(nodes: list[Row]) -> Iterator[Json]:
    """A gang on each node, with a worker on each GPU."""
    for number, row in enumerate(nodes):
        size = int(row["gpu"])
        for index in range(size):
            pod = _worker(f"running-{number}", number, index, size, {gang.GPU_RESOURCE: "1"})
            pod["spec"] |= {"nodeName": row["sn"], "schedulingGates": []}
            yield pod


def waiting_pods(shapes: list[Row]) -> Iterator[Json]:
    chance = random.Random(0)
    for number in range(WAITING):
        name, row, size = f"waiting-{number}", chance.choice(shapes), chance.choice([1, 2, 2, 4, 8])
        own = {"matchLabels": {gang.GANG: name}}
        apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": own}
        affinity: Json = {"podAntiAffinity": {_REQUIRED: [apart]}}
        if row["gpu_spec"]:
            models = {"key": _MODEL, "operator": "In", "values": row["gpu_spec"].split("|")}
            terms = [{"matchExpressions": [models]}]
            affinity["nodeAffinity"] = {_REQUIRED: {"nodeSelectorTerms": terms}}
        for index in range(size):
            pod = _worker(name, number, index, size, _resources(row, row["num_gpu"]))
            pod["spec"]["affinity"] = affinity
            yield pod


def sample(plane: ControlPlane, services: Services) -> dict[str, list[float]]:
    """For each job that ends, the longest cycle and the writes; and all the extender's answers."""
    nodes, shapes = read_trace()
    spaces = _populate(plane, nodes, shapes)
    services.start("scheduler")
    services.start_kube_scheduler()
    wait_until(lambda: all(_waiting(spaces).values()), "every gang to be told why it waits", 600)
    time.sleep(_WATCH_SECONDS)
    samples: dict[str, list[float]] = {"cycle_seconds": [], "filter_ms": [], "writes": []}
    for number in random.Random(0).sample(range(len(nodes)), FINISHES):
        with _changed_pods(plane) as changed:
            delete = partial(spaces[_namespace(number)].delete, "pods", gracePeriodSeconds="0")
            end_job = partial(delete, labelSelector=f"{gang.GANG}=running-{number}")
            longest, answers = _observe(services, end_job)
        still_waiting = _waiting(spaces)
        samples["cycle_seconds"].append(longest)
        samples["filter_ms"] += answers
        samples["writes"].append(sum(name in still_waiting for name in changed))
    return samples


def _populate(plane: ControlPlane, nodes: list[Row], shapes: list[Row]) -> dict[str, Api]:
    api = Api(plane)
    spaces = {name: Api(plane, name) for name in map(_namespace, range(NAMESPACES))}
    for name, space in spaces.items():
        api.create("namespaces", {"metadata": {"name": name}})
        space.create("serviceaccounts", {"metadata": {"name": "default"}})

    def add_node(row: Row) -> None:
        api.create("nodes", node_of(row))
        api.patch(f"nodes/{row['sn']}", {"spec": {"taints": None}})

    fleet.each(add_node, nodes)
    pods = [*running_pods(nodes), *waiting_pods(shapes)]
    fleet.each(lambda pod: spaces[pod["metadata"]["namespace"]].create("pods", pod), pods)
    return spaces


def _waiting(spaces: dict[str, Api]) -> dict[str, str]:
    """The message of each gang that is still gated."""
    firsts = (
        pod
        for space in spaces.values()
        for pod in space.items(
            "pods", labelSelector=f"{gang.INDEX}=0", fieldSelector="spec.nodeName="
        )
    )
    return {
        pod["metadata"]["labels"][gang.GANG]: pod["metadata"]["annotations"].get(gang.WAITING, "")
        for pod in firsts
        if pod["spec"].get("schedulingGates")
    }


@contextmanager
def _changed_pods(plane: ControlPlane) -> Iterator[list[str]]:
    """The gang of each pod that is written to meanwhile, once for each write."""
    api, changed = Api(plane), list[str]()
    version = api.get("pods", limit="1")["metadata"]["resourceVersion"]
    events = api.watch("pods", resourceVersion=version, timeoutSeconds=str(_WATCH_SECONDS + 1))

    def read() -> None:
        changed.extend(json.loads(e)["object"]["metadata"]["labels"][gang.GANG] for e in events)

    reader = threading.Thread(target=read)
    reader.start()
    yield changed
    reader.join()


def _observe(services: Services, act: Callable[[], None]) -> tuple[float, list[float]]:
    """The seconds of the longest cycle after `act`, and the milliseconds of each filter call."""
    pod = _worker("probe", 0, 0, 1, {gang.GPU_RESOURCE: "1"})
    pod["metadata"]["annotations"][gang.PLANNED_NODE] = "planned"
    question = json.dumps({"Pod": pod, "NodeNames": ["planned"]}).encode()
    longest, answers, spent = 0.0, [], _cycle_seconds(services)
    act()
    until = time.monotonic() + _WATCH_SECONDS
    while time.monotonic() < until:
        began = time.perf_counter()
        urlopen(f"http://127.0.0.1:{services.extender_port}/filter", question).read()
        answers.append(1000 * (time.perf_counter() - began))
        # Cycles are further apart than these readings, so the sum grows by one at a time.
        before, spent = spent, _cycle_seconds(services)
        longest = max(longest, spent - before)
        time.sleep(0.05)
    return longest, answers


def _cycle_seconds(services: Services) -> float:
    text = urlopen(f"http://127.0.0.1:{services.ports['scheduler']}/metrics").read().decode()
    return float(re.findall(rf"^{control.CYCLE_SECONDS}_sum (.*)", text, re.MULTILINE)[0])


def _namespace(number: int) -> str:
    return f"team-{number % NAMESPACES}"


def _resources(row: Row, gpus: str) -> dict[str, str]:
    cpu, memory = f"{row['cpu_milli']}m", f"{row['memory_mib']}Mi"
    return {"cpu": cpu, "memory": memory, gang.GPU_RESOURCE: gpus}


def _worker(name: str, number: int, index: int, size: int, requests: dict[str, str]) -> Json:
    pod = fleet.pod(index, size, gang.SCHEDULER_NAME, name)
    pod["metadata"]["namespace"] = _namespace(number)
    pod["metadata"]["labels"][gang.GANG] = name
    pod["spec"]["containers"][0]["resources"] = {"requests": requests, "limits": requests}
    return pod
