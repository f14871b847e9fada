"""The faults of the soak. Each strikes one training pod or its surroundings, and may return how
to mend what it broke."""

import signal
import time

from lab.api import Api
from lab.paths import NAMESPACE
from paceline_core.api import suspects
from paceline_core.contract.worker import Outcome
from tests.integration.soak.cluster import FREE_CODE, GPUS, JOBS, NODES, SERVICES
from tests.integration.soak.kubelets import ECC, job_of, node_of

FAULTS, WEIGHTS = [], []


def fault(weight):
    def register(function):
        FAULTS.append(function)
        WEIGHTS.append(weight)
        return function

    return register


@fault(15)
def worker_crashes(cluster, pod):
    kubelets = cluster.kubelets
    saved = kubelets.summary(pod, Outcome.FAILED)
    kubelets.exit(pod, *cluster.chance.choice([(137, ""), (1, saved), (1, saved), (1, ECC)]))


@fault(5)
def worker_exits_for_free(cluster, pod):
    cluster.kubelets.exit(pod, FREE_CODE, cluster.kubelets.summary(pod, Outcome.FAILED))


@fault(15)
def pod_deleted(cluster, pod):
    cluster.kubelets.delete(pod)


@fault(5)
def pod_deleted_by_force(cluster, pod):
    cluster.kubelets.delete(pod, gracePeriodSeconds="0")


@fault(10)
def pod_deleted_before_it_starts(cluster, pod):
    pending = cluster.api.items("pods", fieldSelector="status.phase=Pending")
    cluster.kubelets.delete(cluster.chance.choice(pending or [pod]))


@fault(5)
def pod_evicted_by_its_kubelet(cluster, pod):
    target = {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}
    cluster.kubelets.write_status(
        pod, {"phase": "Failed", "reason": "Evicted", "conditions": [target]}
    )


@fault(4)
def node_drained(cluster, pod):
    node = node_of(pod)
    cluster.api.patch(f"nodes/{node}", {"spec": {"unschedulable": True}})
    for each in cluster.api.items("pods", fieldSelector=f"spec.nodeName={node}"):
        cluster.kubelets.delete(each)
    return lambda: cluster.api.patch(f"nodes/{node}", {"spec": {"unschedulable": False}})


@fault(4)
def node_lost(cluster, pod):
    node = node_of(pod)

    def report(status):
        ready = [{"type": "Ready", "status": status}]
        cluster.api.patch(f"nodes/{node}/status", {"status": {"conditions": ready}})

    def reboot():
        for each in cluster.api.items("pods", fieldSelector=f"spec.nodeName={node}"):
            cluster.kubelets.delete(each, gracePeriodSeconds="0")
        cluster.kubelets.lost.discard(node)
        report("True")

    cluster.kubelets.lost.add(node)
    report("Unknown")
    return reboot


@fault(4)
def node_goes_bad(cluster, pod):
    nodes = cluster.chance.choice([cluster.kubelets.rejecting, cluster.kubelets.broken])
    nodes.add(node_of(pod))
    return lambda: nodes.discard(node_of(pod))


@fault(2)
def suspicions_deleted(cluster, pod):
    Api(cluster.plane, NAMESPACE).delete(f"configmaps/{suspects.CONFIG_MAP}")


@fault(6)
def job_suspended(cluster, pod):
    cluster.edit(job_of(pod), runPolicy={"suspend": True})
    return lambda: cluster.edit(job_of(pod), runPolicy={"suspend": False})


@fault(6)
def job_resized(cluster, pod):
    cluster.edit(job_of(pod), workers=cluster.chance.randint(1, 4))


@fault(2)
def job_deleted(cluster, pod):
    if job_of(pod) in cluster.jobs:
        cluster.delete(job_of(pod))


@fault(2)
def urgent_job_arrives(cluster, pod):
    if cluster.unfinished <= JOBS:
        cluster.submit(len(NODES) * GPUS // 2, urgent=True)


@fault(3)
def service_restarted(cluster, pod):
    name = cluster.chance.choice(SERVICES)
    process = cluster.services.processes[name]
    process.send_signal(signal.SIGCONT)
    cluster.services.stop(name, kill=cluster.chance.random() < 0.7)
    cluster.start(name)


@fault(3)
def service_paused(cluster, pod):
    process = cluster.services.processes[cluster.chance.choice([*SERVICES, "kube-scheduler"])]
    process.send_signal(signal.SIGSTOP)
    return lambda: process.send_signal(signal.SIGCONT)


@fault(1)
def api_server_stalls(cluster, pod):
    process = cluster.plane.processes["kube-apiserver"]
    process.send_signal(signal.SIGSTOP)
    time.sleep(cluster.chance.uniform(1, 6))
    process.send_signal(signal.SIGCONT)


@fault(0.3)
def api_server_restarted(cluster, pod):
    cluster.plane.restart("kube-apiserver")
