"""The scheduler's memory with a large cluster, a real API server and a real Prometheus."""

import json
import re
import threading
import time
from collections.abc import Iterator
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from urllib.request import urlopen

from bench.scale import fleet
from lab.api import Api
from lab.control_plane import ControlPlane, free_ports
from lab.paths import BIN
from lab.services import Services
from lab.shell import spawn, wait_until
from paceline_core.contract import gang, node

NODES, PODS, GANG = 5000, 20_000, 8


def sample(plane: ControlPlane, services: Services) -> list[float]:
    """The peak resident size in MiB so far, after each of five more cycles."""
    api = Api(plane, "default")

    def add_running_worker(index: int) -> None:
        pod = fleet.pod(index, GANG, gang.SCHEDULER_NAME, "running")
        pod["spec"] |= {"nodeName": fleet.name(index % NODES), "schedulingGates": []}
        api.create("pods", pod)

    fleet.each(add_running_worker, range(PODS))
    services.start("scheduler", f"--prometheus-url={_start_prometheus(plane.folder, services)}")

    def metric(name: str) -> float:
        text = urlopen(f"http://127.0.0.1:{services.ports['scheduler']}/metrics").read().decode()
        return float(re.findall(rf"^paceline_scheduler_{name} (.*)", text, re.MULTILINE)[0])

    wait_until(lambda: metric("measured_nodes") == NODES, "the generated measurements", 300)
    samples = []
    for _ in range(5):
        cycles = metric("cycle_duration_seconds_count")
        while metric("cycle_duration_seconds_count") == cycles:
            time.sleep(1)
        samples.append(services.peak_mebibytes("scheduler"))
    return samples


def _start_prometheus(folder: Path, services: Services) -> str:
    (folder / "www").mkdir()
    (folder / "www/metrics.txt").write_text("".join(_series()))
    server = HTTPServer(("127.0.0.1", 0), partial(_Quiet, directory=str(folder / "www")))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    job = {"job_name": "paceline-agent", "metrics_path": "/metrics.txt", "scrape_interval": "15s"}
    targets = {"static_configs": [{"targets": [f"127.0.0.1:{server.server_port}"]}]}
    (folder / "prometheus.json").write_text(json.dumps({"scrape_configs": [job | targets]}))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = [f"--config.file={folder}/prometheus.json", f"--storage.tsdb.path={folder}/series"]
    command = [str(BIN / "prometheus"), *flags, f"--web.listen-address={address}"]
    services.processes["prometheus"] = spawn(command, services.log("prometheus"))
    return f"http://{address}"


def _series() -> Iterator[str]:
    for index in range(NODES):
        measured, who = fleet.measured(index, NODES), f'node="{fleet.name(index)}"'
        yield f"{node.CPU_CORE_FLOPS}{{{who}}} {measured.core_flops}\n"
        yield f"{node.CPU_USABLE_CORES}{{{who}}} {measured.usable_cores}\n"
        yield f"{node.MEMORY_FREE}{{{who}}} {measured.memory_free}\n"
        for number in range(fleet.GPUS):
            gpu = f'{who},gpu="{number}"'
            yield f'{node.GPU_INFO}{{{gpu},model="{measured.gpus.groups[0].model}"}} 1\n'
            yield f"{node.GPU_MEMORY_TOTAL}{{{gpu}}} 8e10\n"
            yield f"{node.GPU_NVLINK_SPEED}{{{gpu}}} 3e11\n"
        for peer, bandwidth in measured.bandwidth_from.items():
            yield f'{node.LINK_BANDWIDTH}{{{who},peer="{peer}"}} {bandwidth}\n'
            yield f'{node.LINK_ROUND_TRIP}{{{who},peer="{peer}"}} {measured.round_trip}\n'


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass
