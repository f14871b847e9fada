"""Runs the demo, and says what happens."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.table import Table

from lab import cluster, images, jobs
from lab.cluster import Lab
from lab.demo import contenders, packages
from lab.demo.contenders import Timing
from lab.paths import ROOT
from lab.shape import STANDARD, SYSTEM
from lab.shell import LabError, step
from paceline_core.contract import node

_JOB = "examples/digits/job.yaml"
_console = Console(highlight=False, markup=False, soft_wrap=True)
_LOOK_AROUND = f"""
The lab is still up, until `make lab-down`. Next, ask why the job went where it did:
  lab/exec paceline explain {contenders.OURS}"""
_SUBMIT = f"""
Next, run a script of your own. This starts the lab again, with the training image:
  make lab-up && lab/exec paceline submit examples/digits/train.py --workers 3 -f \\
      --image {images.TARGETS["train"]}"""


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
        stock, ours = _train(lab)
    finally:
        if not sys.stdout.isatty():
            _heading("Tearing the lab down")
            lab.down()
    _compare(stock, ours)
    print(_LOOK_AROUND if sys.stdout.isatty() else _SUBMIT)
    return 0


def _run_locally() -> int:
    if code := subprocess.call(["make", "--silent", ".venv/train.done"], cwd=ROOT):
        return code
    return subprocess.call([Path(sys.executable).with_name("paceline"), "run", _JOB], cwd=ROOT)


def _start(lab: Lab) -> None:
    _heading(f"Starting a Kubernetes cluster of {len(STANDARD)} unequal nodes ({lab.backend.name})")
    if items := lab.backend.will_install():
        print("This will install, and then build an image:")
        print("\n".join(f"  - {item}" for item in items), flush=True)
    lab.backend.install()
    with ThreadPoolExecutor(1) as pool:
        torch = pool.submit(packages.install, lab.backend)
        lab.start_cluster(train=False)
        torch.result()
    packages.share()
    # A slow node takes half a minute to import torch, and this job needs nothing of Paceline's.
    contenders.create_stock(lab)
    lab.install_paceline()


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


def _train(lab: Lab) -> tuple[Timing, Timing]:
    _heading("Training one model twice, on two workers, with the same batch")
    with step("with the stock scheduler and DDP"):
        stock = contenders.time_stock(lab)
    with step("with Paceline"):
        ours = contenders.time_ours(lab)
    job = lab.get("trainingjob", contenders.OURS)
    _heading("Where Paceline put the workers, and why")
    print(jobs.condition(job, "Scheduled")["message"].replace(" Runner-up", "\nRunner-up"))
    return stock, ours


def _compare(stock: Timing, ours: Timing) -> None:
    _heading("Measured just now")
    table = _table("", "nodes", "time per step")
    for name, timing in (("Stock scheduler and DDP", stock), ("Paceline", ours)):
        table.add_row(name, " and ".join(timing.nodes), f"{timing.seconds:.2f} s")
    _console.print(table)
    saved = 1 - ours.seconds / stock.seconds
    print(f"\nPaceline took {abs(saved):.0%} {'less' if saved >= 0 else 'more'} time per step.")
    print("To the stock scheduler all nodes look alike, so its choice and this figure vary.")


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
