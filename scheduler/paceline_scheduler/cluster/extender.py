"""Answers kube-scheduler's `filter` and `prioritize`, from memory, and never waits for a cycle."""

import time
from collections.abc import Callable
from dataclasses import replace

import orjson
from aiohttp import web

from paceline_core.contract import gang as contract
from paceline_core.pods import Json
from paceline_scheduler.cluster import metrics, objects
from paceline_scheduler.cluster.avoidance import Avoidance
from paceline_scheduler.cluster.state import ClusterState, PodPlan
from paceline_scheduler.model.records import Booking, Gang
from paceline_scheduler.placement.cost import StepPredictor
from paceline_scheduler.placement.search import place

_MAX_SCORE = 10
_MAX_REQUEST_BYTES = 16 << 20


class Extender:
    """The HTTP extender of the kube-scheduler in the same pod."""

    def __init__(self, state: ClusterState, clock: Callable[[], float] = time.time) -> None:
        self._state, self._clock = state, clock

    def app(self) -> web.Application:
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.add_routes([web.post("/{verb:filter|prioritize}", self._answer)])
        return app

    async def filter(self, pod: Json, offered: list[str]) -> Json:
        if not objects.is_member(pod):
            promised = await self._promised(pod, offered)
            kept = [name for name in offered if name not in promised]
            return {"NodeNames": kept, "FailedNodes": dict.fromkeys(promised, "promised to a gang")}
        planned = pod["metadata"].get("annotations", {}).get(contract.PLANNED_NODE)
        chosen = planned if planned in offered else planned and await self._swap(pod, offered)
        if chosen:
            return {"NodeNames": [chosen]}
        why = (
            "no room beside what is promised to gangs" if planned else "waiting for its whole gang"
        )
        return {"NodeNames": [], "FailedAndUnresolvableNodes": dict.fromkeys(offered, why)}

    async def prioritize(self, pod: Json, offered: list[str]) -> list[Json]:
        ledger = await self._state.ledger(offered)
        model = StepPredictor(_alone(pod), ledger.survey)
        rates = {name: model.rate(ledger.hosts[name]) for name in offered if name in ledger.hosts}
        best = max(rates.values(), default=1)
        return [{"Host": n, "Score": round(_MAX_SCORE * rates.get(n, 0) / best)} for n in offered]

    async def _answer(self, request: web.Request) -> web.Response:
        if not self._state.loaded:
            raise web.HTTPServiceUnavailable(text="the extender has not read the cluster yet")
        try:
            asked = orjson.loads(await request.read())
            pod, offered = asked["Pod"], list(asked["NodeNames"])
        except (ValueError, KeyError, TypeError):
            raise web.HTTPBadRequest(
                text="expected Pod and NodeNames; set nodeCacheCapable"
            ) from None
        verb = self.filter if request.match_info["verb"] == "filter" else self.prioritize
        answer = await verb(pod, offered)
        return web.Response(body=orjson.dumps(answer), content_type="application/json")

    async def _promised(self, pod: Json, offered: list[str]) -> set[str]:
        """Nodes whose room is planned for pods that kube-scheduler has not bound yet."""
        state = self._state
        bookings = map(state.bookings.get, state.pending)
        if not (nodes := {booking.node for booking in bookings if booking}.intersection(offered)):
            return nodes
        hosts, footprint = (
            (await state.ledger(nodes)).hosts,
            objects.read_footprint(pod, worker=False),
        )
        return {name for name in nodes if name in hosts and not hosts[name].slots(footprint)}

    async def _swap(self, body: Json, offered: list[str]) -> str | None:
        """kube-scheduler knows of something that the planner does not. Take its best offer."""
        state, pod = self._state, objects.read_pod(body)
        if pod is None or (pod := state.with_devices(pod)).member is None:
            return None
        if pod.member.planned is None or pod.member.obstacle:
            return None
        ledger = await state.ledger([*offered, pod.member.planned])
        if booking := state.bookings.get(pod.uid):
            ledger.release([booking])
        # The planned node stands for the gang's GPU model.
        gang = replace(_alone(body), demand=pod.member.demand).running(
            (Booking(pod.member.planned, pod.footprint),), pod.member.planned_at
        )
        avoidance = Avoidance(state.suspects.records.values(), self._clock())
        gang = avoidance.apply(gang, pod.member.annotations)
        if pod.member.planned in gang.barred:  # the planner found nothing better
            gang = gang.unbarred()
        usable = ledger.like(gang)
        placement = place(ledger, gang, [usable[name] for name in offered if name in usable])
        if placement is None:
            return None
        plan = PodPlan(placement.nodes[0], pod.member.world_size, pod.member.planned_at)
        state.assume(pod.uid, plan)
        metrics.SWAPS.inc()
        return placement.nodes[0]


def _alone(pod: Json) -> Gang:
    devices = objects.read_annotations(pod["metadata"].get("annotations", {})).devices
    demand = objects.read_demand(pod, objects.read_footprint(pod, worker=True), devices)
    return Gang(name=pod["metadata"]["name"], demand=demand, size=1, min_size=1)
