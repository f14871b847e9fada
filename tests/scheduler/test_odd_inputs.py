"""Wrong clocks, and answers from Prometheus that lack something."""

import asyncio
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web

from paceline_core.contract import gang
from paceline_core.prometheus import Prometheus, Source
from paceline_core.readings import gpus, nodes
from paceline_core.times import format_time, parse_time
from paceline_scheduler.cluster.measurements import Measurements
from paceline_scheduler.cluster.snapshots import SnapshotBuilder
from paceline_scheduler.learning.store import WorkloadStore
from paceline_scheduler.queue.cooldowns import Cooldowns
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Evict
from paceline_scheduler.queue.ordering import Policy
from tests.core.test_prometheus import ODD_ROWS
from tests.scheduler.cluster import TIME, Cluster, worker


@pytest.mark.parametrize("skew", [-600, -90, 0, 90, 600])
def test_a_gang_has_its_full_time_to_bind_whatever_the_clocks_say(skew):
    cluster, body = Cluster(), worker("g", 0, 1)
    del body["spec"]["schedulingGates"]
    plan = {gang.PLANNED_NODE: "a", gang.PLANNED_AT: format_time(parse_time(TIME) + 1)}
    body["metadata"]["annotations"] |= plan | {gang.WORLD_SIZE: "1"}
    cluster.node("a")
    cluster.add(body)
    builder, view = SnapshotBuilder(WorkloadStore()), asyncio.run(cluster.state.view())

    def evicted(after):
        now = parse_time(TIME) + skew + after
        snapshot, _ = builder.build(view, Cooldowns(), now, learn_live=False)
        return any(isinstance(each, Evict) for each in Cycle(snapshot, Policy()).decide())

    assert [evicted(after) for after in (0, 59, 60)] == [False, False, True]


async def against(rows_for, act):
    async def answer(request):
        return web.json_response({"data": {"result": rows_for((await request.post())["query"])}})

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        async with aiohttp.ClientSession() as session:
            url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            return await act(Prometheus(session, Source(url)))
    finally:
        await runner.cleanup()


def test_odd_rows_are_read_past():
    measurements = Measurements()
    sound = {"metric": {"namespace": "n", "pod": "p"}, "value": [1, "3"]}
    asyncio.run(against(lambda _: [*ODD_ROWS, sound], measurements.poll))
    assert measurements.workers["n", "p"].step == 3
    assert measurements.up and not measurements.nodes


FIGURES = nodes.QUERIES | {key: gpus.QUERIES[key] for key in ("count", "memory", "link")}


@pytest.mark.parametrize("lacking", FIGURES)
def test_an_answer_that_lacks_a_figure_changes_no_measurement(lacking):
    async def act(prometheus):
        await measurements.poll(prometheus)
        whole = measurements.nodes["a"]
        answered.remove(FIGURES[lacking])
        await measurements.poll(prometheus)
        return whole

    measurements, answered = Measurements(), set(FIGURES.values())
    row = {"metric": {"node": "a", "peer": "b", "model": "T4"}, "value": [1, "0.5"]}
    whole = asyncio.run(against(lambda query: [row] if query in answered else [], act))
    assert replace(measurements.nodes["a"], at=whole.at) == whole
