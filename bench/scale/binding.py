"""Pods bound a second on a real control plane, by Paceline and by a stock kube-scheduler.

The pods exist before either scheduler starts, and the clock runs from the first pod bound to the
last. The stock scheduler has the same limit on requests as ours, and its defaults otherwise.
"""

import json
import time
from functools import partial
from itertools import count

from bench.harness import interleave
from bench.scale import fleet
from lab.api import Api
from lab.control_plane import ControlPlane
from lab.paths import BIN
from lab.services import Services
from lab.shell import spawn

NODES, GANGS, GANG = 1000, 250, 8
PODS = GANGS * GANG


def sample(plane: ControlPlane, services: Services) -> dict[str, list[float]]:
    """Seconds for each run."""
    api, runs = Api(plane, "default"), count()
    config = plane.folder / "stock.json"
    stock = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(plane.kubeconfig), "qps": 1000, "burst": 2000},
        "leaderElection": {"leaderElect": False},
        "profiles": [{"schedulerName": "stock"}],
    }
    config.write_text(json.dumps(stock))

    def timed(scheduler: str) -> float:
        prefix = f"run{next(runs)}"
        fleet.each(lambda i: api.create("pods", fleet.pod(i, GANG, scheduler, prefix)), range(PODS))
        bound = api.watch("pods", fieldSelector="spec.nodeName!=", timeoutSeconds="300")
        try:
            if scheduler == "stock":
                command = [str(BIN / "kube-scheduler"), f"--config={config}", "--secure-port=0"]
                services.processes["stock"] = spawn(command, services.log("stock"))
            else:
                # First, or the planner could release gangs before the clock starts.
                services.start_kube_scheduler()
                services.start("scheduler", wait=False)
            times = [time.perf_counter() for _, _ in zip(range(PODS), bound, strict=False)]
        finally:
            for name in list(services.processes):
                services.stop(name)  # gently, so that the next run need not wait for a lease
        if len(times) < PODS:
            raise TimeoutError(f"{scheduler} bound only {len(times)} of {PODS} pods")
        api.delete("pods", gracePeriodSeconds="0")
        return times[-1] - times[0]

    return interleave({n: partial(timed, n) for n in ("stock", "paceline")}, rounds=5, warmup=0)
