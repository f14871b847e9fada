"""The code that a GPU runs, on a simulated device that lags its host and checks stream order."""

import contextlib
import itertools
from itertools import combinations

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import paceline
from lab.device import swap
from lab.device.lagging import LaggingDevice
from lab.device.order import CheckedDevice, StreamOrderError
from paceline import embedding
from paceline.collectives import execute, executors, probe, register_hook, tuner
from paceline.collectives.communicator import shared
from paceline.collectives.links import Links
from paceline.collectives.plan import LIBRARY, MIB
from paceline.collectives.race import Race
from paceline.collectives.transports import base
from paceline.guards import drift
from paceline.hardware import devices
from paceline.reporting import process
from paceline.sampling.memory import Memory
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import plain, shuffle_shares

PLAN = "ring segment=32KiB depth=2 bucket=256KiB"


@contextlib.contextmanager
def simulated(pods=None, rate=None):
    """`rate` gives the link between two ranks, in place of a probe."""
    device, size = CheckedDevice(steps_behind=2), paceline.init().size
    swap.use(device, pods or range(size))
    if rate:
        rates = {pair: rate(*pair) for pair in combinations(range(size), 2)}
        probe.measure = lambda _: Links.measured(rates, pods or range(size), 1e-4, 1e-5)
    with swap.watched(device):
        yield device


def network():
    """Enough bytes for several buckets."""
    torch.manual_seed(0)
    widths = itertools.pairwise([6, 128, 128, 128, 3])
    return nn.Sequential(*(m for w in widths for m in (nn.Linear(*w), nn.Tanh()))).double()


def steps_of(prepare, device, *, every=1, folder=None, epochs=1, batches=6):
    """Yields the model after each step."""
    model, generator = network(), torch.Generator().manual_seed(1)
    data = TensorDataset(torch.randn(12 * batches, 9, generator=generator, dtype=torch.float64))
    swap.put(device, model)
    model, loader = prepare(model, DataLoader(data, 12))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if folder:
        paceline.checkpoint(loader, {"optimizer": optimizer}, directory=folder, every_steps=2)
    for _ in loader.epochs(epochs) if folder else range(epochs):
        for number, (rows,) in enumerate(loader, start=1):
            rows, quiet = device.from_host(rows), number % every and prepare is not plain
            with model.no_sync() if quiet else contextlib.nullcontext():
                loss = F.mse_loss(model(rows[:, :6]), rows[:, 6:])
                loss.backward()
            if not number % every:
                optimizer.step()
                optimizer.zero_grad()
            paceline.report(loss=loss)
            device.end_step()
            yield model


def trained(prepare, device, **options):
    *_, model = steps_of(prepare, device, **options)
    return {name: device.read(value) for name, value in model.state_dict().items()}


def alone(**options):
    return trained(plain, LaggingDevice(0), **options)


def on_device(**options):
    shuffle_shares()
    with simulated() as device:
        return trained(paceline.prepare, device, **options), process.current().loss


@pytest.mark.parametrize(("pin", "every"), [("auto", 1), (PLAN, 3)])
def test_training_keeps_stream_order_and_is_exact(pin, every):
    expected = run(1, alone, every=every, epochs=2)[0].value
    for rank in run(3, on_device, every=every, epochs=2, env={"PACELINE_ALLREDUCE": pin}):
        torch.testing.assert_close(rank.value[0], expected, rtol=1e-9, atol=1e-11)
        assert rank.value[1] > 0


def submit_at_once(self, job, place):
    with self._stream.current():
        job()


def without_the_wait_in(method):
    setattr(
        executors.StreamExecutor, method, {"submit": submit_at_once, "join": lambda _: None}[method]
    )
    on_device()


@pytest.mark.parametrize("method", ["submit", "join"])
def test_the_device_notices_a_missing_wait(method):
    ranks = launch(2, without_the_wait_in, method, env={"PACELINE_ALLREDUCE": "library"})
    assert any(StreamOrderError.__name__ in rank.error for rank in ranks)


def test_a_checkpoint_holds_what_the_device_had_at_its_step(tmp_path):
    run(2, on_device, folder=tmp_path, epochs=1)
    resumed = run(3, on_device, folder=tmp_path, epochs=2)[0]
    assert resumed.logged("resuming")
    expected = run(1, alone, epochs=2)[0].value
    torch.testing.assert_close(resumed.value[0], expected, rtol=1e-9, atol=1e-11)


def waits_once_tuned():
    drift.PERIOD, tuner._SECONDS_BETWEEN_LOOKS = 25, 0.0
    looks, judge = [], tuner.Tuner._judge
    tuner.Tuner._judge = lambda *args: looks.append(judge(*args))
    tuner.Drift.changed = lambda *_: False  # This machine's timings wander.
    with simulated(rate=lambda a, b: 1e10) as device:
        steps = steps_of(paceline.prepare, device, batches=200)
        for number, _ in enumerate(steps, start=1):
            if number > max(drift.EARLY_STEPS) and not process.current().tuning:
                break
        assert device.waits
        device.waits.clear()
        looks.clear()
        assert len(list(itertools.islice(steps, 40))) == 40
    return device.waits, len(looks), process.current().ranks[0].samples


def test_once_tuned_the_host_waits_for_nothing_and_still_learns():
    for rank in run(2, waits_once_tuned):
        waits, looks, samples = rank.value
        assert len(waits) <= 2 and all("joins_samples" in wait for wait in waits)
        assert looks >= 2 and samples > 40


def plans_tried(pods, rate):
    tried, perform = set(), execute.all_reduce_together

    def noting(transport, plan, *args):
        tried.add(plan)
        perform(transport, plan, *args)

    execute.all_reduce_together = noting
    with simulated(pods, RATES.get(rate)) as device:
        list(steps_of(paceline.prepare, device))
    return tried, shared(True).tuner._watcher.links


RATES = {
    "fast": lambda a, b: 1e10,
    "slow": lambda a, b: 1e8,
    "uneven": lambda a, b: 3e9 if b == 2 else 2e10,
}


@pytest.mark.parametrize(("rate", "races"), [("fast", False), ("slow", True), ("uneven", True)])
def test_nccl_keeps_its_own_call_on_even_fast_links(rate, races):
    tried, _ = run(3, plans_tried, None, rate)[0].value
    assert (tried != {LIBRARY}) == races


def test_ranks_of_one_pod_are_neither_probed_nor_raced():
    assert run(2, plans_tried, [7, 7], None)[0].value == ({LIBRARY}, None)


def peers_probed():
    peers, timed = set(), probe._timed

    def noting(transport, sends, receives):
        peers.update(peer for peer, _ in sends + receives)
        return timed(transport, sends, receives)

    probe._timed = noting
    with simulated([0, 0, 1]):
        return shared(True).tuner.links().groupings[0], peers


def test_only_links_between_pods_are_probed():
    found = [rank.value for rank in run(3, peers_probed)]
    assert [peers for _, peers in found] == [{2}, {2}, {0, 1}]
    assert found[0][0] == ((0, 1), (2,))


def test_a_race_counts_the_hosts_time(monkeypatch):
    """The challenger is quicker on the device, and takes the host long to queue."""

    class Peers:
        rank = 0

        def start_gather(self, row):
            return lambda: [row]

    now = {"device": 0.0, "host": 0.0}
    monkeypatch.setattr(devices, "time", type("", (), {"perf_counter": lambda: now["device"]}))
    monkeypatch.setattr(base, "time", type("", (), {"thread_time": lambda: now["host"]}))
    costs = {"library": (1.0e-3, 1e-5), "ring": (0.8e-3, 2.5e-3)}
    trials = tuner.Trials(Peers(), Race(list(costs)), max)
    while plan := trials.up_next():
        stopwatch = base.Stopwatch(LaggingDevice(0))
        now["device"] += costs[plan][0]
        now["host"] += costs[plan][1]
        trials.record(stopwatch.stop())
        trials.settle()
    assert trials.race.finished and trials.race.leader == "library"


def hooked_beside_stock():
    stock = DistributedDataParallel(network())
    rows = torch.full((2, 6), paceline.init().rank + 1.0, dtype=torch.float64)
    stock(rows).sum().backward()
    with simulated() as device:
        swap.put(device, model := network())
        ours = DistributedDataParallel(model, bucket_cap_mb=0.1, init_sync=False)
        register_hook(ours)
        for _ in range(3):
            ours.zero_grad()
            ours(device.from_host(rows)).sum().backward()
        found = [device.read(p.grad) for p in ours.parameters()]
    torch.testing.assert_close(found, [p.grad for p in stock.parameters()])


def test_the_hook_for_ddp_keeps_stream_order():
    run(2, hooked_beside_stock, env={"PACELINE_ALLREDUCE": PLAN})


class Clicks(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table, self.head = table, nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.table(ids).sum(1)).square().mean()


def with_a_table(method, on_simulated):
    with simulated() if on_simulated else contextlib.nullcontext(devices.HOST) as device:
        torch.manual_seed(0)
        table = embedding.Embedding(4, ids=lambda batch: batch, cache_rows=64, exchange=method)
        swap.put(device, model := Clicks(table).double())
        model, loader = paceline.prepare(model, DataLoader(torch.randint(200, (64, 2)), 8))
        optimizers = embedding.SGD(model, lr=0.1), torch.optim.SGD(model.head.parameters(), lr=0.1)
        for ids in loader:
            model(ids).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        with torch.no_grad():
            return device.read(table(torch.arange(200)))


@pytest.mark.parametrize("method", ["alltoall", "early"])
def test_a_table_keeps_stream_order_and_is_exact(method):
    expected = run(1, with_a_table, method, False)[0].value
    for rank in run(2, with_a_table, method, True):
        torch.testing.assert_close(rank.value, expected, rtol=1e-9, atol=1e-11)


def with_graphs(on_simulated):
    from torch_geometric.data import Data

    from paceline import graph

    with simulated() if on_simulated else contextlib.nullcontext(devices.HOST) as device:
        torch.manual_seed(0)
        snapshots = [
            Data(x=torch.randn(9, 3).double(), edge_index=torch.randint(9, (2, 20)))
            for _ in range(10)
        ]
        swap.put(device, model := graph.TGCN(3, 4, 1).double())
        groups = DataLoader(graph.groups(snapshots, window=2), 4)
        model, loader = graph.prepare(model, groups, lanes=2 if on_simulated else 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in loader:
            optimizer.zero_grad()
            batch.backward(lambda output, group: output.square().mean())
            optimizer.step()
        return [device.read(parameter) for parameter in model.parameters()]


def test_a_graphs_two_lanes_keep_stream_order_and_are_exact():
    pytest.importorskip("paceline.graph", exc_type=ImportError)
    expected = run(1, with_graphs, False)[0].value
    for rank in run(2, with_graphs, True):
        torch.testing.assert_close(rank.value, expected, rtol=1e-9, atol=1e-11)


class Allocator(LaggingDevice):
    """1,000 MiB, of which 100 are taken between steps."""

    highest, resets = 100 * MIB, 0

    def capacity(self):
        return 1000 * MIB

    def allocated(self):
        return 100 * MIB

    def peak(self):
        return self.highest

    def reset_peak(self):
        self.highest, self.resets = self.allocated(), self.resets + 1


def test_trial_kernels_and_evaluation_do_not_make_a_device_look_full():
    device = Allocator(2)
    memory = Memory(device, sharers=1)
    memory.before_training()

    def step(samples, workspace=0):
        memory.before_step()
        device.highest = max(device.highest, (100 + 10 * samples + workspace) * MIB)
        return memory.after_step(samples)

    assert [step(10, workspace=790), step(10), step(10)] == [10, 80, 80]
    assert [step(20, workspace=690), step(20)] == [20, 80]
    device.highest = 990 * MIB
    memory.before_pass()
    assert [step(20), step(10), step(20, workspace=200), step(20)] == [80, 80, 40, 40]
    assert device.resets == 3
