"""One rank of the timed scripts: `python -m bench.wide.rank CASE SIZE [WAY ...]`."""

import contextlib
import functools
import shutil
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from bench.harness import fastest
from bench.language import Language
from bench.ranks import limit_own_cpu, report
from bench.trainers import EVEN_CORES, UNEVEN_CORES
from bench.trainers.contender import Contender, Script, join_ranks, race
from bench.wide import FIRST_STEPS, SIZES, scripts

_BUCKET_MBS = None, 0.125, 1


@contextlib.contextmanager
def shared_folder() -> Iterator[str]:
    box = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(box)
    yield box[0]
    dist.barrier()
    shutil.rmtree(box[0], ignore_errors=True)


def best_bucket(language: Language, steps: int) -> float | None:
    make = functools.partial(Contender, with_paceline=False, steps=steps, rounds=3)
    tried = {mb: make(scripts.unedited, bucket_mb=mb, language=language) for mb in _BUCKET_MBS}
    best = fastest({mb: contender.epoch for mb, contender in tried.items()}, rounds=3)
    for contender in tried.values():
        contender.finish()
    return best


def pair(script: Script, bucket_mb: float | None, first: int, **options: Any) -> dict[str, Any]:
    """Paceline has checkpoints on, and `first` steps before the timed ones."""
    with shared_folder() as ours, shared_folder() as theirs:
        make, untimed = functools.partial(Contender, script, **options), first // options["steps"]
        saves = script is scripts.saving
        contenders = {
            "stock": make(with_paceline=False, bucket_mb=bucket_mb, folder=theirs * saves or None),
            "paceline": make(with_paceline=True, untimed=untimed, folder=ours),
        }
        found = race(contenders, options["rounds"])
        found["prepare"] = {name: each.seconds_to_prepare for name, each in contenders.items()}
        if saves:
            again = functools.partial(make, rounds=1, untimed=0)
            contenders = {
                "stock": again(with_paceline=False, folder=theirs),
                "paceline": again(with_paceline=True, folder=ours),
            }
            found["resume"] = {name: each.seconds_to_prepare for name, each in contenders.items()}
            race(contenders, 1)
    return found


if __name__ == "__main__":
    rank, (case, size, *names) = join_ranks(), sys.argv[1:]
    limit_own_cpu(UNEVEN_CORES[rank] if case == "uneven" else EVEN_CORES)
    first, steps, rounds = {
        ("uneven", "small"): (FIRST_STEPS, 10, 5),
        ("uneven", "large"): (20, 2, 3),
        ("even", "small"): (30, 10, 9),
    }[case, size]
    others = scripts.evaluation if case == "uneven" else scripts.saving
    chosen = scripts.WAYS | {others.__name__: others}
    bucket_mb = best_bucket(SIZES[size], steps)
    options = {"steps": steps, "rounds": rounds, "language": SIZES[size]}
    report({name: pair(chosen[name], bucket_mb, first, **options) for name in names or chosen})
    limit_own_cpu(None)
    dist.barrier()
