"""Huge embedding tables on two ranks at 1 Gbit/s. Name some cases to run only those."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from bench import peers
from bench.balance import UNEVEN_CORES
from bench.embedding import peer
from bench.embedding.sizes import LINK, MEMORY_LIMIT, SERVERS, WORKERS
from bench.harness import OUTPUT, Result, chosen_cases, publish, speedup
from bench.ranks import Node, cluster
from lab import cgroups
from lab.cgroups import Cgroup
from lab.shell import LabError

Samples = dict[str, Any]

# A rank enters its group before it starts afresh, so that all of its memory counts.
_CONFINE = """
import os, sys
with open(f"{sys.argv[1]}/{os.environ['RANK']}/cgroup.procs", "w") as members:
    members.write(str(os.getpid()))
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
"""


def timed(case: str) -> Samples:
    env = {}
    if case == "torchrec":
        paths = [os.environ.get("PYTHONPATH"), str(peers.install("TorchRec", peer.PACKAGES))]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    shape = [Node(link=LINK)] * (WORKERS + SERVERS * (case == "rivals"))
    if case == "uneven":  # The ranks lower their quotas themselves, once the tables are filled.
        shape = [Node(link=LINK, cores=1.0)] * len(UNEVEN_CORES)
    with cluster(shape) as nodes:
        samples: Samples = nodes.run(["-m", "bench.embedding.worker", case], env=env)[0]
    return samples


def confined() -> Samples:
    """Grow the table until a worker is killed for its memory, or has slowed to a crawl."""
    if not cgroups.available():
        raise LabError("this case limits memory, which needs root and cgroup v1")
    OUTPUT.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        nodes = stack.enter_context(cluster([Node(link=LINK)] * WORKERS))
        group = Cgroup.below_current(nodes.name, only=["memory"])
        stack.callback(group.destroy)
        limits = [group.create().child(str(rank)).create().folders[0] for rank in range(WORKERS)]
        for folder in limits:
            (folder / "memory.limit_in_bytes").write_text(str(MEMORY_LIMIT))
            (folder / "memory.swappiness").write_text("0")
        directory = stack.enter_context(tempfile.TemporaryDirectory(dir=OUTPUT))
        rank = ["-c", _CONFINE, str(group.folders[0]), "-m", "bench.embedding.outgrow", directory]
        # Left alone, glibc keeps about 200 MB of freed tensors, a third of the limit.
        try:
            nodes.run(rank, env={"MALLOC_MMAP_THRESHOLD_": str(1 << 20)})
        except LabError:
            if all("oom_kill 0" in (each / "memory.oom_control").read_text() for each in limits):
                raise
        samples: Samples = json.loads(Path(directory, "reached.json").read_text())
    return {**samples, "limit": MEMORY_LIMIT}


def _ratio(samples: Samples, key: str, other: str, case: str, **target: float) -> Result:
    theirs, ours = samples["seconds"][other], samples["seconds"]["paceline"]
    times = f"{median(theirs) * 1e3:.0f} ms against {median(ours) * 1e3:.0f}"
    return Result(key, speedup(theirs, ours), f"{case}: {times}", **target)


def rivals(samples: Samples) -> list[Result]:
    servers = f"{SERVERS} servers, distinct ids"
    return [
        _ratio(samples, "vs_ddp_sparse", "ddp_sparse", "a table on every rank", at_least=1.5),
        _ratio(samples, "vs_parameter_server", "parameter_server", servers, at_least=1.5),
        _ratio(samples, "vs_parameter_server_every_id", "every_id", "the same, every id"),
    ]


def uneven(samples: Samples) -> list[Result]:
    case = "0.8, 0.4 and 0.2 core"
    return [_ratio(samples, "vs_ddp_uneven_workers", "ddp_sparse", case, at_least=2.0)]


def torchrec(samples: Samples) -> list[Result]:
    plans = {name: median(found) for name, found in samples["seconds"].items()}
    best = min(plans.keys() - {"paceline"}, key=plans.__getitem__)
    return [
        _ratio(samples, "vs_torchrec", "default", "its default plan", at_least=2.0),
        _ratio(samples, "vs_torchrec_best", best, f"its best plan, {best}", at_least=2.2),
    ]


def parts(samples: Samples) -> list[Result]:
    tables = samples["tables"]
    copied = {name: t["bytes_to_cache"] + t["bytes_to_host"] for name, t in tables.items()}
    chosen = f"where {tables['paceline']['exchange']} was chosen"
    every_id = f"every id sent, not the {samples['distinct']:.0%} that are distinct"
    return [
        _ratio(samples, "deduplication_gain", "no_deduplication", every_id),
        _ratio(samples, "cache_gain", "least_cache", "a cache that holds only the look-ahead"),
        Result(
            "cache_copy_gain",
            copied["least_cache"] / copied["paceline"],
            "the same, in bytes between host and cache",
        ),
        Result("cache_hit_ratio", tables["paceline"]["hit_ratio"], "of a batch's distinct rows"),
        _ratio(samples, "overlap_gain", "no_overlap", "no look-ahead"),
        _ratio(samples, "vs_alltoall", "alltoall", f"that exchange pinned, {chosen}"),
        _ratio(samples, "vs_allreduce", "allreduce", f"that exchange pinned, {chosen}"),
    ]


def growth(samples: Samples) -> list[Result]:
    small, large = (samples["tables"][name] for name in ("paceline", "tenfold"))
    rows = (large["hits"] + large["misses"]) / (small["hits"] + small["misses"])
    return [
        _ratio(samples, "tenfold_step_time", "tenfold", "ten times the ids, the same cache"),
        Result("tenfold_distinct_rows", rows, "the same, in distinct rows a batch"),
    ]


def memory(samples: Samples) -> list[Result]:
    case = (
        f"{samples['bytes'] / 2**30:.2f} GiB of rows, {WORKERS} limits of "
        f"{samples['limit'] >> 20} MiB, {samples['total']:.0f} s"
    )
    ratio = samples["bytes"] / (WORKERS * samples["limit"])
    return [Result("table_over_memory", ratio, case, at_least=4)]


JUDGES: dict[str, Callable[[Samples], list[Result]]] = {
    judge.__name__: judge for judge in (torchrec, rivals, uneven, memory, parts, growth)
}


def main() -> None:
    samples, failures = {}, []
    for case in chosen_cases(__doc__, JUDGES):
        print(f"Timing the {case} case, which takes about a minute", flush=True)
        try:
            samples[case] = confined() if case == "memory" else timed(case)
        except LabError as error:
            failures.append(f"The {case} case did not run, so its figures are absent: {error}")
    publish("embedding", [r for case in samples for r in JUDGES[case](samples[case])], samples)
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
