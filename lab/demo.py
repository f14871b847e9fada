"""`make demo`: start the lab, train the digits example on it, and show what happens."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from lab import cluster, jobs
from lab.cluster import Lab
from lab.paths import ROOT
from lab.shape import STANDARD, SYSTEM
from lab.shell import LabError, wait_until
from paceline_core.contract import node

_JOB = "examples/digits/job.yaml"
_console = Console(highlight=False, markup=False, soft_wrap=True)
_AFTERWARDS = """
The lab is still up. To look around:
  lab/exec kubectl get trainingjobs,pods --output wide
  lab/exec kubectl describe trainingjob digits
  lab/exec kubectl logs --namespace paceline deployment/paceline-scheduler
To tear it down:
  make lab-down"""


def main() -> int:
    try:
        lab = cluster.choose()
    except cluster.NoBackendError as error:
        print(f"Running the job as local processes with `paceline run`, since {error}.")
        return _run_locally()
    # Turned into an exception, so that the lab is torn down then too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _start(lab)
        _show_measurements(lab)
        _train(lab)
    finally:
        if sys.stdout.isatty():
            print(_AFTERWARDS)
        else:
            _heading("Tearing the lab down")
            lab.down()
    return 0


def _run_locally() -> int:
    if code := subprocess.call(["make", "--silent", ".venv/train.done"], cwd=ROOT):
        return code
    return subprocess.call([Path(sys.executable).with_name("paceline"), "run", _JOB], cwd=ROOT)


def _start(lab: Lab) -> None:
    _heading(f"Starting a Kubernetes cluster of {len(STANDARD)} unequal nodes ({lab.backend.name})")
    if items := lab.backend.will_install():
        print("This will install, and then build the images, which takes some minutes:")
        print("\n".join(f"  - {item}" for item in items), flush=True)
    lab.up()


def _show_measurements(lab: Lab) -> None:
    def by_node(metric: str) -> dict[str, float]:
        return {labels["node"]: value for labels, value in lab.query(f"max by (node) ({metric})")}

    _heading("What the agents measured")
    metrics = (node.CPU_CORE_FLOPS, node.CPU_USABLE_CORES, node.MEMORY_FREE, node.LINK_BANDWIDTH)
    flops, cores, memory, link = map(by_node, metrics)
    table = _table("node", "cores", "GFLOP/s", "free memory", "best link")
    for name in [name for name in STANDARD if name != SYSTEM]:
        table.add_row(
            name,
            f"{cores[name]:.2f}",
            f"{cores[name] * flops[name] / 1e9:.0f}",
            f"{memory[name] / 2**30:.1f} GiB",
            f"{link[name] * 8 / 1e6:.0f} Mbit/s",
        )
    _console.print(table)


def _train(lab: Lab) -> None:
    def job_once(ready: Callable[[dict[str, Any]], bool], what: str) -> dict[str, Any]:
        def look() -> bool:
            job = lab.get("trainingjob", "digits")
            if jobs.holds(job, "Failed"):
                raise LabError(f"the job failed: {jobs.condition(job, 'Failed')['message']}")
            return ready(job) or jobs.has_ended(job)

        wait_until(look, what, timeout=300)
        return dict(lab.get("trainingjob", "digits"))

    _heading(f"kubectl apply -f {_JOB}")
    lab.run("kubectl", "delete", "--ignore-not-found", "--cascade=foreground", "-f", ROOT / _JOB)
    print(lab.run("kubectl", "apply", "-f", ROOT / _JOB), end="")
    job = job_once(lambda job: jobs.holds(job, "Running"), "the workers to start")
    _heading("Where the workers went, and why")
    print(jobs.condition(job, "Scheduled")["message"].replace(" Runner-up", "\nRunner-up"))
    _heading("Training (the slower nodes take a while to import PyTorch)")
    follow = lab.backend.command(["kubectl", "logs", "--follow", jobs.workers(job)[0]["pod"]])
    subprocess.call(follow, env={**os.environ, **lab.environment}, stdin=subprocess.DEVNULL)
    job = job_once(jobs.has_ended, "the job to end")
    _heading("Each worker's share of the batch")
    table = _table("pod", "node", "share")
    for worker in jobs.workers(job):
        table.add_row(worker["pod"], worker["node"], f"{worker.get('share', 0):.0%}")
    _console.print(table)
    last_line = lab.run("kubectl", "logs", jobs.workers(job)[0]["pod"]).rpartition("test accuracy")
    print(f"\nThe job succeeded, with a test accuracy of {float(last_line[2].split()[1]):.2%}.")


def _heading(text: str) -> None:
    _console.print(f"\n{text}", style="bold")


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=None, padding=(0, 2))
    for name in others:
        table.add_column(name, justify="right")
    return table


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        sys.exit(main())
    except LabError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
