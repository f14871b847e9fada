"""The cluster as a user sees it: through kubeconfig, with that user's own rights."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from typing import TypeVar

from paceline_cli.errors import CliError
from paceline_cli.prometheus_route import PrometheusRoute
from paceline_core.api import API_VERSION, PLURAL
from paceline_core.contract import sweep
from paceline_core.kube import ApiError, Kube, NoClusterError, connect, default_namespace, path
from paceline_core.pods import Json
from paceline_core.prometheus import (
    PrometheusError,
    Sample,
    read_samples,
)

T = TypeVar("T")
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


@dataclass(frozen=True)
class Cluster:
    kube: Kube
    prometheus: PrometheusRoute
    namespace: str
    home: str
    """The namespace in which Paceline is installed."""
    context: str | None

    def jobs_path(self, *name: str) -> str:
        return path(PLURAL, self.namespace, *name, group=API_VERSION)

    async def items(self, collection: str, **query: str) -> list[Json]:
        return [
            item async for page in self.kube.pages(collection, **query) for item in page["items"]
        ]

    async def to_show(self, collection: str, **query: str) -> list[Json]:
        """From the API server's cache, which is much faster, and may be a moment behind."""
        return await self.items(collection, resourceVersion="0", **query)

    async def job(self, name: str) -> Json:
        if job := await self.kube.find(self.jobs_path(_checked("job", name))):
            return job
        raise CliError(f"there is no job {name} in the namespace {self.namespace}")

    async def find(self, kind: str, name: str) -> Json | None:
        """An object of the core API in the namespace."""
        return await self.kube.find(path(f"{kind.lower()}s", self.namespace, _checked(kind, name)))

    async def sweep(self, name: str, to_show: str | None = None) -> list[Json]:
        """In the namespace, or else in a collection that is only to be shown."""
        selector = f"{sweep.NAME}={_checked('sweep', name)}"
        read = self.to_show if to_show else self.items
        if jobs := await read(to_show or self.jobs_path(), labelSelector=selector):
            return sorted(jobs, key=lambda job: len(job["metadata"]["name"]))  # 9 before 10
        raise CliError(f"there is no sweep {name} in the namespace {self.namespace}")

    async def named(self, names: Sequence[str], sweep: str | None) -> list[Json]:
        if bool(names) == bool(sweep):
            raise CliError("name one or more jobs, or a sweep with --sweep")
        return await self.sweep(sweep) if sweep else [await self.job(name) for name in names]

    async def set_policy(self, job: str, **fields: bool) -> Json:
        return await self.kube.patch(self.jobs_path(job), {"spec": {"runPolicy": fields}})

    async def query(self, expression: str) -> list[Sample]:
        return read_samples(await self.prometheus.ask("query", query=expression))


def run(namespace: str | None, context: str | None, act: Callable[[Cluster], Awaitable[T]]) -> T:
    """Connect, and wait for `act`. A notebook's own loop is left alone, by way of a thread."""

    async def connected() -> T:
        async with open_cluster(namespace, context) as cluster:
            return await act(cluster)

    if not _loop_is_running():
        return asyncio.run(connected())
    loop = asyncio.new_event_loop()
    task = loop.create_task(connected())
    with closing(loop), ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # if the cell was interrupted


def _loop_is_running() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


@asynccontextmanager
async def open_cluster(namespace: str | None, context: str | None) -> AsyncIterator[Cluster]:
    home = _checked("namespace", os.environ.get("PACELINE_NAMESPACE") or "paceline")
    try:
        async with connect("paceline", context) as kube, AsyncExitStack() as stack:
            chosen = _checked("namespace", namespace or default_namespace(context))
            yield Cluster(kube, PrometheusRoute(kube, home, context, stack), chosen, home, context)
    except ApiError as error:
        absent = error.status == 404 and "page not found" in str(error)
        raise CliError("Paceline is not installed in this cluster" if absent else error) from None
    except NoClusterError as error:
        raise CliError(error) from None
    except PrometheusError as error:
        raise CliError(f"cannot read Prometheus: {error}") from None


def _checked(what: str, name: str) -> str:
    """Names go into URLs and queries, so only real ones may."""
    if not _NAME.fullmatch(name):
        raise CliError(f"{name!r} is not the name of a {what}")
    return name
