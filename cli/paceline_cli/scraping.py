"""Reads workers' own metrics through the API server, for users who may not read Prometheus."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from paceline_cli import workers
from paceline_cli.cluster import Cluster
from paceline_core.contract import env, worker
from paceline_core.kube import ApiError, path
from paceline_core.measurements import RankMeasurement
from paceline_core.pods import Json

_MAX_WORKERS, _MAX_BYTES, _SECONDS = 64, 1 << 20, 5
_GAUGES = {worker.SHARE: "share", worker.SPEED: "speed", worker.PADDING_SAVED: "padding_saved"}


async def ranks(cluster: Cluster, job: Json) -> list[RankMeasurement] | None:
    """None if no worker answers. The parts of the time are those of the whole attempt."""
    running = await workers.running(cluster, job)
    asked = (_scrape(cluster, running[index]) for index in sorted(running)[:_MAX_WORKERS])
    answers = [each for each in await asyncio.gather(*asked) if each is not None]
    return [rank for answer in answers for rank in answer] if answers else None


async def _scrape(cluster: Cluster, container: workers.Container) -> list[RankMeasurement] | None:
    ports: Sequence[Json] = container.spec.get("ports", ())
    for port in (p["containerPort"] for p in ports if p.get("name") == env.METRICS_PORT_NAME):
        name, node = container.pod["metadata"]["name"], container.pod["spec"]["nodeName"]
        where = path("pods", cluster.namespace, f"{name}:{port}", "proxy/metrics")
        with suppress(ApiError, TimeoutError, ValueError):
            async with asyncio.timeout(_SECONDS):
                text = await cluster.kube.tail(where, _MAX_BYTES)
            return read(text.decode(), node)
    return None


def read(text: str, node: str) -> list[RankMeasurement]:
    """The figures come from users' code, so any that makes no sense is left out."""
    gauges: defaultdict[int, dict[str, float]] = defaultdict(dict)
    seconds: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            rank, phase = labels.get(worker.RANK_LABEL, ""), labels.get(worker.PHASE_LABEL, "")
            if not (rank.isdecimal() and 0 <= value < 1e15):
                continue
            if name in _GAUGES:
                gauges[int(rank)][_GAUGES[name]] = value
            elif name == worker.TIME and phase in tuple(worker.Phase):
                seconds[int(rank)][phase] = value
    found = []
    for number, figures in sorted(gauges.items()):
        whole = sum(seconds[number].values())
        parts = {phase: spent / whole for phase, spent in seconds[number].items() if whole}
        found.append(RankMeasurement(number, node, **figures, **parts))
    return found
