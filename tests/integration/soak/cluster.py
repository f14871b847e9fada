"""A busy cluster that is looked at, and checked, several times a second."""

import itertools
import time
from collections import Counter, defaultdict

from lab import jobs
from lab.api import Api
from lab.control_plane import free_ports
from paceline_core.api.status import TrainingJobStatus
from paceline_core.contract import gang
from paceline_operator.model import history
from tests.integration.soak.kubelets import STEPS, Kubelets, is_leaving, job_of, node_of
from tests.support import eventually, one_a_node

NODES, GPUS, JOBS = [f"n{number}" for number in range(12)], 3, 10
NAMESPACES = ["one", "two", "three"]
SERVICES = ["operator", "operator-2", "scheduler", "scheduler-2"]
FREE_CODE = 75
CLAIM = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
# So short that pausing a process for a moment takes its Lease.
LEASE = ["--lease-duration-seconds=5", "--renew-deadline-seconds=4", "--retry-period-seconds=1"]
# Beyond its back-off. A job may have to wait for others to end, and for a bar to be lifted.
STUCK_SECONDS = 240


class Cluster:
    def __init__(self, plane, services, prometheus, chance):
        self.prometheus = prometheus
        self.plane, self.services, self.chance = plane, services, chance
        self.api = Api(plane)
        self.apis = {name: Api(plane, name) for name in NAMESPACES}
        self.kubelets = Kubelets(self.apis, chance)
        self.jobs, self.succeeded = {}, 0
        self.rejoined = set()
        self._numbers = itertools.count()
        self._moved = {}
        """For each job that must exist: how far it had come, and when that last changed."""
        self.api.create("priorityclasses", {"metadata": {"name": "urgent"}, "value": 100})
        for name, api in self.apis.items():
            api.create("namespaces", {"metadata": {"name": name}})
            eventually(lambda api=api: api.items("serviceaccounts"))
            api.create("persistentvolumeclaims", {"metadata": {"name": "c"}, "spec": CLAIM})
        for name in NODES:
            self.add_node(name)
        for name in SERVICES:
            self.start(name)
        services.start_kube_scheduler()

    def add_node(self, name):
        model = "Tesla-T4" if name < "n6" else "NVIDIA-A100-SXM4-40GB"
        self.api.add_node(name, gpus=GPUS, labels={"nvidia.com/gpu.product": model})

    def start(self, name):
        part, flags = name.partition("-")[0], [*LEASE, *self.prometheus.flags]
        if part == "scheduler":
            flags += ["--bind-seconds=15", f"--extender-port={free_ports(1)[0]}"]
        self.services.start(part, *flags, name=name, wait=False)

    def submit(self, workers, *, urgent=False):
        name, chance = f"job-{next(self._numbers)}", self.chance
        pod = {"priorityClassName": "urgent"} if urgent else {}
        if not urgent and chance.random() < 0.3:
            pod["affinity"] = one_a_node(name)
        spec = {"runPolicy": {"backoffLimit": 1000, "freeExitCodes": [FREE_CODE]}}
        spec |= {"devices": {"mix": "always"}} if urgent else {}
        spec |= {"minWorkers": 1} if not urgent and chance.random() < 0.3 else {}
        spec |= {"checkpoint": {"claimName": "c"}} if not urgent and chance.random() < 0.5 else {}
        trainer = {"resources": {"limits": {gang.GPU_RESOURCE: 1}}}
        body = jobs.manifest(name, workers, trainer, pod, **spec)
        self.apis[chance.choice(NAMESPACES)].create("trainingjobs", body)
        self.kubelets.steps[name] = STEPS - 3 if urgent else 0
        self._moved[name] = None, time.monotonic()

    def edit(self, name, **spec):
        if job := self.jobs.get(name):
            self.apis[job["metadata"]["namespace"]].patch(f"trainingjobs/{name}", {"spec": spec})

    def delete(self, name):
        self.apis[self.jobs.pop(name)["metadata"]["namespace"]].delete(f"trainingjobs/{name}")
        del self._moved[name]

    @property
    def unfinished(self):
        return len(self._moved)

    def tick(self, *, refill=True):
        time.sleep(0.1)
        pods = self.api.items("pods", labelSelector=gang.JOB)
        self.jobs = {job["metadata"]["name"]: job for job in self.api.items("trainingjobs")}
        self._check_room(pods)
        self._check_attempts(pods)
        self._check_jobs()
        self.kubelets.act(pods)
        self.prometheus.said = self.kubelets.said
        while refill and self.unfinished < JOBS:
            self.submit(self.chance.randint(1, 4))

    def _check_room(self, pods):
        """kube-scheduler guards what is bound. What is only planned is Paceline's to get right."""
        taken = defaultdict(list)
        for pod in pods:
            planned = pod["metadata"]["annotations"].get(gang.PLANNED_NODE)
            node = node_of(pod) or (None if is_leaving(pod) else planned)
            if node and pod["status"]["phase"] in ("Pending", "Running"):
                taken[node].append((pod["metadata"]["name"], node_of(pod), planned))
        overbooked = {node: held for node, held in taken.items() if len(held) > GPUS}
        assert not overbooked

    def _check_attempts(self, pods):
        running = filter(self.kubelets.runs, pods)
        attempts = {(job_of(pod), pod["metadata"]["labels"][gang.ATTEMPT]) for pod in running}
        twice = [job for job, count in Counter(job for job, _ in attempts).items() if count > 1]
        assert not twice, [self.jobs[name]["status"] for name in twice if name in self.jobs]

    def _check_jobs(self):
        for name, (before, since) in list(self._moved.items()):
            assert name in self.jobs, f"{name} is lost"
            written = self.jobs[name].get("status", {})
            status, steps = TrainingJobStatus.model_validate(written), self.kubelets.steps[name]
            assert status.state != "Failed", (name, written)
            self.rejoined |= {
                (name, e.worker, e.time) for e in status.departures or () if e.rejoin_time
            }
            if status.state == "Succeeded":
                assert steps == STEPS, (name, written)
                self.succeeded += 1
                self.delete(name)
            elif (reached := (steps, status.attempt and status.attempt.number)) != before:
                self._moved[name] = reached, time.monotonic()
            else:
                patience = STUCK_SECONDS + history.backoff_seconds(status)
                assert time.monotonic() < since + patience, (f"{name} is stuck", written)
