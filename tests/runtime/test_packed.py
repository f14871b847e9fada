from hypothesis import given
from hypothesis import strategies as st

from paceline.sampling.packed import Joined, Packed, stock_shares

NUMBERS = st.lists(st.integers(0, 99), max_size=3)
KINDS = (
    NUMBERS.filter(bool),
    st.lists(st.integers(0, 9) | st.text(max_size=1), min_size=1, max_size=3),
    st.tuples(NUMBERS, NUMBERS).map(Joined).filter(bool),
)


@given(st.one_of(*map(st.lists, KINDS)), st.integers(0, 4), st.integers(0, 4))
def test_what_is_left_is_the_held_batches_and_then_the_rest(batches, done, held):
    queue = Packed.of(batches)
    taken = [queue.take() for _ in batches[: done + held]]
    left = queue.after(taken[done:])
    found = taken[:done] + [left.take() for _ in range(len(left))]
    assert found == batches and [*map(stock_shares, found)] == [*map(stock_shares, batches)]
