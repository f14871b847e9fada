"""What an agent costs its node, on the lab, in the steady state and at the chart's defaults."""

import time
from statistics import median

from bench.harness import Result, publish
from lab import cluster
from lab.shape import STANDARD
from paceline_core.contract import node

SETTLE_SECONDS, WINDOW_SECONDS = 45, 180


def main() -> None:
    with cluster.running(brisk=False) as lab:
        print(f"Watching the agents for {SETTLE_SECONDS + WINDOW_SECONDS} s.", flush=True)
        time.sleep(SETTLE_SECONDS + WINDOW_SECONDS)

        def by_node(function: str, metric: str) -> dict[str, float]:
            series = f'{metric}{{job="paceline-agent"}}[{WINDOW_SECONDS}s]'
            rows = lab.query(f"max by (node) ({function}({series}))")
            return {labels["node"]: value for labels, value in rows}

        cores = by_node("rate", "process_cpu_seconds_total")
        resident = by_node("max_over_time", "process_resident_memory_bytes")
        traffic = by_node("rate", node.NETWORK_BYTES)
    links = {
        n: traffic[n] * 8 / rate
        for n, limits in STANDARD.items()
        if (rate := limits.bits_per_second)
    }
    results = [
        Result("cpu_fraction", max(cores.values()), "of one core, on the worst node", at_most=0.02),
        Result("rss_mib", max(resident.values()) / 2**20, "on the worst node", at_most=100),
        Result(
            "link_fraction",
            max(links.values()),
            "all of the worst node's traffic, one way",
            at_most=0.01,
        ),
        Result("cpu_fraction_median", median(cores.values()), "of the five nodes"),
    ]
    publish("agent", results, {"cores": cores, "resident_bytes": resident, "link_fraction": links})


if __name__ == "__main__":
    main()
