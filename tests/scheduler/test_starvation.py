"""Every gang that could ever fit starts in bounded time."""

from dataclasses import replace
from itertools import count

import pytest

from paceline_scheduler.placement.gangs import place_gang
from paceline_scheduler.queue import explain
from paceline_scheduler.queue.decisions import Start, Wait, WaitReason
from paceline_scheduler.queue.ordering import Order, Policy
from tests.scheduler.test_queue import HOUR, names
from tests.scheduler.test_teams import MIXED, cycle_of, decide, of, team
from tests.scheduler.world import World, random_gang, random_world, seeds

TICK = 900


def could_ever_fit(world, gang):
    idle = World(world.nodes, world.teams)
    idle.step(0)
    versions = idle.cycle.quotas.within_limit(gang)
    return any(place_gang(idle.cycle.ledger, each) for each in versions)


def hours_waited(world, large, namespaces):
    """Small jobs never stop coming, and each runs for up to an hour. Gives up after a day."""
    numbers, ends, known = count(), {}, large.steps_left is not None
    for tick in range(-8, 24 * HOUR // TICK):
        if tick == 0:
            world.submit(large)
        for gang in world.running:
            if gang.name == large.name:
                return tick * TICK / HOUR
            end = ends.setdefault(gang.name, world.now + TICK * world.chance.randint(1, 4))
            world.gangs[gang.name] = replace(gang, steps_left=end - world.now if known else None)
            if end <= world.now:
                world.end(gang.name)
        for namespace in namespaces:
            waiting = [g for g in world.waiting if g.namespace == namespace and g.size == 1]
            for _ in range(2 - len(waiting)):
                world.submit(of(namespace, f"s{next(numbers)}", left=HOUR if known else None))
        world.step(TICK)
    return 24


@pytest.mark.parametrize("order", Order)
@pytest.mark.parametrize("left", [HOUR, None])
@pytest.mark.parametrize(
    ("gpus", "quota"),
    [
        (4, {"any": 4}),
        (4, {"any": 2}),
        (8, {"any": 4}),
        (8, {"limit": {"any": 4}}),
        (8, {"any": 2, "limit": {"any": 4}}),
    ],
    ids=str,
)
def test_a_teams_small_jobs_do_not_starve_its_large_one(gpus, quota, left, order):
    world = World({"n": {"gpus": gpus}}, [team("a", **quota)], Policy(order))
    assert hours_waited(world, of("a", "large", 4, left=left), "az") <= 3


@pytest.mark.parametrize("batch", seeds(quick=40, long=2000), ids=str)
def test_a_gang_starts_behind_endless_small_ones_of_its_own_team_and_of_borrowers(batch):
    for seed in batch:
        world = random_world(seed)
        size, left = world.chance.randint(2, 8), world.chance.choice([HOUR, None])
        if could_ever_fit(world, large := of("a", "large", size, left=left)):
            assert hours_waited(world, large, world.chance.choice(["a", "az"])) < 24, seed


@pytest.mark.parametrize("batch", seeds(quick=60, long=3000), ids=str)
def test_with_no_arrivals_only_what_could_never_fit_is_left_waiting(batch):
    for seed in batch:
        world = random_world(seed)
        for number in range(8):
            world.submit(random_gang(world, f"g{number}"))
        world.settle()
        while world.running:
            world.end(world.chance.choice(world.running).name)
            world.settle()
        assert not [gang.name for gang in world.waiting if could_ever_fit(world, gang)], seed


def test_a_gang_keeps_its_reservation_when_a_namespace_with_a_smaller_share_arrives():
    world = World({"n": {"gpus": 4}})
    for gang in of("a", "holder", 3), of("a", "large", 4), of("z", "small"):
        world.submit(gang)
        world.step(10)
    assert [gang.name for gang in world.running] == ["holder"]


def test_a_guarantee_is_kept_only_of_the_model_that_the_first_gang_needs():
    teams = [team("a", H100=4, T4=2)]
    held = of("a", "own", on="hh"), of("b", "guest", on="tttt")
    decisions = decide(MIXED, teams, *held, of("a", "large", 4), of("a", "small", queued_at=1))
    small = next(each for each in decisions if each.gang.name == "small")
    assert small.reason is WaitReason.RECLAIMING and not names(decisions, Start)


def test_a_gang_beyond_the_whole_limit_holds_up_nobody():
    gangs = of("a", "huge", 3), of("a", "small", queued_at=1)
    assert names(decide(MIXED, [team("a", limit={"any": 2})], *gangs), Start) == ["small"]


def test_a_gang_is_told_that_the_limit_is_kept_for_a_teammate():
    gangs = of("a", "own", on="h"), of("a", "large", 2), of("a", "small", queued_at=1)
    cycle = cycle_of(MIXED, [team("a", limit={"any": 2})], *gangs)
    waits = [each for each in cycle.decide() if isinstance(each, Wait)]
    large, small = explain.waiting(cycle, waits).values()
    assert "earlier gang" not in large and "kept for an earlier gang of the team" in small
