"""One process as rank 0 of 8, on two nodes. torch's `fake` back end swallows the transfers.

The tensors are tiny, so that a step is almost all what a host does to queue it. The links are slow
enough for the tuner to race its plans and keep watching them.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader

import paceline
from bench import harness
from bench.host import planning
from lab.device import swap
from lab.device.lagging import LaggingDevice
from lab.device.order import CheckedDevice
from paceline.collectives import probe
from paceline.reporting import process
from paceline.training.loader import loop_of

PEERS: dict[str, dict[str, Any]] = {"ddp": {}, "ddp_bucket_view": {"gradient_as_bucket_view": True}}
WATCHED_STEPS = 300
"""Enough for a check of the replicas, and for several looks at the links."""

_RANKS, _PER_NODE, _SHARE, _WIDTH = 8, 4, 4, 32
_LAYERS = 150
_MICRO_BATCHES = {"plain": 1, "accumulating": 4}
_ROUNDS = 200
_MOST_TUNING_STEPS = 2000


class _Swallowing(dist.ProcessGroup):
    """For DDP, which needs a result that the `fake` back end does not give."""

    def allreduce(self, tensors: Any, *_: Any) -> Any:
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(done)  # type: ignore[attr-defined]

    broadcast = allreduce  # type: ignore[assignment]

    def getBackendName(self) -> str:
        return "swallowing"


def host_seconds() -> dict[str, dict[str, list[float]]]:
    """For each case and contender, the processor time of each step."""
    device = LaggingDevice(steps_behind=2)
    _join(device)
    samples, swallowing = {}, _Swallowing(0, _RANKS)  # type: ignore[call-arg]
    for case, micro_batches in _MICRO_BATCHES.items():
        steps = {"paceline": _tuned(_prepared(device), device, micro_batches)}
        for name, options in PEERS.items():
            wrapped = DistributedDataParallel(
                _model(), process_group=swallowing, init_sync=False, **options
            )
            steps[name] = _stepper(wrapped, _loader(_SHARE), None, micro_batches)
        samples[case] = harness.interleave(steps, rounds=_ROUNDS, warmup=5)
    return samples


def waits() -> list[str]:
    """The calls that would have held the host up."""
    device = CheckedDevice(steps_behind=2)
    _join(device)
    with swap.watched(device):
        step = _tuned(_prepared(device), device, 1)
        device.waits.clear()
        for _ in range(WATCHED_STEPS):
            step()
    return device.waits


def _join(device: LaggingDevice) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=_RANKS)
    mock.patch.object(dist, "new_group", return_value=dist.group.WORLD).start()
    links = planning.links(_RANKS, _PER_NODE, 0.75e9)
    mock.patch.object(probe, "measure", return_value=links).start()
    swap.use(device, [rank // _PER_NODE for rank in range(_RANKS)])


def _model() -> nn.Module:
    return nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS)))


def _loader(batch: int) -> DataLoader[Any]:
    samples: Any = torch.randn(1, _WIDTH).expand(batch * 20_000, -1)
    return DataLoader(samples, batch_size=batch)


def _prepared(device: LaggingDevice) -> tuple[nn.Module, Any]:
    swap.put(device, model := _model())
    return paceline.prepare(model, _loader(_SHARE * _RANKS))


def _tuned(
    prepared: tuple[nn.Module, Any], device: LaggingDevice, micro_batches: int
) -> Callable[[], float]:
    step = _stepper(*prepared, device, micro_batches)
    for _ in range(_MOST_TUNING_STEPS):
        step()
        if not process.current().tuning:
            return step
    raise RuntimeError(f"tuning did not settle in {_MOST_TUNING_STEPS} steps")


def _stepper(
    model: Any, loader: Any, device: LaggingDevice | None, micro_batches: int
) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=True)
    batches: Iterator[torch.Tensor] = iter(loader)

    def step() -> float:
        started = time.process_time()
        for number, batch in enumerate(itertools.islice(batches, micro_batches), start=1):
            with model.no_sync() if number < micro_batches else contextlib.nullcontext():
                loss = model(batch).square().mean()
                loss.backward()
            if number == micro_batches:
                optimizer.step()
                optimizer.zero_grad()
            if device:
                paceline.report(loss=loss)
                device.end_step()
        if device:  # Or the other contenders' updates would fall into this step.
            loop_of(loader).end_step()
        return time.process_time() - started

    return step
