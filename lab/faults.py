"""Things that go wrong in a cluster. Each breaks something on entry, and mends it on exit."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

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
    """Against `backoffLimit`, unless the operator finds the node to blame."""
    leaves_a_peer: bool = False
    """One worker dies or hangs, and the other could save."""
    is_local: bool = False
    """It takes one worker, which a job that regroups has replaced within its attempt."""


@dataclass(frozen=True)
class Recovery:
    seconds: float
    """From the fault to the next training step."""
    steps_lost: int


@contextmanager
def _worker_killed(rank: int, trial: Trial) -> Iterator[None]:
    (trial.folder / f"kill-{trial.attempt()}-{rank}").touch()
    yield


@contextmanager
def _worker_hung(trial: Trial) -> Iterator[None]:
    """The deadline is set only now, since other faults stop the steps for as long."""
    (trial.folder / f"hang-{trial.attempt()}-1").touch()
    trial.set_policy(progressDeadlineSeconds=60)
    try:
        yield
    finally:
        trial.set_policy(progressDeadlineSeconds=None)


@contextmanager
def _node_kills(trial: Trial) -> Iterator[None]:
    """Whatever runs there dies, now and in later attempts."""
    with _marked(trial, f"deadly-{trial.worker(1)['node']}"):
        yield


@contextmanager
def _volume_full(trial: Trial) -> Iterator[None]:
    """The gang is told to stop, cannot save, and must go back to its last checkpoint."""
    with _marked(trial, "full"):
        trial.next_step(time.time() + 0.5, trial.attempt())
        _delete_a_pod(trial)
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
def _api_server_slow(trial: Trial) -> Iterator[None]:
    """For longer than a Lease lasts, requests take up to eight seconds. No service may exit."""

    def restarts() -> int:
        pods = trial.lab.get(_OURS, "pods")["items"]
        statuses = (c for pod in pods for c in pod["status"].get("containerStatuses", ()))
        return sum(each["restartCount"] for each in statuses)

    before = restarts()
    for _ in range(4):
        trial.lab.backend.stall_api_server(8)
        time.sleep(0.5)
    yield
    if restarts() > before:
        raise LabError("one of Paceline's containers exited while the API server was slow")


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
    trial.set_policy(suspend=True)
    trial.user.wait(NAME, "Suspended")
    trial.set_policy(suspend=False)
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
    "worker_killed": Fault(
        partial(_worker_killed, 1), counts=True, leaves_a_peer=True, is_local=True
    ),
    "first_worker_killed": Fault(
        partial(_worker_killed, 0), counts=True, leaves_a_peer=True, is_local=True
    ),
    "worker_hung": Fault(_worker_hung, counts=True, leaves_a_peer=True),
    "node_kills": Fault(_node_kills, counts=True, leaves_a_peer=True),
    "volume_full": Fault(_volume_full),
    "pod_deleted": Fault(_pod_deleted, is_local=True),
    "node_drained": Fault(_node_drained, is_local=True),
    "node_cut_off": Fault(_node_cut_off, leaves_a_peer=True, is_local=True),
    "operator_killed": Fault(_operator_killed),
    "scheduler_killed": Fault(_scheduler_killed),
    "api_server_restarted": Fault(_api_server_restarted, restarts=False),
    "api_server_slow": Fault(_api_server_slow, restarts=False),
    "prometheus_down": Fault(_prometheus_down),
    "preempted": Fault(_preempted),
    "suspended": Fault(_suspended),
    "helm_upgraded": Fault(_helm_upgraded, restarts=False),
}


IN_PLACE = [name for name, fault in FAULTS.items() if fault.is_local or not fault.restarts]
"""Those through which a job that regroups keeps its attempt."""


def endure(trial: Trial, name: str) -> Recovery:
    """Apply one fault, and raise unless the job gets over it as it should."""
    fault = FAULTS[name]
    trial.settle()
    status, is_replaced = trial.job()["status"], trial.in_place and fault.is_local
    attempt, failures = trial.attempt(), status.get("failures", 0)
    began, restarts = time.time(), fault.restarts and not is_replaced
    with fault.inject(trial):
        seconds = trial.next_step(began, attempt + restarts) - began
        if is_replaced:
            trial.wait_for_members(2, len(status.get("departures", ())) + 1)
    trial.settle()
    status = trial.job()["status"]
    if not restarts and status["attempt"]["number"] != attempt:
        raise LabError(f"{name} restarted the gang: {status}")
    ended = {each["number"]: each["reason"] for each in status.get("history", ())}
    counted = fault.counts and ended.get(attempt) != "NodeFailed"
    if status.get("failures", 0) != failures + counted:
        raise LabError(f"{name} was counted wrongly against backoffLimit: {status}")
    return Recovery(seconds, trial.steps_lost(attempt))


@contextmanager
def _marked(trial: Trial, name: str) -> Iterator[None]:
    (trial.folder / name).touch()
    try:
        yield
    finally:
        (trial.folder / name).unlink()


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
