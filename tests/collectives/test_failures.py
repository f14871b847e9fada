"""Dead and stalled peers, and bad input: an error that names the cause, and never a hang."""

import math
import os
import sys
from datetime import timedelta

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from lab.mpi import MPICH, OPEN_MPI
from paceline import collectives
from paceline.collectives import execute
from paceline.collectives.communicator import shared
from paceline.collectives.plan import ALGORITHMS, LIBRARY, Plan
from paceline.collectives.tuner import _State
from paceline.job import session
from tests.collectives.ranks import forked, launch, require

TIMEOUT = 2
_model = []


def connect(timeout):
    # Starting may be slow on a busy machine; only the collectives get the short timeout.
    session.init(timeout=60)
    session.current().timeout = timedelta(seconds=timeout)
    torch.distributed.barrier()
    shared(False)


def reduce(plan):
    shared(False).all_reduce(torch.ones(100_000), plan)


def die():
    os._exit(1)


@pytest.mark.parametrize("algorithm", [*ALGORITHMS["all_reduce"], None])
def test_a_dead_peer_is_an_error_now_and_in_every_later_call(algorithm):
    plan = algorithm and Plan(algorithm, 50_000, 2, groups=((0, 1), (2,)))
    with forked(3) as ranks:
        ranks.run(connect, TIMEOUT)
        ranks.start(die, on=[2])
        for expected in ("all_reduce failed on rank", "an earlier collective failed"):
            for error in ranks.attempt(reduce, plan, on=[0, 1]):
                assert isinstance(error, RuntimeError)
                assert expected in str(error)


@pytest.mark.parametrize("algorithm", ["library", "ring"])
def test_a_stalled_peer_is_an_error_after_the_timeout(algorithm):
    with forked(2) as ranks:
        ranks.run(connect, TIMEOUT)
        (error,) = ranks.attempt(reduce, Plan(algorithm), on=[0])
    assert "Timed out" in str(error)


def wrap():
    _model.append(DistributedDataParallel(torch.nn.Linear(8, 8)))
    collectives.register_hook(_model[0])
    step()
    step()  # DDP itself communicates in the second step


def step():
    _model[0](torch.ones(8)).sum().backward()


@pytest.mark.parametrize("dies", [True, False])
def test_a_lost_peer_makes_backward_raise(dies):
    with forked(2) as ranks:
        ranks.run(connect, TIMEOUT)
        ranks.run(wrap)
        if dies:
            ranks.start(die, on=[1])
        (error,) = ranks.attempt(step, on=[0])
    assert "the gradient exchange failed on rank 0 of 2 over gloo" in str(error)


MPI_SCRIPT = """
import dataclasses, datetime, os, time, torch
from paceline.job import session
from paceline.collectives.communicator import shared
from paceline.collectives.plan import Plan

place = session.init()
torch.distributed.barrier()
session.current().world = dataclasses.replace(place, timeout=datetime.timedelta(seconds=2))
comm = shared(False)
if place.rank == 1:
    {fault}
comm.all_reduce(torch.ones(100_000), Plan("{algorithm}"))
"""


@pytest.mark.parametrize(
    ("mpi", "fault", "algorithm", "cause"),
    [
        (OPEN_MPI, "time.sleep(999)", "ring", "no answer from a peer in 2 s"),
        (MPICH, "time.sleep(999)", "library", "inside a blocking MPI call"),
        (OPEN_MPI, "raise KeyError('bad batch')", "library", "bad batch"),
    ],
    ids=["stall", "stall-in-blocking-call", "crash"],
)
def test_an_mpi_job_ends_when_a_rank_is_lost(mpi, fault, algorithm, cause):
    require(mpi)
    script = [sys.executable, "-c", MPI_SCRIPT.format(fault=fault, algorithm=algorithm)]
    done = launch(mpi.command(script, script), PACELINE_BACKEND="mpi", **mpi.env)
    assert done.returncode != 0
    assert cause in done.stdout


BAD_CALLS = {
    "not list": lambda: collectives.all_reduce([1.0]),
    "cannot sum torch.bool": lambda: collectives.all_reduce(torch.ones(2, dtype=torch.bool)),
    "sparse_coo": lambda: collectives.all_reduce(torch.eye(2).to_sparse()),
    "on meta": lambda: collectives.broadcast(torch.ones(2, device="meta")),
    "expanded": lambda: collectives.all_reduce(torch.ones(1).expand(3)),
    "from 0 to 1, not 2": lambda: collectives.broadcast(torch.ones(2), src=2),
    "a scalar has none": lambda: collectives.reduce_scatter(torch.ones(())),
}


def refuse_then_work():
    for cause, call in BAD_CALLS.items():
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
    return collectives.all_reduce(torch.ones(())).item()


def unusual_tensors():
    rank = session.current().world.rank
    parameter = torch.nn.Parameter(torch.ones(2))
    conjugate = torch.tensor([1 + 2j]).conj()
    flags = collectives.broadcast(torch.tensor([rank == 1, rank == 0]), src=1)
    return [t.tolist() for t in (*map(collectives.all_reduce, (parameter, conjugate)), flags)]


def small_calls():
    """Once settled these take a shortcut, here on one rank only."""
    comm, stride = shared(False), 1 + session.current().world.rank
    comm.tuner._states["all_reduce", 5, 0, False] = _State(16, LIBRARY, unwatched=math.inf)
    comm.tuner.left_to_library.add(5)
    tensor = torch.ones(2, 2 * stride)[:, ::stride]
    return comm.shortcut(tensor) or comm.all_reduce(tensor) or False, tensor.tolist()


def nan_bits(algorithm):
    payload = torch.full((67,), 0x7FC00001 + session.current().world.rank, dtype=torch.int32)
    shared(False).all_reduce(payload.view(torch.float32), Plan(algorithm))
    return payload.tolist()


def in_several_calls():
    execute._LARGEST_CALL = 40
    summed = collectives.all_reduce(torch.arange(33.0))
    return summed.tolist(), collectives.broadcast(
        summed + session.current().world.rank, src=1
    ).tolist()


@pytest.fixture(scope="module")
def two():
    with forked(2) as ranks:
        ranks.run(connect, 60)
        yield ranks


def test_bad_input_is_refused_and_leaves_the_ranks_in_step(two):
    assert two.run(refuse_then_work) == [2, 2]


def test_parameters_conjugate_views_and_booleans(two):
    assert two.run(unusual_tensors) == [[[2, 2], [2 - 4j], [True, False]]] * 2


def test_the_shortcut_for_small_calls_meets_the_general_path(two):
    assert two.run(small_calls) == [(taken, [[2, 2], [2, 2]]) for taken in (True, False)]


@pytest.mark.parametrize("algorithm", ["doubling", "halving", "ring", "weighted"])
def test_even_nans_end_with_identical_bits(two, algorithm):
    first, second = two.run(nan_bits, algorithm)
    assert first == second


def test_a_tensor_beyond_a_librarys_count_goes_in_several_calls(two):
    doubled = [2.0 * n for n in range(33)]
    assert two.run(in_several_calls) == [(doubled, [n + 1 for n in doubled])] * 2


def pin_by_rank(*texts):
    os.environ["PACELINE_ALLREDUCE"] = texts[int(os.environ["RANK"])]
    collectives.all_reduce(torch.ones(1))


@pytest.mark.parametrize(
    ("texts", "cause"),
    [(("ring", "halving"), "the same on all ranks"), (("rign", "rign"), "ALLREDUCE='rign'")],
)
def test_a_bad_pin_stops_every_rank(texts, cause):
    with forked(2) as ranks:
        assert all(cause in str(error) for error in ranks.attempt(pin_by_rank, *texts))
