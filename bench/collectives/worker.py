"""One rank of a case. Its arguments are the tasks."""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

from bench.harness import interleave
from bench.ranks import report
from paceline import collectives, session
from paceline._compat import reduce_scatter_single
from paceline.collectives.communicator import shared
from paceline.collectives.survey import settle, time_calls

Call = Callable[[], object]

# Short calls are repeated within a sample, and get more samples, since they are the noisiest.
_SAMPLE_SECONDS = 0.02
_SECONDS_A_CONTENDER = 1.5
_MIN_ROUNDS = 5


def library_call(operation: str, tensor: torch.Tensor) -> Call:
    """The library's own call at its cheapest: default settings, and every buffer made already."""
    output = torch.zeros(len(tensor) // dist.get_world_size())
    calls: dict[str, Call]
    if session.current().world.backend == "mpi":
        from mpi4py import MPI

        comm, array = MPI.COMM_WORLD, tensor.numpy()
        calls = {
            "all_reduce": partial(comm.Allreduce, MPI.IN_PLACE, array),
            "broadcast": partial(comm.Bcast, array),
            "reduce_scatter": partial(comm.Reduce_scatter_block, array, output.numpy()),
        }
    else:
        calls = {
            "all_reduce": partial(dist.all_reduce, tensor),
            "broadcast": partial(dist.broadcast, tensor, 0),
            "reduce_scatter": partial(reduce_scatter_single, output, tensor),
        }
    return calls[operation]


def mpi_from_tensor(tensor: torch.Tensor) -> Call:
    """MPI's allreduce for a script that holds a tensor and has yet to make a buffer of it."""
    from mpi4py import MPI

    return lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, tensor.numpy())


def compare(operation: str, nbytes: int) -> dict[str, object]:
    comm = shared(False)
    tensor = torch.zeros(nbytes // 4)
    ours: Call = partial(getattr(collectives, operation), tensor)
    settle(comm, ours)
    # The tuner's first call was the library's, so both are warm.
    estimate = time_calls(comm, ours, 10 if nbytes < 1 << 20 else 1)
    repeats = max(1, round(_SAMPLE_SECONDS / estimate))
    rounds = max(_MIN_ROUNDS, round(_SECONDS_A_CONTENDER / (estimate * repeats)))
    contenders = {"library": library_call(operation, tensor), "paceline": ours}
    if session.current().world.backend == "mpi" and nbytes < 1 << 20:
        contenders["library_from_tensor"] = mpi_from_tensor(tensor)
    samples = interleave(
        {name: partial(time_calls, comm, call, repeats) for name, call in contenders.items()},
        rounds=rounds,
        warmup=0,
    )
    figures = {**samples, "plan": str(comm.last_plan), "calls_a_sample": repeats}
    if operation == "all_reduce" and nbytes == 25 << 20:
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


def stepper(model: torch.nn.Module) -> Call:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs, targets = torch.randn(2, 16, 512)

    def step() -> None:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return step


def training() -> dict[str, object]:
    def layers() -> torch.nn.Module:
        return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(25)))

    comm, model = shared(False), layers()
    stock = stepper(DistributedDataParallel(layers()))
    for _ in range(2):  # DDP rebuilds its buckets in the second step
        stock()
    comm.transport.barrier()
    started = time.perf_counter()
    exchange = collectives.GradientExchange(model, average=True)
    probe_seconds = time.perf_counter() - started
    wrapped = DistributedDataParallel(model, **exchange.ddp_options())
    wrapped.register_comm_hook(exchange, collectives.GradientExchange.hook)
    ours = partial(time_calls, comm, stepper(wrapped), 1)
    tuning_steps = []
    while exchange.tuning:
        tuning_steps.append(ours())
    contenders = {"library": partial(time_calls, comm, stock, 1), "paceline": ours}
    return {
        **interleave(contenders, rounds=9, warmup=0),
        "plan": str(exchange.choice),
        "probe_seconds": probe_seconds,
        "tuning_steps": tuning_steps,
    }


def main() -> None:
    session.init(timeout=120)
    figures = {}
    for task in sys.argv[1:]:
        operation, _, nbytes = task.partition(":")
        figures[task] = compare(operation, int(nbytes)) if nbytes else training()
    report(figures)


if __name__ == "__main__":
    main()
