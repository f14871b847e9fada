"""The Python client. It uses the kubeconfig and the user's own rights, as the command does."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from paceline_cli import cluster, download, explain, lifecycle, logs, ranking, views
from paceline_cli.cluster import Cluster
from paceline_cli.download.transfer import OutputFile
from paceline_cli.errors import CliError as PacelineError
from paceline_cli.interruption import tidily
from paceline_cli.logs import LogLine
from paceline_cli.submit import creation, plan, predecessor
from paceline_cli.submit.options import SubmitOptions, with_defaults
from paceline_cli.submit.plan import Plan
from paceline_core.contract import sweep as marks
from paceline_core.kube import ApiError

__all__ = ["Client", "Job", "LogLine", "OutputFile", "PacelineError", "Plan", "SubmitOptions"]

T = TypeVar("T")
_Path = str | os.PathLike[str]
_NO_OPTIONS = SubmitOptions()


@dataclass(frozen=True)
class Job:
    """A TrainingJob as it was when it was read."""

    name: str
    state: str
    """Pending, Queued, Starting, Running, Restarting, Suspended, Succeeded, Failed or Cancelled."""
    message: str
    """Why it is in that state."""
    metrics: Mapping[str, float]
    """The `loss` and the script's own, as its last attempt ended."""
    sweep: str | None
    manifest: Mapping[str, Any] = field(repr=False)
    """The whole object."""

    @property
    def ended(self) -> bool:
        return "completionTime" in self.manifest.get("status", {})


class Client:
    """Each call connects afresh. A mistake or a refusal raises `PacelineError`."""

    def __init__(self, namespace: str | None = None, context: str | None = None) -> None:
        self.namespace, self.context = namespace, context

    def submit(
        self,
        source: _Path,
        arguments: Sequence[str] = (),
        options: SubmitOptions = _NO_OPTIONS,
        *,
        beside: Sequence[_Path] = (),
    ) -> Job:
        """Run a script or a folder. `options` replace the values in its `paceline.toml`."""
        return self.create(self.plan(source, arguments, options, beside=beside))[0]

    def submit_sweep(
        self,
        source: _Path,
        values: Mapping[str, Sequence[object]],
        arguments: Sequence[str] = (),
        options: SubmitOptions = _NO_OPTIONS,
        *,
        beside: Sequence[_Path] = (),
    ) -> list[Job]:
        """A job for each combination of the values, all created or none."""
        if not values:
            raise PacelineError("a sweep needs a parameter with values")
        return self.create(self.plan(source, arguments, options, beside=beside, values=values))

    def plan(
        self,
        source: _Path,
        arguments: Sequence[str] = (),
        options: SubmitOptions = _NO_OPTIONS,
        *,
        beside: Sequence[_Path] = (),
        values: Mapping[str, Sequence[object]] | None = None,
    ) -> Plan:
        """The objects that a submission would make, to look at or edit before `create`."""
        if isinstance(arguments, str):
            raise PacelineError(f"give the arguments as a list of words, not as {arguments!r}")
        options = with_defaults(Path(source), options.model_dump(exclude_unset=True))
        after = options.after
        return plan.make(
            Path(source),
            list(map(str, arguments)),
            options,
            beside=list(map(Path, beside)),
            axes=values or {},
            earlier=self._run(lambda c: predecessor.find(c, after)) if after else None,
        )

    def create(self, planned: Plan) -> list[Job]:
        return list(map(_job, self._run(lambda c: creation.create(c, *planned))))

    def job(self, name: str) -> Job:
        return _job(self._run(lambda c: c.job(name)))

    def sweep(
        self, name: str, *, lowest: str | None = None, highest: str | None = None
    ) -> list[Job]:
        """Its jobs, the best first: by this metric, or else by the lowest loss."""
        order = ranking.Ranking.of(lowest, highest)
        return list(map(_job, order.best_first(self._run(lambda c: c.sweep(name)))))

    def wait(self, name: str, timeout: float | None = None) -> Job:
        """Until it has ended, well or not. After `TimeoutError` the job goes on."""

        async def poll(cluster: Cluster) -> Job:
            job = _job(await cluster.job(name))
            try:
                async with asyncio.timeout(timeout):
                    while not job.ended:
                        await asyncio.sleep(1)
                        try:
                            job = _job(await cluster.job(name))
                        except ApiError as error:
                            if not error.passing:
                                raise
            except TimeoutError:
                raise TimeoutError(f"{name} is still {job.state} after {timeout} s") from None
            return job

        return self._run(poll)

    def cancel(self, name: str) -> None:
        self._run(lambda c: lifecycle.change(c, [name], None, "cancelled", cancel=True))

    def logs(
        self,
        name: str,
        *,
        attempt: int | None = None,
        worker: int | None = None,
        tail: int | None = None,
    ) -> list[LogLine]:
        """Of one attempt, by default the latest, worker after worker."""
        lines: list[LogLine] = []
        self.stream_logs(name, lines.append, attempt=attempt, worker=worker, tail=tail)
        return lines

    def stream_logs(
        self,
        name: str,
        take: Callable[[LogLine], object],
        *,
        follow: bool = False,
        attempt: int | None = None,
        worker: int | None = None,
        tail: int | None = None,
    ) -> Job:
        """Hand over each line as it comes. With `follow`, across restarts until the job ends."""
        if follow and attempt is not None:
            raise PacelineError(
                "following goes on from the latest attempt, so it can take no other"
            )
        excerpt = logs.Excerpt(take, worker, tail)

        async def read(cluster: Cluster) -> dict[str, Any]:
            if follow:
                return await logs.follow(cluster, name, excerpt)
            await logs.read(cluster, job := await cluster.job(name), attempt, excerpt)
            return job

        return _job(self._run(read))

    def outputs(
        self, name: str, only: Sequence[str] = (), *, worker: int | None = None
    ) -> list[OutputFile]:
        """The files that `download` would fetch."""
        return self._download(name, None, only, worker, sweep=False)

    def download(
        self, name: str, folder: _Path, only: Sequence[str] = (), *, worker: int | None = None
    ) -> list[OutputFile]:
        """Fetch the job's outputs, or those that match a pattern. Run it again after a break."""
        return self._download(name, folder, only, worker, sweep=False)

    def download_sweep(
        self,
        name: str,
        folder: _Path | None,
        only: Sequence[str] = (),
        *,
        worker: int | None = None,
    ) -> list[OutputFile]:
        """Each job's into a subfolder of its name. With no folder, they are only listed."""
        return self._download(name, folder, only, worker, sweep=True)

    def _download(
        self,
        name: str,
        folder: _Path | None,
        only: Sequence[str],
        worker: int | None,
        *,
        sweep: bool,
    ) -> list[OutputFile]:
        into = None if folder is None else Path(folder)
        patterns = [only] if isinstance(only, str) else only
        return self._run(
            lambda c: tidily(download.run(c, name, into, patterns, sweep=sweep, worker=worker))
        )

    def _run(self, act: Callable[[Cluster], Awaitable[T]]) -> T:
        return cluster.run(self.namespace, self.context, act)


def _job(body: dict[str, Any]) -> Job:
    metadata = body["metadata"]
    present = (f.text for f in explain.from_status(body) if not f.topic.startswith("Attempt"))
    return Job(
        name=metadata["name"],
        state=views.state(body.get("status", {})),
        message=next(present, "") if "status" in body else "",
        metrics=ranking.results_of(body),
        sweep=metadata.get("labels", {}).get(marks.NAME),
        manifest=body,
    )
