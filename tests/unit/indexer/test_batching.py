"""Messages that are applied in runs, against the same messages one at a time."""

import random
import time

import msgspec
import pytest

from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.ingest.delivery import Delivery
from kvindex.indexer.ingest.follower import Follower, IngestSettings
from kvindex.indexer.ingest.liveness import Connection
from kvindex.indexer.ingest.pump import Received
from kvindex.indexer.settings import IndexSettings
from tests.support.wire import CLEARED, HASHES, blocks, removed, stored, tokenless

ODD_EVENTS = [CLEARED, CLEARED, ["Unknown"], stored([], [1]), tokenless(11), stored(lora_name="sql")]


def traffic(rng):
    seqs = {}
    for moment in range(150):
        pod, rank = rng.choice([("a", 0)] * 6 + [("a", 1), ("b", 0)])
        step = rng.choice([1] * 60 + [0, 2, -99])
        seq = seqs[pod, rank] = max(0, seqs.get((pod, rank), -1) + step)
        start = rng.randrange(4)
        event = rng.choice(
            [blocks(0, start + 1), blocks(start, 4), removed(*HASHES[start:])] * 20 + ODD_EVENTS
        )
        payload = msgspec.msgpack.encode([float(moment), [event], rank]) if rng.random() < 0.99 else b"junk"
        yield pod, [b"", seq.to_bytes(8), payload][: 3 if rng.random() < 0.99 else 2]


def outcome(messages, run_length, max_blocks):
    fleet, line = LocalIndex(IndexSettings(max_blocks=max_blocks)), Connection("engine", is_dialled=True)
    follower = Follower(fleet, IngestSettings(), time.monotonic, None)
    follower.opened(line)
    tap = Delivery(fleet, follower, 2**20).tap(None, None)
    for pod in "ab":  # One after the other, since a run keeps the order only within a source.
        own = [Received(frames, Origin(pod, "m", "engine"), line) for name, frames in messages if name == pod]
        for start in range(0, len(own), run_length):
            tap.handle(own[start : start + run_length])
    return [
        (
            s.status(),
            s.history,
            s.cursor.recent(),
            [sorted(h.blocks.dump()[1]) for h in s.ledger.tables.holders.values()],
        )
        for s in fleet.streams()
    ]


@pytest.mark.parametrize("max_blocks", [7, 10**6])
def test_runs_leave_what_single_messages_do_on_the_plain_core(use_core, max_blocks, monkeypatch):
    apply_more, counts = LocalIndex.apply_more, []
    monkeypatch.setattr(
        LocalIndex, "apply_more", lambda *given: (counts.append(given[3]), apply_more(*given))
    )
    for seed in range(150):
        messages = list(traffic(random.Random(seed)))[: 10 + seed]
        use_core("python")
        expected = outcome(messages, 1, max_blocks)
        use_core("compiled")
        assert outcome(messages, 64, max_blocks) == expected, seed
    assert (sum(counts) > 500) == (max_blocks > 7)
