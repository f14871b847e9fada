"""The `paceline` command, and the three services. Each imports its part only when it runs, so that
none loads torch or a client that it does not need."""

import importlib.metadata
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from paceline_cli import bench, commands, job_commands, output
from paceline_cli.errors import CliError
from paceline_cli.profile.command import profile
from paceline_cli.shell.command import shell

if TYPE_CHECKING:
    from paceline_core.lease import LeaseTimes

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(job_commands.app)
app.add_typer(commands.app)
app.add_typer(bench.app, name="bench")
app.command()(profile)
app.command()(shell)

Namespace = Annotated[str, Option(help="The namespace in which Paceline is installed.")]
Port = Annotated[int, Option(min=1, max=65535, help="Serves /healthz, /readyz and /metrics.")]
PrometheusUrl = Annotated[str | None, Option(help="Where the agents' and workers' metrics are.")]
PrometheusSecret = Annotated[
    Path | None, Option(exists=True, file_okay=False, help="A folder of credentials for it.")
]
PollSeconds = Annotated[float, Option(min=0.1, help="How often to read them.")]
LeaseDuration = Annotated[int, Option(help="How long a standby waits for a silent leader.")]
RenewDeadline = Annotated[int, Option(help="How long a leader goes on without its Lease renewed.")]
RetryPeriod = Annotated[int, Option(help="The time between tries to take or renew the Lease.")]


class QueueOrder(StrEnum):
    SHORTEST = "shortest"
    FIFO = "fifo"


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(importlib.metadata.version("paceline"))
        raise typer.Exit


def _lease_times(duration: int, renew_deadline: int, retry_period: int) -> "LeaseTimes":
    from paceline_core.lease import LeaseTimes

    try:
        return LeaseTimes(duration, renew_deadline, retry_period)
    except ValueError as error:
        raise CliError(error) from None


@app.callback()
def _paceline(
    invocation: typer.Context,
    namespace: commands.Namespace = None,
    context: commands.Context = None,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """PyTorch training on Kubernetes clusters whose GPUs, links and loads differ."""
    # As with kubectl, these may stand before the command or after it.
    given = {"namespace": namespace, "context": context}
    defaults = {name: value for name, value in given.items() if value}
    invocation.default_map = {invocation.invoked_subcommand or "": defaults}


@app.command()
def operator(
    namespace: Namespace = "paceline",
    port: Port = 8080,
    prometheus_url: PrometheusUrl = None,
    prometheus_secret: PrometheusSecret = None,
    poll_seconds: PollSeconds = 15,
    lease_duration_seconds: LeaseDuration = 30,
    renew_deadline_seconds: RenewDeadline = 24,
    retry_period_seconds: RetryPeriod = 2,
    keep_logs: Annotated[
        bool, Option(help="Copy the end of workers' logs before their pods are deleted.")
    ] = True,
) -> None:
    """Serve as the operator, which runs TrainingJobs."""
    from paceline_core import service
    from paceline_core.prometheus import Source
    from paceline_operator import main
    from paceline_operator.replica import ReplicaSettings

    source = Source(prometheus_url, poll_seconds, prometheus_secret) if prometheus_url else None
    times = _lease_times(lease_duration_seconds, renew_deadline_seconds, retry_period_seconds)
    settings = ReplicaSettings(
        namespace=namespace, port=port, source=source, lease_times=times, keep_logs=keep_logs
    )
    raise typer.Exit(service.run(main.serve(settings)))


@app.command()
def scheduler(
    namespace: Namespace = "paceline",
    port: Port = 8080,
    extender_port: Annotated[
        int, Option(min=1, max=65535, help="Answers kube-scheduler, on loopback.")
    ] = 8888,
    prometheus_url: PrometheusUrl = None,
    prometheus_secret: PrometheusSecret = None,
    poll_seconds: PollSeconds = 15,
    queue_order: Annotated[
        QueueOrder, Option(help="The order within a priority and a namespace.")
    ] = QueueOrder.SHORTEST,
    restart_seconds: Annotated[
        float, Option(min=1, help="What stopping a gang and starting it again is taken to cost.")
    ] = 60,
    bind_seconds: Annotated[
        float, Option(min=1, help="How long a released gang may take to get all its nodes.")
    ] = 60,
    autoscaling: Annotated[
        bool, Option(help="Show gangs that do not fit as unschedulable pods, for node autoscalers.")
    ] = False,
    lease_duration_seconds: LeaseDuration = 30,
    renew_deadline_seconds: RenewDeadline = 24,
    retry_period_seconds: RetryPeriod = 2,
) -> None:
    """Serve as the scheduler, which plans gangs and answers kube-scheduler."""
    from paceline_core import service
    from paceline_core.prometheus import Source
    from paceline_scheduler import main
    from paceline_scheduler.planner import Options
    from paceline_scheduler.queue.ordering import Order, Policy

    policy = Policy(Order(queue_order), restart_seconds=restart_seconds, bind_seconds=bind_seconds)
    settings = main.Settings(
        namespace=namespace,
        port=port,
        extender_port=extender_port,
        source=Source(prometheus_url, poll_seconds, prometheus_secret) if prometheus_url else None,
        options=Options(policy, autoscaling),
        lease_times=_lease_times(
            lease_duration_seconds, renew_deadline_seconds, retry_period_seconds
        ),
    )
    raise typer.Exit(service.run(main.serve(settings)))


@app.command()
def agent(
    node: Annotated[str, Option(help="The name of this node.")],
    address: Annotated[str, Option(help="The address at which other agents reach this one.")],
    namespace: Namespace = "paceline",
    port: Port = 8080,
    probe_port: Annotated[int, Option(min=1, max=65535, help="Serves other agents.")] = 9471,
    probe_interval_seconds: Annotated[
        float, Option(min=1, help="The time between probes. Each measures compute and one link.")
    ] = 60,
    proc: Annotated[Path, Option(help="The node's /proc.")] = Path("/proc"),
    sys: Annotated[Path, Option(help="The node's /sys.")] = Path("/sys"),
) -> None:
    """Serve as a node's agent, which measures it for Prometheus."""
    from paceline_agent import main
    from paceline_core import service

    settings = main.Settings(
        node=node,
        address=address,
        namespace=namespace,
        port=port,
        probe_port=probe_port,
        probe_interval=probe_interval_seconds,
        proc=proc,
        sys=sys,
    )
    raise typer.Exit(service.run(main.serve(settings)))


def main() -> None:
    try:
        app(prog_name="paceline")
    except CliError as error:
        output.tell(f"error: {error}")
        sys.exit(2)
