"""The agent's process."""

import os

# Before NumPy loads: the probe times one core, and idle BLAS threads would spin.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import asyncio
import threading
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pynvml
from prometheus_client import CollectorRegistry, ProcessCollector

from paceline_agent.collectors import Collectors, cpu, memory, network, pressure
from paceline_agent.collectors.gpu import Gpus
from paceline_agent.peers import Directory
from paceline_agent.prober import Prober
from paceline_agent.probes import link
from paceline_agent.restarts import RestartPolicy
from paceline_core import service
from paceline_core.contract import node
from paceline_core.kube import connect

# The chart mounts a volume here that lasts as long as the pod.
_RESTARTS = Path("/paceline/state/restarts")


@dataclass(frozen=True, kw_only=True)
class Settings:
    node: str
    address: str
    namespace: str
    port: int
    probe_port: int
    probe_interval: float
    proc: Path
    sys: Path


async def serve(settings: Settings) -> None:
    async with connect("paceline-agent") as kube:
        directory = Directory(kube, settings.namespace, "paceline-agent", settings.node)
        gpus = Gpus(pynvml)

        def gpus_busy() -> bool:
            return any(r.name == node.GPU_UTILISATION and r.value > 0.1 for r in collectors.read())

        prober = Prober(
            directory,
            settings.proc,
            settings.sys,
            settings.probe_port,
            settings.probe_interval,
            gpus_busy,
        )
        collectors = Collectors(
            {
                "cpu": partial(cpu.collect, settings.proc, settings.sys),
                "memory": partial(memory.collect, settings.proc),
                "pressure": partial(pressure.collect, settings.proc),
                "network": partial(network.collect, settings.sys),
                "gpu": gpus.collect,
                "probes": prober.collect,
            }
        )
        registry = CollectorRegistry()
        registry.register(collectors)
        ProcessCollector(registry=registry)
        address = (settings.address, settings.probe_port)
        server = link.Server(address, prober.turn, directory.admits, prober.link_in_use)
        threads = [
            threading.Thread(target=partial(server.serve_forever, 60), daemon=True),
            threading.Thread(target=prober.run, args=[threading.Event()], daemon=True),
        ]
        for thread in threads:
            thread.start()
        app = service.status_app(
            alive=lambda: all(thread.is_alive() for thread in threads),
            ready=lambda: prober.ready,
            registry=registry,
        )
        async with service.serving(app, None, settings.port), asyncio.TaskGroup() as tasks:
            tasks.create_task(directory.run())
            await RestartPolicy(_RESTARTS).run(
                lambda: directory.own_node, lambda: gpus.lacks_library
            )
