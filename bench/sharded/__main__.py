"""Sharded models against stock FSDP2, and the largest model that trains, on three ranks.

`python -m bench.sharded` runs every case; name some to run only those.
"""

from typing import Any

from bench.harness import Result, chosen_cases, paired, publish
from bench.ranks import Node, cluster
from bench.sharded import sizes
from bench.trainers import EVEN_CORES, UNEVEN_CORES

LINK = 1e9
_Found = tuple[Any, list[Result]]


def uneven() -> _Found:
    seconds = _timed("uneven", [LINK] * 3)
    case = f"{', '.join(map(str, UNEVEN_CORES))} core, against stock FSDP2"
    return seconds, [Result("time_saved_vs_fsdp", 1 - _ratio(seconds), case, at_least=0.45)]


def link() -> _Found:
    seconds = _timed("link", [LINK, LINK, LINK / 5])
    case = "one link of a fifth the rate, and 6 sequences a step: speed-up"
    return seconds, [Result("slow_link_vs_fsdp", 1 / _ratio(seconds), case, at_least=1.2)]


def even() -> _Found:
    seconds = _timed("even", [LINK] * 3)
    case = f"three ranks of {EVEN_CORES} core: extra time"
    return seconds, [Result("even_overhead", _ratio(seconds) - 1, case, at_most=0.03)]


def uneven_shards() -> _Found:
    seconds = _timed("uneven_shards", [LINK] * 3)
    case = "shard_model on those ranks, the fastest with the least memory, against stock FSDP2"
    return seconds, [Result("uneven_shards_time_saved", 1 - _ratio(seconds), case, at_least=0.45)]


def lending_shards() -> _Found:
    seconds = _timed("lending_shards", [LINK] * 3)
    case = "the same with the script's DistributedSampler, so that rows are lent"
    return seconds, [Result("lending_shards_time_saved", 1 - _ratio(seconds), case)]


def even_shards() -> _Found:
    seconds = _timed("even_shards", [LINK] * 3)
    case = "shard_model on equal ranks and memory: extra time over stock FSDP2"
    return seconds, [Result("uneven_shards_overhead", _ratio(seconds) - 1, case, at_most=0.05)]


def size() -> _Found:
    layers = sizes.largest_models()
    return layers, [
        Result(
            key, layers[way] / layers[peer], f"{layers[way]} layers against {layers[peer]}", least
        )
        for key, way, peer, least in (
            ("model_size_vs_fsdp", "shard_model", "fsdp", 2.0),
            ("model_size_vs_ddp", "shard_optimizer", "ddp", 1.6),
            ("fsdp_model_size_vs_ddp", "fsdp", "ddp", None),
            ("zero_model_size_vs_ddp", "zero", "ddp", None),
        )
    ]


def saving() -> _Found:
    with cluster([Node()] * 3) as nodes:
        ranks = nodes.run(["-m", "bench.sharded.stack", "saving", "48"], env=sizes.PROMPT_FREEING)
    worst = max(rank["extra"] / rank["part"] for rank in ranks)
    case = "a rank's extra memory while it saves, over its part of the state"
    return ranks, [Result("checkpoint_peak_over_shard", worst, case, at_most=1.5)]


def _timed(case: str, links: list[float]) -> Any:
    # The ranks lower their quotas themselves, once they have imported the libraries.
    with cluster([Node(link=rate, cores=1.0) for rate in links]) as nodes:
        return nodes.run(["-m", "bench.sharded.rank", case])[0]


def _ratio(seconds: dict[str, list[float]]) -> float:
    return paired(seconds["paceline"], seconds["stock"])


def main() -> None:
    cases = {
        case.__name__: case
        for case in (uneven, link, even, uneven_shards, lending_shards, even_shards, size, saving)
    }
    samples, results = {}, []
    for name in chosen_cases(__doc__, cases):
        print(f"Running the {name} case", flush=True)
        samples[name], found = cases[name]()
        results += found
    publish("sharded", results, samples)


if __name__ == "__main__":
    main()
