"""The commands for users. Each imports what it needs only when it runs, so that help is quick."""

import gc
import sys
import time
from collections.abc import Awaitable, Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.console import RenderableType
from typer import Argument, Option

from paceline_cli import output
from paceline_cli.errors import CliError

if TYPE_CHECKING:
    from paceline_cli.cluster import Cluster
    from paceline_cli.ranking import Ranking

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
JobOrSweep = Annotated[str | None, Argument(metavar="[JOB]")]
Sweep = Annotated[str | None, Option(metavar="NAME", help="All the jobs of this sweep.")]
Lowest = Annotated[str | None, Option(metavar="METRIC", help="Rank by this. Default: loss.")]
Highest = Annotated[str | None, Option(metavar="METRIC", help="Rank by this, from the top.")]
Since = Annotated[str, Option(help="A time ago such as 12h or 7d, or a date in UTC.")]
Until = Annotated[str | None, Option(help="The same. Default: now.")]
File = Annotated[Path, Argument(metavar="FILE", help="YAML or JSON. With -, standard input.")]


def on_cluster(
    namespace: str | None, context: str | None, act: Callable[["Cluster"], Awaitable[T]]
) -> T:
    from paceline_cli import cluster

    gc.set_threshold(100_000)  # Or collecting would take longer than parsing a long list does.
    return cluster.run(namespace, context, act)


def show(form: Format | None, data: object, view: RenderableType) -> None:
    if form is Format.JSON:
        print(output.as_json(data), flush=True)
    else:
        output.show(view)


def _job_or_sweep(job: str | None, sweep: str | None) -> str:
    if (job and sweep) or not (name := job or sweep):
        raise CliError("name either a job, or a sweep with --sweep")
    return name


def _ranking(sweep: str | None, lowest: str | None, highest: str | None) -> "Ranking":
    from paceline_cli.ranking import Ranking

    if (lowest or highest) and not sweep:
        raise CliError("--lowest and --highest rank a sweep; name it with --sweep")
    return Ranking.of(lowest, highest)


@app.command()
def jobs(
    everywhere: Everywhere = False,
    sweep: Annotated[str | None, Option(metavar="NAME", help="A sweep's, best first.")] = None,
    lowest: Lowest = None,
    highest: Highest = None,
    namespace: Namespace = None,
    context: Context = None,
    form: Output = None,
) -> None:
    """List the jobs, with their progress and time left."""
    from paceline_cli import views
    from paceline_core.api import API_VERSION, PLURAL
    from paceline_core.kube import path

    ranking = _ranking(sweep, lowest, highest)

    async def ask(cluster: "Cluster") -> list[dict[str, Any]]:
        where = path(PLURAL, group=API_VERSION) if everywhere else cluster.jobs_path()
        if sweep:
            return ranking.best_first(await cluster.sweep(sweep, where))
        return await cluster.to_show(where)

    found = on_cluster(namespace, context, ask)
    show(form, found, views.jobs(found, ranking))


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

    found, now = on_cluster(namespace, context, ask)
    show(form, found, views.listing(queue.rows(found, now)) if found else "No job is waiting.")


@app.command()
def usage(
    since: Since = "1d",
    until: Until = None,
    by: Annotated[
        str, Option(metavar="KEY,...", help="Of model, team, namespace, user and job.")
    ] = "team,namespace,model",
    namespace: Annotated[
        str | None, Option("--namespace", "-n", help="Default: all that you may see.")
    ] = None,
    context: Context = None,
    form: Annotated[UsageFormat | None, Option("--output", "-o", help="For programs.")] = None,
) -> None:
    """Show the device hours that were held, borrowed, idle and waited for."""
    from paceline_cli import usage, views

    keys, period = usage.read_keys(by), usage.period(since, until, time.time())
    read = on_cluster(namespace, context, lambda c: usage.read(c, *period, namespace))
    for warning in read.warnings:
        output.tell(f"warning: {warning}")
    found = usage.lines(read.entries, keys)
    if form:
        output.show(usage.as_csv(found, keys) if form is UsageFormat.CSV else output.as_json(found))
    else:
        output.show(
            views.listing([*map(usage.cells, found)]) if found else "No device was held then."
        )


@app.command()
def quota(namespace: Namespace = None, context: Context = None, form: Output = None) -> None:
    """Show what your namespace's team is promised, and what it holds."""
    from paceline_cli import quota

    if team := on_cluster(namespace, context, quota.read):
        show(form, team.to_json(), quota.in_words(team))
    else:
        show(form, None, "This namespace is in no team, so it has no guarantee and no limit.")


@app.command()
def logs(
    job: JobOrSweep = None,
    sweep: Sweep = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Until the job ends.")] = False,
    attempt: Annotated[
        int | None, Option(min=0, metavar="N", help="Counts from 0. Default: the latest.")
    ] = None,
    worker: Annotated[int | None, Option(min=0, metavar="N", help="Only this one, from 0.")] = None,
    tail: Annotated[
        int | None, Option(min=0, max=10**9, metavar="N", help="Only each worker's last lines.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Show all workers' output. With --follow, exit with 1 if the job fails."""
    from paceline_cli import logs, outputs
    from paceline_cli.client import Client
    from paceline_core.api.outputs import place_of

    name = _job_or_sweep(job, sweep)
    if sweep:
        if follow or attempt is not None:
            raise CliError("--follow and --attempt are for one job, so they cannot take --sweep")
        on_cluster(namespace, context, lambda cluster: logs.show_sweep(cluster, name, worker, tail))
        return
    if follow and attempt is not None:
        raise CliError("--follow goes on from the latest attempt, so it cannot take --attempt")
    last = Client(namespace, context).stream_logs(
        name, logs.show, follow=follow, attempt=attempt, worker=worker, tail=tail
    )
    if follow and place_of(ended := dict(last.manifest)):
        where = on_cluster(namespace, context, lambda cluster: outputs.describe(cluster, ended))
        output.tell(f"Outputs: {where}")
    if follow and last.state != "Succeeded":
        raise typer.Exit(1)


@app.command()
def download(
    words: Annotated[list[str] | None, Argument(metavar="[JOB] [FOLDER]")] = None,
    sweep: Sweep = None,
    only: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Such as 'model/*.json', or a folder.")
    ] = None,
    listed: Annotated[bool, Option("--list", help="Only list them. It takes no folder.")] = False,
    worker: Annotated[
        int | None, Option(min=0, metavar="N", help="Only this one's, if each has its own.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    form: Output = None,
) -> None:
    """Fetch what a running or ended job wrote, or go on fetching it."""
    from rich.filesize import decimal

    from paceline_cli import views
    from paceline_cli.client import Client

    given = [*filter(None, [sweep]), *(words or ())]
    if len(given) != 2 - listed:
        raise CliError("name a job or a sweep with --sweep, and then either a folder or --list")
    client, name, patterns = Client(namespace, context), given[0], only or ()
    if sweep:
        files = client.download_sweep(name, None if listed else given[1], patterns, worker=worker)
    else:
        files = (
            client.outputs(name, patterns, worker=worker)
            if listed
            else client.download(name, given[1], patterns, worker=worker)
        )
    if not files:
        show(form, files, f"{name} has written nothing that is kept.")
    elif listed:
        show(form, files, views.listing([{"SIZE": decimal(f.size), "PATH": f.path} for f in files]))
    else:
        size = decimal(sum(file.size for file in files))
        show(form, files, f"{len(files)} file(s), {size}, in {given[1]}")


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
        on_cluster(namespace, context, lambda cluster: watch(cluster, job))
        return
    entries, note = on_cluster(namespace, context, lambda cluster: read(cluster, job))
    show(form, entries, view(entries, note))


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
        on_cluster(namespace, context, lambda cluster: nodes.clear(cluster, clear))
        show(form, {"cleared": clear}, f"node/{clear} cleared")
        return
    found = on_cluster(namespace, context, nodes.read)
    for warning in found.warnings:
        output.tell(f"warning: {warning}")
    show(form, found.nodes, views.nodes(found.nodes))


@app.command()
def explain(
    job: JobName, namespace: Namespace = None, context: Context = None, form: Output = None
) -> None:
    """Say why a job waits, why it went where it did, and what limits it now."""
    from paceline_cli.explain import Finding, explain

    async def ask(cluster: "Cluster") -> list[Finding]:
        return await explain(cluster, await cluster.job(job))

    found = on_cluster(namespace, context, ask)
    show(form, found, "\n".join(f"{each.topic}: {each.text}" for each in found))


@app.command()
def report(
    job: JobOrSweep = None,
    sweep: Sweep = None,
    lowest: Lowest = None,
    highest: Highest = None,
    whole: Annotated[bool, Option("--cluster", help="How the GPUs were used instead.")] = False,
    since: Annotated[str | None, Option(help="As for `usage`. Default: 7d.")] = None,
    until: Until = None,
    file: Annotated[Path | None, Option(help="Default: its name, with .html.")] = None,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Write one HTML page of a job's loss, time and speed, a sweep, or the cluster."""
    from paceline_cli import cluster_report, usage
    from paceline_cli.report import build, build_sweep

    if (job or sweep) if whole else (since or until):
        raise CliError("--cluster takes no job or sweep, and only it takes --since and --until")
    name = "cluster" if whole else _job_or_sweep(job, sweep)
    ranking = _ranking(sweep, lowest, highest)
    period = usage.period(since or "7d", until, time.time())

    async def ask(cluster: "Cluster") -> str:
        if whole:
            return cluster_report.build(await usage.read(cluster, *period, None))
        if sweep:
            return await build_sweep(cluster, name, ranking)
        return await build(cluster, await cluster.job(name))

    text, file = on_cluster(namespace, context, ask), file or Path(f"{name}.html")
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CliError(f"cannot write {file}: {error.strerror}") from None
    print(file)


@app.command()
def convert(file: File, form: Output = None) -> None:
    """Print a PyTorchJob, MPIJob, TrainJob, JobSet or Volcano Job as a TrainingJob."""
    from paceline_cli.convert import convert_file

    objects, warnings = convert_file(file)
    for warning in warnings:
        output.tell(f"warning: {warning}")
    show(form, output.as_one(objects), output.as_yaml(objects))


@app.command()
def doctor(namespace: Namespace = None, context: Context = None, form: Output = None) -> None:
    """Check the installation, and say what to fix. Exit with 1 if anything is broken."""
    from paceline_cli.doctor import examine

    results = on_cluster(namespace, context, examine)
    lines = (f"{r.outcome:8}{r.check}{': ' * bool(r.advice)}{r.advice}" for r in results)
    show(form, results, "\n".join(lines))
    raise typer.Exit(any(result.outcome == "failed" for result in results))


@app.command()
def run(file: File) -> None:
    """Run a TrainingJob as local processes, with no cluster.

    Each worker runs the trainer's command once, in the file's folder and in this Python
    environment. The image, volumes and other containers are not used.
    """
    from paceline_cli import jobfile, local

    raise typer.Exit(local.run(jobfile.load(file), file.resolve().parent))
