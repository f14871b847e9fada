"""What earlier evictions keep later cycles from doing."""

from dataclasses import replace

from paceline_scheduler.queue.cooldowns import Cooldowns
from paceline_scheduler.queue.cycle import Cycle
from paceline_scheduler.queue.decisions import INCOMPLETE, MOVED, RECLAIMED, Evict, WaitReason
from paceline_scheduler.queue.ordering import Policy
from tests.scheduler.build import gang_of, snapshot_of
from tests.scheduler.test_queue import FOUR, HOUR, NOW, names

FIRST = gang_of("job-0", on="aaa", job_name="job")
SECOND = gang_of("job-1", 3, job_name="job", attempt=1, priority=1)


def after(*evictions_and_times):
    cooldowns = Cooldowns()
    for eviction, now in evictions_and_times:
        cooldowns = cooldowns.after([eviction], Policy(), now)
    return cooldowns


def under(cooldowns, now, *gangs):
    return snapshot_of(FOUR, gangs, now).under(cooldowns)


def test_a_gang_counts_as_leaving_until_its_eviction_must_have_been_refused():
    cooldowns = after((Evict(FIRST, MOVED, ""), 0))
    assert [under(cooldowns, now, FIRST).running[0].leaving for now in (29, 30)] == [True, False]


def test_a_job_that_could_not_bind_is_held_back_for_longer_each_time():
    for times, seconds in enumerate([120, 240, 480, 960, 960], 1):
        cooldowns = after(*[(Evict(FIRST, INCOMPLETE, ""), 0)] * times)
        assert not under(cooldowns, seconds - 1, SECOND).waiting
        assert under(cooldowns, seconds, SECOND).waiting


def test_a_job_that_keeps_failing_to_bind_stops_evicting_for_an_hour():
    cooldowns, holder = after(*[(Evict(FIRST, INCOMPLETE, ""), 0)] * 2), gang_of("x", on="aaaa")
    (wait,) = Cycle(under(cooldowns, HOUR, holder, SECOND), Policy()).decide()
    assert wait.reason is WaitReason.MIGHT_NOT_BIND
    later = Cycle(under(cooldowns, 240 + HOUR, holder, SECOND), Policy()).decide()
    assert names(later, Evict) == ["x"]


def test_an_eviction_that_is_refused_again_and_again_is_counted_once():
    cooldowns = Cooldowns()
    for now in range(0, HOUR, 30):
        eviction = Evict(FIRST, MOVED, "")
        cooldowns = under(cooldowns, now, FIRST).cooldowns.after([eviction], Policy(), now)
    assert cooldowns.allowances == {"job": Policy().eviction_allowance - 1}


def test_one_gang_moves_in_a_minute():
    cooldowns = after((Evict(FIRST, MOVED, ""), NOW))
    small = gang_of("small", 4, on="a", min_size=1, left=HOUR, resumable=True)
    assert not Cycle(under(cooldowns, NOW + 59, small), Policy()).decide()
    assert names(Cycle(under(cooldowns, NOW + 60, small), Policy()).decide(), Evict) == ["small"]


def test_room_is_kept_for_a_shrunk_job_until_it_is_back_or_seems_gone():
    cooldowns = after((Evict(FIRST, RECLAIMED, "", FIRST.bookings[:2]), 0))
    saving = under(cooldowns, 300, replace(FIRST, leaving=True))
    assert len(saving.bookings) == 5
    assert [len(under(saving.cooldowns, now).bookings) for now in (344, 345)] == [2, 0]
    back = under(saving.cooldowns, 310, SECOND)
    assert back.waiting[0].shrunk and not back.bookings
    assert not under(back.cooldowns, 320, SECOND.running(FIRST.bookings, 310)).cooldowns.returning
