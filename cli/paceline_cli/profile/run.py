"""One run: a pod for each chosen device, all at once, and each result stored as it arrives.

A pod gives way to any other that comes to share its device, and is deleted however the run ends.
"""

import asyncio
import secrets
import signal
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from paceline_cli import output
from paceline_cli.cluster import Cluster
from paceline_cli.profile import inventory, pod
from paceline_cli.profile.choice import Candidate, Selection, taken
from paceline_cli.profile.pod import NotMeasuredError, PodSettings, SkippedError
from paceline_cli.profile.store import store
from paceline_core.contract.device_profiles import DeviceProfile, read_profile
from paceline_core.kube import ApiError, path
from paceline_core.pods import Json
from paceline_core.times import format_time

T = TypeVar("T")
_POLL_SECONDS, _LEAVE_SECONDS = 1, 10


@dataclass(frozen=True)
class ModelResult:
    """What became of one model and driver. Only a dry run leaves one `idle`."""

    model: str
    driver: str
    outcome: Literal["stored", "skipped", "failed", "idle"]
    node: str | None = None
    reason: str = ""
    profile: DeviceProfile | None = None


def preview(selection: Selection) -> ModelResult:
    if selection.target is None:
        return ModelResult(selection.model, selection.driver, "skipped", reason=selection.reason)
    return ModelResult(selection.model, selection.driver, "idle", selection.target.node.name)


class Profiler:
    """Measures devices, and stores their profiles."""

    def __init__(self, cluster: Cluster, settings: PodSettings) -> None:
        self._cluster, self._kube, self._settings = cluster, cluster.kube, settings

    async def run(self, selections: Sequence[Selection]) -> list[ModelResult]:
        await self._delete_abandoned()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._profile(each)) for each in selections]
        return [task.result() for task in tasks]

    async def _profile(self, selection: Selection) -> ModelResult:
        result, target = preview(selection), selection.target
        if target is None:
            return result
        what = f"{target.model} on {target.node.name}"
        output.tell(f"measuring {what}")
        try:
            profile = as_profile(target, await self._measure(target), time.time())
            await store(self._kube, self._cluster.home, profile)
            result = replace(result, outcome="stored", profile=profile)
        except SkippedError as error:
            result = replace(result, outcome="skipped", reason=f"{result.node}: {error}")
        except (NotMeasuredError, ApiError) as error:
            result = replace(result, outcome="failed", reason=f"{result.node}: {error}")
        output.tell(f"{result.outcome} {what}")
        return result

    async def _measure(self, target: Candidate) -> Json:
        limit = self._settings.timeout_seconds
        try:
            async with asyncio.timeout(limit), self._pod_on(target) as token:
                return await self._follow(target, token)
        except TimeoutError:
            advice = "raise --timeout if the image is slow to pull"
            raise NotMeasuredError(f"no result in {limit} s; {advice}") from None

    @asynccontextmanager
    async def _pod_on(self, target: Candidate) -> AsyncIterator[str]:
        """Create the pod once no other is measuring on the node, and yield its token."""
        token = secrets.token_hex(8)
        try:
            await self._give_way(target, planned=True)
            while not await self._create(pod.manifest(target, self._settings, token)):
                await self._delete_abandoned()
                await asyncio.sleep(_POLL_SECONDS)
                await self._give_way(target, planned=True)
            yield token
        finally:
            await _uninterrupted(self._clean_up(target, token))

    async def _create(self, manifest: Json) -> bool:
        """False if the name is taken."""
        try:
            await _uninterrupted(self._kube.create(self._pods(), manifest))
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True

    async def _follow(self, target: Candidate, token: str) -> Json:
        began = time.monotonic()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                body = await self._find(target, token)
                # Also after the pod has ended, since a neighbour would have spoilt its figures.
                if not target.exclusive:
                    await self._give_way(target, planned=False)
            except ApiError as error:
                if error.passing:
                    continue
                raise
            if body is None or "deletionTimestamp" in body["metadata"]:
                raise NotMeasuredError("the pod was deleted")
            if figures := pod.read_figures(body, time.monotonic() - began):
                return figures

    async def _give_way(self, target: Candidate, *, planned: bool) -> None:
        node = target.node.name
        own = f"{self._settings.namespace}/{pod.pod_name(node)}"
        present = await inventory.occupants_of(self._cluster, node, planned=planned)
        others = [each for each in present if each.name != own]
        if reason := taken(replace(target, occupants=others)):
            raise SkippedError(reason)

    async def _find(self, target: Candidate, token: str) -> Json | None:
        body = await self._kube.find(self._pods(pod.pod_name(target.node.name)))
        return body if body and body["metadata"].get("labels", {}).get(pod.LABEL) == token else None

    async def _clean_up(self, target: Candidate, token: str) -> None:
        """Look for the pod, since a request to create it may have succeeded without an answer."""
        try:
            if body := await self._find(target, token):
                await self._delete(body)
            # Until it has gone, the next run would find the device taken.
            deadline = time.monotonic() + _LEAVE_SECONDS
            while body and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS / 4)
                body = await self._find(target, token)
        except ApiError as error:
            name = f"{self._settings.namespace}/{pod.pod_name(target.node.name)}"
            output.tell(f"warning: the pod {name} may be left: {error}")

    async def _delete_abandoned(self) -> None:
        for body in await self._cluster.items(self._pods(), labelSelector=pod.LABEL):
            if pod.is_abandoned(body, time.time()):
                await self._delete(body)

    async def _delete(self, body: Json) -> None:
        await self._kube.delete(self._pods(body["metadata"]["name"]), body["metadata"]["uid"])

    def _pods(self, *name: str) -> str:
        return path("pods", self._settings.namespace, *name)


def as_profile(target: Candidate, figures: Json, now: float) -> DeviceProfile:
    """The pod says only how fast the device is. What it is comes from the cluster."""
    identity = {"model": target.model, "driver": target.driver, "node": target.node.name}
    profile = read_profile(figures | identity | {"measured_at": format_time(now)})
    if profile is None:
        raise NotMeasuredError("the pod's figures cannot be read")
    if (profile.device_type == "cpu") != (target.resource is None):
        raise NotMeasuredError(f"the pod measured the wrong device: {profile.device_type}")
    return profile


def cancel_on_termination() -> None:
    """Let `kill` and a closed terminal cancel the current task, as Ctrl-C does."""
    if task := asyncio.current_task():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)


async def _uninterrupted(request: Coroutine[Any, Any, T]) -> T:
    """On Ctrl-C, finish the request first. Cut short, it might create a pod after the clean-up."""
    task = asyncio.create_task(request)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(ApiError):
            await task
        raise
