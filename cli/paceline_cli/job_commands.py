"""The commands that make jobs or change them."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from paceline_cli import output
from paceline_cli.commands import (
    Context,
    Format,
    JobName,
    Namespace,
    Output,
    Sweep,
    logs,
    on_cluster,
    show,
)
from paceline_cli.errors import CliError

app = typer.Typer()

Jobs = Annotated[list[str] | None, Argument(metavar="[JOB]...")]
Follow = Annotated[bool, Option("--follow", "-f", help="Then show its logs.")]
Text = str | None
Texts = list[str] | None
Count = int | None


class Mix(StrEnum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


@app.command()
def submit(
    invocation: typer.Context,
    source: Annotated[Path, Argument(metavar="SCRIPT|FOLDER")],
    arguments: Annotated[Texts, Argument(metavar="[-- ARGUMENT...]")] = None,
    image: Annotated[Text, Option(help="An image with Python and PyTorch.")] = None,
    entry: Annotated[Text, Option(help="A Python or shell script in it, or a module.")] = None,
    requirements: Annotated[Text, Option(help="A file in the folder, for pip to install.")] = None,
    include: Annotated[
        Texts, Option(metavar="PATH", help="Send this, though it is ignored or may be a secret.")
    ] = None,
    beside: Annotated[list[Path] | None, Option("--with", help="A file for the script.")] = None,
    balance: Annotated[
        bool | None, Option(help="Give an unedited script's ranks shares by speed.")
    ] = None,
    sweep: Annotated[Texts, Option(metavar="NAME=A,B,...", help="A job for each value.")] = None,
    name: Annotated[Text, Option(help="Default: the script's or folder's, with a suffix.")] = None,
    workers: Annotated[Count, Option(min=1, help="Default: 1.")] = None,
    min_workers: Annotated[Count, Option(min=1, help="It may start with so few.")] = None,
    retries: Annotated[Count, Option(min=0, help="Restarts after a failure. Default: 3.")] = None,
    time: Annotated[Text, Option(help="The most time on nodes, such as 90m or 4h.")] = None,
    gpus: Annotated[Count, Option(min=0, help="For each worker.")] = None,
    gpu_resource: Annotated[Text, Option(help="Default: nvidia.com/gpu.")] = None,
    gpu_model: Annotated[Text, Option(help="Words of its name, such as A100.")] = None,
    min_gpu_memory: Annotated[Text, Option(help="Such as 24Gi.")] = None,
    min_compute_capability: Annotated[Text, Option(help="Such as 8.0.")] = None,
    mix: Annotated[Mix | None, Option(help="Whether the job may mix GPU models.")] = None,
    cpu: Annotated[Text, Option(help="Cores to request for each worker.")] = None,
    memory: Annotated[Text, Option(help="Memory to request for each worker.")] = None,
    checkpoint: Annotated[
        Text, Option(metavar="CLAIM", help="For checkpoints and outputs.")
    ] = None,
    output_size: Annotated[Text, Option(help="Of its own volume for those. Default: 50Gi.")] = None,
    discard_outputs: Annotated[
        bool | None,
        Option("--discard-outputs/--keep-outputs", help="What it writes in its working folder."),
    ] = None,
    after: Annotated[Text, Option(metavar="JOB", help="Start once that has succeeded.")] = None,
    env: Annotated[Texts, Option(metavar="NAME=VALUE")] = None,
    secret: Annotated[Texts, Option(metavar="NAME", help="Its keys become variables.")] = None,
    volume: Annotated[Texts, Option(metavar="CLAIM:/PATH[:ro]", help="Mount a claim.")] = None,
    fs_group: Annotated[Count, Option(min=0, help="The group that gets to write there.")] = None,
    tolerate: Annotated[Texts, Option(metavar="KEY[=VALUE][:EFFECT]", help="A taint.")] = None,
    node_selector: Annotated[Texts, Option(metavar="LABEL=VALUE")] = None,
    runtime_class: Annotated[Text, Option(help="Such as nvidia.")] = None,
    pull_secret: Annotated[Text, Option(help="For a private registry.")] = None,
    priority: Annotated[Text, Option(help="A PriorityClass.")] = None,
    queue: Annotated[Text, Option(help="A LocalQueue of Kueue.")] = None,
    follow: Follow = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print what it would make.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    form: Output = None,
) -> None:
    """Run a local script or project on the cluster, with no YAML and no image build.

    A project's paceline.toml may hold defaults for these options.
    """
    from paceline_cli.client import Client
    from paceline_cli.submit.options import SubmitOptions, with_defaults
    from paceline_cli.submit.project import carry_inside
    from paceline_cli.submit.sweep import read_axes

    options = with_defaults(source, {k: invocation.params[k] for k in SubmitOptions.model_fields})
    if sweep and follow:
        raise CliError("--follow shows one job, so it cannot take --sweep")
    client, values = Client(namespace, context), read_axes(sweep or ())
    plan = client.plan(source, arguments or (), options, beside=beside or (), values=values)
    if dry_run:
        is_alone = source.is_file() and carry_inside(plan.jobs, plan.config_maps)
        objects = [*([] if is_alone else plan.config_maps), *plan.jobs]
        for each in objects:
            each["metadata"] |= {"namespace": namespace} if namespace else {}
        show(form, output.as_one(objects), output.as_yaml(objects))
        return
    _announce([dict(job.manifest) for job in client.create(plan)], follow, namespace, context, form)


@app.command()
def suspend(
    jobs: Jobs = None, sweep: Sweep = None, namespace: Namespace = None, context: Context = None
) -> None:
    """Stop jobs and free their devices, until they are resumed. Their workers may save first."""
    _change(jobs, sweep, namespace, context, "suspended", suspend=True)


@app.command()
def resume(
    jobs: Jobs = None, sweep: Sweep = None, namespace: Namespace = None, context: Context = None
) -> None:
    """Queue suspended jobs again."""
    _change(jobs, sweep, namespace, context, "resumed", suspend=False)


@app.command()
def cancel(
    jobs: Jobs = None, sweep: Sweep = None, namespace: Namespace = None, context: Context = None
) -> None:
    """End jobs for good. Their workers may save first, and their records and logs are kept."""
    _change(jobs, sweep, namespace, context, "cancelled", cancel=True)


@app.command()
def delete(
    jobs: Jobs = None,
    sweep: Sweep = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Even if outputs go with them.")] = False,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Delete jobs. It says what goes with them, and asks first if that includes outputs."""
    from paceline_cli import deletion

    doomed = on_cluster(namespace, context, lambda c: deletion.survey(c, jobs or [], sweep))
    output.show("\n".join(job.what_goes for job in doomed))
    asks = not yes and any(job.loses_outputs for job in doomed)
    if asks and not (sys.stdin.isatty() and typer.confirm("Delete the outputs too?")):
        raise CliError("nothing was deleted. To delete the outputs too, pass --yes")
    on_cluster(namespace, context, lambda c: deletion.delete(c, doomed))
    output.show("\n".join(f"trainingjob/{job.name} deleted" for job in doomed))


@app.command()
def rerun(
    job: JobName,
    name: Annotated[Text, Option(help="Default: the old job's, with a suffix.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from its last checkpoint.")] = False,
    follow: Follow = False,
    namespace: Namespace = None,
    context: Context = None,
    form: Output = None,
) -> None:
    """Start a new job with the same spec and code."""
    from paceline_cli import lifecycle

    new = on_cluster(namespace, context, lambda c: lifecycle.rerun(c, job, name, resume=resume))
    _announce([new], follow, namespace, context, form)


def _announce(
    jobs: list[dict[str, Any]], follow: bool, namespace: Text, context: Text, form: Format | None
) -> None:
    from paceline_core.contract import sweep

    names = [job["metadata"]["name"] for job in jobs]
    lines = [f"trainingjob/{name} created" for name in names]
    if jobs[1:]:
        together = jobs[0]["metadata"]["labels"][sweep.NAME]
        lines.append(f"See them with: paceline jobs --sweep {together}")
    show(form, output.as_one(jobs), "\n".join(lines))
    if follow:
        logs(names[0], follow=True, namespace=namespace, context=context)


def _change(
    jobs: Texts, sweep: Text, namespace: Text, context: Text, done: str, **policy: bool
) -> None:
    from paceline_cli.lifecycle import change

    lines = on_cluster(namespace, context, lambda c: change(c, jobs or [], sweep, done, **policy))
    output.show("\n".join(lines))
