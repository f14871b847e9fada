"""Every collective, by every algorithm, gives what one process computes from the same inputs."""

import contextlib
from dataclasses import replace

import pytest
import torch

import paceline
from bench.gpu.delay import delay
from paceline.collectives import communicator
from paceline.collectives.plan import ALGORITHMS, KIB, Plan
from tests.collectives.strategies import DTYPES, LAYOUTS, Data
from tests.collectives.test_results import compare

pytestmark = pytest.mark.platforms("cpu", "nccl", "gloo-gpu", "mpi-gpu")

SOURCE = 1
LARGE = Data((1031, 257), torch.float32, "contiguous")
LAYOUT_OPTIONS = {
    "ring": {"order": (0, 2, 1)},
    "circle": {"order": (0, 2, 1)},
    "chain": {"order": (0, 2, 1)},
    "node-local": {"groups": ((0, 2), (1,)), "shares": (3, 1)},
    "weighted": {"shares": (3, 0, 1)},
    "weighted-ring": {"order": (2, 1, 0), "shares": (3, 0, 1)},
}


def call(operation, plan, tensor):
    """With no `plan`, the public function, which tunes."""
    source = {"src": SOURCE} if operation == "broadcast" else {}
    if plan is None and operation != "all_gather":
        return getattr(paceline, operation)(tensor, **source)
    result = getattr(communicator.shared(tensor.is_cuda), operation)(tensor, plan=plan, **source)
    return result if operation == "reduce_scatter" else tensor


def perform(operation, calls):
    """The input is written late, on a stream of the script's own, and the result is read at once.

    So a call that ignores the order of that stream sends zeros, or is read before it has ended.
    """
    world, results = paceline.init(), []
    on_gpu = world.device.type == "cuda"
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
        for plan, data in calls:
            tensor, _ = data.laid_out(world.rank, world.device)
            values = tensor.clone()
            tensor.zero_()
            delay(world.device, 0.01 * on_gpu)
            result = call(operation, plan, tensor.copy_(values))
            assert result.device == world.device
            results.append(result.clone(memory_format=torch.contiguous_format).cpu())
    return results


def check(ranks, operation, calls):
    by_call = zip(*ranks(3).run(perform, operation, calls), strict=True)
    for (plan, data), results in zip(calls, by_call, strict=True):
        try:
            compare(results, operation, plan, data, SOURCE)
        except AssertionError as error:
            error.add_note(f"by {plan or 'the tuner'}, for {data}")
            raise


@pytest.mark.parametrize(
    ("operation", "algorithm"), [(op, name) for op, names in ALGORITHMS.items() for name in names]
)
def test_every_algorithm(ranks, operation, algorithm):
    whole = Plan(algorithm, **LAYOUT_OPTIONS.get(algorithm, {}))
    plans = [whole]
    if algorithm not in ("library", "nonblocking"):
        plans.append(replace(whole, segment_bytes=200 * KIB, depth=2))
    # Shards that differ, equal ones, and fewer elements than ranks.
    shapes = [LARGE.shape, (1029, 257), (2, 1)]
    inputs = [replace(LARGE, shape=shape, seed=seed) for seed, shape in enumerate(shapes)]
    inputs.append(replace(LARGE, dtype=torch.bfloat16, exact=False))
    check(ranks, operation, [(plan, data) for plan in plans for data in inputs])


@pytest.mark.parametrize("operation", ALGORITHMS)
def test_every_dtype_and_layout(ranks, operation):
    inputs = [Data((13, 5), dtype, "transposed", exact=False) for dtype in DTYPES]
    inputs += [Data((rows, 5), torch.float32, layout) for layout in LAYOUTS for rows in (0, 12)]
    check(ranks, operation, [(None, data) for data in inputs])


@pytest.mark.parametrize("operation", ALGORITHMS)
def test_while_the_tuner_tries_plans(ranks, operation):
    check(ranks, operation, [(None, replace(LARGE, seed=seed)) for seed in range(16)])


def sum_on_the_host():
    return paceline.all_reduce(torch.full((3,), paceline.init().rank + 1.0))


def test_a_tensor_on_the_host_is_summed_too(ranks):
    assert [total.tolist() for total in ranks(3).run(sum_on_the_host)] == [[6.0] * 3] * 3
