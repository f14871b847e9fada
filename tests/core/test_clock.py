from email.utils import formatdate

from hypothesis import given
from hypothesis import strategies as st

from paceline_core.clock import ClusterClock

NOW = 1_800_000_000


def answer(clock, ahead, took=0.0):
    clock.observe(formatdate(NOW + took + ahead, usegmt=True), NOW, NOW + took)


@given(st.floats(-3600, 3600).filter(lambda ahead: abs(ahead) > 60), st.floats(0, 30))
def test_the_first_answer_corrects_a_wrong_clock_however_slow_it_is(ahead, took):
    clock = ClusterClock()
    answer(clock, ahead, took)
    assert abs(clock.offset - ahead) <= 1


@given(st.lists(st.floats(0, 30), max_size=10))
def test_a_right_clock_is_left_alone(times):
    clock = ClusterClock()
    for took in times:
        answer(clock, 0, took)
    clock.observe("yesterday", NOW, NOW)
    clock.observe(None, NOW, NOW)
    assert clock.offset == 0


def test_one_wrong_server_of_several_moves_nothing_and_a_lasting_change_does():
    clock = ClusterClock()
    for ahead in [0, 300, 0] * 5:
        answer(clock, ahead)
    assert clock.offset == 0
    for _ in range(5):
        answer(clock, 300)
    assert abs(clock.offset - 300) <= 1
