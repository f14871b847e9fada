"""The ways in against their libraries' stock DDP, on three ranks under CPU quotas.

`python -m bench.trainers` runs every case; name some to run only those.
"""

import functools
from typing import Any

from bench.harness import Result, chosen_cases, paired, publish
from bench.ranks import Node, cluster
from bench.trainers import EVEN_CORES, UNEVEN_CORES, WAYS

LINK = 1e9
_LENDING = {
    "unedited_ddp": ("a CNN with its own loader, mixup and a contrastive loss", 0.5),
    "batch_norm": ("a small ResNet with the stock statistics", 0.4),
    "small_micro_batch": ("SFTTrainer at 2 samples per device and 8 accumulated batches", 0.45),
}


def uneven(samples: dict[str, Any]) -> list[Result]:
    return [
        Result(
            f"{way}_time_saved{suffix}",
            1 - paired(samples[way]["paceline"], samples[way][peer]),
            f"0.8, 0.4 and 0.2 core, against {name}",
            at_least=0.5,
        )
        for peer, suffix, name in _peers(samples)
        for way in WAYS
    ]


def even(samples: dict[str, Any]) -> list[Result]:
    results = []
    for peer, suffix, name in _peers(samples):
        case = f"three ranks of {EVEN_CORES} core: extra time over {name}"
        extra = {way: paired(samples[way]["paceline"], samples[way][peer]) - 1 for way in WAYS}
        worst = max(extra.values())
        results += [
            Result(f"even_overhead{suffix}", worst, "the worst of the four", at_most=0.03),
            *(Result(f"{way}_even_overhead{suffix}", extra[way], case) for way in WAYS),
        ]
    return results


def lent(key: str, about: str, least: float, samples: dict[str, Any]) -> list[Result]:
    saved = 1 - paired(samples["script"]["paceline"], samples["script"]["stock_best"])
    return [Result(f"{key}_time_saved", saved, f"{about}, against {_peers(samples)[1][2]}", least)]


def proof(seconds: dict[str, Any]) -> list[Result]:
    part = sum(seconds["comparisons"]) / seconds["job"]
    return [
        Result(
            "proof_cost", part, "of a five-minute DDP job, on 0.8, 0.4 and 0.2 core", at_most=0.01
        )
    ]


def stream(rows: dict[str, int]) -> list[Result]:
    case = "rows read by all ranks over rows trained on"
    return [Result("stream_rows_read", rows["read"] / rows["trained"], case, at_most=1.1)]


def _peers(samples: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each one's contender, the ending of its keys, and its description."""
    best = f"DDP's best buckets ({samples['bucket_mb'] or 'its default of 25'} MiB)"
    return [("stock", "", "DDP's default buckets"), ("stock_best", "_vs_best", best)]


def main() -> None:
    judges: dict[str, Any] = {"uneven": uneven, "even": even, "stream": stream, "proof": proof}
    judges |= {key: functools.partial(lent, key, *rest) for key, rest in _LENDING.items()}
    samples, results = {}, []
    for case in chosen_cases(__doc__, judges):
        print(f"Running the {case} case", flush=True)
        # The ranks lower their quotas themselves, once they have imported the libraries.
        with cluster([Node(link=LINK, cores=1.0) for _ in UNEVEN_CORES]) as nodes:
            samples[case] = nodes.run(["-m", "bench.trainers.rank", case], timeout=3600)[0]
        results += judges[case](samples[case])
    publish("trainers", results, samples)


if __name__ == "__main__":
    main()
