"""The token ids of a store that waits for its parent are kept no longer than they can name a block."""

import random
from array import array
from itertools import pairwise

import pytest

from kvindex.indexer.backends.snapshot import write_snapshot
from tests.support.wire import CLEARED, B, removed, stored, tokenless

IDS = list(range(70_000, 70_000 + 6 * B + 1))


def store(start, stop):
    return stored(range(start + 1, stop + 1), IDS[start * B : stop * B], start or None)


def saved(fleet, valkey):
    if hasattr(fleet, "prefix"):
        keys = valkey.client.keys(f"{fleet.prefix}:*")
        return b"".join(value for key in keys for value in valkey.client.hvals(key))
    return b"".join(write_snapshot(fleet.index, []))


@pytest.fixture
def kept(fleet, valkey):
    """The blocks whose ids are in the snapshot, or in Redis."""

    def blocks():
        data = saved(fleet, valkey)
        return [i for i in range(6) if array("I", IDS[i * B : (i + 1) * B]).tobytes() in data]

    return blocks


def test_they_go_when_the_parent_comes(fleet, kept):
    fleet.send(store(1, 4))
    assert kept() == [1, 2, 3]
    fleet.send(store(0, 1))
    assert kept() == []
    assert fleet.cached(IDS) == {"a": 4 * B}


def test_they_go_block_by_block_as_the_engine_evicts(fleet, kept):
    fleet.send(store(1, 3), store(3, 6))
    fleet.send(removed(6), removed(5))
    assert kept() == [1, 2, 3]
    fleet.send(removed(3))
    assert kept() == [1, 2, 3]  # The block after it still needs its key.
    fleet.send(removed(4))
    assert kept() == [1]
    fleet.send(store(0, 1))
    assert fleet.cached(IDS) == {"a": 2 * B}


def test_a_clear_keeps_only_those_of_offloaded_blocks(fleet, kept):
    fleet.send(store(1, 4), tokenless(2))
    fleet.send(CLEARED)
    assert kept() == [1]


def test_they_go_with_a_restart(fleet, kept):
    fleet.send(store(1, 4))
    fleet.send(store(0, 1), seq=0)
    assert kept() == []


def test_a_successor_erases_what_it_has_taken_over(redis_fleet, valkey):
    fleet, ids = redis_fleet(), array("I", IDS[B : 2 * B]).tobytes()
    fleet.send(store(1, 2))
    fleet.hand_over()
    fleet.send(store(0, 1))
    fleet.until(lambda: ids not in saved(fleet, valkey))
    assert fleet.cached(IDS) == {"a": 2 * B}


@pytest.mark.parametrize("seed", range(20))
def test_every_block_that_is_still_held_gets_its_key_from_a_late_parent(fleet, seed):
    rng = random.Random(seed)
    cuts = sorted({1, 6, *rng.sample(range(2, 6), 2)})
    for start, stop in rng.sample(list(pairwise(cuts)), len(cuts) - 1):
        fleet.send(store(start, stop))
    gone = rng.sample(range(2, 7), rng.randrange(5))
    for engine_hash in gone:
        fleet.send(removed(engine_hash))
    fleet.send(store(0, 1))
    assert fleet.status().orphans == 0
    assert fleet.status().blocks == {"gpu": 6 - len(gone)}
