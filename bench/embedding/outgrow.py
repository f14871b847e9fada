"""One rank of the case in which the table outgrows the workers' memory.

No id comes twice, so every row is made, trained and written out. Some are then read back.
"""

import logging
import math
import sys
import time

import torch

import paceline
from bench.embedding.case import Batch, Clicks
from bench.embedding.ours import Paceline
from bench.embedding.sizes import BATCH, DIM, FIELDS, MEMORY_LIMIT, WORKERS
from bench.ranks import report

PASSES = 8
STEPS = math.ceil(4 * WORKERS * MEMORY_LIMIT / (BATCH * FIELDS * DIM * 4) / PASSES)


def fresh(number: int) -> Batch:
    ids = torch.arange(number * BATCH, (number + 1) * BATCH)
    return ids[:, None].expand(BATCH, FIELDS), (ids % 4 == 0).float()


def main() -> None:
    logging.getLogger("paceline").setLevel(logging.WARNING)
    paceline.init()
    trainer = Paceline(Clicks(fresh, STEPS), memory_bytes=0, directory=sys.argv[1])
    read = torch.no_grad()(trainer.table)
    seconds, trained, start = [], [], time.perf_counter()
    probes = [fresh(number * STEPS)[0][:64] for number in range(PASSES)]
    for probe in probes:
        before = read(probe)
        seconds.append(trainer.run())
        trained.append(read(probe))
        if (trained[-1] == before).all(dim=-1).any():
            raise RuntimeError("a row was not trained")
    if not all(torch.equal(read(probe), rows) for probe, rows in zip(probes, trained, strict=True)):
        raise RuntimeError("a row came back from the disk changed")
    rows = trainer.table.statistics()["rows"]
    report({"bytes": rows * DIM * 4, "seconds": seconds, "total": time.perf_counter() - start})


if __name__ == "__main__":
    main()
