"""`paceline.graph` against PyG with DDP and against splitting snapshots, under CPU quotas.

`python -m bench.graph` runs every case; name some to run only those.
"""

from bench.balance import LINK
from bench.graph.cases import CORES, results, worst_model
from bench.harness import chosen_cases, publish
from bench.ranks import Node, cluster


def main() -> None:
    samples = {}
    for case in chosen_cases(__doc__, CORES):
        # The ranks lower their quotas themselves, once they have imported torch.
        with cluster([Node(link=LINK, cores=cores and 1.0) for cores in CORES[case]]) as nodes:
            samples[case] = nodes.run(["-m", "bench.graph.rank", case])[0]
    rows = [row for case in samples for row in results(case, samples[case])]
    if samples.keys() >= {"even", "uneven"}:
        rows.append(worst_model(samples))
    publish("graph", rows, samples)


if __name__ == "__main__":
    main()
