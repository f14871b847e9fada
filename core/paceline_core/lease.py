"""One leader among replicas, by compare-and-swap on a Lease.

Expiry is judged on the watcher's own clock, so clocks need not agree. A leader that cannot renew
stops before anyone else may take over, even if its request hangs, and then stands by again.
"""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from paceline_core.kube import ApiError, Kube, path
from paceline_core.pods import Json
from paceline_core.times import format_time

_log = logging.getLogger(__name__)
_RELEASE_SECONDS = 2


@dataclass(frozen=True)
class LeaseTimes:
    """In seconds. The defaults keep a leader while each request takes up to 10 s."""

    duration: int = 30
    """How long a standby waits for a silent leader."""
    renew_deadline: int = 24
    """How long a leader goes on without a renewal."""
    retry_period: int = 2

    def __post_init__(self) -> None:
        if not 0 < self.retry_period < self.renew_deadline < self.duration:
            raise ValueError(
                f"the Lease's retry period ({self.retry_period} s) must be shorter than its renew "
                f"deadline ({self.renew_deadline} s), and that than its duration "
                f"({self.duration} s)"
            )


class _LeaseLostError(Exception):
    """Another replica may be the leader by now."""


class Lease:
    def __init__(self, kube: Kube, namespace: str, name: str, times: LeaseTimes) -> None:
        self._kube, self._name, self._times = kube, name, times
        self._leases = path("leases", namespace, group="coordination.k8s.io/v1")
        # A pod runs one copy of its container, so after a crash it need not wait for its own Lease.
        unique = os.environ.get("PACELINE_POD_UID") or secrets.token_hex(4)
        self._identity = f"{socket.gethostname()}_{unique}"
        self._held: Json | None = None
        self.reachable = False
        """The API server answered the last request."""
        self._seen: tuple[str, float] = ("", 0.0)

    async def lead(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run `work` whenever this replica leads, until it returns. Losing the Lease cancels it."""
        finished = False
        try:
            while not finished:
                acquired = await self._acquire()
                _log.info("leading as %s", self._identity)
                try:
                    async with asyncio.TaskGroup() as tasks:
                        renewing = tasks.create_task(self._renew(acquired))
                        await work()
                        renewing.cancel()
                    finished = True
                except* _LeaseLostError:
                    _log.warning("lost the lease %s; standing by", self._name)
        finally:
            await self._release()

    async def _acquire(self) -> float:
        """Return when the write was sent that got it, if there is still time to renew."""
        while True:
            sent = await self._try()
            if sent is not None and time.monotonic() < sent + self._times.renew_deadline:
                return sent
            await asyncio.sleep(self._times.retry_period)

    async def _renew(self, renewed: float) -> None:
        limit, loop = self._times.renew_deadline, asyncio.get_running_loop()
        try:
            async with asyncio.timeout(renewed + limit - time.monotonic()) as deadline:
                while True:
                    await asyncio.sleep(self._times.retry_period)
                    if (sent := await self._try()) is not None:
                        deadline.reschedule(loop.time() + sent + limit - time.monotonic())
        except TimeoutError:
            raise _LeaseLostError from None

    async def _try(self) -> float | None:
        """When the write was sent, if it succeeded. A holder renews in one request."""
        try:
            lease = self._held or await self._kube.find(f"{self._leases}/{self._name}")
            sent = None
            if lease is None or self._open_to_us(lease):
                sent = time.monotonic()
                self._held = await self._claim(lease)
        except ApiError as error:
            self._held, self.reachable = None, error.status in (404, 409)
            if not self.reachable:
                _log.warning("lease %s: %s", self._name, error)
            return None
        self.reachable = True
        return sent

    async def _claim(self, lease: Json | None) -> Json:
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._times.duration,
            "renewTime": format_time(time.time(), microseconds=True),
        }
        if lease is None:
            body = {"metadata": {"name": self._name}, "spec": spec}
            return await self._kube.create(self._leases, body)
        return await self._write({**lease, "spec": spec})

    async def _write(self, lease: Json) -> Json:
        return await self._kube.replace(f"{self._leases}/{self._name}", lease)

    def _open_to_us(self, lease: Json) -> bool:
        version, spec = lease["metadata"]["resourceVersion"], lease["spec"]
        if version != self._seen[0]:
            self._seen = (version, time.monotonic())
        # The holder's own duration counts: during an upgrade it may differ from ours.
        duration = spec.get("leaseDurationSeconds") or self._times.duration
        expired = time.monotonic() - self._seen[1] > duration
        return expired or spec.get("holderIdentity") in (None, "", self._identity)

    async def _release(self) -> None:
        """So that the next leader need not wait for the lease to run out."""
        if self._held:
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_RELEASE_SECONDS):
                    await self._write({**self._held, "spec": {}})
