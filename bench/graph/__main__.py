"""`paceline.graph` against PyG with DDP and against splitting snapshots, under CPU quotas.

`python -m bench.graph` runs every case; name some to run only those.
"""

import argparse

from bench.balance import LINK
from bench.graph.cases import CORES, results
from bench.harness import publish
from bench.ranks import Node, cluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CORES))
    parser.add_argument(
        "--model", action="append", default=[], choices=["evolvegcn", "tgcn", "gat_lstm"]
    )
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CORES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    samples = {}
    for case in options.cases or CORES:
        # The ranks lower their quotas themselves, once they have imported torch.
        with cluster([Node(link=LINK, cores=cores and 1.0) for cores in CORES[case]]) as nodes:
            samples[case] = nodes.run(["-m", "bench.graph.rank", case, *options.model])[0]
    publish("graph", [row for case in samples for row in results(case, samples[case])], samples)


if __name__ == "__main__":
    main()
