"""The pure parts, each against a slow and obvious version."""

import errno
import os
from collections import Counter, deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.embedding import keys
from paceline.embedding.cache import Cache
from paceline.embedding.device_rows import sum_rows
from paceline.embedding.division import Capacity, Division
from paceline.embedding.exchange import Chooser
from paceline.embedding.index import ABSENT, Index
from paceline.embedding.keys import Virtual
from paceline.embedding.room import Room
from paceline.embedding.shard import Layout, NoRoomError, Patience, Rule, Shard
from paceline.embedding.store import Allowance, Store
from paceline.reporting.progress import TableProgress

ANY_KEYS = st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 9), max_size=30)
BATCHES = st.lists(st.tuples(st.sets(st.integers(0, 40), max_size=12), st.booleans()), max_size=25)
quick = settings(max_examples=50)


def ints(values):
    return np.array(list(values), dtype=np.int64)


@quick
@given(ANY_KEYS, ANY_KEYS, st.integers(1, 5))
def test_virtual_ids_are_distinct_grouped_by_owner_and_lose_nothing(values, others, size):
    virtual = Virtual.of(ints(values))
    assert virtual.distinct[virtual.index].tolist() == values
    assert sorted(virtual.distinct.tolist()) == sorted(set(values))
    division = Division.even(size)
    owners, counts = division.owners(virtual.distinct), division.counts(virtual.distinct)
    assert owners.tolist() == np.repeat(np.arange(size), counts).tolist()
    for asked in (values, values[::-2], others):
        found = virtual.find(ints(asked))
        assert (found is not None) == (set(asked) <= set(values))
        if found:
            assert virtual.distinct[found.index].tolist() == asked
            sums = sum_rows(torch.eye(30)[: len(asked)], found)[:, : len(asked)]
            assert sums.tolist() == [[key == own for key in asked] for own in found.distinct]


@pytest.mark.parametrize("stride", [1, 2, 3, 1 << 32, 1 << 48])
def test_regular_ids_spread_evenly_and_fields_never_meet(stride):
    found = keys.of_fields(np.arange(1000)[:, None] * stride, np.arange(30)).reshape(-1)
    assert len(np.unique(found)) == 30_000
    assert Division.even(3).counts(found) == pytest.approx([10_000] * 3, rel=0.03)


def test_first_values_have_the_spread_asked_for_and_are_unrelated():
    rows = keys.first_values(np.arange(5000), dim=7, seed=3, std=0.2)
    assert rows.mean() == pytest.approx(0, abs=0.005)
    assert rows.std(axis=0) == pytest.approx(0.2, rel=0.03)
    neighbours = np.hstack([rows[1:], rows[:-1]])
    assert np.corrcoef(neighbours.T) == pytest.approx(np.eye(14), abs=0.06)


@quick
@given(st.lists(ANY_KEYS | st.integers(0, 1500).map(range), max_size=6))
def test_the_index_is_a_dict(batches):
    index, numbers = Index(), {}
    for batch in batches:
        batch = list(dict.fromkeys(batch))
        assert index.find(ints(batch)).tolist() == [numbers.get(key, ABSENT) for key in batch]
        new = [key for key in batch if key not in numbers]
        numbers |= dict(zip(new, index.add(ints(new)).tolist(), strict=True))
    assert index.find(ints(numbers)).tolist() == list(range(len(numbers)))
    assert index.keys(0, len(index) + 5).tolist() == list(numbers)


@quick
@given(BATCHES, st.integers(1, 30))
def test_a_pinned_row_never_leaves_and_shared_rows_are_known(batches, capacity):
    cache, held, in_slot = Cache(capacity), deque(), {}
    for batch, finish in batches:
        rows, pinned = ints(batch), {row for rows, _ in held for row in rows}
        assert cache.needed(rows) == len(pinned | batch)
        if len(pinned | batch) <= capacity:
            admitted = cache.admit(rows)
            assert admitted.missing.tolist() == [row not in in_slot.values() for row in rows]
            assert cache.unshared(admitted.slots).tolist() == [row not in pinned for row in rows]
            taken = admitted.slots[admitted.missing]
            assert admitted.evicted.tolist() == [in_slot.get(slot, ABSENT) for slot in taken]
            assert not set(admitted.evicted) & (pinned | batch)
            in_slot |= dict(zip(admitted.slots, rows, strict=True))
            held.append((rows, admitted.slots))
        if finish and held:
            cache.release(held.popleft()[1])


def test_common_rows_outlast_a_flood_of_rare_ones():
    cache, misses = Cache(100), Counter()
    for step in range(60):
        common = np.arange(10) + 10 * (step % 4)
        admitted = cache.admit(np.concatenate([common, 100 + 15 * step + np.arange(15)]))
        cache.release(admitted.slots)
        misses[step >= 20] += admitted.missing[:10].sum()
    assert misses[True] == 0


def new_shard(cache_rows, memory_bytes):
    layout = Layout(2, 0, 1.0, Rule("counter", 1, 5.0), torch.float32, torch.device("cpu"))
    return Shard(
        layout, Room(cache_rows, Allowance(memory_bytes), None, Division.even(1)), TableProgress()
    )


@quick
@given(BATCHES, st.integers(12, 30), st.sampled_from([0, 100, 10_000]))
def test_no_update_is_lost_and_no_read_is_stale(batches, cache_rows, memory_bytes):
    shard, ahead, every = new_shard(cache_rows, memory_bytes), deque(), np.arange(41)
    expected = shard.read(every)
    assert len(shard) == 0 and (expected[:, 2:] == 5).all()

    def train():
        batch, slots = ahead.popleft()
        assert np.array_equal(shard.weights(slots), expected[batch, :2])
        shard.update(slots, lambda rows: rows.add(torch.ones(len(slots), 4)))
        shard.release(slots)
        expected[batch] += 1

    for batch, finish in batches:
        while True:
            try:
                ahead.append((ints(batch), shard.admit(ints(batch), Patience(False)).slots))
                break
            except NoRoomError:
                train()
        if finish:
            train()
        assert np.array_equal(shard.read(every), expected)


def test_a_full_disk_is_named_and_loses_nothing(monkeypatch):
    shard, first = new_shard(4, 64), np.arange(4)
    slots = shard.admit(first, Patience(False)).slots
    shard.update(slots, lambda rows: rows.add(torch.ones(4, 4)))
    trained = shard.read(first)
    shard.release(slots)

    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", refuse, raising=False)
        with pytest.raises(OSError, match=r"outgrown its 64 bytes.*No space left.*directory"):
            shard.admit(first + 4, Patience(False))
    shard.admit(first + 4, Patience(False))
    assert len(shard) == 8 and np.array_equal(shard.read(first), trained)


def test_tables_share_an_allowance_and_the_file_grows_without_a_name(tmp_path):
    allowance = Allowance(4000)
    first, second = (Store(100, np.float32, allowance, tmp_path) for _ in range(2))
    first.reserve(7)
    for stop in (5, 3000, 9000):
        second.reserve(stop)
        second.write(ints([stop - 1]), np.full((1, 100), stop, dtype=np.float32))
    assert second.read(ints([8999, 4, 2999]))[:, 0].tolist() == [9000, 5, 3000]
    assert allowance.left == 0 and not list(tmp_path.iterdir())
    del first
    assert allowance.left == 2800


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("best", ["alltoall", "early", "allreduce"])
def test_the_fastest_exchange_wins_and_a_change_is_followed(best, lag):
    methods = ["alltoall", "early", "allreduce"]
    chooser, under_way, later = Chooser(methods), deque(), methods[methods.index(best) - 1]
    for fastest, steps in ((best, 100), (later, 2100)):
        for _ in range(steps):
            under_way.append(chooser.pick())
            if len(under_way) > lag and (method := under_way.popleft()) and chooser.racing:
                chooser.record(method, 0.01 if method == fastest else 0.011)
        assert (chooser.racing, chooser.pick()) == (False, fastest)


@quick
@given(st.lists(st.integers(0, 40) | st.integers(0, 2**64 - 1), max_size=40))
def test_hashes_are_sorted_even_if_they_differ_only_in_their_low_bits(values):
    hashes = np.array(values, dtype=np.uint64)
    order = keys._ascending(hashes)
    assert sorted(order) == list(range(len(values))) and hashes[order].tolist() == sorted(values)


def ranks_with(speeds, memories=None, spare=10**6):
    return [Capacity(s, m, 100, spare) for s, m in zip(speeds, memories or [1] * 3, strict=True)]


@pytest.mark.parametrize(
    ("ranks", "parts"),
    [
        (ranks_with([1, 2, 1.5]), [1 / 3] * 3),
        (ranks_with([4, 2, 1], [1, 2, 4]), [1 / 4, 1 / 2, 1 / 4]),
        (ranks_with([4, 2, 1], [0, 0, 0]), [4 / 7, 2 / 7, 1 / 7]),
        (ranks_with([1, 1, 1], [1, 2, 4]), [1 / 7, 2 / 7, 4 / 7]),
        (ranks_with([1, 1, 1], [5, 5, 0]), [16 / 33, 16 / 33, 1 / 33]),
        (ranks_with([4, 2, 1], spare=99), [1 / 3] * 3),
    ],
)
def test_rows_go_by_speed_and_memory_if_those_differ_and_the_caches_can_follow(ranks, parts):
    division = Division.among(ranks)
    assert division.parts == pytest.approx(parts)
    assert np.array(division.counts(np.arange(10**5))) / 10**5 == pytest.approx(parts, abs=0.01)


@quick
@given(st.lists(st.tuples(st.floats(0.1, 9), st.integers(0, 9)), min_size=1, max_size=6), ANY_KEYS)
def test_a_batch_that_fits_the_caches_of_an_even_division_fits_those_of_any(resources, values):
    batch = ints(set(values))
    tight = Division.even(len(resources)).counts(batch)
    ranks = [Capacity(*own, rows, 10**6) for own, rows in zip(resources, tight, strict=True)]
    division = Division.among(ranks)
    assert (np.array(division.counts(batch)) <= division.cache_rows(ranks)).all()
