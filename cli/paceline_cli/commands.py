"""The commands for users. Each imports what it needs only when it runs, so that help is quick."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from rich.console import RenderableType
from typer import Argument, Option

from paceline_cli import output
from paceline_cli.errors import CliError

if TYPE_CHECKING:
    from paceline_cli.cluster import Cluster

T = TypeVar("T")
app = typer.Typer()


class Format(StrEnum):
    JSON = "json"


class UsageFormat(StrEnum):
    JSON = "json"
    CSV = "csv"


Everywhere = Annotated[bool, Option("--all-namespaces", "-A")]
Namespace = Annotated[str | None, Option("--namespace", "-n", help="Default: the context's.")]
Context = Annotated[str | None, Option(help="A context of the kubeconfig.")]
Output = Annotated[Format | None, Option("--output", "-o", help="Print for programs.")]
JobName = Annotated[str, Argument(metavar="JOB")]
File = Annotated[Path, Argument(metavar="FILE", help="YAML or JSON. With -, standard input.")]


def _on_cluster(
    namespace: str | None, context: str | None, act: Callable[["Cluster"], Awaitable[T]]
) -> T:
    from paceline_cli.cluster import open_cluster

    async def connected() -> T:
        async with open_cluster(namespace, context) as cluster:
            return await act(cluster)

    return asyncio.run(connected())


def _show(form: Format | None, data: object, view: RenderableType) -> None:
    output.show(output.as_json(data) if form is Format.JSON else view)


@app.command()
def submit(
    script: Annotated[Path, Argument(metavar="SCRIPT")],
    image: Annotated[str, Option(help="An image with Python and what the script imports.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[-- ARGUMENT...]")] = None,
    workers: Annotated[int, Option(min=1)] = 1,
    gpus: Annotated[int, Option(min=0, help="For each worker. Above 1, torchrun starts it.")] = 0,
    cpu: Annotated[str | None, Option(help="Cores to request for each worker.")] = None,
    memory: Annotated[str | None, Option(help="Memory to request for each worker.")] = None,
    name: Annotated[str | None, Option(help="Default: the script's, with a suffix.")] = None,
    beside: Annotated[list[Path] | None, Option("--with", help="A file to put beside it.")] = None,
    env: Annotated[list[str] | None, Option(metavar="NAME=VALUE")] = None,
    checkpoint: Annotated[str | None, Option(metavar="CLAIM", help="For checkpoints.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Then show its logs.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the job.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    form: Output = None,
) -> None:
    """Run a local script on the cluster, with no YAML and no image build."""
    from paceline_cli.submit import SubmitOptions, manifest

    options = SubmitOptions(
        image=image, name=name, workers=workers, gpus=gpus, cpu=cpu, memory=memory,
        checkpoint=checkpoint, env=env or (),
    )  # fmt: skip
    job = manifest([script, *(beside or ())], arguments or (), options)
    if dry_run:
        job["metadata"] |= {"namespace": namespace} if namespace else {}
        _show(form, job, output.as_yaml([job]))
        return
    job = _on_cluster(namespace, context, lambda c: c.kube.create(c.jobs_path(), job))
    name = job["metadata"]["name"]
    _show(form, job, f"trainingjob/{name} created")
    if follow:
        logs(str(name), follow=True, namespace=namespace, context=context)


@app.command()
def jobs(
    everywhere: Everywhere = False,
    namespace: Namespace = None,
    context: Context = None,
    form: Output = None,
) -> None:
    """List the jobs."""
    from paceline_cli import views
    from paceline_core.api import API_VERSION, PLURAL
    from paceline_core.kube import path

    whole = path(PLURAL, group=API_VERSION)
    found = _on_cluster(
        namespace, context, lambda c: c.items(whole if everywhere else c.jobs_path())
    )
    _show(form, found, views.jobs(found))


@app.command()
def queue(
    everywhere: Everywhere = False,
    namespace: Namespace = None,
    context: Context = None,
    form: Output = None,
) -> None:
    """List the waiting jobs in order, with what each waits for and when it is expected to start."""
    from paceline_cli import queue, views

    async def ask(cluster: "Cluster") -> tuple[list[queue.Waiting], float]:
        return await queue.read(cluster, everywhere=everywhere), cluster.kube.clock.now()

    found, now = _on_cluster(namespace, context, ask)
    _show(form, found, views.listing(queue.rows(found, now)) if found else "No job is waiting.")


@app.command()
def usage(
    since: Annotated[str, Option(help="A time ago such as 12h or 7d, or a date in UTC.")] = "1d",
    until: Annotated[str | None, Option(help="The same. Default: now.")] = None,
    namespace: Annotated[str | None, Option("--namespace", "-n", help="Default: all.")] = None,
    context: Context = None,
    form: Annotated[UsageFormat | None, Option("--output", "-o", help="For programs.")] = None,
) -> None:
    """Show device hours by team, namespace and model, and how many were borrowed or computed."""
    from paceline_cli import usage, views

    start, end = usage.period(since, until, time.time())

    async def ask(cluster: "Cluster") -> tuple[list[usage.Use], str | None]:
        return await usage.read(cluster, start, end, namespace), await usage.gap(cluster, start)

    found, warning = _on_cluster(namespace, context, ask)
    if warning:
        print(f"warning: {warning}", file=sys.stderr)
    if form:
        output.show(usage.as_csv(found) if form is UsageFormat.CSV else output.as_json(found))
    else:
        output.show(views.listing(usage.rows(found)) if found else "No device was held then.")


@app.command()
def logs(
    job: JobName,
    follow: Annotated[bool, Option("--follow", "-f", help="Until the job ends.")] = False,
    attempt: Annotated[
        int | None, Option(min=0, metavar="N", help="Counts from 0. Default: the latest.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Show all workers' output. With --follow, exit with 1 if the job fails."""
    from paceline_cli import logs

    if not follow:
        _on_cluster(namespace, context, lambda cluster: logs.show(cluster, job, attempt))
        return
    if attempt is not None:
        raise CliError("--follow goes on from the latest attempt, so it cannot take --attempt")
    last = _on_cluster(namespace, context, lambda cluster: logs.follow(cluster, job))
    if last["status"]["state"] == "Failed":
        raise typer.Exit(1)


@app.command()
def top(
    job: Annotated[str | None, Argument(metavar="[JOB]")] = None,
    namespace: Namespace = None,
    context: Context = None,
    form: Output = None,
) -> None:
    """Watch progress, shares and where each worker's time goes. Into a pipe, print once."""
    from paceline_cli.top import read, view, watch

    if sys.stdout.isatty() and not form:
        _on_cluster(namespace, context, lambda cluster: watch(cluster, job))
        return
    entries, note = _on_cluster(namespace, context, lambda cluster: read(cluster, job))
    _show(form, entries, view(entries, note))


@app.command()
def nodes(
    clear: Annotated[
        str | None, Option(metavar="NODE", help="Lift the suspicion from this node instead.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    form: Output = None,
) -> None:
    """Show what the agents have measured, each node's GPUs, and the nodes under suspicion."""
    from paceline_cli import nodes, views

    if clear is not None:
        _on_cluster(namespace, context, lambda cluster: nodes.clear(cluster, clear))
        _show(form, {"cleared": clear}, f"node/{clear} cleared")
        return
    found = _on_cluster(namespace, context, nodes.read)
    for warning in found.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    _show(form, found.nodes, views.nodes(found.nodes))


@app.command()
def explain(
    job: JobName, namespace: Namespace = None, context: Context = None, form: Output = None
) -> None:
    """Say why a job waits, why it went where it did, and what limits it now."""
    from paceline_cli.explain import Finding, explain

    async def ask(cluster: "Cluster") -> list[Finding]:
        return await explain(cluster, await cluster.job(job))

    found = _on_cluster(namespace, context, ask)
    _show(form, found, "\n".join(f"{each.topic}: {each.text}" for each in found))


@app.command()
def report(
    job: JobName,
    file: Annotated[Path | None, Option(help="Default: JOB.html.")] = None,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Write one self-contained HTML page of a job's plots."""
    from paceline_cli.report import build

    async def ask(cluster: "Cluster") -> str:
        return await build(cluster, await cluster.job(job))

    text, file = _on_cluster(namespace, context, ask), file or Path(f"{job}.html")
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CliError(f"cannot write {file}: {error.strerror}") from None
    print(file)


@app.command()
def convert(file: File, form: Output = None) -> None:
    """Print a PyTorchJob or MPIJob as a TrainingJob, and warn of what does not carry over."""
    from paceline_cli.convert import convert_file

    objects, warnings = convert_file(file)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    listed = {"apiVersion": "v1", "kind": "List", "items": objects}
    _show(form, listed if objects[1:] else objects[0], output.as_yaml(objects))


@app.command()
def doctor(namespace: Namespace = None, context: Context = None, form: Output = None) -> None:
    """Check the installation, and say what to fix. Exit with 1 if anything is broken."""
    from paceline_cli.doctor import examine

    results = _on_cluster(namespace, context, examine)
    lines = (f"{r.outcome:8}{r.check}{': ' * bool(r.advice)}{r.advice}" for r in results)
    _show(form, results, "\n".join(lines))
    raise typer.Exit(any(result.outcome == "failed" for result in results))


@app.command()
def run(file: File) -> None:
    """Run a TrainingJob as local processes, with no cluster.

    Each worker runs the trainer's command once, in the file's folder and in this Python
    environment. The image, volumes and other containers are not used.
    """
    from paceline_cli import jobfile, local

    raise typer.Exit(local.run(jobfile.load(file), file.resolve().parent))
