"""The Secrets and claims that a submitted job needs."""

from collections.abc import Sequence
from contextlib import suppress

from paceline_cli import output
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_cli.submit import parts
from paceline_core.api import API_VERSION, KIND, outputs
from paceline_core.kube import STRATEGIC, ApiError, path
from paceline_core.pods import Json


async def check(cluster: Cluster, job: Json) -> list[str]:
    """Without these the job would queue, get its GPUs, and only then fail to start.

    Returns the claims among them that were made for other jobs.
    """
    spec, pod = job["spec"], job["spec"]["template"]["spec"]
    sources = (each for container in pod["containers"] for each in container.get("envFrom", ()))
    secrets = [each.get("secretRef") for each in sources]
    claims = [each.get("persistentVolumeClaim") for each in pod.get("volumes", ())]
    wanted = [
        *(("Secret", each["name"]) for each in secrets if each and not each.get("optional")),
        *(
            ("PersistentVolumeClaim", c["claimName"])
            for c in (*claims, spec.get("checkpoint"))
            if c
        ),
    ]
    of_others = []
    for kind, name in dict.fromkeys(wanted):
        with suppress(ApiError):  # a user may use a Secret that they may not read
            found = await cluster.find(kind, name)
            # A job that has not started yet has no claim yet.
            if found is None and not ("after" in spec and outputs.may_be_own(name)):
                raise CliError(f"there is no {kind} {name} in the namespace {cluster.namespace}")
            if found and outputs.is_own(found) and found["metadata"].get("ownerReferences"):
                of_others.append(name)
    if "outputs" in spec and "checkpoint" not in spec:
        await _check_default_class(cluster, spec)
    return of_others


async def share(cluster: Cluster, claims: Sequence[str], jobs: Sequence[Json]) -> None:
    """A claim that was made for one job then lasts as long as any of these."""
    owners = {"metadata": {"ownerReferences": parts.as_owners(jobs, API_VERSION, KIND)}}
    for name in claims:
        claim = path("persistentvolumeclaims", cluster.namespace, name)
        await cluster.kube.patch(claim, owners, STRATEGIC)


async def _check_default_class(cluster: Cluster, spec: Json) -> None:
    """A dry run names it to those who may not list classes. For the rest, the operator will say."""
    size = {"requests": {"storage": spec["outputs"].get("size", outputs.DEFAULT_SIZE)}}
    claim = {
        "metadata": {"generateName": "outputs-"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": size},
    }
    try:
        claims = path("persistentvolumeclaims", cluster.namespace)
        name = (await cluster.kube.create(claims, claim, dryRun="All"))["spec"].get(
            "storageClassName"
        )
    except ApiError as error:
        if error.status == 422:
            raise CliError(f"--output-size: {error}") from None
        if "quota" in str(error):
            output.tell(f"warning: it will wait for a volume for its outputs: {error}")
        return
    if not name:
        raise CliError(
            "there is nowhere to keep what the job writes, since the cluster has no default "
            "StorageClass. Name a claim with --checkpoint CLAIM, or pass --discard-outputs"
        )
    with suppress(ApiError):
        found = await cluster.kube.get(
            path("storageclasses", None, name, group="storage.k8s.io/v1")
        )
        if not (outputs.is_shared(found) or outputs.is_on_one_node(spec)):
            output.tell(
                f"warning: nodes cannot share a volume of the class {name}, so each worker keeps "
                "its own outputs, and a restart begins afresh. For it to lose no work, "
                "name a ReadWriteMany claim with --checkpoint"
            )
