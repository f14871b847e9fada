"""The ranks' programs, run on a strict imaginary network and with symbols for numbers.

Real transports buffer small messages, which hides deadlocks, and seldom punish a buffer that is
touched in flight. This one completes a send only when its receive is posted, and checks both.
"""

from collections import defaultdict
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.collectives.plan import ALGORITHMS, LIBRARY_ALGORITHMS, Plan
from paceline.collectives.program import Post, compile_program
from tests.collectives.strategies import plans

SUMS = [name for name in ALGORITHMS["all_reduce"] if name not in LIBRARY_ALGORITHMS]
examples = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def overlap(a, b):
    return a.start < b.stop and b.start < a.stop


class Rank:
    def __init__(self, rank, program, length, wires):
        self.rank, self.program, self.wires = rank, program, wires
        self.values = [(rank, index) for index in range(length)]
        self.at = 0
        self.open = {}

    def advance(self):
        """Carry out the next instruction, unless it must wait."""
        if self.at == len(self.program):
            return False
        instruction = self.program[self.at]
        if isinstance(instruction, Post):
            self.post(instruction)
        elif not self.finish(instruction.post):
            return False
        self.at += 1
        return True

    def in_flight(self):
        posts = [self.program[index] for index in self.open]
        reading = [move for post in posts for move in post.sends]
        return reading, [r.move for post in posts for r in post.receives if r.in_place]

    def post(self, post):
        tickets = self.open[self.at] = []
        for move in [*post.sends, *(receive.move for receive in post.receives)]:
            sent, expected = self.wires[move.src, move.dst]
            queue = sent if move.src == self.rank else expected
            tickets.append((move, len(queue)))
            queue.append((move, self.values[move.start : move.stop]))
        reading, writing = self.in_flight()
        for index, move in enumerate(writing):
            assert not any(overlap(move, other) for other in reading + writing[:index])

    def finish(self, index):
        tickets = self.open[index]
        if any(min(map(len, self.wires[m.src, m.dst])) <= number for m, number in tickets):
            return False
        del self.open[index]
        reading, writing = self.in_flight()
        for move, number in tickets:
            sent_as, data = self.wires[move.src, move.dst][0][number]
            assert sent_as == move, "a send met the wrong receive"
            if move.dst == self.rank:
                assert not any(overlap(move, other) for other in reading + writing)
                own = self.values[move.start : move.stop]
                operands = (own, data) if move.dst < move.src else (data, own)
                sums = [list(pair) for pair in zip(*operands, strict=True)]
                self.values[move.start : move.stop] = sums if move.add else data
        return True


def simulate(plan, size, lengths, is_stream_ordered, src=0):
    wires = defaultdict(lambda: ([], []))
    ranks = [
        Rank(
            rank,
            compile_program(plan, rank, size, lengths, 1, src, is_stream_ordered),
            sum(lengths),
            wires,
        )
        for rank in range(size)
    ]
    while any([rank.advance() for rank in ranks]):  # noqa: C419
        pass
    assert all(rank.at == len(rank.program) and not rank.open for rank in ranks), "deadlock"
    return [rank.values for rank in ranks]


def summands(value):
    return sorted(summands(value[0]) + summands(value[1])) if isinstance(value, list) else [value]


@pytest.mark.parametrize("algorithm", SUMS)
@examples
@given(st.data(), st.integers(2, 13), st.lists(st.integers(1, 40), min_size=1, max_size=3))
def test_all_ranks_add_each_element_once_and_in_the_same_order(algorithm, data, size, lengths):
    plan = data.draw(plans(algorithm, size, sum(lengths)))
    for is_stream_ordered in (False, True):
        first, *others = simulate(plan, size, tuple(lengths), is_stream_ordered)
        assert all(other == first for other in others)
        for index, value in enumerate(first):
            assert summands(value) == [(rank, index) for rank in range(size)]


@examples
@given(st.data(), st.integers(2, 13), st.integers(1, 60), st.booleans())
def test_a_chain_reaches_every_rank_from_any_source(data, size, length, is_stream_ordered):
    plan, src = data.draw(plans("chain", size, length)), data.draw(st.integers(0, size - 1))
    expected = [(src, index) for index in range(length)]
    assert simulate(plan, size, (length,), is_stream_ordered, src) == [expected] * size


@examples
@given(st.data(), st.integers(2, 13), st.integers(1, 60), st.booleans())
def test_a_direct_reduce_scatter_sums_each_shard_on_its_owner(
    data, size, length, is_stream_ordered
):
    counts = tuple(length // size + (rank < length % size) for rank in range(size))
    drawn = data.draw(plans("direct", size, length))
    plan = Plan("direct", drawn.segment_bytes, drawn.depth, shares=counts)
    results = simulate(plan, size, (length,), is_stream_ordered)
    for values, count, end in zip(results, counts, accumulate(counts), strict=True):
        for index in range(end - count, end):
            assert summands(values[index]) == [(rank, index) for rank in range(size)]


def traffic(plan, rank, counted=lambda move: True):
    """Buffers that `rank` of four sends."""
    program = compile_program(plan, rank, 4, (1200,), 1, 0, False)
    moves = [move for step in program if isinstance(step, Post) for move in step.sends]
    return sum(move.stop - move.start for move in moves if counted(move)) / 1200


@pytest.mark.parametrize("algorithm", ["weighted", "weighted-ring"])
def test_a_rank_with_no_share_sends_the_buffer_once(algorithm):
    assert traffic(Plan("ring", 300), 3) == 1.5
    assert traffic(Plan(algorithm, 300, shares=(1, 1, 1, 0)), 3) == 1


def test_node_local_sends_the_buffer_between_two_nodes_once():
    plan = Plan("node-local", 300, groups=((0, 1), (2, 3)))
    assert sum(traffic(plan, rank, lambda move: move.dst > 1) for rank in (0, 1)) == 1


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_the_segments_in_flight_are_bounded_by_the_depth(depth):
    in_flight, most = set(), 0
    for index, step in enumerate(
        compile_program(Plan("chain", 1, depth), 0, 2, (99,), 1, 0, False)
    ):
        in_flight.add(index) if isinstance(step, Post) else in_flight.remove(step.post)
        most = max(most, len(in_flight))
    assert most == depth + 1  # the next is posted just before the oldest is waited for
