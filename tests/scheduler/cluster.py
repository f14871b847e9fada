"""The real planner and watch caches, fed with the API's JSON. Only the API server is left out."""

import asyncio
import time

from paceline_core.contract import gang
from paceline_core.kube import ApiError
from paceline_scheduler.cluster.measurements import Measurements
from paceline_scheduler.cluster.reporter import Reporter
from paceline_scheduler.cluster.state import ClusterState
from paceline_scheduler.cluster.writer import Writer
from paceline_scheduler.learning.store import WorkloadStore
from paceline_scheduler.planner import Options, Planner

TIME = "2026-01-01T00:00:00Z"
GPU = "nvidia.com/gpu"
HOSTNAME, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"


def pod(name, *, namespace="n", labels=None, requests=None, **spec):
    container = {"name": "trainer", "resources": {"requests": requests or {GPU: "1"}}}
    metadata = {"name": name, "uid": name, "namespace": namespace, "creationTimestamp": TIME}
    metadata |= {"labels": labels or {}, "annotations": {}}
    return {"metadata": metadata, "spec": {"containers": [container], **spec}}


def worker(name, index, size, *, on=None, **options):
    labels = {gang.GANG: name, gang.INDEX: str(index)} | options.pop("labels", {})
    options |= {"nodeName": on} if on else {"schedulingGates": [{"name": gang.GATE}]}
    body = pod(f"{name}-{index}", labels=labels, schedulerName="paceline", **options)
    body["metadata"]["annotations"][gang.SIZE] = str(size)
    return body


def required(kind, key, **labels):
    term = {"topologyKey": key, "labelSelector": {"matchLabels": labels}}
    return {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def spread(key, domains=1, **labels):
    constraint = {"topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    return [constraint | {"minDomains": domains, "labelSelector": {"matchLabels": labels}}]


class Cluster:
    """Takes the planner's writes as the API server would, and shows them in the watch."""

    def __init__(self):
        self.state = ClusterState(None, Measurements(), 0)
        self.pods, self.writes, self.evicted = {}, [], []
        self.reporter = Reporter(self)
        self._planner = self._writing = None

    def put(self, mirror, body):
        mirror._store(body["metadata"]["uid"], mirror._convert(body))

    def node(self, name, *, gpus=1, cpu=8, model="Tesla-T4", **labels):
        labels |= {HOSTNAME: name, "nvidia.com/gpu.product": model}
        room = {"cpu": str(cpu), "pods": "110", GPU: str(gpus)}
        metadata = {"name": name, "uid": name, "labels": labels}
        self.put(self.state.nodes, {"metadata": metadata, "status": {"allocatable": room}})

    def add(self, *pods):
        for body in pods:
            self.pods[body["metadata"]["name"]] = body
            self.put(self.state.pods, body)

    def gang(self, name, size, **options):
        self.add(*(worker(name, index, size, **options) for index in range(size)))

    def remove(self, *names):
        for name in names:
            del self.pods[name]
            self.state.pods._store(name, None)

    def note(self, name, key):
        return self.pods[name]["metadata"]["annotations"].get(key)

    def planned(self, name):
        return [self.note(p, gang.PLANNED_NODE) for p in self.pods if p.startswith(f"{name}-")]

    def message(self, name):
        return self.note(f"{name}-0", gang.WAITING)

    async def get(self, path):
        if "/nodes/" in path:
            raise ApiError(403, "as the chart installs it, the scheduler holds no node")
        return self.pods[path.rpartition("/")[2]]

    async def patch(self, path, body, kind):
        name = path.rpartition("/")[2]
        notes = self.pods[name]["metadata"]["annotations"] | body["metadata"]["annotations"]
        self.pods[name]["metadata"]["annotations"] = {k: v for k, v in notes.items() if v}
        if "schedulingGates" in body["spec"]:
            del self.pods[name]["spec"]["schedulingGates"]
        self.writes.append(name)
        self.put(self.state.pods, self.pods[name])

    async def create(self, path, body):
        name = body["metadata"]["name"]
        self.evicted.append(name)
        self.pods[name]["metadata"]["deletionTimestamp"] = TIME
        self.put(self.state.pods, self.pods[name])

    def create_task(self, write):
        return self._writing.create_task(write)

    async def run_cycle(self):
        if self._planner is None:
            writer = Writer(self, self.state, self)
            self._planner = Planner(
                self.state, WorkloadStore(), writer, self.reporter, Options(), lambda: time.time()
            )
        async with asyncio.TaskGroup() as self._writing:
            await self._planner.cycle(tick=True)

    def cycle(self):
        asyncio.run(self.run_cycle())
