"""One rank of a case. Its arguments are the tasks."""

import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, TensorDataset

import paceline
from bench.collectives.cases import MIB, STANDARD
from bench.harness import fastest, interleave
from bench.ranks import report
from paceline import collectives
from paceline.collectives.communicator import shared
from paceline.collectives.survey import settle, time_calls
from paceline.collectives.transports.gloo import calm_network_threads
from paceline.compat.internals import reduce_scatter_single
from paceline.job import session
from paceline.reporting import process

Call = Callable[[], object]

# Short calls are repeated within a sample, and get more samples, since they are the noisiest.
_SAMPLE_SECONDS = 0.02
_SECONDS_A_CONTENDER = 1.5
_MIN_ROUNDS = 5


def gloo_call(operation: str, tensor: torch.Tensor) -> Call:
    output = torch.zeros(len(tensor) // dist.get_world_size())
    calls: dict[str, Call] = {
        "all_reduce": partial(dist.all_reduce, tensor),
        "broadcast": partial(dist.broadcast, tensor, 0),
        "reduce_scatter": partial(reduce_scatter_single, output, tensor),
    }
    return calls[operation]


def mpi_call(operation: str, tensor: torch.Tensor, comm: Any) -> Call:
    """At its cheapest, with every buffer made already."""
    from mpi4py import MPI

    array, output = tensor.numpy(), torch.zeros(len(tensor) // comm.size).numpy()
    calls: dict[str, Call] = {
        "all_reduce": partial(comm.Allreduce, MPI.IN_PLACE, array),
        "broadcast": partial(comm.Bcast, array),
        "reduce_scatter": partial(comm.Reduce_scatter_block, array, output),
    }
    return calls[operation]


def mpi_calls(operation: str, tensor: torch.Tensor) -> tuple[dict[str, Call], str | None]:
    """The contenders, and for the standard size the name of the best forced algorithm."""
    from mpi4py import MPI

    from bench.collectives import forced

    calls = {"library": mpi_call(operation, tensor, MPI.COMM_WORLD)}
    if tensor.nbytes < MIB:  # A script holds a tensor, and has yet to make a buffer of it.
        calls["library_from_tensor"] = lambda: MPI.COMM_WORLD.Allreduce(
            MPI.IN_PLACE, tensor.numpy()
        )
    if tensor.nbytes != STANDARD:
        return calls, None
    each = forced.algorithms(operation, partial(mpi_call, operation, tensor))
    timers = {name: partial(time_calls, shared(False), call, 1) for name, call in each.items()}
    best = fastest(timers, rounds=2)
    return {**calls, "library_forced": each[best]}, best


def compare(operation: str, nbytes: int) -> dict[str, object]:
    comm = shared(False)
    tensor = torch.zeros(nbytes // 4)
    ours: Call = partial(getattr(collectives, operation), tensor)
    settle(comm, ours)
    # The tuner's first call was the library's, so both are warm.
    estimate = time_calls(comm, ours, 10 if nbytes < MIB else 1)
    repeats = max(1, round(_SAMPLE_SECONDS / estimate))
    rounds = max(_MIN_ROUNDS, round(_SECONDS_A_CONTENDER / (estimate * repeats)))
    if session.current().world.backend == "mpi":
        contenders, algorithm = mpi_calls(operation, tensor)
    else:
        contenders, algorithm = {"library": gloo_call(operation, tensor)}, None
    contenders["paceline"] = ours
    samples = interleave(
        {name: partial(time_calls, comm, call, repeats) for name, call in contenders.items()},
        rounds=rounds,
        warmup=0,
    )
    figures: dict[str, object] = {
        **samples,
        "plan": str(comm.last_plan),
        "forced": algorithm,
        "calls_a_sample": repeats,
    }
    if operation == "all_reduce" and nbytes == STANDARD:
        figures["extra_bytes"] = peak_tensor_bytes(ours)
    return figures


def peak_tensor_bytes(call: Call) -> float:
    """The most that the call's own tensors hold at once, on any rank."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = profiler.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return max(row[0] for row in shared(False).transport.gather([peak]))


def stepper(model: torch.nn.Module, loader: Iterable[Any]) -> Call:
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.01), iter(loader)

    def step() -> None:
        inputs, targets = next(batches)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return step


def training() -> dict[str, object]:
    def layers() -> torch.nn.Module:
        return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(25)))

    def loader(batch: int) -> DataLoader[Any]:
        return DataLoader(
            TensorDataset(*torch.randn(2, 1, 512).expand(2, 1000 * batch, 512)), batch
        )

    def stock(**options: Any) -> Callable[[], float]:
        step = stepper(DistributedDataParallel(layers(), **options), loader(16))
        for _ in range(2):  # DDP rebuilds its buckets in the second step
            step()
        return partial(time_calls, comm, step, 1)

    comm, model = shared(False), layers()
    by_size = {mb: stock(bucket_cap_mb=mb, gradient_as_bucket_view=True) for mb in (1, 4, 25)}
    bucket_mb = fastest(by_size, rounds=3)
    contenders: dict[str, Callable[[], float]] = {
        "library": stock(),
        "library_forced": by_size[bucket_mb],
    }
    comm.transport.barrier()
    torch.manual_seed(0)
    started = time.perf_counter()
    prepared = paceline.prepare(model, loader(16 * comm.transport.size))
    probe_seconds = time.perf_counter() - started
    ours = partial(time_calls, comm, stepper(*prepared), 1)
    tuning_steps = [ours()]
    while process.current().tuning:
        tuning_steps.append(ours())
    contenders["paceline"] = ours
    return {
        **interleave(contenders, rounds=9, warmup=0),
        "forced": f"buckets of {bucket_mb} MiB",
        "plan": str(comm.last_plan),
        "probe_seconds": probe_seconds,
        "tuning_steps": tuning_steps,
    }


def main() -> None:
    session.init(timeout=120)
    calm_network_threads()  # The peers' too, as Paceline does its own.
    figures = {}
    for task in sys.argv[1:]:
        operation, _, nbytes = task.partition(":")
        figures[task] = compare(operation, int(nbytes)) if nbytes else training()
    report(figures)


if __name__ == "__main__":
    main()
