"""One rank of the case in which the table outgrows the workers' memory.

No id comes twice, so every row is made, trained and written out. Some are then read back.
"""

import itertools
import json
import logging
import math
import sys
import time
from pathlib import Path

import torch

import paceline
from bench.embedding.case import Batch, Clicks
from bench.embedding.ours import Paceline
from bench.embedding.sizes import BATCH, DIM, FIELDS, MEMORY_LIMIT, WORKERS

# Each pass adds rows of a quarter of the workers' memory.
STEPS = math.ceil(WORKERS * MEMORY_LIMIT / 4 / (BATCH * FIELDS * DIM * 4))
# Just short of its limit, a worker only pages. A pass this many times the first is the end.
CRAWL = 4


def fresh(number: int) -> Batch:
    ids = torch.arange(number * BATCH, (number + 1) * BATCH)
    return ids[:, None].expand(BATCH, FIELDS), (ids % 4 == 0).float()


def main() -> None:
    logging.getLogger("paceline").setLevel(logging.WARNING)
    world = paceline.init()
    trainer = Paceline(Clicks(fresh, STEPS), memory_bytes=0, directory=sys.argv[1])
    read = torch.no_grad()(trainer.table)
    seconds: list[float] = []
    probes, trained, start = [], [], time.perf_counter()
    for number in itertools.count():
        probes.append(fresh(number * STEPS)[0][:64])
        before = read(probes[-1])
        seconds.append(trainer.run())
        if seconds[-1] > CRAWL * seconds[0]:
            return
        trained.append(read(probes[-1]))
        if (trained[-1] == before).all(dim=-1).any():
            raise RuntimeError("a row was not trained")
        if not torch.equal(read(torch.cat(probes)), torch.cat(trained)):
            raise RuntimeError("a row came back from the disk changed")
        nbytes = trainer.table.statistics()["rows"] * DIM * 4
        reached = {"bytes": nbytes, "seconds": seconds, "total": time.perf_counter() - start}
        if world.rank == 0:
            Path(sys.argv[1], "reached.json").write_text(json.dumps(reached))


if __name__ == "__main__":
    main()
