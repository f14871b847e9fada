"""The command's options. The rest is imported only when it runs, so that help is quick."""

import asyncio
from typing import Annotated

import typer
from typer import Option

from paceline_cli import output
from paceline_cli.commands import Context, Format, Output

_TERMINATED = 143


def profile(
    image: Annotated[
        str | None, Option(help="Any with torch. Default: Paceline's own, named with -train.")
    ] = None,
    nodes: Annotated[
        list[str] | None, Option("--node", metavar="NAME", help="Consider only these nodes.")
    ] = None,
    tolerated: Annotated[
        list[str] | None, Option("--tolerate", metavar="KEY", help="A taint beside GPU taints.")
    ] = None,
    runtime_class: Annotated[
        str | None, Option(help="For the pods on GPUs. Default: that of the node's agent.")
    ] = None,
    timeout: Annotated[
        int, Option(min=1, max=86400, help="Seconds for each device, with the image's pull.")
    ] = 900,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what it would measure.")] = False,
    namespace: Annotated[
        str | None, Option("--namespace", "-n", help="For the pods. Default: Paceline's own.")
    ] = None,
    context: Context = None,
    form: Output = None,
) -> None:
    """Measure one idle device of each model and driver, for the scheduler to rate it by.

    Exit with 1 if a measurement fails. A model with no idle device is skipped.
    """
    from paceline_cli.cluster import open_cluster
    from paceline_cli.profile import choice, installation, inventory, run, view
    from paceline_cli.profile.pod import PodSettings

    async def on_cluster() -> list[run.ModelResult]:
        run.cancel_on_termination()
        async with open_cluster(namespace, context) as cluster:
            where = cluster.namespace if namespace else cluster.home
            await installation.require_rights(cluster, where, dry_run=dry_run)
            found = await inventory.candidates(cluster, nodes or ())
            selections = choice.select(found, tolerated or ())
            if dry_run:
                return [run.preview(each) for each in selections]
            settings = PodSettings(
                namespace=where,
                image=image or "",
                runtime_class=runtime_class,
                timeout_seconds=timeout,
            )
            settings = await installation.with_installed_image(cluster, settings)
            return await run.Profiler(cluster, settings).run(selections)

    try:
        results = asyncio.run(on_cluster())
    except asyncio.CancelledError:
        raise typer.Exit(_TERMINATED) from None
    output.show(output.as_json(results) if form is Format.JSON else view.results(results))
    raise typer.Exit(any(result.outcome == "failed" for result in results))
