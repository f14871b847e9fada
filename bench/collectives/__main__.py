"""`python -m bench.collectives [CASE ...]` runs the named cases, or all."""

import sys
from typing import Any

from bench import harness
from bench.collectives.cases import CASES, LIBRARIES, SHAPES, Case
from bench.collectives.results import SWEPT, describe, ratio, results
from bench.ranks import cluster
from lab.shell import LabError, step


def measure(case: Case) -> dict[str, Any]:
    mpi = LIBRARIES[case.library]
    if mpi:
        mpi.install()
    env = {"PACELINE_BACKEND": "mpi" if mpi else "gloo", "PACELINE_ALLREDUCE": "auto"}
    env["OMPI_MCA_coll_tuned_use_dynamic_rules"] = "1"  # so that an algorithm can be forced
    with cluster(SHAPES[case.shape]) as nodes:
        arguments = ["-m", "bench.collectives.worker", *case.tasks]
        tasks: dict[str, Any] = nodes.run(
            arguments, env={**env, "CUDA_VISIBLE_DEVICES": ""}, mpi=mpi
        )[0]
    for task, found in tasks.items():
        print(f"      {task:26} {ratio(found):5.2f}x  {describe(found)}", file=sys.stderr)
    return tasks


def main() -> None:
    samples = {}
    try:
        for name in harness.chosen_cases(__doc__, CASES):
            with step(name):
                samples[name] = measure(CASES[name])
    except LabError as error:
        sys.exit(str(error))
    record = harness.publish("collectives", list(results(samples)), samples)
    if all(name in samples for name in SWEPT):
        from bench.collectives.plot import draw

        draw(samples, record.with_suffix(".png"))


if __name__ == "__main__":
    main()
