from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from paceline_scheduler.model.records import RunningGang
from paceline_scheduler.model.teams import Allotment, Team
from paceline_scheduler.model.workload import Workload
from paceline_scheduler.queue import explain, forecast, team_shares
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import RECLAIMED, Evict, Start, Wait
from paceline_scheduler.queue.ordering import Policy
from tests.scheduler.build import gang_of, snapshot_of
from tests.scheduler.test_queue import FOUR, HOUR, NOW, names

MIXED = {"h": {"gpus": 4, "model": "NVIDIA H100"}, "t": {"gpus": 4, "model": "Tesla T4"}}


def team(name, limit=(), weight=1, **guaranteed):
    """`any` stands for a count of any model."""

    def allotments(counts):
        return tuple(Allotment(n, "" if model == "any" else model) for model, n in counts.items())

    return Team(name, (name,), allotments(guaranteed), allotments(dict(limit)), weight)


def of(namespace, name, size=1, **fields):
    return gang_of(name, size, namespace=namespace, **fields)


def cycle_of(nodes, teams, *gangs, now=NOW, **more):
    return Cycle(snapshot_of(nodes, gangs, now, teams=teams, **more), Policy())


def decide(*arguments, **more):
    return cycle_of(*arguments, **more).decide()


def test_a_model_is_matched_by_whole_words():
    assert Allotment(1, "a100 80gb").matches("NVIDIA A100 SXM4 80GB")
    assert not Allotment(1, "A10").matches("NVIDIA A100 SXM4 80GB")


def test_an_owner_takes_back_just_what_it_needs_whatever_the_borrowers_priority():
    lent = [of("b", f"b{i}", on="a", priority=9, unsaved_seconds=9 - i) for i in range(4)]
    decisions = decide(FOUR, [team("a", any=2)], *lent, of("a", "first", 2), of("a", "more"))
    assert sorted(names(decisions, Evict)) == ["b2", "b3"]
    assert {each.reason for each in decisions if isinstance(each, Evict)} == {RECLAIMED}


def test_one_gang_goes_rather_than_two_and_never_one_that_is_guaranteed():
    nodes, teams = {"a": {"gpus": 6}}, [team("a", any=2), team("b", any=2), team("c", any=2)]
    held = [of("b", "pair", on="aa"), of("b", "x", on="a"), of("b", "y", on="a")]
    decisions = decide(nodes, teams, of("c", "safe", on="aa"), *held, of("a", "owner", 2))
    assert names(decisions, Evict) == ["pair"]


def test_an_elastic_borrower_is_shrunk_before_another_is_stopped():
    elastic = of("b", "elastic", 3, on="aaa", min_size=1, unsaved_seconds=HOUR)
    decisions = decide(FOUR, [team("a", any=1)], elastic, of("b", "rigid", on="a"), of("a", "own"))
    (evict,) = (each for each in decisions if isinstance(each, Evict))
    assert (evict.gang.name, len(evict.kept)) == ("elastic", 2)


def test_priority_preempts_only_what_is_borrowed():
    teams, held = [team("a", any=3)], [of("a", f"a{i}", on="a") for i in range(4)]
    assert len(names(decide(FOUR, teams, *held, of("b", "one", priority=9)), Evict)) == 1
    assert not names(decide(FOUR, teams, *held, of("b", "two", 2, priority=9)), Evict)


def test_an_owner_gets_its_own_model_back_though_slower_ones_are_idle():
    teams = [team("a", H100=4), team("b", any=4)]
    decisions = decide(MIXED, teams, of("b", "guest", on="hhhh"), of("a", "owner", 4))
    assert names(decisions, Evict) == ["guest"] and not names(decisions, Start)


def test_a_guarantee_of_any_model_evicts_nobody_while_it_can_be_met():
    decisions = decide(MIXED, [team("a", any=4)], of("b", "guest", on="hhhh"), of("a", "owner", 4))
    assert names(decisions, Start) == ["owner"] and not names(decisions, Evict)


def test_an_elastic_owner_reclaims_up_to_its_guarantee():
    lent = [of("b", f"b{i}", on="a") for i in range(3)]
    decisions = decide(FOUR, [team("a", any=3)], *lent, of("a", "owner", 4, min_size=1))
    assert len(names(decisions, Evict)) == 2


def test_a_gang_on_borrowed_slow_devices_moves_to_its_teams_fast_ones():
    slow = of("a", "slow", on="tt", left=9 * HOUR, resumable=True)
    assert names(decide(MIXED, [team("a", H100=2)], slow, of("b", "b", on="hhhh")), Evict) == [
        "slow"
    ]


CUT_UP = {name: {"gpus": 2} for name in "abc"}
TALKATIVE = {"workload": Workload({"V100": 2.0}, gradient_bytes=1e10), "steps_left": HOUR}


def test_an_owner_reclaims_a_whole_node_only_if_scattered_devices_would_slow_it():
    teams, lent = [team("a", V100=2)], [of("b", f"on-{node}", on=node) for node in "abc"]
    assert names(decide(CUT_UP, teams, *lent, of("a", "quiet", 2, left=HOUR)), Start) == ["quiet"]
    decisions = decide(CUT_UP, teams, *lent, of("a", "owner", 2, **TALKATIVE))
    (victim,) = names(decisions, Evict)
    assert not names(decisions, Start)
    staying = (gang for gang in lent if gang.name != victim)
    (start,) = decide(CUT_UP, teams, *staying, of("a", "owner", 2, **TALKATIVE))
    assert start.placement.nodes == (victim[-1],) * 2


def test_an_owner_that_runs_on_scattered_devices_moves_to_a_node_that_borrowers_hold():
    lent = [of("b", f"on-{n}", on=node) for n, node in enumerate("abcc")]
    owner = of("a", "owner", on="ab", resumable=True, **TALKATIVE)
    assert names(decide(CUT_UP, [team("a", V100=2)], *lent, owner), Evict) == ["owner"]
    assert not decide(CUT_UP, [team("a", V100=2), team("b", V100=4)], *lent, owner)


def test_room_that_a_team_is_owed_goes_to_its_first_gang_and_not_back_to_a_borrower():
    own = [of("a", "large", 4, left=60), of("a", "small", left=HOUR)]
    decisions = decide(FOUR, [team("a", any=1)], of("b", "borrower", 4, priority=1), *own)
    assert names(decisions, Start) == ["large"]


def test_a_limit_caps_a_team_by_model_and_in_all_and_says_so():
    teams = [team("a", limit={"H100": 1, "any": 3})]
    cycle = cycle_of(MIXED, teams, *(of("a", f"a{i}") for i in range(4)))
    *starts, wait = cycle.decide()
    assert Counter(each.placement.nodes[0] for each in starts) == {"h": 1, "t": 2}
    assert "past its limit of 1 H100 and 3 of any model" in explain.waiting(cycle, [wait])[wait]


def test_at_its_limit_a_team_preempts_its_own_and_does_not_grow():
    teams = [team("a", limit={"any": 2})]
    small = of("a", "small", 4, on="aa", min_size=1, left=9 * HOUR, resumable=True)
    assert decide(FOUR, teams, small) == []
    assert names(decide(FOUR, teams, small, of("a", "urgent", priority=1)), Evict) == ["small"]


def shares_of(nodes, teams, *running, **more):
    waiting = [of(name, f"{name}{i}") for name in "ab" for i in range(9)]
    decisions = decide(nodes, teams, *running, *waiting, **more)
    return Counter(each.gang.namespace for each in decisions if isinstance(each, Start))


def test_what_is_left_over_goes_by_weight_speed_and_recent_use():
    equal = [team("a"), team("b")]
    assert shares_of({"n": {"gpus": 8}}, [team("a", weight=3), team("b")]) == {"a": 6, "b": 2}
    nodes = {"h": {"gpus": 1, "model": "H100"}, "t": {"gpus": 5, "model": "T4"}}
    assert shares_of(nodes, equal, of("a", "h100", on="h"), of("b", "t4", on="t")) == {"b": 4}
    assert shares_of(FOUR, equal, recently_borrowed={"a": 2}) == {"a": 1, "b": 3}


def test_recent_borrowing_has_a_half_life_of_six_hours():
    quotas = cycle_of(FOUR, [team("a", any=1)], of("a", "a", on="aaa")).quotas
    assert team_shares.averaged({"b": 8}, quotas, 6 * HOUR) == {"a": 1, "b": 4}


def expected_starts(cycle):
    cycle.decide()
    return dict(forecast.expected_starts(cycle))


@pytest.mark.parametrize("cycles", [0, 1, 20])
def test_expected_starts_follow_the_time_left_where_that_is_known(monkeypatch, cycles):
    monkeypatch.setattr(forecast, "_FEWEST_CYCLES", 0)
    monkeypatch.setattr(forecast, "_WORK", cycles * 6)
    ahead = [of("a", "next", 4, left=HOUR), of("a", "after", 4, left=2 * HOUR)]
    late = [of("a", name, 4, priority=-1) for name in ("unknown", "zlast")]
    cycle = cycle_of(FOUR, [], of("a", "running", on="aaaa", left=HOUR), *ahead, *late)
    right = {"next": HOUR, "after": 2 * HOUR, "unknown": 4 * HOUR}
    assert expected_starts(cycle) == pytest.approx(right, rel=0.02)


def test_a_gang_that_is_preempted_goes_first_again_once_the_urgent_one_has_ended():
    running = of("a", "running", on="aaaa", left=HOUR)
    urgent = of("a", "urgent", 4, left=HOUR, priority=1)
    cycle = cycle_of(FOUR, [], running, urgent, of("a", "long", 4, left=9 * HOUR))
    assert expected_starts(cycle) == pytest.approx({"urgent": 30, "long": 2 * HOUR}, rel=0.02)


POOL = {"h": MIXED["h"], "t": MIXED["t"], "u": MIXED["t"]}


@st.composite
def teams_within_the_cluster(draw):
    left, teams = {"H100": 4, "T4": 8}, []
    for name in "abc":
        counts = {model: draw(st.integers(0, min(4, most))) for model, most in left.items()}
        left = {model: left[model] - counts[model] for model in left}
        if draw(st.booleans()):
            counts["any"] = counts.pop(draw(st.sampled_from(sorted(counts))))
        limit = draw(st.dictionaries(st.sampled_from(["H100", "any"]), st.integers(0, 12)))
        teams.append(team(name, limit, draw(st.sampled_from([1, 3])), **counts))
    return teams


ARRIVALS = st.lists(
    st.fixed_dictionaries(
        {
            "namespace": st.sampled_from("abcz"),
            "size": st.integers(1, 4),
            "elastic": st.booleans(),
            "priority": st.integers(0, 2),
            "left": st.sampled_from([None, HOUR, 30 * HOUR]),
            "ends": st.sampled_from([False, False, True]),
        }
    ),
    max_size=14,
)


def settle(teams, gangs, now):
    """Carry out cycles until one changes nothing, and check each. Time passes between them, so
    that no settling time can hide a loop."""
    log = []
    for _ in range(30):
        now += 600
        cycle = cycle_of(POOL, teams, *gangs.values(), now=now)
        before = {each.name: cycle.quotas.borrowed(each).total() for each in teams}
        decisions = cycle.decide()
        log += [(type(d).__name__, d.gang.name, getattr(d, "reason", "")) for d in decisions]
        for each in decisions:
            gang = gangs[each.gang.name]
            if isinstance(each, Start):
                gangs[gang.name] = gang.running(each.placement.bookings(gang), now)
            elif isinstance(each, Evict):
                gangs[gang.name] = replace(gang.waiting(), shrunk=bool(each.kept))
                assert each.reason != RECLAIMED or before.get(gang.namespace, 1), "not borrowed"
        held = [b.node for g in gangs.values() if isinstance(g, RunningGang) for b in g.bookings]
        assert max(Counter(held).values(), default=0) <= 4
        if all(isinstance(each, Wait) for each in decisions):
            return cycle, decisions, now
    raise AssertionError(f"gangs evict each other for ever: {log[-12:]}")


@settings(max_examples=100, phases=[Phase.generate])  # shrinking a failure takes minutes
@given(teams_within_the_cluster(), ARRIVALS)
def test_guarantees_and_limits_hold_and_evictions_come_to_rest(teams, arrivals):
    gangs, now = {}, NOW
    for number, job in enumerate(arrivals):
        running = [name for name, gang in gangs.items() if isinstance(gang, RunningGang)]
        if job["ends"] and running:
            del gangs[running[0]]
        fields = {key: job[key] for key in ("priority", "left")}
        least = 1 if job["elastic"] else job["size"]
        gang = of(job["namespace"], f"g{number}", job["size"], min_size=least, **fields)
        gangs[gang.name] = replace(gang, resumable=True, queued_at=now)
        cycle, waits, now = settle(teams, gangs, now)
        quotas = cycle.quotas
        for each in teams:
            for limit in each.limit:
                used = quotas.used[each.name]
                assert sum(n for model, n in used.items() if limit.matches(model)) <= limit.count
        # A team's later gangs get only what its first does not need.
        firsts = {w.gang.namespace: w for w in reversed(waits) if not w.fits_nowhere}
        for wait in firsts.values():
            # A guarantee of any model may be left with a few devices of each.
            whole = wait.gang.mixes or wait.gang.min_size == 1
            by_name = all(each.model for each in quotas.team(wait.gang.namespace).guaranteed)
            assert not ((whole or by_name) and quotas.within_guarantee(wait.gang)), wait.gang.name
