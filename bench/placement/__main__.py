"""Two workers, one a node, with 0.35 s of single-core compute a step."""

import time
import uuid
from collections.abc import Iterable, Mapping
from itertools import combinations
from statistics import fmean, median

import torch

from bench.harness import Result, fastest, interleave, publish
from bench.placement import worker
from bench.placement.stage import NODES, Pair, Script, Stage
from lab import cluster
from lab.shape import STANDARD
from paceline_core.pods import Json

COMPUTE_SECONDS = 0.35
WIDE, NARROW = 512, 160
SETTLING_STEPS, ROUNDS = 20, 7
# Long enough for the agents and the scheduler to see that a node's load has changed.
QUIET_SECONDS = 10
PAIRS = list(combinations(NODES, 2))
BUCKET_MBS = 1, 4, 25


def calibrate(width: int) -> int:
    """The global batch that takes one core of this machine the wanted time.

    A shared host has spells of some seconds in which it is much faster, so the last look is long.
    """
    torch.set_num_threads(1)
    batch = 256
    for steps in (6, 6, 80):
        run, seconds = worker.training("alone", width, batch), []
        for _ in range(steps):
            began = time.perf_counter()
            next(run)
            seconds.append(time.perf_counter() - began)
        batch = 2 * round(batch * COMPUTE_SECONDS / median(seconds[1:]) / 2)
    return batch


def gradient_bytes(width: int) -> int:
    return sum(4 * parameter.numel() for parameter in worker.network(width).parameters())


def hints(name: str, width: int) -> Json:
    return {"name": name, "gradientSize": gradient_bytes(width), "stepSeconds": COMPUTE_SECONDS}


def floor_seconds(nodes: tuple[str, ...], width: int, hogged: str | None) -> float:
    """No software could make a step on these nodes shorter than their quotas and links allow."""
    cores = sum((STANDARD[n].cores or 1) / (2 if n == hogged else 1) for n in nodes)
    link = min(STANDARD[node].bits_per_second or 1e12 for node in nodes)
    return max(COMPUTE_SECONDS / cores, gradient_bytes(width) * 8 / link)


def warm_pair(stage: Stage, nodes: tuple[str, ...], script: Script) -> Pair:
    (pair := stage.pair_on(nodes, script)).train(2)  # DDP rebuilds its buckets in the second step.
    return pair


def best_bucket(stage: Stage, script: Script) -> float:
    """Found where buckets matter most: on the fastest node and the one with the slow link."""
    pairs = {
        size: warm_pair(stage, ("fast", "far"), script._replace(bucket_mb=size))
        for size in BUCKET_MBS
    }
    best = fastest({size: pair.timed_step for size, pair in pairs.items()}, rounds=3)
    for pair in pairs.values():
        pair.stop()
    return best


class Run:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.samples: dict[str, object] = {}
        self.regrets: dict[str, float] = {}

    def time(self, case: str, job: Pair, others: Mapping[str, Pair]) -> dict[str, float]:
        contenders = {name: pair.timed_step for name, pair in {"paceline": job, **others}.items()}
        seconds = interleave(contenders, rounds=ROUNDS, warmup=0)
        self.samples[case] = {"chosen": job.nodes, "predicted": job.predicted, "seconds": seconds}
        medians = {name: median(each) for name, each in seconds.items()}
        print(
            f"{case} went to {job.nodes}:", {n: round(s, 3) for n, s in medians.items()}, flush=True
        )
        return medians

    def with_regret(
        self,
        case: str,
        script: Script,
        workload: Json,
        stock: Mapping[str, Pair],
        hogged: str | None = None,
    ) -> tuple[dict[str, float], float]:
        """Also run the same script on every other pair that could be faster."""
        time.sleep(QUIET_SECONDS)
        with self.stage.training_job(script, workload) as job:
            so_far = median(job.train(2 * SETTLING_STEPS)[SETTLING_STEPS:])
            rivals = {
                f"prepare on {'+'.join(nodes)}": self.stage.pair_on(nodes, script)
                for nodes in PAIRS
                if nodes != job.nodes and floor_seconds(nodes, script.width, hogged) < so_far
            }
            for rival in rivals.values():
                rival.train(SETTLING_STEPS)
            medians = self.time(case, job, {**stock, **rivals})
            for rival in rivals.values():
                rival.stop()
        self.regrets[case] = medians["paceline"] / min(medians[n] for n in ("paceline", *rivals))
        return medians, job.predicted


def measure(stage: Stage) -> tuple[list[Result], dict[str, object]]:
    wide, narrow = calibrate(WIDE), calibrate(NARROW)
    run, reference = Run(stage), hints("reference", WIDE)
    run.samples["global_batch"] = {"reference": wide, "compute_bound": narrow}
    stage.start_hosts()
    plain, prepared = Script("stock", WIDE, wide), Script("prepare", WIDE, wide)
    run.samples["bucket_mb"] = bucket_mb = best_bucket(stage, plain)
    stock, tuned = (
        {f"{name} on {'+'.join(nodes)}": warm_pair(stage, nodes, script) for nodes in PAIRS}
        for name, script in (("stock", plain), ("tuned", plain._replace(bucket_mb=bucket_mb)))
    )

    def saved(medians: dict[str, float], *settings: Iterable[str]) -> float:
        """Each pair counts with the faster of its settings."""
        best = (min(medians[name] for name in names) for names in zip(*settings, strict=True))
        return 1 - medians["paceline"] / fmean(best)

    time.sleep(QUIET_SECONDS)
    with stage.training_job(plain, hints("unmodified", WIDE)) as job:
        job.train(2)
        unmodified = run.time("unmodified", job, stock)
    # The name says nothing of the work. It keeps the earlier job from serving as a first guess.
    first_run, _ = run.with_regret("first_run", prepared, {"name": "first-run"}, stock)
    first_regret = run.regrets.pop("first_run")
    time.sleep(QUIET_SECONDS)
    with stage.training_job(prepared, reference) as seen_once:
        seen_once.train(2 * SETTLING_STEPS)
    medians, predicted = run.with_regret("reference", prepared, reference, stock | tuned)
    run.with_regret(
        "compute_bound", Script("prepare", NARROW, narrow), hints("compute", NARROW), {}
    )
    stage.start_hog("fast")
    run.with_regret("hog", prepared, reference, {}, hogged="fast")
    against = "against the mean of stock DDP on all six pairs"
    error = abs(predicted - medians["paceline"]) / medians["paceline"]
    results = [
        Result("time_saved", saved(medians, stock), f"with prepare, {against}", at_least=0.65),
        Result(
            "time_saved_vs_best",
            saved(medians, stock, tuned),
            f"the same, with buckets of {bucket_mb} MiB where they are faster",
        ),
        Result(
            "time_saved_unmodified", saved(unmodified, stock), f"stock DDP, {against}", at_least=0.5
        ),
        Result("worst_regret", max(run.regrets.values()), "over the best pair's time", at_most=1.1),
        Result("time_saved_first_run", saved(first_run, stock), "with no hints and no earlier run"),
        Result("first_run_regret", first_regret, "the same, over the best pair's time"),
        Result("prediction_error", error, "for a workload seen once before", at_most=0.15),
    ]
    return results, {**run.samples, "regrets": run.regrets}


def main() -> None:
    namespace = f"placement-{uuid.uuid4().hex[:6]}"  # nothing is known of a new one's workloads
    with cluster.running() as lab:
        lab.run("kubectl", "create", "namespace", namespace)
        try:
            publish("placement", *measure(Stage(lab, namespace)))
        finally:
            lab.run("kubectl", "delete", "namespace", namespace)


if __name__ == "__main__":
    main()
