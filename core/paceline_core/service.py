"""What the three services share: logs, probes, metrics and stopping."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any

import orjson
import prometheus_client
from aiohttp import web

from paceline_core.kube import ApiError, NoClusterError
from paceline_core.times import format_time

_log = logging.getLogger(__name__)


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_time(record.created, microseconds=True),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().encode(errors="replace").decode(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return orjson.dumps(line).decode()


def collect_garbage_seldom() -> None:
    """The caches hold many objects and no cycles. By default they would be searched again and
    again, for a tenth of a second each time in a large cluster."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def run(main: Coroutine[Any, Any, None]) -> int:
    """Run a service until SIGTERM or SIGINT cancels it, and return the process's exit code."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    collect_garbage_seldom()

    async def until_signalled() -> None:
        task = asyncio.create_task(main)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    code = 0
    try:
        asyncio.run(until_signalled())
    except* (NoClusterError, ApiError, OSError) as errors:
        cause: BaseException = errors
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        _log.error("stopping: %s", cause)
        code = 1
    return code


@asynccontextmanager
async def serving(app: web.Application, host: str | None, port: int) -> AsyncIterator[None]:
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield
    finally:
        await runner.cleanup()


def status_app(
    *,
    alive: Callable[[], bool],
    ready: Callable[[], bool],
    registry: prometheus_client.CollectorRegistry = prometheus_client.REGISTRY,
) -> web.Application:
    """Serves `/healthz`, `/readyz` and `/metrics`."""

    async def probe(request: web.Request) -> web.Response:
        well = alive() and (request.path == "/healthz" or ready())
        return web.Response(status=200 if well else 503, text="ok" if well else "not ok")

    async def metrics(_: web.Request) -> web.Response:
        body = await asyncio.to_thread(prometheus_client.generate_latest, registry)
        return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4"})

    app = web.Application()
    app.add_routes([web.get("/healthz", probe), web.get("/readyz", probe)])
    app.add_routes([web.get("/metrics", metrics)])
    return app
