"""From the agent's collectors, through a real Prometheus, to what the scheduler knows."""

import asyncio
import json

import aiohttp
import pynvml
import pytest
from prometheus_client import CollectorRegistry, Gauge, start_http_server

from lab.control_plane import free_ports
from lab.paths import BIN
from lab.shell import spawn
from paceline_agent.collectors import Collectors, Reading
from paceline_agent.collectors.gpu import Gpus
from paceline_core.contract import node, worker
from paceline_core.measurements import DeviceGroup, Telemetry
from paceline_core.prometheus import Prometheus, PrometheusError, Source
from paceline_core.readings import gpus
from paceline_scheduler.cluster.measurements import Measurements
from tests.agent.recorded import SAMPLE, RecordedNvml
from tests.agent.test_collectors import failing
from tests.support import eventually, need_programs

PROBED = [
    Reading(node.CPU_CORE_FLOPS, 4e10),
    Reading(node.CPU_STOLEN, 0.25),
    Reading(node.CPU_USABLE_CORES, 0.4),
    Reading(node.LINK_BANDWIDTH, 1e8, {node.PEER_LABEL: "b"}),
    Reading(node.LINK_ROUND_TRIP, 1e-4, {node.PEER_LABEL: "b"}),
]
SLICE = """<mig_device>
  <fb_memory_usage><total>4864 MiB</total><used>0</used></fb_memory_usage>
</mig_device>"""
A100 = """<product_name>A100</product_name>
  <fb_memory_usage><total>40960 MiB</total><used>0</used></fb_memory_usage>"""
MIXED = f"""<log>
  <gpu>{A100}</gpu>
  <gpu>{A100}
    <ecc_errors><volatile><dram_uncorrectable>2</dram_uncorrectable></volatile></ecc_errors></gpu>
  <gpu><product_name>A100</product_name>{SLICE * 7}</gpu>
  <gpu><product_name>T4</product_name>
    <clocks_event_reasons><hw_slowdown>Active</hw_slowdown></clocks_event_reasons></gpu>
</log>"""
MIXED_GROUPS = (
    DeviceGroup(model="A100", count=2, memory=40 << 30, memory_errors=2),
    DeviceGroup(model="A100", mig_instances=7, mig_memory=4864 << 20),
    DeviceGroup(model="T4", health=0.5),
)


@pytest.fixture
def nvml():
    return RecordedNvml(MIXED)


@pytest.fixture
def prometheus(tmp_path, nvml):
    need_programs("prometheus")
    agent, mixed, trainer = CollectorRegistry(), CollectorRegistry(), CollectorRegistry()
    mixed.register(Collectors({"gpu": Gpus(nvml).collect, "probes": lambda: PROBED}))
    agent.register(
        Collectors({"gpu": Gpus(RecordedNvml(SAMPLE)).collect, "probes": lambda: PROBED})
    )
    Gauge(worker.STEP, "", registry=trainer).set(42)
    Gauge(worker.STEP_SECONDS, "", registry=trainer).set(float("nan"))
    Gauge(node.CPU_USABLE_CORES, "A worker that speaks for its node.", registry=trainer).set(999)
    speed = Gauge(worker.SPEED, "", ["rank"], registry=trainer)
    speed.labels("0").set(10)
    speed.labels("1").set(5)
    servers, targets = [], {"paceline-agent": [], "paceline-worker": []}
    for job, name, registry in [
        ("paceline-agent", "a", agent),
        ("paceline-agent", "mixed", mixed),
        ("paceline-worker", "a", trainer),
    ]:
        servers.append(start_http_server(0, "127.0.0.1", registry)[0])
        labels = {"node": name, "namespace": "team", "pod": "p"}
        target = {"targets": [f"127.0.0.1:{servers[-1].server_port}"], "labels": labels}
        targets[job].append(target)
    jobs = [
        {"job_name": job, "scrape_interval": "1s", "static_configs": each}
        for job, each in targets.items()
    ]
    (tmp_path / "config.json").write_text(json.dumps({"scrape_configs": jobs}))
    (port,) = free_ports(1)
    flags = [f"--config.file={tmp_path}/config.json", f"--storage.tsdb.path={tmp_path}/data"]
    process = spawn(
        [BIN / "prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"], tmp_path / "log"
    )
    yield process, f"http://127.0.0.1:{port}"
    process.kill()
    process.wait()
    for server in servers:
        server.shutdown()


def poll(measurements, url):
    async def once():
        async with aiohttp.ClientSession() as session:
            await measurements.poll(Prometheus(session, Source(url)))

    try:
        asyncio.run(once())
    except PrometheusError:
        return False
    return True


async def device_faults(url):
    async with aiohttp.ClientSession() as session:
        return await gpus.faults(Prometheus(session, Source(url)).query)


def test_measurements_arrive_and_outlast_a_driver_and_prometheus(prometheus, nvml):
    process, url = prometheus
    measurements = Measurements()
    eventually(
        lambda: poll(measurements, url) and len(measurements.nodes) == 2 and measurements.workers,
        every=0.5,
    )
    assert poll(measurements, url)
    assert asyncio.run(device_faults(url))["a"] == 1
    nvml.nvmlInit = failing(pynvml.NVML_ERROR_UNKNOWN)
    eventually(lambda: poll(later := Measurements(), url) and not later.nodes["mixed"].gpus.groups)
    assert poll(measurements, url)
    process.kill()
    process.wait()
    assert not poll(measurements, url)
    measured = measurements.nodes["a"]
    assert (measured.usable_cores, measured.bandwidth_from, measured.round_trip) == (
        0.4,
        {"b": 1e8},
        1e-4,
    )
    assert measured.core_flops == 3e10
    hot = DeviceGroup(
        model="NVIDIA L4",
        capability=8.9,
        driver="580.65.06",
        memory=23034 << 20,
        link=50e9,
        health=0.5,
    )
    assert measured.gpus == Telemetry((hot,), lost=1, throttled=1)
    assert measurements.nodes["mixed"].gpus == Telemetry(MIXED_GROUPS)
    report = measurements.workers["team", "p"]
    assert (report.step, report.step_seconds, report.speed) == (42, None, 15)
