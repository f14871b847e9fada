"""`python -m bench.scale [planning] [binding] [footprint] [deep]`; with no argument, all."""

import signal
from statistics import median, quantiles

from bench.harness import Result, chosen_cases, publish, speedup
from bench.scale import binding, deep_queue, fleet, footprint, planning
from lab.api import Api
from lab.services import quiet_plane


def main(cases: list[str]) -> None:
    if "deep" in cases:
        deep_queue.read_trace()  # so that missing files are named before minutes of other work
    results: list[Result] = []
    samples: dict[str, object] = {}
    if "planning" in cases:
        samples["planning"] = times = planning.sample()
        case = f"one gang of {planning.GANG} on {planning.NODES} generated nodes"
        results += [
            Result("plan_ms_p99", quantiles(times["plan_ms"], n=100)[98], case, at_most=50),
            Result("plan_ms_median", median(times["plan_ms"]), "the same"),
            Result(
                "ledger_ms_median", median(times["ledger_ms"]), "booking 20,000 pods, once a cycle"
            ),
        ]
    if {"binding", "footprint"} & set(cases):
        results += _on_a_control_plane(cases, samples)
    if "deep" in cases:
        results += _with_a_deep_queue(samples)
    publish("scale", results, samples)


def _with_a_deep_queue(samples: dict[str, object]) -> list[Result]:
    with quiet_plane() as (plane, services):
        samples["deep"] = found = deep_queue.sample(plane, services)
    case = f"the longest after a job ends, with {deep_queue.WAITING} gangs waiting"
    answer = quantiles(found["filter_ms"], n=100)[98]
    # These gangs have no TrainingJobs. The operator copies each message into its job's status.
    writes = 2 * max(found["writes"])
    return [
        Result("deep_cycle_seconds", max(found["cycle_seconds"]), case, at_most=1),
        Result("filter_ms_p99", answer, "the extender's answer meanwhile", at_most=100),
        Result(
            "writes_per_finish", writes, "the most to waiting pods, doubled for jobs", at_most=30
        ),
    ]


def _on_a_control_plane(cases: list[str], samples: dict[str, object]) -> list[Result]:
    results = []
    with quiet_plane() as (plane, services):
        fleet.add_nodes(Api(plane), range(binding.NODES))
        if "binding" in cases:
            samples["binding"] = seconds = binding.sample(plane, services)
            case = f"{binding.GANGS} gangs of {binding.GANG} on {binding.NODES} nodes"
            ratio = speedup(seconds["stock"], seconds["paceline"])
            results.append(Result("bind_rate_vs_stock", ratio, case, at_least=0.7))
            for name, each in seconds.items():
                rate = binding.PODS / median(each)
                results.append(Result(f"bind_rate_{name}", rate, "pods a second"))
        if "footprint" in cases:
            fleet.add_nodes(Api(plane), range(binding.NODES, footprint.NODES))
            samples["footprint"] = sizes = footprint.sample(plane, services)
            case = f"peak, with {footprint.NODES} nodes and {footprint.PODS} workers"
            results.append(Result("scheduler_rss_mib", max(sizes), case, at_most=400))
    return results


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main(chosen_cases(__doc__, ["planning", "binding", "footprint", "deep"]))
