"""Checkpointing jobs on the lab, each taken through every kind of fault in a random order."""

import argparse
import random
from collections import defaultdict
from statistics import median

from bench.harness import Result, publish
from lab import cluster
from lab.faults import FAULTS, IN_PLACE, endure
from lab.shell import LabError
from lab.trial import Trial
from lab.user import new_user


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=3)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    orders = [chance.sample(list(FAULTS), len(FAULTS)) for _ in range(arguments.jobs)]
    orders.append(chance.sample(IN_PLACE, len(IN_PLACE)))
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    steps_lost: defaultdict[str, list[int]] = defaultdict(list)
    lost, leaked = [], []
    with cluster.running() as lab:
        for order in orders:
            with new_user(lab) as user:
                trial = Trial(user, in_place=order is orders[-1])
                try:
                    for name in order:
                        recovery = endure(trial, name)
                        if not trial.in_place:  # Its steps hardly stop.
                            seconds[name].append(recovery.seconds)
                        steps_lost[name].append(recovery.steps_lost)
                        took = f"{recovery.seconds:.1f} s to the next step"
                        print(f"{name}: {took}, {recovery.steps_lost} lost", flush=True)
                    trial.finish()
                except LabError as error:
                    print(f"a job was lost: {error}", flush=True)
                    lost.append(str(error))
                else:
                    leaked += trial.leaks()
    everything = [each for times in seconds.values() for each in times]
    restarts = [each for name, times in seconds.items() if FAULTS[name].restarts for each in times]
    redone = [n for name, each in steps_lost.items() if FAULTS[name].leaves_a_peer for n in each]
    results = [
        Result("faults", sum(map(len, steps_lost.values())), f"seed {arguments.seed}", at_least=45),
        Result("jobs_lost", len(lost), "failed, stuck, or with other parameters", at_most=0),
        Result("leaked_objects", len(leaked), "pods, companions and reservations", at_most=0),
        Result("steps_lost_max", max(redone, default=0), "where a peer lived on", at_most=1),
        Result("seconds_to_next_step", median(everything), "the median over all faults"),
        Result("seconds_to_restart", median(restarts), "where the gang restarts", at_most=12),
    ]
    samples = {"orders": orders, "seconds": seconds, "steps_lost": steps_lost}
    publish("faults", results, {**samples, "lost": lost, "leaked": leaked})


if __name__ == "__main__":
    main()
