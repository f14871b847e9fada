"""Every algorithm, on every transport and rank count, against a plain sum."""

from contextlib import ExitStack
from functools import cache
from itertools import product

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lab.mpi import MPICH, OPEN_MPI
from paceline.collectives.communicator import Communicator, shared
from paceline.collectives.plan import ALGORITHMS, Plan
from paceline.collectives.transports.nccl import TorchGrouped
from paceline.job import session
from tests.collectives import strategies
from tests.collectives.ranks import forked, under_mpiexec
from tests.collectives.strategies import DTYPES, Data

MOST = 7
MPIS = {"openmpi": OPEN_MPI, "mpich": MPICH}
CALLS = [(operation, name) for operation, names in ALGORITHMS.items() for name in names]
# "grouped" is the NCCL transport's code, with Gloo in place of NCCL.
TRANSPORTS = ["gloo", "grouped", "openmpi", "mpich"]


@cache
def communicator(transport, size):
    place = session.init(timeout=60)
    if transport == "grouped":
        return Communicator(TorchGrouped("gloo", torch.device("cpu"), place.timeout))
    if place.backend != "mpi":
        return shared(False)
    from mpi4py import MPI

    from paceline.collectives.transports.mpi import Mpi

    first = MPI.COMM_WORLD.Create_group(MPI.COMM_WORLD.group.Incl(range(size)))
    return Communicator(Mpi(first, place.device, place.timeout))


def join():
    session.init(timeout=60)


def perform(transport, size, operation, plan, data, src):
    comm = communicator(transport, size)
    tensor, storage = data.laid_out(comm.transport.rank, "cpu")
    if operation == "reduce_scatter":
        before = storage.clone()
        result = comm.reduce_scatter(tensor, plan)
        assert torch.equal(storage, before), "the input changed"
    else:
        if operation == "broadcast":
            comm.broadcast(tensor, src, plan)
        else:
            getattr(comm, operation)(tensor, plan)
        result = tensor.clone(memory_format=torch.contiguous_format)
        tensor.zero_()
        assert not storage.count_nonzero(), "memory around the tensor changed"
    return result


@pytest.fixture(scope="module", params=TRANSPORTS)
def check(request):
    """Runs one call on the first `size` ranks and compares the results with the oracle's."""
    transport = request.param
    mpi = MPIS.get(transport)
    with ExitStack() as stack:

        @cache
        def pool(size):
            ranks = stack.enter_context(under_mpiexec(mpi, size) if mpi else forked(size))
            ranks.run(join)
            return ranks

        def run(size, operation, plan, data, src=0):
            call = (transport, size, operation, plan, data, src)
            compare(pool(MOST if mpi else size).run(perform, *call, on=range(size)), *call[2:])

        pool(MOST)
        yield run


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8) if tensor.numel() else torch.empty(0)


def compare(results, operation, plan, data, src):
    size = len(results)
    inputs = [data.of(rank) for rank in range(size)]
    if operation == "reduce_scatter":
        assert [r.shape for r in results] == [part.shape for part in inputs[0].tensor_split(size)]
        found = torch.cat(results)
    else:
        found = results[0]
        assert all(torch.equal(bits(found), bits(other)) for other in results)
    assert found.dtype == data.dtype
    if operation == "broadcast":
        assert torch.equal(found, inputs[src])
    elif operation == "all_gather":
        shards = [each.tensor_split(size)[rank] for rank, each in enumerate(inputs)]
        assert torch.equal(found, torch.cat(shards))
    elif data.dtype.is_complex or (data.dtype.is_floating_point and not data.exact):
        wide = torch.stack(inputs).to(torch.complex128)
        bound = size * torch.finfo(data.dtype).eps * wide.abs().sum(0) + 1e-7
        assert ((found.to(torch.complex128) - wide.sum(0)).abs() <= bound).all()
    else:
        assert torch.equal(found, sum(inputs[1:], inputs[0]))


@pytest.mark.parametrize("size", range(1, MOST + 1))
def test_every_algorithm_matches_a_plain_sum(check, size):
    @settings(
        max_examples=4, deadline=None, derandomize=True, database=None, phases=[Phase.generate]
    )
    @given(st.data())
    def case(source):
        for operation, algorithm in CALLS:
            data = source.draw(strategies.tensors(size))
            plan = source.draw(strategies.plans(algorithm, size, data.nbytes))
            check(size, operation, plan, data, source.draw(st.integers(0, size - 1)))

    case()


def test_every_dtype_in_every_call(check):
    for dtype, (operation, algorithm) in product(DTYPES, CALLS):
        segment = 0 if algorithm in ("library", "nonblocking") else 200
        groups = ((0,), (1,)) if algorithm == "node-local" else ()
        plan = Plan(algorithm, segment, 2, groups=groups)
        check(2, operation, plan, Data((66, 5), dtype, "transposed", exact=False), 1)


def test_messages_too_large_to_be_sent_eagerly(check):
    data = Data((1035, 257), torch.float32, "contiguous")
    for operation, algorithm in CALLS:
        segment = 0 if algorithm in ("library", "nonblocking") else 1 << 19
        groups = ((0, 2), (1,)) if algorithm == "node-local" else ()
        check(3, operation, Plan(algorithm, segment, 2, groups=groups), data, 2)


@pytest.mark.parametrize("operation", ALGORITHMS)
def test_calls_are_right_while_the_tuner_tries_plans(check, operation):
    for seed in range(8):
        check(3, operation, None, Data((1031 + seed, 67), torch.float32, "offset", seed), 1)
