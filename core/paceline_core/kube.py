"""The Kubernetes API as plain JSON.

The official client supplies credentials and connections. Its models are left out: they cost
forty times what parsing does.
"""

import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import getproxies

import aiohttp
import orjson
import yaml
from kubernetes.aio import client, config

from paceline_core.clock import ClusterClock
from paceline_core.pods import Json

MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
_JSON = "application/json"
_ONLY_METADATA = f"{_JSON};as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_TIMEOUT = aiohttp.ClientTimeout(total=30)
_ENDLESS = aiohttp.ClientTimeout(sock_connect=10)


class ApiError(Exception):
    """The API server refused. `status` is 0 if it could not be reached."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def passing(self) -> bool:
        """Whether the same request may well succeed later."""
        return self.status in (0, 429) or self.status >= 500


class NoClusterError(Exception):
    """There are no credentials for any cluster."""


def path(resource: str, namespace: str | None = None, *rest: str, group: str = "") -> str:
    """`group` has the form `coordination.k8s.io/v1`; the default is the core group."""
    scope = ["namespaces", namespace] if namespace else []
    return "/".join([f"/apis/{group}" if group else "/api/v1", *scope, resource, *rest])


class Kube:
    def __init__(self, api: Any, log_in: Callable[[], Awaitable[None]]) -> None:
        self._api, self._log_in = api, log_in
        self.clock = ClusterClock()

    async def get(self, path: str, **query: str) -> Json:
        return await self._call("GET", path, query)

    async def find(self, path: str) -> Json | None:
        """None if there is no such object."""
        try:
            return await self.get(path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def create(self, path: str, body: Json, **query: str) -> Json:
        return await self._call("POST", path, query, body)

    async def replace(self, path: str, body: Json) -> Json:
        return await self._call("PUT", path, {}, body)

    async def patch(self, path: str, body: Json, kind: str = MERGE) -> Json:
        return await self._call("PATCH", path, {}, body, kind)

    async def delete(self, path: str, uid: str | None, grace_seconds: int | None = None) -> None:
        """Delete the object with this UID, or with any. One that is gone is no error."""
        options: Json = {"preconditions": {"uid": uid}, "propagationPolicy": "Background"}
        if grace_seconds is not None:
            options["gracePeriodSeconds"] = grace_seconds
        try:
            await self._call("DELETE", path, {}, options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise

    async def store(self, namespace: str, name: str, data: Mapping[str, str]) -> None:
        """Set these keys of a ConfigMap, which is made if there is none."""
        body = {"metadata": {"name": name}, "data": data}
        try:
            await self.patch(path("configmaps", namespace, name), body)
        except ApiError as error:
            if error.status != 404:
                raise
            await self.create(path("configmaps", namespace), body)

    def pages(self, path: str, **query: str) -> AsyncIterator[Json]:
        """A list in pieces, so that a large one is never in memory whole."""
        return self._pages(path, query, _JSON)

    async def metadata(self, path: str, **query: str) -> list[Json]:
        """Of each object in a list. The server leaves out the rest, which may be large."""
        pages = self._pages(path, query, _ONLY_METADATA)
        return [item["metadata"] async for page in pages for item in page["items"] or ()]

    async def _pages(self, path: str, query: Mapping[str, str], kind: str) -> AsyncIterator[Json]:
        query = {"limit": "500", **query}
        while True:
            page = await self._call("GET", path, query, kind=kind)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query = {**query, "continue": token}

    async def watch(self, path: str, seconds: int, **query: str) -> AsyncIterator[Json]:
        """Events until the server ends the watch. A connection that dies silently is an error."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        timeout = aiohttp.ClientTimeout(total=seconds + 15, sock_connect=10)
        async for line in self._lines(path, query, timeout):
            event = orjson.loads(line)
            if event["type"] == "ERROR":
                raise ApiError(event["object"]["code"], event["object"]["message"])
            yield event

    def lines(self, path: str, **query: str) -> AsyncIterator[bytes]:
        """A stream of text, such as a log, for as long as it lasts."""
        return self._lines(path, query, _ENDLESS, unfinished=True)

    async def tail(self, path: str, size: int, **query: str) -> bytes:
        """The last bytes of a stream of text. They start with a whole line, if they hold one."""
        async with self._open("GET", path, query, limits=_ENDLESS) as response:
            end = b""
            async for chunk in response.content.iter_any():
                end = (end + chunk)[-size - 1 :]
        return end if len(end) <= size else end.partition(b"\n")[2] or end[1:]

    async def _lines(
        self,
        path: str,
        query: Mapping[str, str],
        limits: aiohttp.ClientTimeout,
        unfinished: bool = False,
    ) -> AsyncIterator[bytes]:
        async with self._open("GET", path, query, limits=limits) as response:
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    yield line
            if rest and unfinished:
                yield rest

    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Json | None = None,
        kind: str = _JSON,
    ) -> Json:
        async with self._open(method, path, query, body, kind) as response:
            answer: Json = orjson.loads(await response.read())
            return answer

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Json | None = None,
        kind: str = _JSON,
        limits: aiohttp.ClientTimeout = _TIMEOUT,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        send = partial(self._send, method, path, query, body, kind, limits)
        try:
            sent, response = time.time(), await send()
            if response.status == 401:  # a token from an exec plugin lasts some minutes
                response.release()
                with suppress(NoClusterError):
                    await self._log_in()
                sent, response = time.time(), await send()
            async with response:
                # What a pod or a Service answers through the API server has that node's date.
                if not path.endswith("/log") and "/proxy/" not in path:
                    self.clock.observe(response.headers.get("Date"), sent, time.time())
                if response.status >= 400:
                    raise ApiError(response.status, _message(await response.read()))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            why = str(error) or "timed out"
            raise ApiError(0, f"cannot reach the API server: {why}") from error

    async def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Json | None,
        kind: str,
        limits: aiohttp.ClientTimeout,
    ) -> aiohttp.ClientResponse:
        """`kind` is the media type of the body, or of the answer to a request without one."""
        _, url, headers, _, _ = await self._api.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": kind if body is None else _JSON, "Content-Type": kind},
            auth_settings=["BearerToken"],
        )
        reply = await self._api.call_api(method, url, headers, body, _request_timeout=limits)
        response: aiohttp.ClientResponse = reply.response
        return response


def _message(body: bytes) -> str:
    try:
        return str(orjson.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body[:500].decode(errors="replace")


def _inside(context: str | None) -> bool:
    return (
        not context and "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ
    )


def default_namespace(context: str | None) -> str:
    """As kubectl would choose it. Call it once `connect` has found the context."""
    if _inside(context):
        return Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text()
    contexts, current = config.list_kube_config_contexts(os.environ.get("KUBECONFIG"))
    chosen = next((each for each in contexts if each["name"] == context), current)
    return str(chosen["context"].get("namespace") or "default")


@asynccontextmanager
async def connect(user_agent: str, context: str | None = None) -> AsyncIterator[Kube]:
    """With the pod's ServiceAccount inside a cluster, else with the kubeconfig."""
    # Otherwise each request would look for a proxy and a .netrc, in a thread.
    settings = client.Configuration(client_session_kwargs={"trust_env": bool(getproxies())})
    await _log_in(settings, context)
    async with client.ApiClient(settings) as api:
        api.user_agent = user_agent
        yield Kube(api, partial(_log_in, settings, context))


async def _log_in(settings: Any, context: str | None) -> None:
    try:
        if _inside(context):
            config.load_incluster_config(settings)
        else:
            file = os.environ.get("KUBECONFIG")
            await config.load_kube_config(file, context, client_configuration=settings)
    except (config.ConfigException, yaml.YAMLError, OSError, TypeError) as error:
        raise NoClusterError(f"no such cluster is configured; set KUBECONFIG ({error})") from None
