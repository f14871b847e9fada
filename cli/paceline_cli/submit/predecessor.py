"""The job after which a submitted one starts."""

from paceline_cli import output
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_cli.submit.options import SubmitOptions
from paceline_core.contract import env
from paceline_core.pods import Json

_MOUNT = "/paceline/after"


async def find(cluster: Cluster, name: str) -> Json:
    job = await cluster.job(name)
    if job.get("status", {}).get("state") == "Failed":
        raise CliError(f"the job {name} has failed or was cancelled, so none can start after it")
    return job


def with_outputs(options: SubmitOptions, job: Json) -> SubmitOptions:
    """The whole claim is mounted, since the kubelet would make a missing subfolder as root."""
    name = job["metadata"]["name"]
    if not (checkpoint := job["spec"].get("checkpoint")):
        output.tell(f"warning: {name} has no checkpoint folder, so {env.AFTER_DIR} will not be set")
        return options
    folder = f"{env.AFTER_DIR}={_MOUNT}/{checkpoint.get('path', name)}"
    volume = f"{checkpoint['claimName']}:{_MOUNT}:ro"
    more = {"env": (folder, *options.env), "volume": (*options.volume, volume)}
    return options.model_copy(update=more)
