"""Queries against Prometheus."""

import asyncio
import base64
import logging
import ssl
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import aiohttp
import orjson

# No measurement comes near this, and products of smaller numbers stay finite.
_LARGEST = 1e30
_AT_ONCE = 4
REFUSED = (400, 422)
"""The statuses with which Prometheus says that one query is at fault."""
_log = logging.getLogger(__name__)


class PrometheusError(Exception):
    """It could not be reached, refused the query, or answered only in part."""


class QueryRefusedError(PrometheusError):
    """It would answer other queries. Managed services support only a part of PromQL."""


@dataclass(frozen=True, slots=True)
class Sample:
    labels: dict[str, str]
    value: float


@dataclass(frozen=True)
class Source:
    url: str
    poll_seconds: float = 15
    secret: Path | None = None
    """A folder with any of: `token`; `username` and `password`; `tenant`; `ca.crt`; `tls.crt` and
    `tls.key`. It is read for each query, so a renewed Secret needs no restart."""


Ask = Callable[[str], Awaitable[list[Sample]]]
"""Answers one query, or raises PrometheusError."""


async def ask_each(ask: Ask, queries: Mapping[str, str]) -> dict[str, list[Sample]]:
    """A few at a time, since the answers about a large cluster take much memory.

    A query that is refused has no samples, unless all are.
    """
    slots, refusals = asyncio.Semaphore(_AT_ONCE), dict[str, QueryRefusedError]()

    async def answer(query: str) -> list[Sample]:
        try:
            async with slots:
                return await ask(query)
        except QueryRefusedError as error:
            refusals[query] = error
            return []

    try:
        async with asyncio.TaskGroup() as tasks:
            asking = {key: tasks.create_task(answer(query)) for key, query in queries.items()}
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    for query, refusal in refusals.items():
        if refusals.keys() == set(queries.values()):
            raise refusal
        _warn_once(query, str(refusal))
    return {key: task.result() for key, task in asking.items()}


@lru_cache(maxsize=256)
def _warn_once(query: str, refusal: str) -> None:
    _log.warning("going on without %s, which Prometheus refuses: %s", query, refusal)


def read_rows(answer: Any) -> list[dict[str, Any]]:
    """The result of a query. An answer that says it is incomplete counts as none."""
    match answer:
        case {"status": "error"}:
            raise PrometheusError(f"the query failed: {str(answer.get('error'))[:200]}")
        case {"isPartial": True}:
            raise PrometheusError("the answer is partial")
        # Thanos and remote reads warn of a store that is down. PromQL's own notes lose no data.
        case {"warnings": list(notes)} if any(not str(n).startswith("PromQL") for n in notes):
            raise PrometheusError(f"the answer may be partial: {str(notes)[:200]}")
        case {"data": {"result": list(rows)}}:
            return [row for row in rows if isinstance(row, dict)]
    raise PrometheusError(f"the answer is no query result: {str(answer)[:200]}")


def read_samples(rows: Iterable[dict[str, Any]]) -> list[Sample]:
    """Those rows that have labels and a plausible number. A native histogram, say, has none."""
    samples = []
    for row in rows:
        try:
            labels, value = dict(row["metric"]), float(row["value"][1])
        except (LookupError, TypeError, ValueError):
            continue
        if abs(value) < _LARGEST and all(isinstance(text, str) for text in labels.values()):
            samples.append(Sample(labels, value))
    return samples


class Prometheus:
    def __init__(self, session: aiohttp.ClientSession, source: Source) -> None:
        self._session, self._secret = session, source.secret
        self._url = source.url.rstrip("/") + "/api/v1/"

    async def query(self, expression: str) -> list[Sample]:
        return read_samples(await self.ask("query", query=expression))

    async def ask(self, endpoint: str, **parameters: str) -> list[dict[str, Any]]:
        try:
            timeout = aiohttp.ClientTimeout(total=15)
            async with self._session.post(
                self._url + endpoint,
                data=parameters,
                timeout=timeout,
                headers=self._headers(),
                ssl=_tls(self._secret, self._read("ca.crt"), self._read("tls.crt")),
            ) as response:
                body = await response.read()
                if response.status != 200:
                    kind = QueryRefusedError if response.status in REFUSED else PrometheusError
                    raise kind(f"{response.status}: {body[:200].decode(errors='replace')}")
            return read_rows(orjson.loads(body))
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise PrometheusError(f"{self._url}: {str(error) or 'timed out'}") from error

    def _headers(self) -> dict[str, str]:
        headers = {}
        if token := self._read("token"):
            headers["Authorization"] = f"Bearer {token}"
        elif user := self._read("username"):
            pair = f"{user}:{self._read('password')}".encode()
            headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        if tenant := self._read("tenant"):
            headers["X-Scope-OrgID"] = tenant
        return headers

    def _read(self, name: str) -> str:
        file = self._secret and self._secret / name
        return file.read_text().rstrip("\r\n") if file and file.exists() else ""


@lru_cache(maxsize=1)
def _tls(folder: Path | None, authority: str, certificate: str) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=authority or None)
    if folder and certificate:
        context.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    return context
