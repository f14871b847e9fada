"""One rank of a plain loop with `prepare` and `checkpoint`."""

import json
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import paceline
from bench.elastic import workload
from paceline.job import session


def main(plan: workload.Plan) -> None:
    world, data = paceline.init(), workload.Data(plan)
    model, loader = paceline.prepare(workload.model(), DataLoader(data, plan.batch))
    optimizer = torch.optim.AdamW(model.parameters())
    paceline.checkpoint(loader, {"optimizer": optimizer}, directory=Path(plan.folder, "saves"))
    log = workload.Log(plan, world.rank)
    while world.is_newcomer and Path(plan.folder, "hold").exists():
        time.sleep(0.02)
    for (indices,) in loader.steps(plan.steps):
        log.begin(loader.step)
        optimizer.zero_grad()
        data.loss(model, indices).backward()
        optimizer.step()
        log.end(loader.step, session.current().peers.size, indices)


if __name__ == "__main__":
    main(workload.Plan(**json.loads(sys.argv[1])))
