"""Finds a pod that has a job's claim: one of its workers, or else one that is made for reading."""

import asyncio
import inspect
from contextlib import AsyncExitStack, suppress

from paceline_cli import output, workers
from paceline_cli.cluster import Cluster
from paceline_cli.download import sender
from paceline_cli.download.transfer import Sender
from paceline_cli.errors import CliError
from paceline_cli.submit.code import literal
from paceline_core import pods
from paceline_core.contract import env
from paceline_core.kube import ApiError, path
from paceline_core.pods import Json

_PROGRAM = ["python", "-I", "-c", inspect.getsource(sender)]
# Where the job could run and what it could read, so may the reader.
_INHERITED = "imagePullSecrets", "nodeSelector", "securityContext", "tolerations"
_START_SECONDS, _STAND_BY_SECONDS = 600, 300
_CANNOT_START = "ImagePullBackOff", "ErrImageNeverPull", "CreateContainerConfigError"


class Access:
    """The pods that it makes are deleted with `stack`, or else end by themselves."""

    def __init__(self, cluster: Cluster, stack: AsyncExitStack) -> None:
        self._cluster, self._stack = cluster, stack
        self._readers: dict[str, str] = {}
        """By claim, the pod's path."""

    async def sender(self, job: Json) -> Sender:
        checkpoint = job["spec"]["checkpoint"]
        folder = f"{env.CHECKPOINT_MOUNT}/{checkpoint.get('path', job['metadata']['name'])}"
        running = await workers.running(self._cluster, job)
        container = running[min(running)] if running else await self._reader(job)
        return lambda action: container.command(*_PROGRAM, action, folder)

    async def _reader(self, job: Json) -> workers.Container:
        kube, claim = self._cluster.kube, job["spec"]["checkpoint"]["claimName"]
        pod = await kube.find(self._readers[claim]) if claim in self._readers else None
        if pod is None or "running" not in workers.trainer_state(pod):
            if await self._cluster.find("PersistentVolumeClaim", claim) is None:
                raise CliError(f"the claim {claim}, which had the job's outputs, is gone")
            pod = await kube.create(path("pods", self._cluster.namespace), reader_pod(job))
            self._readers[claim] = path("pods", self._cluster.namespace, pod["metadata"]["name"])
            self._stack.push_async_callback(self._delete, self._readers[claim])
            output.tell(f"starting the pod {pod['metadata']['name']}, to read the claim {claim}")
        for _ in range(_START_SECONDS):
            if "running" in (state := workers.trainer_state(pod)):
                return workers.Container(self._cluster, pod)
            if pod["status"]["phase"] != "Pending" or (
                state.get("waiting", {}).get("reason") in _CANNOT_START
            ):
                break
            await asyncio.sleep(1)
            pod = await kube.get(self._readers[claim])
        facts = *state.values(), pod["status"], *pod["status"].get("conditions", ())
        why = next((each["message"] for each in facts if each.get("message")), "it gives no reason")
        raise CliError(f"the pod that should read the claim {claim} did not start: {why}")

    async def _delete(self, pod: str) -> None:
        with suppress(ApiError):
            await self._cluster.kube.delete(pod, None, grace_seconds=1)


def reader_pod(job: Json) -> Json:
    template = job["spec"]["template"]["spec"]
    trainer = pods.trainer_of(template)
    # A ResourceQuota may insist on a limit for the CPU, and then the job has one too.
    cores = min(1, pods.cpu_limit_of(trainer))
    limits = {"memory": "256Mi", **({"cpu": f"{max(cores, 0.01):g}"} if cores else {})}
    container: Json = {
        "name": "reader",
        **{k: trainer[k] for k in ("image", "imagePullPolicy", "securityContext") if k in trainer},
        "command": [*map(literal, _PROGRAM), "stand-by", str(_STAND_BY_SECONDS)],
        # A CUDA image would otherwise be given all of its node's GPUs.
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": limits},
        "volumeMounts": [{"name": "claim", "mountPath": env.CHECKPOINT_MOUNT, "readOnly": True}],
    }
    claim = {"claimName": job["spec"]["checkpoint"]["claimName"], "readOnly": True}
    owner = {key: job[key] for key in ("apiVersion", "kind")}
    owner |= {key: job["metadata"][key] for key in ("name", "uid")}
    return {
        "metadata": {"generateName": "paceline-download-", "ownerReferences": [owner]},
        "spec": {key: template[key] for key in _INHERITED if key in template}
        | {
            "containers": [container],
            "volumes": [{"name": "claim", "persistentVolumeClaim": claim}],
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
        },
    }
