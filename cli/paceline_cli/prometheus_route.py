"""How the command reaches Prometheus: at a given URL, through the API server, or by a port-forward.

A network policy that is enforced keeps the API server from the pod. A port-forward goes through the
kubelet, which no policy stops.
"""

import asyncio
import os
import re
import shutil
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import aiohttp

from paceline_cli import kubectl
from paceline_core.kube import ApiError, Kube, path
from paceline_core.pods import Json
from paceline_core.prometheus import (
    REFUSED,
    Prometheus,
    PrometheusError,
    QueryRefusedError,
    Source,
    read_rows,
)

_NAME, _PORT = "paceline-prometheus", 9090
# A policy drops packets, so the only sign of one is silence.
_PROXY_SECONDS, _FORWARD_SECONDS = 5, 15
_Ask = Callable[..., Awaitable[list[Json]]]


class PrometheusRoute:
    """Finds a way at the first question. Whatever that opens is closed with `stack`."""

    def __init__(self, kube: Kube, home: str, context: str | None, stack: AsyncExitStack) -> None:
        self._kube, self._home, self._context, self._stack = kube, home, context, stack
        self._lock = asyncio.Lock()
        self._ask: _Ask | None = None

    async def ask(self, endpoint: str, **parameters: str) -> list[Json]:
        async with self._lock:
            self._ask = ask = self._ask or await self._find()
        try:
            return await ask(endpoint, **parameters)
        except PrometheusError as error:
            if not isinstance(error, QueryRefusedError):
                self._ask = None  # a port-forward ends with its pod
            raise

    async def _find(self) -> _Ask:
        if url := os.environ.get("PACELINE_PROMETHEUS_URL"):
            secret = os.environ.get("PACELINE_PROMETHEUS_SECRET")
            return await self._direct(Source(url, secret=Path(secret) if secret else None))
        try:
            async with asyncio.timeout(_PROXY_SECONDS):
                await self._proxied("query", query="1")
        except TimeoutError:
            why = "the API server cannot reach it"
        except PrometheusError as error:
            why = str(error)
        else:
            return self._proxied
        if port := await self._forward():
            return await self._direct(Source(f"http://127.0.0.1:{port}"))
        raise PrometheusError(
            f"{why}. Set PACELINE_PROMETHEUS_URL, or ask to be in prometheus.viewers. Where "
            "network policies are enforced, you need kubectl and the right to port-forward to it"
        )

    async def _direct(self, source: Source) -> _Ask:
        session = await self._stack.enter_async_context(aiohttp.ClientSession())
        return Prometheus(session, source).ask

    async def _proxied(self, endpoint: str, **parameters: str) -> list[Json]:
        proxy = path("services", self._home, f"{_NAME}:{_PORT}", "proxy/api/v1", endpoint)
        try:
            return read_rows(await self._kube.get(proxy, **parameters))
        except ApiError as error:
            kind = QueryRefusedError if error.status in REFUSED else PrometheusError
            raise kind(error) from None

    async def _forward(self) -> int | None:
        """The local port."""
        if not shutil.which("kubectl"):
            return None
        words = "port-forward", "--address=127.0.0.1", "--pod-running-timeout=2s"
        forward = kubectl.running(
            kubectl.command(self._home, self._context, *words, f"deployment/{_NAME}", f":{_PORT}"),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        process = await self._stack.enter_async_context(forward)
        with suppress(TimeoutError):
            assert process.stdout
            async with asyncio.timeout(_FORWARD_SECONDS):
                line = await process.stdout.readline()
            if found := re.search(rb":(\d+) ->", line):
                return int(found[1])
        return None
