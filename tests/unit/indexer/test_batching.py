"""Messages that are applied together, against the same messages one at a time."""

import asyncio
import random
from collections import deque

import msgspec
import pytest

from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.stream import Stream
from kvindex.indexer.ingest.ingestor import Ingestor
from kvindex.indexer.ingest.leases import Leases
from kvindex.indexer.ingest.transport import Connection, ConnectionChange, LiveMessages
from kvindex.indexer.settings import IndexSettings, IngestSettings
from tests.support.queue_transport import QueueTransport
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


async def outcome(messages, group_size, max_blocks):
    index, transport = LocalIndex(IndexSettings(max_blocks=max_blocks)), QueueTransport()
    ingesting = asyncio.create_task(Ingestor(index, transport, Leases(), IngestSettings()).run())
    transport.put(ConnectionChange(connection := Connection("engine", is_dialled=False), True))
    for pod in "ab":  # One after the other, since a group keeps the order only within a source.
        own = [frames for name, frames in messages if name == pod]
        for start in range(0, len(own), group_size):
            transport.put(
                LiveMessages(connection, f"kv@{pod}@m".encode(), deque(own[start : start + group_size]))
            )
    while not transport.is_idle:
        await asyncio.sleep(0)
    ingesting.cancel()
    return [
        (
            s.status(),
            msgspec.structs.replace(s.history, capacity_tokens=0),  # An estimate, to a few blocks.
            s.seen(),
            [sorted(h.blocks.dump()[1]) for h in s.ledger.tables.holders.values()],
        )
        for s in index.streams()
    ]


@pytest.mark.parametrize("max_blocks", [7, 10**6])
def test_merged_batches_leave_what_single_ones_do_on_the_plain_core(use_core, max_blocks, monkeypatch):
    apply, counts = Stream.apply, []
    monkeypatch.setattr(Stream, "apply", lambda *given: (counts.append(given[2]), apply(*given)))
    for seed in range(150):
        messages = list(traffic(random.Random(seed)))[: 10 + seed]
        use_core("python")
        expected = asyncio.run(outcome(messages, 1, max_blocks))
        use_core("compiled")
        assert asyncio.run(outcome(messages, 64, max_blocks)) == expected, seed
    assert (sum(count for count in counts if count > 1) > 500) == (max_blocks > 7)
