"""A job's pods, and a way into them."""

from dataclasses import dataclass

from paceline_cli import kubectl
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_core.contract import gang
from paceline_core.kube import path
from paceline_core.pods import Json, trainer_in


@dataclass(frozen=True)
class Container:
    cluster: Cluster
    pod: Json

    @property
    def spec(self) -> Json:
        return trainer_in(self.pod)

    def command(self, *words: str, terminal: bool = False) -> list[str]:
        """What runs these words in it, with our standard input."""
        flags = "--stdin", f"--tty={str(terminal).lower()}", f"--container={self.spec['name']}"
        return self._kubectl("exec", *flags, self.pod["metadata"]["name"], "--", *words)

    def forward(self, port: str) -> list[str]:
        name = self.pod["metadata"]["name"]
        return self._kubectl("port-forward", "--address=127.0.0.1", f"pod/{name}", port)

    def _kubectl(self, *words: str) -> list[str]:
        return kubectl.command(self.cluster.namespace, self.cluster.context, *words)


async def check_may(cluster: Cluster, *subresources: str) -> None:
    """Before anything is queued or made."""
    kubectl.command(cluster.namespace, cluster.context)
    reviews = path("selfsubjectaccessreviews", group="authorization.k8s.io/v1")
    for each in subresources:
        what = {"namespace": cluster.namespace, "resource": "pods", "subresource": each}
        review = {"spec": {"resourceAttributes": what | {"verb": "create"}}}
        if not (await cluster.kube.create(reviews, review))["status"]["allowed"]:
            raise CliError(
                f"you may not use pods/{each} in the namespace {cluster.namespace}; "
                "Kubernetes' role `edit` allows it"
            )


async def started(cluster: Cluster, job: Json) -> list[Json]:
    """The pods, of any attempt, whose trainers have started."""
    selector = f"{gang.JOB}={job['metadata']['name']}"
    found = await cluster.items(path("pods", cluster.namespace), labelSelector=selector)
    return [
        p for p in found if is_of(p, job) and trainer_state(p).keys() & {"running", "terminated"}
    ]


async def running(cluster: Cluster, job: Json) -> dict[int, Container]:
    """By index."""
    pods = (pod for pod in await started(cluster, job) if "running" in trainer_state(pod))
    staying = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
    return {index(pod): Container(cluster, pod) for pod in sorted(staying, key=generation)}


def has_run(job: Json) -> bool:
    status = job.get("status", {})
    earlier = any("startTime" in attempt for attempt in status.get("history", ()))
    return earlier or "releaseTime" in status.get("attempt", {})


def check_index(job: Json, worker: int | None) -> None:
    name, workers = job["metadata"]["name"], job["spec"]["workers"]
    if worker is not None and worker >= workers:
        raise CliError(f"{name} has no worker {worker}; its last is {workers - 1}")


def index(pod: Json) -> int:
    return int(pod["metadata"]["labels"][gang.INDEX])


def generation(pod: Json) -> int:
    """Above 0 for a pod that joined a running attempt."""
    return int(pod["metadata"].get("annotations", {}).get(gang.GENERATION, 0))


def members(job: Json) -> list[Json]:
    """The workers in the status that train, the lowest first."""
    listed = job.get("status", {}).get("attempt", {}).get("workers", ())
    return [worker for worker in listed if "presence" not in worker]


def is_of(owned: Json, job: Json) -> bool:
    owners = owned["metadata"].get("ownerReferences", ())
    return any(owner["uid"] == job["metadata"]["uid"] for owner in owners)


def trainer_state(pod: Json) -> Json:
    name, containers = trainer_in(pod)["name"], pod["status"].get("containerStatuses", ())
    return next((each["state"] for each in containers if each["name"] == name), {})
