"""The record of usage, from the scheduler's counters through a real Prometheus to the command."""

import asyncio
import json
from contextlib import contextmanager

import aiohttp
from prometheus_client import CollectorRegistry, Counter, start_http_server

from lab.api import Api
from lab.control_plane import free_ports
from lab.paths import BIN, NAMESPACE
from lab.shell import spawn
from paceline_core.api import usage_record
from paceline_core.contract import control
from paceline_core.kube import connect
from paceline_core.prometheus import Prometheus, PrometheusError, Source
from paceline_operator.cluster.usage_keeper import UsageKeeper
from tests.support import eventually, need_programs


@contextmanager
def new_installation(folder):
    """A scheduler's counter at 0 and an empty Prometheus, as an upgrade leaves them."""
    folder.mkdir()
    registry, (port,) = CollectorRegistry(), free_ports(1)
    held = Counter(control.TEAM_HELD, "", usage_record.LABELS, registry=registry)
    server, _ = start_http_server(0, "127.0.0.1", registry)
    target = {"targets": [f"127.0.0.1:{server.server_port}"]}
    job = {"job_name": "paceline-scheduler", "scrape_interval": "200ms", "static_configs": [target]}
    (folder / "config").write_text(json.dumps({"scrape_configs": [job]}))
    flags = [f"--config.file={folder}/config", f"--storage.tsdb.path={folder}/data"]
    flags += [f"--web.listen-address=127.0.0.1:{port}"]
    process = spawn([BIN / "prometheus", *flags], folder / "log")
    try:
        yield held.labels("vision", "cv", "H100"), f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()
        server.shutdown()
        server.server_close()


async def record_as_a_new_operator(url):
    async with connect("test") as kube, aiohttp.ClientSession() as session:
        try:
            await UsageKeeper(kube, NAMESPACE, Prometheus(session, Source(url))).update()
        except PrometheusError:
            return False
    return True


def test_usage_survives_the_loss_of_every_process(plane, command, tmp_path, monkeypatch):
    need_programs("prometheus")
    token = plane.kubectl("create", "token", "paceline-operator", f"--namespace={NAMESPACE}")
    monkeypatch.setenv("KUBECONFIG", str(plane.write_kubeconfig("keeper", token.strip())))

    def stored():
        return Api(plane, NAMESPACE).get(f"configmaps/{usage_record.CONFIG_MAP}")

    def record(url, seconds):
        def probe():
            assert asyncio.run(record_as_a_new_operator(url))
            spans = usage_record.read(stored()).spans
            return sum(span.seconds["vision/cv/H100"][0] for span in spans) == seconds

        eventually(probe)

    def usage(url):
        return command("usage", "--namespace=cv", "-ocsv", PACELINE_PROMETHEUS_URL=url)

    with new_installation(tmp_path / "before") as (held, url):
        record(url, 0)
        held.inc(7200)
        record(url, 7200)
    assert "vision,cv,H100,2.0," in (said := usage(url)) and "hours after" in said
    with new_installation(tmp_path / "after") as (held, url):
        held.inc(1800)
        eventually(lambda: "vision,cv,H100,2.5," in usage(url))
        record(url, 9000)
        before = stored()
        record(url, 9000)
        assert stored() == before and "vision,cv,H100,2.5," in usage(url)
