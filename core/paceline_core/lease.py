"""One leader among replicas, by compare-and-swap on a Lease.

Expiry is judged on the watcher's own clock, so clocks need not agree. A leader that cannot renew
stops well before anyone else may take over, even if its request hangs.
"""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from paceline_core.kube import ApiError, Kube, path
from paceline_core.pods import Json
from paceline_core.times import format_time

_log = logging.getLogger(__name__)
_DURATION, _RENEW_DEADLINE, _RETRY = 15, 10, 2


class LeaseLostError(Exception):
    """The process must exit: another may be the leader by now."""


class Lease:
    def __init__(self, kube: Kube, namespace: str, name: str) -> None:
        self._kube, self._name = kube, name
        self._leases = path("leases", namespace, group="coordination.k8s.io/v1")
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._held: Json = {}
        self.reachable = False
        """The API server answered the last request."""
        self._seen: tuple[str, float] = ("", 0.0)

    async def lead(self, work: Callable[[], Awaitable[None]]) -> None:
        """Wait to be the leader, then run `work` for as long as that lasts."""
        while True:
            asked = time.monotonic()
            if await self._try():
                break
            await asyncio.sleep(_RETRY)
        _log.info("leading as %s", self._identity)
        try:
            async with asyncio.TaskGroup() as tasks:
                renewing = tasks.create_task(self._renew(asked))
                await work()
                renewing.cancel()
        finally:
            await self._release()

    async def _renew(self, renewed: float) -> None:
        try:
            async with asyncio.timeout(renewed + _RENEW_DEADLINE - time.monotonic()) as deadline:
                while True:
                    await asyncio.sleep(_RETRY)
                    asked = asyncio.get_running_loop().time()
                    if await self._try():
                        deadline.reschedule(asked + _RENEW_DEADLINE)
        except TimeoutError:
            raise LeaseLostError(f"could not renew the lease {self._name}") from None

    async def _try(self) -> bool:
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _DURATION,
            "renewTime": format_time(time.time(), microseconds=True),
        }
        try:
            lease = await self._kube.find(f"{self._leases}/{self._name}")
            if lease is None:
                body = {"metadata": {"name": self._name}, "spec": spec}
                self._held = await self._kube.create(self._leases, body)
            elif self._open_to_us(lease):
                self._held = await self._write({**lease, "spec": spec})
            else:
                self.reachable = True
                return False
        except ApiError as error:
            self.reachable = error.status == 409
            if not self.reachable:
                _log.warning("lease %s: %s", self._name, error)
            return False
        self.reachable = True
        return True

    async def _write(self, lease: Json) -> Json:
        return await self._kube.replace(f"{self._leases}/{self._name}", lease)

    def _open_to_us(self, lease: Json) -> bool:
        version = lease["metadata"]["resourceVersion"]
        if version != self._seen[0]:
            self._seen = (version, time.monotonic())
        holder = lease["spec"].get("holderIdentity")
        return holder in (None, "", self._identity) or time.monotonic() - self._seen[1] > _DURATION

    async def _release(self) -> None:
        """So that the next leader need not wait for the lease to run out."""
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RETRY):
                await self._write({**self._held, "spec": {}})
