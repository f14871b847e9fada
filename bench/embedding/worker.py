"""One rank of the timed cases: a worker, or past those a parameter server."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist

import paceline
from bench.balance import UNEVEN_CORES
from bench.embedding import ours, plain, sharded
from bench.embedding.case import Trainer, skewed
from bench.embedding.sizes import BATCH, FIELDS, IDS, ROUNDS, WORKERS
from bench.harness import interleave
from bench.ranks import limit_own_cpu, pin, report
from paceline.collectives.transports.gloo import calm_network_threads
from paceline.embedding.room import speed_of
from paceline.embedding.stages import LOOK_AHEAD
from paceline.job import session


def race(trainers: Mapping[str, Trainer]) -> dict[str, Any]:
    seconds = interleave({name: trainer.run for name, trainer in trainers.items()}, rounds=ROUNDS)
    tables = {name: t.figures() for name, t in trainers.items() if isinstance(t, ours.Paceline)}
    return {"seconds": seconds, "tables": tables}


def rivals() -> dict[str, Any]:
    servers = plain.join_servers()
    remote = plain.Remote(servers, deduplicate=True)
    samples = race(
        {
            "paceline": ours.settled(),
            "ddp_sparse": plain.ddp_sparse(),
            "parameter_server": plain.parameter_server(remote),
            "every_id": plain.parameter_server(plain.Remote(servers, deduplicate=False)),
        }
    )
    remote.stop()
    return samples


def uneven() -> dict[str, Any]:
    pin(rank := dist.get_rank())
    limit_own_cpu(UNEVEN_CORES[rank])
    session.current().part(speed_of)  # As making a table would. Filling it needs no quota.
    limit_own_cpu(1.0)
    divided, replicated = ours.filled(), plain.ddp_sparse()
    limit_own_cpu(UNEVEN_CORES[rank])
    divided.settle()
    samples = race({"paceline": divided, "ddp_sparse": replicated})
    limit_own_cpu(None)
    return samples


def torchrec() -> dict[str, Any]:
    return race({"paceline": ours.settled(), **{p: sharded.torchrec(p) for p in sharded.PLANS}})


def parts() -> dict[str, Any]:
    distinct = sum(len(column.unique()) for column in skewed(IDS, 0)[0].T)
    samples = race(
        {
            "paceline": ours.settled(),
            "no_deduplication": ours.settled(deduplicate=False),
            "least_cache": ours.settled(cache_rows=(1 + LOOK_AHEAD) * distinct // WORKERS),
            "no_overlap": ours.settled(ids=None),
            "alltoall": ours.settled(exchange="alltoall"),
            "allreduce": ours.settled(exchange="allreduce"),
        }
    )
    return {**samples, "distinct": distinct / BATCH / FIELDS}


def growth() -> dict[str, Any]:
    return race({"paceline": ours.settled(), "tenfold": ours.settled(per_field=10 * IDS)})


if __name__ == "__main__":
    if sys.argv[1] == "rivals":
        os.environ["WORLD_SIZE"] = str(WORKERS)
        if int(os.environ["RANK"]) >= WORKERS:
            plain.serve(plain.join_servers())
            sys.exit()
    logging.getLogger("paceline").setLevel(logging.WARNING)
    paceline.init()
    calm_network_threads()  # The peers' too, as Paceline does its own.
    cases: list[Callable[[], dict[str, Any]]] = [rivals, uneven, torchrec, parts, growth]
    report({case.__name__: case for case in cases}[sys.argv[1]]())
