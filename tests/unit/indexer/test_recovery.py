"""The order that a recovery gives to live and replayed messages, in simulated time."""

import asyncio
from collections import deque

import msgspec
import pytest

from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.ingest.ingestor import Ingestor
from kvindex.indexer.ingest.leases import Leases
from kvindex.indexer.ingest.sources import Connect
from kvindex.indexer.ingest.transport import Connection, ConnectionChange, LiveMessages, ReplayReply
from kvindex.indexer.settings import IndexSettings, IngestSettings
from tests.support.queue_transport import QueueTransport
from tests.support.simulated_time import SimulatedLoop
from tests.support.wire import stored

ENDPOINT, TOPIC = "tcp://a:5557", b"kv@a@m"


@pytest.mark.parametrize("comes_after_the_request", [False, True])
def test_a_first_message_that_outlived_its_engine_is_dropped(comes_after_the_request):
    async def run():
        clock = asyncio.get_running_loop().time
        index, transport = LocalIndex(IndexSettings()), QueueTransport(clock)
        ingestor = Ingestor(index, transport, Leases(), IngestSettings(), clock)
        ingestor.follow(Connect(ENDPOINT, "tcp://a:5558"))
        old, new = (Connection(ENDPOINT, is_dialled=True) for _ in range(2))
        transport.put(ConnectionChange(old, True))
        transport.put(ConnectionChange(old, False))
        frames = [TOPIC, bytes(8), msgspec.msgpack.encode([1.0, [stored()], 0])]
        steps = [LiveMessages(old, TOPIC, deque([frames])), ConnectionChange(new, True)]
        has_nothing = ReplayReply(ENDPOINT, TOPIC, None, b"")
        for delivery in [*steps[:: -1 if comes_after_the_request else 1], has_nothing, has_nothing]:
            transport.put(delivery)
        task = asyncio.create_task(ingestor.run())
        await asyncio.sleep(0.1)
        task.cancel()
        return index.find("a", 0).status()

    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        status = runner.run(run())
    assert (status.last_seq, status.blocks) == (-1, {"gpu": 0})


def test_a_held_message_from_before_a_restart_that_set_the_clock_back_is_dropped():
    async def run():
        clock = asyncio.get_running_loop().time
        index, transport = LocalIndex(IndexSettings()), QueueTransport(clock)
        ingestor = Ingestor(index, transport, Leases(), IngestSettings(), clock)
        ingestor.follow(Connect(ENDPOINT, "tcp://a:5558"))

        def reply(key, _, start):
            for seq in range(start, 3):
                transport.put(ReplayReply(key, TOPIC, seq, msgspec.msgpack.encode([800.0 + seq, [], 0])))
            transport.put(ReplayReply(key, TOPIC, None, b""))

        transport.ask_replay = lambda *request: asyncio.get_running_loop().call_later(0.01, reply, *request)
        transport.put(ConnectionChange(connection := Connection(ENDPOINT, is_dialled=True), True))
        frames = [TOPIC, (1).to_bytes(8), msgspec.msgpack.encode([900.0, [stored()], 0])]
        transport.put_live(connection, TOPIC, frames)
        task = asyncio.create_task(ingestor.run())
        await asyncio.sleep(0.505)
        task.cancel()
        return index.find("a", 0).status()

    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        status = runner.run(run())
    assert (status.state, status.last_seq, status.blocks) == ("live", 2, {"gpu": 0})
    assert status.restarts <= 1
