"""The capacity of a stream's cache, which is learned from its evictions."""

import msgspec

from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.settings import IndexSettings
from tests.support.wire import CLEARED, removed, stored


class Pod:
    def __init__(self, seq=0):
        self.index, self.seq, self.time = LocalIndex(IndexSettings()), seq, 0.0

    def send(self, *events):
        """Return the capacity after one more message."""
        self.time += 1
        self.index.receive(Origin("pod", "m"), self.seq, msgspec.msgpack.encode([self.time, events, 0]))
        self.seq += 1
        return self.index.find("pod", 0).capacity_tokens


def blocks(start, stop):
    return stored(list(range(start, stop)), list(range(16 * start, 16 * stop)), size=16)


def test_it_is_the_most_that_was_held_at_an_eviction_until_the_engine_restarts():
    pod = Pod()
    assert pod.send(blocks(1, 101)) == 0
    assert pod.send(removed(*range(51, 101))) == 1600
    assert pod.send(removed(50)) == 1600
    assert pod.send(CLEARED) == 1600
    pod.seq = 0
    assert pod.send(blocks(1, 11)) == 0
    assert pod.send(removed(10)) == 160


def test_it_seldom_changes():
    pod = Pod()
    pod.send(blocks(1, 1001))
    seen = {pod.send(blocks(n, n + 2), removed(n + 1)) for n in range(2000, 2200, 2)}
    assert len(seen) <= 4
    assert 0.97 * 16 * 1101 <= max(seen) <= 16 * 1101


def test_a_late_join_waits_until_a_block_that_it_saw_is_evicted():
    pod = Pod(seq=500)
    assert pod.send(blocks(1, 11), removed(9000)) == 0
    assert pod.send(blocks(11, 101), removed(10)) == 1600
