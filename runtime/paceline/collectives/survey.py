"""Times every algorithm on the links at hand, for `paceline bench collectives`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

from paceline.collectives.communicator import Communicator
from paceline.collectives.cost import CostModel
from paceline.collectives.links import Links
from paceline.collectives.plan import LIBRARY_ALGORITHMS, Operation, Plan

# Calls are repeated within one sample until it lasts about this long.
_SAMPLE_SECONDS = 0.02


@dataclass(frozen=True)
class SurveyedCall:
    operation: Operation
    nbytes: int
    plan: str
    tuned: bool
    """Whether this is the tuner's choice, timed through the tuner."""
    samples: list[float]
    """Seconds a call, on the slowest rank."""
    bus_bytes_per_second: float


def bus_factor(operation: Operation, size: int) -> float:
    """Bytes through each link of a ring for a byte of the tensor, as nccl-tests counts them."""
    shared = (size - 1) / size
    return {"all_reduce": 2 * shared, "reduce_scatter": shared, "broadcast": 1.0}[operation]


def settle(comm: Communicator, call: Callable[[], object]) -> None:
    """Collective. Repeat `call` until the tuner has made its choice."""
    before = None
    while before != (before := comm.tuner.unsettled_calls[False]):
        call()


def time_calls(comm: Communicator, call: Callable[[], object], repeats: int) -> float:
    """Collective. Seconds a call on the slowest rank, when all start together."""
    comm.transport.barrier()
    stopwatch = comm.transport.stopwatch()
    for _ in range(repeats):
        call()
    return max(row[0] for row in comm.transport.gather([stopwatch.stop().wait()])) / repeats


def survey(
    comm: Communicator, links: Links, operation: Operation, nbytes: int, rounds: int
) -> Iterator[SurveyedCall]:
    """Collective. One timing for each algorithm, and last the tuner's choice."""
    transport = comm.transport
    tensor = torch.zeros(nbytes // 4, dtype=torch.float32, device=transport.device)
    plans: list[Plan | None] = [
        plan
        for plan in CostModel(links, operation, tensor.nbytes).best_of_each()
        if plan.algorithm not in LIBRARY_ALGORITHMS[1:]
        or (
            plan.segment_bytes
            or (plan.algorithm == "nonblocking" and transport.nonblocking_differs)
        )
    ]
    calls = {plan: partial(_call, comm, operation, tensor, plan) for plan in [*plans, None]}
    for plan in plans:
        _verify(comm, operation, tensor, plan)
    settle(comm, calls[None])
    choice = comm.last_plan
    repeats = max(1, round(_SAMPLE_SECONDS / time_calls(comm, calls[None], 1)))
    samples: dict[Plan | None, list[float]] = {plan: [] for plan in calls}
    for _ in range(rounds):
        for plan, call in calls.items():
            samples[plan].append(time_calls(comm, call, repeats))
    moved = tensor.nbytes * bus_factor(operation, transport.size)
    for plan, found in samples.items():
        name = str(plan or choice)
        yield SurveyedCall(
            operation, tensor.nbytes, name, plan is None, found, moved / median(found)
        )


def _call(
    comm: Communicator, operation: Operation, tensor: torch.Tensor, plan: Plan | None
) -> torch.Tensor:
    if operation == "reduce_scatter":
        return comm.reduce_scatter(tensor, plan)
    if operation == "broadcast":
        comm.broadcast(tensor, 0, plan)
    else:
        comm.all_reduce(tensor, plan)
    return tensor


def _verify(
    comm: Communicator, operation: Operation, tensor: torch.Tensor, plan: Plan | None
) -> None:
    """This also warms the plan up. It leaves zeros, which repeated sums cannot overflow."""
    rank, size = comm.transport.rank, comm.transport.size
    result = _call(comm, operation, tensor.fill_(rank + 1), plan)
    if not bool((result == (1 if operation == "broadcast" else size * (size + 1) // 2)).all()):
        raise RuntimeError(f"{operation} by '{plan}' gave a wrong result on rank {rank}")
    tensor.zero_()
