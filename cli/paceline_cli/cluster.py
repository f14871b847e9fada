"""The cluster as a user sees it: through kubeconfig, with that user's own rights."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from paceline_cli.errors import CliError
from paceline_core.api import API_VERSION, PLURAL
from paceline_core.kube import ApiError, Kube, NoClusterError, connect, default_namespace, path
from paceline_core.pods import Json
from paceline_core.prometheus import (
    Prometheus,
    PrometheusError,
    Sample,
    Source,
    read_rows,
    read_samples,
)

_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


@dataclass(frozen=True)
class Cluster:
    kube: Kube
    session: aiohttp.ClientSession
    namespace: str
    home: str
    """The namespace in which Paceline is installed."""

    def jobs_path(self, *name: str) -> str:
        return path(PLURAL, self.namespace, *name, group=API_VERSION)

    async def items(self, collection: str, **query: str) -> list[Json]:
        return [
            item async for page in self.kube.pages(collection, **query) for item in page["items"]
        ]

    async def job(self, name: str) -> Json:
        if job := await self.kube.find(self.jobs_path(_checked("job", name))):
            return job
        raise CliError(f"there is no job {name} in the namespace {self.namespace}")

    async def query(self, expression: str) -> list[Sample]:
        return read_samples(await self.ask("query", query=expression))

    async def ask(self, endpoint: str, **parameters: str) -> list[Json]:
        """Prometheus's rows. The bundled one is reached through the API server."""
        if url := os.environ.get("PACELINE_PROMETHEUS_URL"):
            secret = os.environ.get("PACELINE_PROMETHEUS_SECRET")
            source = Source(url, secret=Path(secret) if secret else None)
            return await Prometheus(self.session, source).ask(endpoint, **parameters)
        proxy = path("services", self.home, "paceline-prometheus:9090", "proxy/api/v1", endpoint)
        try:
            return read_rows(await self.kube.get(proxy, **parameters))
        except ApiError as error:
            raise PrometheusError(
                f"{error}. Set PACELINE_PROMETHEUS_URL, or ask to be in prometheus.viewers"
            ) from None


@asynccontextmanager
async def open_cluster(namespace: str | None, context: str | None) -> AsyncIterator[Cluster]:
    home = _checked("namespace", os.environ.get("PACELINE_NAMESPACE") or "paceline")
    try:
        async with connect("paceline", context) as kube, aiohttp.ClientSession() as session:
            chosen = _checked("namespace", namespace or default_namespace(context))
            yield Cluster(kube, session, chosen, home)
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
