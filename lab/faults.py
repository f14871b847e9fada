"""Things that go wrong in a cluster. Each breaks something on entry, and mends it on exit."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

from lab.cluster import Lab
from lab.paths import CHART, NAMESPACE
from lab.shell import LabError, wait_until
from lab.trial import NAME, Trial, fill_the_cluster
from paceline_core.contract import gang

_OURS = f"--namespace={NAMESPACE}"


@dataclass(frozen=True)
class Fault:
    inject: Callable[[Trial], AbstractContextManager[None]]
    restarts: bool = True
    """If not, the gang must not even notice."""
    counts: bool = False
    """Against `backoffLimit`."""


@contextmanager
def _worker_killed(trial: Trial) -> Iterator[None]:
    (trial.folder / f"kill-{trial.attempt()}-1").touch()
    yield


@contextmanager
def _pod_deleted(trial: Trial) -> Iterator[None]:
    _delete_a_pod(trial)
    yield


@contextmanager
def _node_drained(trial: Trial) -> Iterator[None]:
    node = trial.worker(0)["node"]
    try:
        trial.lab.run("kubectl", "drain", node, "--ignore-daemonsets", "--delete-emptydir-data")
        yield
    finally:
        trial.lab.run("kubectl", "uncordon", node)


@contextmanager
def _node_cut_off(trial: Trial) -> Iterator[None]:
    """That of worker 0, which lives on and can still reach the checkpoints."""
    node = trial.worker(0)["node"]
    trial.lab.backend.cut_off(node, True)
    try:
        yield
    finally:
        trial.lab.backend.cut_off(node, False)
        wait_until(trial.lab.nodes_ready, f"{node} to come back", every=1)


@contextmanager
def _operator_killed(trial: Trial) -> Iterator[None]:
    """When it has begun to take one gang down, and has not yet made the next."""
    kill = _killer(trial.lab, "paceline-operator", "operator")
    _delete_a_pod(trial)
    trial.user.kubectl("wait", "--for=condition=Restarting", f"trainingjob/{NAME}", "--timeout=2m")
    kill()
    yield


@contextmanager
def _scheduler_killed(trial: Trial) -> Iterator[None]:
    """As the next gang's pods appear, with the kube-scheduler that would bind them."""
    planner = _killer(trial.lab, "paceline-planner", "scheduler")
    binder = _killer(trial.lab, "paceline-kube-scheduler", "kube-scheduler")
    selector = f"--selector={gang.ATTEMPT}={trial.attempt() + 1}"
    _delete_a_pod(trial)
    wait_until(lambda: trial.user.get("pods", selector)["items"], "the next gang", every=0)
    binder()
    planner()
    yield


@contextmanager
def _api_server_restarted(trial: Trial) -> Iterator[None]:
    trial.lab.backend.restart_api_server()
    wait_until(trial.lab.is_up, "the API server")
    yield


@contextmanager
def _prometheus_down(trial: Trial) -> Iterator[None]:
    """The gang must be placed again meanwhile."""
    scale = ["kubectl", "scale", _OURS, "deployment/paceline-prometheus"]
    pods = ["pods", _OURS, "--selector=app.kubernetes.io/component=prometheus"]
    trial.lab.run(*scale, "--replicas=0")
    try:
        wait_until(lambda: not trial.lab.get(*pods)["items"], "Prometheus to stop")
        _delete_a_pod(trial)
        yield
    finally:
        trial.lab.run(*scale, "--replicas=1")


@contextmanager
def _preempted(trial: Trial) -> Iterator[None]:
    fill_the_cluster(trial.user, priorityClassName=trial.user.add_priority_class())
    yield


@contextmanager
def _suspended(trial: Trial) -> Iterator[None]:
    def suspend(wanted: bool) -> None:
        patch = json.dumps({"spec": {"runPolicy": {"suspend": wanted}}})
        trial.user.kubectl("patch", "trainingjob", NAME, "--type=merge", f"--patch={patch}")

    suspend(True)
    trial.user.wait(NAME, "Suspended")
    suspend(False)
    yield


@contextmanager
def _helm_upgraded(trial: Trial) -> Iterator[None]:
    """To values that replace every pod of the operator and of the scheduler."""
    least = f"resources.requests.memory={128_000_000 + int(time.time()) % 1_000_000}"
    trial.lab.run(
        *["helm", "upgrade", "paceline", str(CHART), _OURS, "--reuse-values", "--wait"],
        *[f"--set-string={part}.{least}" for part in ("operator", "scheduler")],
    )
    yield


FAULTS = {
    "worker_killed": Fault(_worker_killed, counts=True),
    "pod_deleted": Fault(_pod_deleted),
    "node_drained": Fault(_node_drained),
    "node_cut_off": Fault(_node_cut_off),
    "operator_killed": Fault(_operator_killed),
    "scheduler_killed": Fault(_scheduler_killed),
    "api_server_restarted": Fault(_api_server_restarted, restarts=False),
    "prometheus_down": Fault(_prometheus_down),
    "preempted": Fault(_preempted),
    "suspended": Fault(_suspended),
    "helm_upgraded": Fault(_helm_upgraded, restarts=False),
}


def endure(trial: Trial, name: str) -> float:
    """Apply one fault, and return the seconds from it to the next training step."""
    fault = FAULTS[name]
    trial.settle()
    attempt, failures = trial.attempt(), trial.job()["status"].get("failures", 0)
    began = time.time()
    with fault.inject(trial):
        seconds = trial.next_step(began, attempt + fault.restarts) - began
    trial.settle()
    status = trial.job()["status"]
    if not fault.restarts and status["attempt"]["number"] != attempt:
        raise LabError(f"{name} restarted the gang: {status}")
    if status.get("failures", 0) != failures + fault.counts:
        raise LabError(f"{name} was counted wrongly against backoffLimit: {status}")
    return seconds


def _delete_a_pod(trial: Trial) -> None:
    trial.user.kubectl("delete", "pod", trial.worker(1)["pod"], "--wait=false")


def _killer(lab: Lab, lease: str, container: str) -> Callable[[], None]:
    """Finds the container that leads now, so that it can be killed at a moment's notice."""
    found: list[str] = []

    def leads() -> bool:
        with suppress(LabError, KeyError):
            holder = lab.get(_OURS, "lease", lease)["spec"]["holderIdentity"]
            pod = lab.get(_OURS, "pod", holder.partition("_")[0])
            (status,) = (c for c in pod["status"]["containerStatuses"] if c["name"] == container)
            if "running" in status["state"] and "deletionTimestamp" not in pod["metadata"]:
                found.extend([pod["spec"]["nodeName"], status["containerID"].rpartition("/")[2]])
        return bool(found)

    wait_until(leads, f"a holder of {lease}", every=1)
    return lambda: lab.backend.kill(*found)
