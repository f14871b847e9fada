"""A script whose workers come and go as a test says, and the launcher that lets them."""

import copy
import os
import pkgutil
import signal
import time
from dataclasses import dataclass, replace
from datetime import timedelta

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import paceline
from paceline.checkpoints import membership
from paceline.job import session
from paceline.reporting import process
from paceline.reporting.summary import SummaryFile
from paceline.sampling import order
from paceline.training.loader import loop_of
from paceline_core.contract import env
from paceline_core.contract.worker import parse_summary
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import Points, Stream, mlp
from tests.runtime.test_streams import Sharded

POINTS = Points(60)
LOADERS = {
    "shuffled": lambda: DataLoader(Points(), 8, shuffle=True),
    "long": lambda: DataLoader(Points(), 8, shuffle=True),
    "even": lambda: DataLoader(Points(48), 8, shuffle=True),
    "workers": lambda: DataLoader(Points(), 8, True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), 8),
    "shards": lambda: DataLoader(Sharded(), 8),
}


@dataclass(frozen=True)
class Event:
    """The process with this number, in the order of the launch, acts once at a place in a step."""

    process: int
    step: int
    action: object
    place: str = "forward"


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def drain(*_):
    os.kill(os.getpid(), signal.SIGTERM)


@dataclass(frozen=True)
class Call:
    """Let this newcomer start, and unless told otherwise wait until it has knocked."""

    process: int
    waits: bool = True

    def __call__(self, folder, loader):
        (folder / f"start-{self.process}").touch()
        if self.waits:
            wait_until(lambda: loop_of(loader).supervisor.members.has_callers)


@dataclass(frozen=True)
class DieIn:
    """At the next call of this function of the runtime's."""

    path: str

    def __call__(self, *_):
        owner, _, name = self.path.rpartition(".")
        setattr(pkgutil.resolve_name(f"paceline.{owner}"), name, die)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def network(width, norm):
    if not width:
        return mlp(nn.BatchNorm1d(8) if norm else None)
    features, classes = POINTS.x.shape[1], int(POINTS.y.max()) + 1
    layers = nn.Linear(features, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(width, classes)).to(POINTS.x.dtype)


def train(
    folder,
    events=(),
    *,
    kind="shuffled",
    group=1,
    norm=False,
    width=0,
    steps=None,
    extra=None,
    teacher=None,
    timeout=None,
    **options,
):
    """Three epochs, of seven batches unless they are `even`."""
    number = int(os.environ.get("NUMBER", 0))
    membership.SECONDS_TO_LEAVE = 0.0
    order.WINDOW = 16 if kind == "long" else order.WINDOW
    if folder:
        process._summary = SummaryFile(folder / f"summary-{number}")
    if timeout:
        joined = session.current()
        joined.world = replace(joined.world, timeout=timedelta(seconds=timeout))
        joined.timeout = joined.world.timeout
    torch.manual_seed(0)
    model = network(width, norm)
    average = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002 if width else 0.02)
    each_step = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.98**step)
    counts = {"drawn": 0, "steps": [], "epochs": []}
    state = {"optimizer": optimizer, "step": each_step, "counts": counts, "average": average}
    model, loader = paceline.prepare(model, LOADERS[kind](), **options)
    at = extra(state, loader) if extra else lambda place: None
    paceline.checkpoint(loader, state, directory=folder)
    waiting = [event for event in events if event.process == number]

    def pass_by(place):
        at(place)
        for event in [e for e in waiting if (e.step, e.place) == (loader.step, place)]:
            waiting.remove(event)
            event.action(folder, loader)

    def one_pass(batches):
        for index, batch in enumerate(batches):
            rows = batch["index"] if kind == "shards" else batch[2]
            counts["drawn"] += 1
            pass_by("forward")
            F.cross_entropy(model(POINTS.x[rows]), POINTS.y[rows]).backward()
            pass_by("backward")
            if (index + 1) % group == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                pass_by("update")
                each_step.step()
                for kept, new in zip(average.parameters(), model.parameters(), strict=True):
                    kept.data.lerp_(new.data, 0.1)
            counts["steps"].append(loader.step)

    if paceline.init().is_newcomer:
        wait_until((folder / f"start-{number}").exists)
        pass_by("start")
    if steps:
        one_pass(loader.steps(steps))
    for epoch in loader.epochs(3) if not steps else ():
        pass_by("top")
        one_pass(loader)
        pass_by("evaluation")
        counts["epochs"].append(epoch)
    pass_by("end")
    result = model.state_dict(), average.state_dict(), counts
    return result, session.current().peers.seats, session.current().world.size


def come_and_go(size, folder, *events, seats=(), script=train, per_pod=1, **options):
    """`seats` are those of the newcomers, whose numbers follow the first members'."""

    def variables(number):
        common = {"NUMBER": number, env.IN_PLACE: 1, env.SILENCE_SECONDS: 8}
        if number < size:
            return common | {"WORLD_SIZE": size}
        return common | {"RANK": 0, "WORLD_SIZE": 1, env.JOINS_AS: f"{seats[number - size]}/{size}"}

    return launch(
        size + len(seats), script, folder, events, env=variables, per_pod=per_pod, **options
    )


def assert_as_one_process(ended, numbers, seats, **options):
    """These processes have finished, in these seats."""
    errors = "\n".join(f"{n}: {each.error}" for n, each in enumerate(ended) if each.error)
    assert [n for n, each in enumerate(ended) if not each.exit_code] == numbers, errors
    # A stream's shards are read in as many lanes as the job first had ranks.
    ranks = ended[numbers[0]].value[2] if options.get("kind") == "shards" else 1
    expected, *_ = run(ranks, train, None, **options)[0].value
    for number in numbers:
        result, present, _ = ended[number].value
        assert present == seats
        torch.testing.assert_close(result, expected, rtol=1e-7, atol=1e-9)


def summary_of(folder, number):
    return parse_summary((folder / f"summary-{number}").read_text())
