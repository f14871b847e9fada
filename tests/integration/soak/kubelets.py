"""Scripted kubelets, and the training that their containers would do."""

import time
from collections import Counter, defaultdict
from contextlib import suppress

from lab.api import RefusedError
from paceline_core.contract import gang
from paceline_core.contract.worker import Outcome, Summary
from paceline_core.times import format_time
from tests.integration import readings

STEPS = 300
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
REFUSAL = {"reason": "UnexpectedAdmissionError", "message": "Pod was rejected: no healthy devices"}


def job_of(pod):
    return pod["metadata"]["labels"][gang.JOB]


def node_of(pod):
    return pod["spec"].get("nodeName")


def is_leaving(pod):
    return "deletionTimestamp" in pod["metadata"]


def size_of(pod):
    return int(pod["metadata"]["annotations"][gang.WORLD_SIZE])


def index_of(pod):
    return int(pod["metadata"]["labels"][gang.INDEX])


def uid_of(pod):
    return pod["metadata"]["uid"]


def is_newcomer(pod):
    return gang.GENERATION in pod["metadata"]["annotations"]


class Kubelets:
    """Each `act` moves every pod on by one state, and every whole gang by one step."""

    def __init__(self, apis, chance):
        self._apis, self._chance = apis, chance
        self.lost, self.rejecting, self.broken = set(), set(), set()
        self.steps = Counter()
        """By job. Every worker saves as it exits."""
        self.training = []
        """The pods of the gangs that made a step in the last `act`."""
        self.said = {}
        """What the gangs that regroup would tell Prometheus."""
        self._formed = set()
        self._replaced, self._ending = set(), set()
        self._members = {}
        """By gang that regroups, the UID of the pod that trains at each index."""

    def runs(self, pod):
        return pod["status"]["phase"] == "Running" and node_of(pod) not in self.lost

    def act(self, pods):
        gangs = defaultdict(list)
        for pod in pods:
            if self.runs(pod):
                gangs[pod["metadata"]["labels"][gang.GANG]].append(pod)
            elif node_of(pod) and node_of(pod) not in self.lost:
                self._start_or_remove(pod)
        self.training, self.said = [], {}
        for name, running in gangs.items():
            (self._regroup if name in self._members else self._train)(name, running)

    def exit(self, pod, code, message=""):
        ended = {"exitCode": code, "message": message, "finishedAt": format_time(time.time())}
        self._report(pod, "Failed" if code else "Succeeded", {"terminated": ended})

    def summary(self, pod, outcome, **fields):
        step = self.steps[job_of(pod)]
        return Summary(outcome=outcome, step=step, saved_step=step, **fields).encode()

    def delete(self, pod, **options):
        metadata = pod["metadata"]
        self._apis[metadata["namespace"]].delete(f"pods/{metadata['name']}", **options)

    def write_status(self, pod, status):
        metadata = pod["metadata"]
        with suppress(RefusedError):  # it has gone, or has changed since the list
            version = {"resourceVersion": metadata["resourceVersion"]}
            body = {"metadata": version, "status": status}
            self._apis[metadata["namespace"]].patch(f"pods/{metadata['name']}/status", body)

    def _start_or_remove(self, pod):
        if is_leaving(pod):
            self.delete(pod, gracePeriodSeconds="0")
        elif pod["status"]["phase"] != "Pending":
            return
        elif node_of(pod) in self.rejecting:
            self.write_status(pod, {"phase": "Failed", **REFUSAL})
        elif self._chance.random() < 0.7:
            self._report(pod, "Running", {"running": {}})

    def _train(self, name, running):
        job = job_of(running[0])
        whole = len(running) == size_of(running[0]) and not any(map(is_leaving, running))
        if whole:
            self._formed.add(name)
            if gang.IN_PLACE in running[0]["metadata"]["annotations"]:
                self._members[name] = {index_of(pod): uid_of(pod) for pod in running}
        if broken := next((pod for pod in running if node_of(pod) in self.broken), None):
            self.exit(broken, 1, ECC)
        elif whole and self.steps[job] < STEPS:
            self.steps[job] += 1
            self.training += running
        else:
            for pod in running:
                if self._chance.random() < 0.6:
                    self._stop(pod, formed=name in self._formed)

    def _regroup(self, name, running):
        """As the runtime does. At the end, the others wait for worker 0."""
        job, seats = job_of(running[0]), self._members[name]
        if broken := next((pod for pod in running if node_of(pod) in self.broken), None):
            self.exit(broken, 1, ECC)
            return
        members = sorted((p for p in running if uid_of(p) in seats.values()), key=index_of)
        staying = [pod for pod in members if not is_leaving(pod)]
        over = not staying or name in self._ending
        for pod in running:
            if pod in staying:
                continue
            if pod in members and not staying:
                self.exit(pod, 143, self.summary(pod, Outcome.INTERRUPTED))
            elif over or is_leaving(pod) or not is_newcomer(pod) or uid_of(pod) in self._replaced:
                self.exit(pod, 143, self.summary(pod, Outcome.LEFT))
            elif self._chance.random() < 0.3:
                self._replaced.add(seats.get(index_of(pod)))
                seats[index_of(pod)] = uid_of(pod)
        if not staying:
            return
        self.said |= readings.of_members(staying, step=self.steps[job], total_steps=STEPS)
        if self.steps[job] < STEPS:
            self.steps[job] += 1
            self.training += staying
        elif name in self._ending or index_of(staying[0]) == 0:
            self._ending.add(name)
            for pod in staying:
                self.exit(pod, 0, self.summary(pod, Outcome.FINISHED))

    def _stop(self, pod, *, formed):
        if is_leaving(pod):
            self.exit(pod, 143, self.summary(pod, Outcome.INTERRUPTED))
        elif formed and self.steps[job_of(pod)] >= STEPS:
            self.exit(pod, 0, self.summary(pod, Outcome.FINISHED))
        elif formed:
            self.exit(pod, 1, self.summary(pod, Outcome.FAILED, lost_peer=True))

    def _report(self, pod, phase, state):
        container = {"name": "trainer", "image": "image", "imageID": "", "ready": False}
        statuses = [container | {"restartCount": 0, "state": state}]
        self.write_status(pod, {"phase": phase, "containerStatuses": statuses})
