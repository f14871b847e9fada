"""Finds a pod that has a job's claim: one of its workers, or else one that is made for reading."""

import asyncio
import inspect
from contextlib import suppress

from paceline_cli import output, workers
from paceline_cli.cluster import Cluster
from paceline_cli.download import sender
from paceline_cli.download.transfer import Sender
from paceline_cli.errors import CliError
from paceline_cli.outputs import worker_of
from paceline_cli.submit.code import literal
from paceline_core import pods
from paceline_core.api import outputs
from paceline_core.contract import env
from paceline_core.kube import ApiError, path
from paceline_core.pods import Json

PROGRAM = ["python", "-I", "-c", inspect.getsource(sender)]
# Where the job could run and what it could read, so may the reader.
_INHERITED = "imagePullSecrets", "nodeSelector", "securityContext", "tolerations"
_START_SECONDS, _STAND_BY_SECONDS = 600, 300
_CANNOT_START = "ImagePullBackOff", "ErrImageNeverPull", "CreateContainerConfigError"


def roots(job: Json, mount: str) -> list[str]:
    """The job's folders, for the sender, in a pod that has its claim at `mount`."""
    if not (place := outputs.place_of(job)):
        return []
    folders = [place.outputs_folder] * ("outputs" in job["spec"]) + [place.folder]
    return [f"{mount}/{folder}" for folder in folders]


class Access:
    """It keeps one pod of its own at a time. One that `aclose` misses ends by itself."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._claim = self._pod = ""
        """The reader's claim, and its path."""

    async def sender(self, job: Json, claim: Json) -> Sender:
        running = await workers.running(self._cluster, job)
        if (index := worker_of(claim)) is not None:
            running = {index: running[index]} if index in running else {}
        container = running[min(running)] if running else await self._reader(job, claim)
        folders = roots(job, env.CHECKPOINT_MOUNT)
        return lambda action: container.command(*PROGRAM, action, *folders)

    async def aclose(self) -> None:
        if self._pod:
            with suppress(ApiError):
                await self._cluster.kube.delete(self._pod, None, grace_seconds=1)
        self._claim = self._pod = ""

    async def _reader(self, job: Json, body: Json) -> workers.Container:
        kube, claim = self._cluster.kube, body["metadata"]["name"]
        pod = await kube.find(self._pod) if claim == self._claim else None
        if pod is None or "running" not in workers.trainer_state(pod):
            await self.aclose()
            pod = await kube.create(path("pods", self._cluster.namespace), reader_pod(job, body))
            name = pod["metadata"]["name"]
            self._claim, self._pod = claim, path("pods", self._cluster.namespace, name)
            output.tell(f"starting the pod {name}, to read the claim {claim}")
        for _ in range(_START_SECONDS):
            if "running" in (state := workers.trainer_state(pod)):
                return workers.Container(self._cluster, pod)
            if pod["status"]["phase"] != "Pending" or (
                state.get("waiting", {}).get("reason") in _CANNOT_START
            ):
                break
            await asyncio.sleep(1)
            pod = await kube.get(self._pod)
        facts = *state.values(), pod["status"], *pod["status"].get("conditions", ())
        why = next((each["message"] for each in facts if each.get("message")), "it gives no reason")
        raise CliError(f"the pod that should read the claim {claim} did not start: {why}")


def reader_pod(job: Json, claim: Json) -> Json:
    template = job["spec"]["template"]["spec"]
    trainer = pods.trainer_of(template)
    # A ResourceQuota may insist on a limit for the CPU, and then the job has one too.
    cores = min(1, pods.cpu_limit_of(trainer))
    limits = {"memory": "256Mi", **({"cpu": f"{max(cores, 0.01):g}"} if cores else {})}
    container: Json = {
        "name": "reader",
        **{k: trainer[k] for k in ("image", "imagePullPolicy", "securityContext") if k in trainer},
        "command": [*map(literal, PROGRAM), "stand-by", str(_STAND_BY_SECONDS)],
        # A CUDA image would otherwise be given all of its node's GPUs.
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": limits},
        "volumeMounts": [{"name": "claim", "mountPath": env.CHECKPOINT_MOUNT, "readOnly": True}],
    }
    source = {"claimName": claim["metadata"]["name"], "readOnly": True}
    owner = {key: job[key] for key in ("apiVersion", "kind")}
    owner |= {key: job["metadata"][key] for key in ("name", "uid")}
    pod = {
        "metadata": {"generateName": "paceline-download-", "ownerReferences": [owner]},
        "spec": {key: template[key] for key in _INHERITED if key in template}
        | {
            "containers": [container],
            "volumes": [{"name": "claim", "persistentVolumeClaim": source}],
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
        },
    }
    outputs.join_readers(pod, filter(outputs.is_own, [claim]))
    return pod
