"""`prepare` on three ranks trains the model that one process trains."""

import time
from itertools import islice

import pytest
import torch

import paceline
from bench.gpu.delay import delay
from paceline.reporting import metrics, process
from paceline.training import watchdog
from tests.devices.jobs import PINNED
from tests.devices.training import Recipe, Run, assert_as_one_process, fit, without_synchronising
from tests.runtime.scripts import batches_of

RECIPES = {
    "changing shares": Recipe(),
    "an empty share": Recipe(samples=97),
    "accumulation": Recipe(accumulate=3, epochs=6),
    "accumulation under no_sync": Recipe(accumulate=3, epochs=6, no_sync=True, branches=True),
    "unused parameters": Recipe(branches=True),
    "token weights": Recipe(padded=True),
    "token weights under no_sync": Recipe(padded=True, accumulate=2, no_sync=True),
    "loader workers": Recipe(workers=1, samples=480, epochs=1),
    "a model that is worth tuning for": Recipe(width=256, epochs=8),
}


def check(job, one_process, recipe, tolerance=1e-9, script=fit):
    results, expected = job.run(script, recipe), one_process(fit, recipe, True)
    assert_as_one_process(results, expected, tolerance)
    assert batches_of(result["seen"] for result in results) == expected["seen"]
    return results


@pytest.mark.parametrize("name", RECIPES)
def test_under_shares_that_keep_changing(ranks, one_process, name):
    for result in check(ranks(3), one_process, RECIPES[name]):
        assert len({len(part) for part in result["seen"]}) > 1


@pytest.mark.platforms("gloo-gpu", "mpi-gpu")
def test_with_gradients_that_pass_through_the_host(ranks, one_process):
    check(ranks(3), one_process, Recipe(width=512, branches=True, padded=True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast(ranks, one_process, dtype):
    [first, *_] = check(ranks(3), one_process, Recipe(autocast=dtype), 4 * torch.finfo(dtype).eps)
    assert first["scale"] == (2.0**10 if dtype is torch.float16 else 1)


def fit_compiled(recipe):
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["stats"]
    before, result = counts["unique_graphs"], fit(recipe)
    assert counts["unique_graphs"] > before, "nothing was compiled"
    return result


@pytest.mark.parametrize("when", ["before", "after"])
def test_compiled(ranks, one_process, when):
    # Inductor may round constants, such as LayerNorm's epsilon, to float32.
    check(ranks(3), one_process, Recipe(compile=when), 1e-6, fit_compiled)


def fit_for(recipe, steps):
    run = Run(recipe, plain=True)
    for batch in islice(run.batches(), steps):
        run.train_on(*batch)
    return run.result()


def slowest(shares, seconds):
    return max(share * each for share, each in zip(shares, seconds, strict=True))


def fit_until_balanced(recipe, seconds):
    """A sample takes each rank its `seconds`. Stop when the shares have stayed near the best."""
    run, rank, good_steps = Run(recipe), paceline.init().rank, 0
    ideal = recipe.batch / sum(1 / each for each in seconds)
    for batch in run.batches():
        delay(run.device, len(batch[0]) * seconds[rank])
        run.train_on(*batch)
        good_steps = good_steps + 1 if slowest(run.loader.shares, seconds) < 1.3 * ideal else 0
        if good_steps == 8:
            break
    series = {
        (sample.name, sample.labels.get("phase")): sample
        for family in metrics.ProgressCollector(process.current()).collect()
        for sample in family.samples
        if sample.labels.get("rank", str(rank)) == str(rank)
    }
    return run.result() | {
        "good_steps": good_steps,
        "device": series["paceline_worker_info", None].labels["device"],
        "compute": series["paceline_worker_time_seconds_total", "compute"].value,
        "loss": series["paceline_job_loss", None].value if rank == 0 else None,
    }


def test_shares_converge_on_the_ranks_speeds(ranks, one_process, platform):
    # Even shares would take 2.3 times as long as the best, which are 32, 16 and 8.
    recipe, seconds = Recipe(samples=1120, batch=56, epochs=15), (0.003, 0.006, 0.012)
    results = ranks(3).run(fit_until_balanced, recipe, seconds)
    assert [result["good_steps"] for result in results] == [8] * 3
    assert_as_one_process(results, one_process(fit_for, recipe, len(results[0]["seen"])))
    assert results[0]["loss"] > 0
    for result in results:
        assert result["compute"] > 0
        assert (result["device"] == "cpu") == (platform.device == "cpu")


def fit_in_little_memory(recipe):
    """Rank 0 is quick enough for 37 samples of 64 MiB, and every rank has 2 GiB."""
    world = paceline.init()
    torch.cuda.set_per_process_memory_fraction((2 << 30) / torch.cuda.mem_get_info()[1])
    run = Run(recipe)
    for batch in run.batches():
        torch.empty(len(batch[0]) * (64 << 20), dtype=torch.uint8, device=world.device)
        # Or a lasting tensor could settle in that block, which then could never be freed.
        torch.cuda.empty_cache()
        delay(world.device, len(batch[0]) * (0.016 if world.rank else 0.004))
        run.train_on(*batch)
    return run.result()


@pytest.mark.platforms("nccl")
def test_a_share_grows_only_as_far_as_the_gpus_memory_allows(ranks, one_process):
    # Ranks of its own, since the shared ones hold memory from earlier tests.
    job, recipe = ranks(3, MEMORY="limited"), Recipe(samples=56 * 30, batch=56, epochs=1)
    first, *_ = check(job, one_process, recipe, script=fit_in_little_memory)
    job.stop()
    assert len(first["seen"][0]) < len(first["seen"][-1]) <= 28


def fit_ahead_of_the_device(recipe):
    """Once warm, hold the device up, and see whether the host gets through a step meanwhile."""
    run = Run(recipe)
    batches, on_gpu = run.batches(), run.device.type == "cuda"
    for batch in islice(batches, 30):
        run.train_on(*batch)
    run.catch_up()
    delay(run.device, 2 * on_gpu)
    held = torch.cuda.current_stream().record_event() if on_gpu else None
    with without_synchronising(run.device):
        run.train_on(*next(batches))
        waited = on_gpu and held.query()
        for batch in islice(batches, 5):
            run.train_on(*batch)
    for batch in batches:
        run.train_on(*batch)
    return run.result() | {"waited": waited}


@pytest.mark.parametrize("env", [{}, PINNED], ids=["tuned", "pinned"])
def test_a_step_does_not_wait_for_the_device(ranks, one_process, env):
    recipe = Recipe(samples=24 * 38, epochs=1, balance=False)
    results = check(ranks(3, **env), one_process, recipe, script=fit_ahead_of_the_device)
    assert not any(result["waited"] for result in results)


def capture_while_watched():
    run = Run(Recipe(balance=False))
    value, graph = torch.zeros(1, device=run.device), torch.cuda.CUDAGraph()
    value.add_(1)
    for batch in islice(run.batches(), 3):
        run.train_on(*batch)
        if run.loader.step == 2:
            with torch.cuda.graph(graph):
                value.add_(1)
                time.sleep(3 * watchdog.TICK_SECONDS)
    graph.replay()
    return value.item()


@pytest.mark.platforms("nccl")
def test_the_watchdog_does_not_break_the_capture_of_a_cuda_graph(ranks):
    assert ranks(2).run(capture_while_watched) == [2, 2]
