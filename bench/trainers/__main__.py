"""The four ways in against their libraries' stock DDP, on three ranks under CPU quotas.

`python -m bench.trainers` runs every case; name some to run only those.
"""

from typing import Any

from bench.harness import Result, chosen_cases, paired, publish
from bench.ranks import Node, cluster
from bench.trainers import EVEN_CORES, UNEVEN_CORES, WAYS

LINK = 1e9


def uneven(samples: dict[str, Any]) -> list[Result]:
    case = "0.8, 0.4 and 0.2 core, against stock"
    return [
        Result(f"{way}_time_saved", 1 - _ratio(samples[way]), case, at_least=0.5) for way in WAYS
    ]


def even(samples: dict[str, Any]) -> list[Result]:
    case = f"three ranks of {EVEN_CORES} core: extra time over stock"
    each = [Result(f"{way}_even_overhead", _ratio(samples[way]) - 1, case) for way in WAYS]
    worst = max(result.value for result in each)
    return [Result("even_overhead", worst, "the worst of the four", at_most=0.03), *each]


def stream(rows: dict[str, int]) -> list[Result]:
    case = "rows read by all ranks over rows trained on"
    return [Result("stream_rows_read", rows["read"] / rows["trained"], case, at_most=1.1)]


def _ratio(seconds: dict[str, list[float]]) -> float:
    return paired(seconds["paceline"], seconds["stock"])


def main() -> None:
    judges: dict[str, Any] = {"uneven": uneven, "even": even, "stream": stream}
    samples, results = {}, []
    for case in chosen_cases(__doc__, judges):
        print(f"Running the {case} case", flush=True)
        # The ranks lower their quotas themselves, once they have imported the libraries.
        with cluster([Node(link=LINK, cores=1.0) for _ in UNEVEN_CORES]) as nodes:
            samples[case] = nodes.run(["-m", "bench.trainers.rank", case], timeout=2400)[0]
        results += judges[case](samples[case])
    publish("trainers", results, samples)


if __name__ == "__main__":
    main()
