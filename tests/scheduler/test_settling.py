"""With no arrivals and no ends, evictions stop."""

from collections import Counter
from dataclasses import replace

import pytest

from paceline_scheduler.queue.decisions import Start
from paceline_scheduler.queue.ordering import Policy
from tests.scheduler.test_auction import gang as bidder
from tests.scheduler.test_queue import HOUR, names
from tests.scheduler.test_teams import decide, of, team
from tests.scheduler.world import World, random_gang, random_world, seeds

H100, T4 = {"gpus": 4, "model": "H100"}, {"gpus": 4, "model": "T4"}
MIXES = {"devices": {"mix": "always"}}
SCENES = {
    "an owner borrows what a higher priority then needs": (
        {"v": {"gpus": 4}, "h": H100},
        [team("a", V100=4)],
        [of("a", "owner", 4), of("b", "large", 8, priority=1, **MIXES)],
    ),
    "an owner reclaims, and then finds faster devices idle": (
        {"v": {"gpus": 4}, "h": H100},
        [team("a", V100=4)],
        [of("b", "large", 8, priority=1, **MIXES), of("a", "owner", 4)],
    ),
    "a shrunk gang is back before the one that shrank it starts": (
        {"n": {"gpus": 8}},
        [team("a", any=5), team("b", any=2)],
        [
            of("b", "elastic", 4, min_size=1, priority=1),
            of("a", "big", 1, gpus=4, priority=2),
            of("a", "late", 4, min_size=1),
        ],
    ),
    "two teams each have a first gang beyond their guarantee": (
        {"n": {"gpus": 4}},
        [team("a", any=1), team("b", any=3)],
        [
            of("a", "a-large", 4, priority=2),
            of("b", "b-large", 4, priority=1),
            of("a", "a-small"),
            of("b", "b-small", 2),
        ],
    ),
    "a teammate of a higher priority would rather borrow": (
        {"n": {"gpus": 4}},
        [team("a", any=3)],
        [of("a", "low", 3), of("a", "high", 2, gpus=2, min_size=1, priority=1)],
    ),
    "a backfilled gang changes who is first": (
        {"n": {"gpus": 8}},
        [],
        [
            of("z", "holder", 3, priority=2, left=9 * HOUR),
            of("a", "first", 6, priority=1),
            of("b", "second", 4, priority=1),
            of("a", "brief", 4, left=60),
        ],
    ),
}


@pytest.mark.parametrize("delays", [(0, 0), (1, 0), (0, 1), (2, 2)], ids=str)
@pytest.mark.parametrize("scene", SCENES)
def test_gangs_do_not_evict_each_other_in_turn(scene, delays):
    nodes, teams, arrivals = SCENES[scene]
    world = World(nodes, teams, saving=delays[:1], away=delays[1:])
    for gang in arrivals:
        world.submit(gang)
        world.settle(most_evictions=2)
    assert max(Counter(each.gang.name for each in world.evictions).values(), default=0) <= 2


def settled(seed, **policy):
    """A random cluster each time that it has come to rest, and each job's evictions till then."""
    world = random_world(seed)
    world.policy = replace(world.policy, **policy)
    for number in range(10):
        world.submit(random_gang(world, f"g{number}"))
        if number == 9 or world.chance.random() < 0.6:
            world.evictions.clear()
            world.settle()
            yield world, Counter(each.gang.name for each in world.evictions)


@pytest.mark.parametrize("batch", seeds(quick=60, long=2000), ids=str)
def test_the_allowance_stops_evictions_even_with_no_thresholds_at_all(batch):
    reckless = {"min_speedup": 0.5, "length_ratio": 0, "payback_restarts": -1e-3}
    most = [
        max(counts.values(), default=0)
        for seed in batch
        for _, counts in settled(seed, eviction_allowance=3, **reckless)
    ]
    assert max(most) == 3


@pytest.mark.parametrize("batch", seeds(quick=150, long=4000), ids=str)
def test_the_allowance_is_hardly_ever_what_stops_them(batch):
    allowance = Policy().eviction_allowance
    used_up = [s for s in batch if any(allowance in each.values() for _, each in settled(s))]
    assert len(used_up) <= len(batch) // 250, used_up


def test_an_arrival_or_an_end_renews_the_allowance():
    world = World({"n": {"gpus": 4}}, policy=Policy(eviction_allowance=1), saving=(1,), away=(1,))
    world.submit(of("a", "long", 4))
    for number in range(3):
        world.settle()
        world.submit(of("a", f"urgent{number}", 4, priority=1))
        world.settle()
        world.end(f"urgent{number}")
    assert [each.gang.name for each in world.evictions] == ["long"] * 3


def test_a_winner_waits_for_its_model_while_the_loser_saves():
    nodes = {model: {"gpus": 1, "model": model} for model in ("V100", "K80")}
    world = World(nodes, saving=(2,), away=(1,))
    world.gangs = {
        "little": bidder("little", 1.2, on=["V100"]),
        "much": bidder("much", 9, on=["K80"]),
    }
    world.settle(most_evictions=2)
    assert {gang.name: gang.bookings[0].node for gang in world.running} == {
        "much": "V100",
        "little": "K80",
    }


def test_a_model_is_not_awarded_to_a_gang_whose_pod_fits_on_none_of_its_nodes():
    nodes = {name: {"gpus": 1} for name in "ab"} | {"slow": {"gpus": 4, "model": "K80"}}
    world = World(nodes)
    world.gangs = {
        "wide": bidder("wide", 9, steps=1e4, gpus=2, on=["slow"]),
        "long": bidder("long", 2, steps=1e6, on=["slow"]),
    }
    world.settle()
    assert [each.gang.name for each in world.evictions] == ["long"]
    assert world.gangs["long"].bookings[0].node == "a"


def test_a_team_with_a_limit_waits_for_the_faster_model_that_it_is_taking_back():
    nodes, teams = {"h": H100, "t": T4}, [team("a", limit={"any": 8}, H100=4)]
    saving = of("b", "guest", on="hhhh", leaving=True)
    assert not names(decide(nodes, teams, saving, of("a", "owner", 4)), Start)


def test_a_stream_of_short_jobs_restarts_a_long_one_at_most_twelve_times_a_day():
    world = World({"n": {"gpus": 4}}, saving=(1,), away=(1,))
    world.submit(of("a", "long", 4, left=1000 * HOUR, resumable=True))
    ran = number = 0
    while ran < 24 * HOUR:
        if not any(name.startswith("short") for name in world.gangs):
            world.submit(of("a", f"short{(number := number + 1)}", 4, left=60))
        world.step(60)
        for gang in world.running:
            if gang.name == "long":
                ran += 60 * (not gang.leaving)
            else:
                world.end(gang.name)
                world.step(0)
    assert 5 <= len(world.evictions) <= 12 and number >= len(world.evictions)
