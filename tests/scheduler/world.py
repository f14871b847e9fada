"""Seeded random clusters, on which cycles are carried out with the delays of a real one."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from paceline_scheduler.model.records import (
    Booking,
    Regrouping,
    RunningGang,
    WaitingGang,
    others_than,
)
from paceline_scheduler.model.teams import Allotment, Team
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.queue.cooldowns import Cooldowns
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import Evict, Relocate, Start
from paceline_scheduler.queue.ordering import Order, Policy
from tests.scheduler.build import gang_of, snapshot_of

# Longer than any gang is left to run before it may be evicted, so no timer can hide a loop.
IDLE_SECONDS = 6 * 3600


def seeds(*, quick, long):
    """Ranges of seeds as a test's parameters: one for every run, and the rest for the long one."""
    rest = (range(first, min(first + 500, long)) for first in range(quick, long, 500))
    return [range(quick), *(pytest.param(each, marks=pytest.mark.long) for each in rest)]


class World:
    """An evicted gang saves for some cycles, and is then away for some until it queues again."""

    def __init__(self, nodes, teams=(), policy=None, *, saving=(0,), away=(0,), seed=0):
        self.teams, self.policy, self.chance = teams, policy or Policy(), random.Random(seed)
        empty = snapshot_of(nodes, [], teams=teams)
        gpus = [gpu for each in empty.survey.profiles.values() for gpu in each.gpus.values()]
        ratings = {gpu.name: gpu.rating for gpu in gpus}
        self.nodes, self._empty = (
            nodes,
            replace(empty, survey=replace(empty.survey, ratings=ratings)),
        )
        self._delays = saving, away
        self.now, self.cooldowns, self.cycle = 0, Cooldowns(), None
        self.gangs, self.evictions = {}, []
        self._returning = {}
        """By job: the gang that will queue, the cycle when its pods go, and when it is back."""
        self._cycles = 0
        self.sizes, self.in_place, self._regrouping = {}, Counter(), set()
        self._going = []
        """The bookings of workers that were evicted alone, each with the cycle when it goes."""

    @property
    def running(self):
        return [gang for gang in self.gangs.values() if isinstance(gang, RunningGang)]

    @property
    def waiting(self):
        return [gang for gang in self.gangs.values() if isinstance(gang, WaitingGang)]

    def submit(self, gang, *, regroups=False):
        self.sizes[gang.name] = gang.size
        self._regrouping |= {gang.name} if regroups else set()
        self.gangs[gang.name] = replace(gang, queued_at=self.now)

    def end(self, name):
        del self.gangs[name]
        self._returning.pop(name, None)

    def step(self, seconds):
        """Run one cycle after so long. Returns whether anything changed, or is about to."""
        self.now += seconds
        self._cycles += 1
        for name, (gang, gone, back) in list(self._returning.items()):
            if gone <= self._cycles:
                self.gangs.pop(name, None)
            if back <= self._cycles:
                self.gangs[name] = gang
                del self._returning[name]
        running = self.running
        self._going = [each for each in self._going if each[1] > self._cycles]
        going = [booking for booking, _ in self._going]
        snapshot = replace(
            self._empty,
            now=self.now,
            bookings=[booking for gang in running for booking in gang.bookings] + going,
            terminating=going,
            waiting=self.waiting,
            running=running,
        ).under(self.cooldowns)
        self.cycle = Cycle(snapshot, self.policy)
        decisions = self.cycle.decide()
        self.cooldowns = snapshot.cooldowns.after(decisions, self.policy, self.now)
        changes = [each for each in decisions if isinstance(each, Start | Evict | Relocate)]
        for each in changes:
            self._carry_out(each)
        return bool(changes or self._returning or self._going)

    def settle(self, most_evictions=200):
        """Run cycles until a long pause changes nothing."""
        before, seconds = len(self.evictions), 0
        while (busy := self.step(seconds)) or seconds < IDLE_SECONDS:
            last = [(each.gang.name, each.reason) for each in self.evictions[-6:]]
            assert len(self.evictions) - before <= most_evictions, f"they go on: {last}"
            seconds = 10 if busy else IDLE_SECONDS

    def _carry_out(self, decision):
        gang = self.gangs[decision.gang.name]
        if isinstance(decision, Start):
            added = decision.placement.bookings(gang)
            if isinstance(gang, RunningGang):
                self.in_place["joined"] += 1
                self._run(gang, gang.bookings + added)
            else:
                self._run(gang.running(added, self.now), added)
            return
        if isinstance(decision, Relocate):
            self.in_place["moved"] += 1
            added = tuple(Booking(node, gang.demand.footprint) for node in decision.nodes)
            self._run(gang, others_than(gang.bookings, decision.leaving) + added)
            return
        self.evictions.append(decision)
        if decision.only:
            self.in_place["shrunk"] += 1
            gone = self._cycles + 1 + self.chance.choice(self._delays[0])
            self._going += [(booking, gone) for booking in decision.only]
            self._run(gang, others_than(gang.bookings, decision.only))
            assert self.gangs[gang.name].bookings[0] == gang.bookings[0]
            return
        self.gangs[gang.name] = replace(gang, leaving=True)
        saving, away = map(self.chance.choice, self._delays)
        gone = self._cycles + 1 + saving
        self._returning[gang.name] = (
            replace(gang.waiting(), attempt=gang.attempt + 1),
            gone,
            gone + away,
        )

    def _run(self, gang, bookings):
        state = Regrouping(seconds=1, newcomers=gang.size - len(bookings), changed_at=self.now)
        regrouping = state if gang.name in self._regrouping else None
        self.gangs[gang.name] = replace(gang, bookings=bookings, regrouping=regrouping)


def random_world(seed):
    """Up to four nodes and three teams, whose guarantees the cluster can keep."""
    chance = random.Random(seed)
    models = chance.sample(["V100", "H100", "T4"], chance.randint(1, 3))
    nodes = {
        f"n{index}": {"gpus": chance.choice([2, 4, 4, 8]), "model": chance.choice(models)}
        for index in range(chance.randint(1, 4))
    }
    left = {m: sum(node["gpus"] for node in nodes.values() if node["model"] == m) for m in models}
    teams = []
    for name in "abc"[: chance.choice([0, 1, 2, 2, 3, 3])]:
        guaranteed = []
        for model in chance.sample(models, min(len(models), chance.choice([0, 1, 1, 2]))):
            if count := chance.randint(0, min(6, left[model])):
                left[model] -= count
                guaranteed.append(Allotment(count, chance.choice([model, model, ""])))
        limit = [Allotment(chance.randint(2, 8), chance.choice([*models, ""]))]
        limit *= chance.random() < 0.3
        teams.append(Team(name, (name,), tuple(guaranteed), tuple(limit), chance.choice([1, 3])))
    policy = Policy(chance.choice([Order.SHORTEST, Order.SHORTEST, Order.FIFO]))
    delays = {key: chance.choice([(0,), (1,), (0, 1, 3)]) for key in ("saving", "away")}
    world = World(nodes, teams, policy, seed=seed, **delays)
    # Gangs bid against each other only within one namespace and priority.
    world.namespaces = chance.choice(["a", "ab", "aabbcz"])
    world.priorities = chance.choice([[0], [0, 0, 1, 2]])
    return world


def random_gang(world, name):
    chance, fields = world.chance, {}
    size = chance.choice([1, 1, 2, 3, 4, 4, 8])
    if chance.random() < 0.7:
        seconds = {node["model"]: chance.uniform(0.2, 3) for node in world.nodes.values()}
        gradient_bytes, balanced = chance.choice([0, 1e9]), chance.random() < 0.5
        fields["workload"] = Workload(seconds, gradient_bytes, balanced=balanced)
        fields["steps_left"] = 10 ** chance.uniform(2, 6)
    return gang_of(
        name,
        size,
        gpus=chance.choice([1, 1, 1, 1, 1, 2, 4, 0]),
        min_size=chance.choice([size, size, 1]),
        namespace=chance.choice(world.namespaces),
        priority=chance.choice(world.priorities),
        resumable=chance.random() < 0.8,
        devices={"mix": chance.choice(["auto", "always"])},
        **fields,
    )
