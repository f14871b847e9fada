"""One replica under torchft. Rank 0 also serves its lighthouse."""

import json
import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket, TCPStore
from torch.utils.data import DataLoader, DistributedSampler

from bench.elastic import workload

PACKAGES = (
    *("torchft==0.2.0", "opentelemetry-api==1.39.1", "opentelemetry-sdk==1.39.1"),
    *("opentelemetry-proto==1.39.1", "opentelemetry-semantic-conventions==0.60b1"),
    "opentelemetry-exporter-otlp-proto-common==1.39.1",
    "opentelemetry-exporter-otlp-proto-http==1.39.1",
    *("googleapis-common-protos==1.76.0", "protobuf==6.33.6", "importlib-metadata==8.7.1"),
    *("zipp==4.1.2", "requests==2.34.2"),
)


@dataclass(frozen=True)
class Settings:
    """In milliseconds."""

    heartbeat_timeout: int
    join_timeout: int
    quorum_tick: int


SETTINGS = Settings(500, 100, 10), Settings(200, 50, 10), Settings(100, 20, 5)


def main(plan: workload.Plan, settings: Settings) -> None:
    import torchft  # type: ignore[import-not-found]
    from torchft.coordination import LighthouseServer  # type: ignore[import-not-found]

    rank, address = int(os.environ["RANK"]), f"127.0.0.1:{os.environ['LIGHTHOUSE_PORT']}"
    limits = {f"{name}_ms": value for name, value in vars(settings).items()}
    lighthouse = None if rank else LighthouseServer(address, min_replicas=2, **limits)
    model, data = workload.model(), workload.Data(plan)
    adamw = torch.optim.AdamW(model.parameters())

    class Wrapper(torchft.DistributedDataParallel):  # type: ignore[misc]
        """Its own hook waits for the sum too, but then raises if the step has failed."""

        @staticmethod
        def _comm_hook(state: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
            state.allreduce(bucket.buffer()).wait()
            summed = torch.futures.Future[torch.Tensor]()
            summed.set_result(bucket.buffer())
            return summed

    def load(state: Any) -> None:
        model.load_state_dict(state["model"])
        adamw.load_state_dict(state["optimizer"])

    # All have loaded by the end of this, so the first quorum has every replica.
    dist.init_process_group("gloo")
    dist.barrier()
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timedelta(seconds=5)),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": adamw.state_dict()},
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{address}",
        replica_id=str(rank),
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=settings.heartbeat_timeout / 5),
    )
    wrapper, optimizer = (
        Wrapper(manager, model),
        torchft.Optimizer(manager, adamw),
    )
    sampler: Any = DistributedSampler(data, workload.RANKS, rank, shuffle=False)
    log = workload.Log(plan, rank)
    dist.barrier()
    for (indices,) in DataLoader(data, plan.batch // workload.RANKS, sampler=sampler):
        before = manager.current_step()
        log.begin(before + 1)
        optimizer.zero_grad()
        data.loss(wrapper, indices).backward()
        optimizer.step()
        if manager.current_step() > before:
            log.end(manager.current_step(), manager.num_participants(), indices)
    del lighthouse
    os._exit(0)  # A replica that has ended cannot take leave of a lighthouse that has too.


if __name__ == "__main__":
    main(workload.Plan(**json.loads(sys.argv[1])), Settings(**json.loads(sys.argv[2])))
