"""The flags of `paceline shell`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from paceline_cli.commands import Context, Namespace, on_cluster
from paceline_cli.errors import CliError
from paceline_cli.job_commands import Count, Text, Texts

_OF_ANY_SHELL = "job", "worker", "command", "port", "namespace", "context"


def shell(
    invocation: typer.Context,
    job: Annotated[Text, Argument(metavar="[JOB]", help="Enter its worker instead.")] = None,
    worker: Annotated[Count, Option(min=0, metavar="N", help="Of JOB. Default: 0.")] = None,
    command: Annotated[Text, Option("--command", "-c", help="Run this, and then leave.")] = None,
    port: Annotated[Texts, Option(metavar="[LOCAL:]PORT", help="Forward it to here.")] = None,
    idle: Annotated[Text, Option(help="End after so long unused. Default: 1h.")] = None,
    project: Annotated[Path | None, Option(help="The folder to send. Default: this one.")] = None,
    empty: Annotated[bool, Option("--empty", help="Send no folder.")] = False,
    image: Text = None,
    time: Text = None,
    requirements: Text = None,
    include: Texts = None,
    gpus: Annotated[Count, Option(min=0)] = None,
    gpu_resource: Text = None,
    gpu_model: Text = None,
    min_gpu_memory: Text = None,
    min_compute_capability: Text = None,
    cpu: Text = None,
    memory: Text = None,
    checkpoint: Text = None,
    env: Texts = None,
    secret: Texts = None,
    volume: Texts = None,
    fs_group: Count = None,
    tolerate: Texts = None,
    node_selector: Texts = None,
    runtime_class: Text = None,
    pull_secret: Text = None,
    priority: Text = None,
    queue: Text = None,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Open a shell with the project in it, through the queue, on the slowest GPU that fits.

    The options from --image on are those of `submit`, with the same defaults in paceline.toml.
    """
    from paceline_cli import durations, interruption
    from paceline_cli.shell import manifest, session
    from paceline_cli.submit.options import SubmitOptions, with_defaults

    ports, flags = list(map(session.read_port, port or ())), invocation.params
    if job:
        if odd := [key for key, value in flags.items() if value and key not in _OF_ANY_SHELL]:
            flag = odd[0].replace("_", "-")
            raise CliError(f"--{flag} is for a new shell, so it cannot go with a job's name")
        entering = job, worker or 0, command, ports
        code = on_cluster(
            namespace, context, lambda c: interruption.tidily(session.enter(c, *entering))
        )
        raise typer.Exit(code)
    if worker is not None:
        raise CliError("--worker needs the name of a job")
    if empty and (project or requirements or include):
        raise CliError(
            "--empty sends no folder, so --project, --requirements and --include are void"
        )
    if not (seconds := durations.seconds(idle or "1h")):
        raise CliError(f"--idle takes a time such as 30m or 2h, not {idle!r}")
    folder = project or Path()
    options = with_defaults(folder, {k: flags.get(k) for k in SubmitOptions.model_fields})
    opening = manifest.plan(None if empty else folder, options, seconds), command, ports
    code = on_cluster(
        namespace, context, lambda c: interruption.tidily(session.open_new(c, *opening))
    )
    raise typer.Exit(code)
