"""The demo's job, as an Indexed Job under the stock scheduler and as a TrainingJob."""

import json
from dataclasses import dataclass
from pathlib import Path

from lab import images, jobs
from lab.cluster import Lab
from lab.demo import packages
from lab.shell import LabError, wait_until
from paceline_core.contract import gang
from paceline_core.pods import Json

STOCK, OURS = "demo-stock", "demo"
_WORKERS = 2
_HINTS = {"gradientSize": "10Mi", "stepSeconds": 0.25}
_STOCK_LABELS = {"job-name": STOCK}
_GO = packages.SHARED / "go"


@dataclass(frozen=True)
class Timing:
    nodes: list[str]
    seconds: float


def create_stock(lab: Lab) -> None:
    """Its workers start, and then wait until they are to be timed."""
    _GO.unlink(missing_ok=True)
    pod: Json = _pod("ddp", _STOCK_LABELS) | {"subdomain": STOCK, "restartPolicy": "Never"}
    rendezvous = {
        "RANK": "$(JOB_INDEX)",
        "WORLD_SIZE": str(_WORKERS),
        "MASTER_ADDR": f"{STOCK}-0.{STOCK}",
        "MASTER_PORT": "29500",
        "OMP_NUM_THREADS": "1",
    }
    index = {"fieldPath": "metadata.labels['batch.kubernetes.io/job-completion-index']"}
    pod["containers"][0]["env"] += [
        {"name": "JOB_INDEX", "valueFrom": {"fieldRef": index}},
        *({"name": name, "value": value} for name, value in rendezvous.items()),
    ]
    size = {"completionMode": "Indexed", "completions": _WORKERS, "parallelism": _WORKERS}
    job = {**size, "backoffLimit": 0, "template": {"spec": pod}}
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": _STOCK_LABELS}
    named = {"metadata": {"name": STOCK}}
    _create(
        lab,
        {"apiVersion": "v1", "kind": "Service", **named, "spec": service},
        {"apiVersion": "batch/v1", "kind": "Job", **named, "spec": job},
    )


def time_stock(lab: Lab) -> Timing:
    _GO.touch()
    return _timing(lab, _STOCK_LABELS)


def time_ours(lab: Lab) -> Timing:
    labels = {gang.JOB: OURS}
    _create(lab, jobs.manifest(OURS, _WORKERS, pod=_pod("paceline", labels), workload=_HINTS))
    return _timing(lab, labels)


def _pod(way: str, labels: dict[str, str]) -> Json:
    """One worker on a node, as if each took its node's only GPU."""
    trainer = {
        "name": gang.TRAINER,
        "image": images.TARGETS["control-plane"],
        "command": ["python", "-c", Path(__file__).with_name("train.py").read_text(), way],
        "env": [{"name": "PYTHONPATH", "value": "/packages"}],
        "resources": {"requests": {"cpu": "100m"}},
        "volumeMounts": [{"name": "packages", "mountPath": "/packages", "readOnly": True}],
    }
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": labels}}
    rule = {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
    return {
        "containers": [trainer],
        "volumes": [{"name": "packages", "hostPath": {"path": packages.ON_NODES}}],
        "affinity": {"podAntiAffinity": rule},
    }


def _create(lab: Lab, *objects: Json) -> None:
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    lab.run("kubectl", "delete", "--ignore-not-found", "--cascade=foreground", "-f-", stdin=text)
    lab.run("kubectl", "create", "-f-", stdin=text)


def _timing(lab: Lab, labels: dict[str, str]) -> Timing:
    selector, pods = ",".join(f"{key}={value}" for key, value in labels.items()), list[Json]()

    def log(pod: Json) -> str:
        return lab.run("kubectl", "logs", pod["metadata"]["name"])

    def ended() -> bool:
        pods[:] = lab.get("pods", f"--selector={selector}")["items"]
        for pod in pods:
            if pod["status"]["phase"] == "Failed":
                raise LabError(f"{pod['metadata']['name']} failed:\n{log(pod)}")
        return [pod["status"]["phase"] for pod in pods] == ["Succeeded"] * _WORKERS

    wait_until(ended, "the job to end", timeout=300, every=1)
    seconds = float(log(pods[0]).rpartition("seconds per step: ")[2].split()[0])
    return Timing([pod["spec"]["nodeName"] for pod in pods], seconds)
