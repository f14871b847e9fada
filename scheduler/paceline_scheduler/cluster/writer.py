"""Carries out decisions: writes plans on pods, lifts their gates, and evicts gangs."""

import asyncio
import logging
from collections.abc import Collection, Coroutine, Mapping, Sequence
from typing import Any, NamedTuple

from paceline_core.contract import gang as contract
from paceline_core.kube import STRATEGIC, ApiError, Kube, path
from paceline_core.pods import Json
from paceline_core.times import format_time
from paceline_scheduler.cluster.holds import TOLERATION, NodeHolds
from paceline_scheduler.cluster.notices import Notice
from paceline_scheduler.cluster.objects import KEEP, GangPod, WatchedPod
from paceline_scheduler.cluster.state import ClusterState, PodPlan
from paceline_scheduler.model import rules

_log = logging.getLogger(__name__)
_AT_ONCE = 16
# One budget refuses with 429, and several that cover one pod with 500.
_REFUSED_BY_BUDGETS = (429, 500)
_LIFT = {"schedulingGates": [{"name": contract.GATE, "$patch": "delete"}]}


class Mark(NamedTuple):
    """The annotation that says why a pod is evicted."""

    key: str
    message: str


_IN_AN_OWNERS_WAY = Mark(
    contract.EVICTED, "Reclaimed: it keeps another team from the devices that it is guaranteed"
)


class Writer:
    """Each call records its effect in the state at once, and writes in the background. A write
    that fails is forgotten, and the next cycle decides again."""

    def __init__(self, kube: Kube, state: ClusterState, tasks: asyncio.TaskGroup) -> None:
        self._kube, self._state, self._tasks = kube, state, tasks
        self._holds = NodeHolds(kube)
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def release(
        self, worker: GangPod, plan: PodPlan, notes: Mapping[str, str], spares: Sequence[str] | None
    ) -> None:
        """With `spares`, kube-scheduler looks at only those nodes and the planned one."""
        annotations = {
            **notes,
            **{key: KEEP[key] for key in worker.member.keep},
            contract.PLANNED_NODE: plan.node,
            contract.PLANNED_AT: format_time(plan.at),
            contract.WORLD_SIZE: str(plan.world_size),
            contract.WAITING: None,
        }
        spec: Json = dict(_LIFT) if worker.member.gated else {}
        if spares is not None and worker.member.narrowable:
            annotations[contract.NARROWED] = "true"
            spec["affinity"] = {"nodeAffinity": rules.narrowed_to([plan.node, *spares])}
        if worker.pod.uid in self._state.pods.records:
            self._state.assume(worker.pod.uid, plan)
            self._spawn(worker.pod, self._release(worker.pod, annotations, spec, plan.node))

    def notify(self, notice: Notice) -> None:
        pod = notice.first.pod
        if notice.is_news:
            self._spawn(pod, self._patch(pod, {notice.key: notice.message}))
        # With no gate and no plan, the extender refuses a pod, and autoscalers see that.
        for worker in notice.ungate:
            spec: Json = dict(_LIFT)
            if worker.member.lacks_affinity and (least := worker.member.demand.devices.min_memory):
                spec["affinity"] = {"nodeAffinity": rules.with_gpu_memory(least)}
            self._spawn(worker.pod, self._patch(worker.pod, {}, spec))

    def ask_to_move(self, worker: GangPod, node: str, until: float) -> None:
        note = {contract.MOVE_TO: f"{node}={format_time(until)}"}
        self._spawn(worker.pod, self._patch(worker.pod, note))

    def evict(self, worker: GangPod, mark: Mark) -> None:
        self._spawn(worker.pod, self._evict_marked(worker.pod, mark))

    def take_back(self, worker: GangPod, mark: Mark, now: float) -> None:
        """Evict a borrower's pod. Its disruption budget must not keep another team's GPUs."""
        self._spawn(worker.pod, self._take_back(worker.pod, mark, now))

    def preempt(self, pod: WatchedPod, gang: str, now: float, *, reclaims: bool) -> None:
        """Evict a pod that is in no gang, and hold its node for this one."""
        if pod.node:
            self._holds.add(pod.node, gang, now)
            self._spawn(pod, self._preempt(pod, pod.node, now, reclaims))

    def expire_holds(self, needy: Collection[str], now: float) -> None:
        """Open the nodes that are held for any gang but these."""
        for node in self._holds.expire(self._state.nodes.records.values(), needy, now):
            self._tasks.create_task(self._holds.sync(node))

    async def _preempt(self, pod: WatchedPod, node: str, now: float, reclaims: bool) -> None:
        await self._holds.sync(node)
        await (self._take_back(pod, _IN_AN_OWNERS_WAY, now) if reclaims else self._evict(pod))

    async def _evict_marked(self, pod: WatchedPod, mark: Mark) -> None:
        await self._patch(pod, {mark.key: mark.message})
        try:
            await self._evict(pod)
        except ApiError as error:
            if error.status:  # or the mark would explain a later eviction that is not ours
                await self._patch(pod, {mark.key: None})
            raise

    async def _take_back(self, pod: WatchedPod, mark: Mark, now: float) -> None:
        await self._patch(pod, {mark.key: mark.message})
        try:
            await self._evict(pod)
        except ApiError as error:
            if error.status not in _REFUSED_BY_BUDGETS:
                raise
            where = path("pods", pod.namespace, pod.name)
            condition = {"type": "DisruptionTarget", "status": "True", "message": mark.message}
            condition |= {"reason": "PreemptionByScheduler", "lastTransitionTime": format_time(now)}
            body = {"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}
            await self._kube.patch(f"{where}/status", body, STRATEGIC)
            await self._kube.delete(where, pod.uid)

    async def _release(
        self, pod: WatchedPod, annotations: Mapping[str, str | None], spec: Json, node: str
    ) -> None:
        try:
            if node in self._holds:
                # A patch replaces the whole list, and the records do not keep all of it.
                body = await self._kube.get(path("pods", pod.namespace, pod.name))
                spec["tolerations"] = [*body["spec"].get("tolerations", ()), TOLERATION]
            await self._patch(pod, annotations, spec)
        except ApiError:
            # The write may have landed all the same. Give the watch time to show it.
            asyncio.get_running_loop().call_later(2, self._state.assume, pod.uid, None)
            raise

    async def _evict(self, pod: WatchedPod) -> None:
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        }
        await self._kube.create(path("pods", pod.namespace, pod.name, "eviction"), eviction)

    async def _patch(
        self, pod: WatchedPod, annotations: Mapping[str, str | None], spec: Json | None = None
    ) -> None:
        # With the UID, a pod that was replaced under the same name is refused and not patched.
        body = {"metadata": {"uid": pod.uid, "annotations": dict(annotations)}, "spec": spec or {}}
        await self._kube.patch(path("pods", pod.namespace, pod.name), body, STRATEGIC)

    def _spawn(self, pod: WatchedPod, write: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                async with self._slots:
                    await write
            except ApiError as error:
                if error.status != 404:
                    _log.warning("writing to the pod %s/%s: %s", pod.namespace, pod.name, error)
            finally:
                write.close()

        self._tasks.create_task(guarded())
