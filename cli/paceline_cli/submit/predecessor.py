"""The job after which a submitted one starts."""

from paceline_cli import output
from paceline_cli.cluster import Cluster
from paceline_cli.download import access
from paceline_cli.errors import CliError
from paceline_cli.submit.code import literal
from paceline_cli.submit.options import SubmitOptions
from paceline_core.api.outputs import place_of
from paceline_core.contract import env
from paceline_core.pods import Json, trainer_of

_CLAIM, _VIEW = "/paceline/earlier", "/paceline/after"


async def find(cluster: Cluster, name: str) -> Json:
    job = await cluster.job(name)
    if job.get("status", {}).get("state") == "Failed":
        raise CliError(f"the job {name} has failed or was cancelled, so none can start after it")
    return job


def with_claim(options: SubmitOptions, earlier: Json) -> SubmitOptions:
    """The whole claim is mounted, since the kubelet would make a missing subfolder as root."""
    if not (place := place_of(earlier)):
        name = earlier["metadata"]["name"]
        output.tell(f"warning: {name} keeps no outputs, so {env.AFTER_DIR} will not be set")
        return options
    volume, folder = f"{place.claim}:{_CLAIM}:ro", f"{env.AFTER_DIR}={_VIEW}"
    more = {"env": (folder, *options.env), "volume": (*options.volume, volume)}
    return options.model_copy(update=more)


def add_view(job: Json, earlier: Json) -> None:
    """A folder of links, in which the earlier job's outputs have the paths of a download."""
    if not (roots := access.roots(earlier, _CLAIM)):
        return
    pod, view = job["spec"]["template"]["spec"], {"name": "after", "mountPath": _VIEW}
    mounts = trainer_of(pod)["volumeMounts"]
    claim = next(mount for mount in mounts if mount["mountPath"] == _CLAIM)
    mounts.append(view | {"readOnly": True})
    pod["volumes"].append({"name": view["name"], "emptyDir": {}})
    words = [*access.PROGRAM, "link", _VIEW, *roots]
    own = {"name": "after", "command": [*map(literal, words)], "workingDir": _VIEW}
    pod["initContainers"].append(pod["initContainers"][0] | own | {"volumeMounts": [claim, view]})
