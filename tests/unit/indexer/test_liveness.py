"""Engines that come and go, in simulated time."""

import asyncio
import random
import sys
from collections import Counter

import msgspec
import pytest

from kvindex.indexer.backends.snapshot import SnapshotReader, write_snapshot
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.ingest.ingestor import Ingestor
from kvindex.indexer.ingest.leases import Leases
from kvindex.indexer.ingest.sources import Connect
from kvindex.indexer.ingest.transport import Connection, ConnectionChange
from kvindex.indexer.settings import IndexSettings, IngestSettings
from tests.support.queue_transport import QueueTransport
from tests.support.simulated_time import SimulatedLoop
from tests.support.wire import blocks, stored


class Replica:
    def __init__(self, snapshot=None, is_own=True):
        clock = asyncio.get_running_loop().time
        self.index, self.transport = LocalIndex(IndexSettings()), QueueTransport(clock)
        self.ingestor = Ingestor(self.index, self.transport, Leases(), IngestSettings(), clock)
        if snapshot:
            reader = SnapshotReader(self.index)
            reader.feed(snapshot)
            for stream in reader.finish()[0]:
                self.ingestor.adopt(stream, is_own=is_own)
        self.task = asyncio.create_task(self.ingestor.run())

    def open(self, count=1):
        connections = [Connection("proxy", is_dialled=False) for _ in range(count)]
        for connection in connections:
            self.transport.put(ConnectionChange(connection, True))
        return connections

    def close(self, connections):
        for connection in connections:
            self.transport.put(ConnectionChange(connection, False))

    def send(self, connection, pod, seq, events=(), timestamp=5000.0):
        topic, payload = f"kv@{pod}@m".encode(), msgspec.msgpack.encode([timestamp, events, 0])
        self.transport.put_live(connection, topic, [topic, seq.to_bytes(8), payload])

    async def start_engines(self, count):
        connections = self.open(count)
        for pod, connection in enumerate(connections):
            self.send(connection, pod, 0, [stored()])
        await asyncio.sleep(1)
        return connections

    async def states(self, after):
        await asyncio.sleep(after)
        return Counter(stream.state for stream in self.index.streams())

    def stop(self):
        self.task.cancel()
        return b"".join(write_snapshot(self.index, []))


def simulate(work):
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(work)


async def reconnect_and_restore(count):
    replica = Replica()
    replica.close(await replica.start_engines(count))
    speaking = list(enumerate(replica.open(count)))
    for pod, connection in random.Random(1).sample(speaking, count // 2):
        replica.send(connection, pod, 1)
    assert await replica.states(after=5) == {"live": count // 2, "partial": count // 2}
    replica = Replica(replica.stop())
    replica.open(count)
    assert await replica.states(after=12) == {"partial": count}


async def dial_and_restore(count):
    snapshot = None
    for seq in range(2):
        replica = Replica(snapshot)
        for pod in range(count):
            replica.ingestor.follow(Connect(f"tcp://{pod}:1", f"tcp://{pod}:2"))
            replica.transport.put(
                ConnectionChange(link := Connection(f"tcp://{pod}:1", is_dialled=True), True)
            )
            replica.send(link, pod, seq)
        assert await replica.states(after=3) == {"live": count}
        snapshot = replica.stop()


@pytest.mark.parametrize("story", [reconnect_and_restore, dial_and_restore])
def test_each_engine_takes_as_many_steps_in_a_large_fleet_as_in_a_small_one(story):
    def steps_for_each(count):
        steps = 0

        def trace(*_):
            nonlocal steps
            steps += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            simulate(story(count))
        finally:
            sys.settrace(before)
        return steps / count

    small, large = steps_for_each(100), steps_for_each(400)
    assert large <= small


@pytest.mark.parametrize("takes_turns", [False, True])
@pytest.mark.parametrize("num_late", [5, 32, 40])
@pytest.mark.parametrize(("after", "are_down"), [(0.5, False), (60, True)])
def test_a_crowds_old_connections_may_end_a_little_after_its_new_ones_begin(
    after, are_down, num_late, takes_turns
):
    async def run():
        replica = Replica()
        old = await replica.start_engines(40)
        for some in [[each] for each in old[num_late:]] if takes_turns else [old[num_late:]]:
            replica.close(some)
            replica.open(len(some))
        replica.open(num_late)
        await asyncio.sleep(after)
        replica.close(old[:num_late])
        return await replica.states(after=5)

    assert simulate(run())["down"] == are_down * num_late


def test_an_engine_that_dies_just_after_many_have_started_beside_it_is_down():
    async def run():
        replica = Replica()
        old = await replica.start_engines(40)
        replica.open(40)
        await asyncio.sleep(0.5)
        replica.close(old[:1])
        return await replica.states(after=5)

    assert simulate(run()) == {"live": 39, "down": 1}


@pytest.mark.parametrize(("away", "returning", "down"), [(0, 40, 0), (60, 40, 0), (0, 30, 10), (60, 1, 40)])
def test_engines_that_return_to_one_address_in_time_or_as_a_crowd_are_not_down(away, returning, down):
    async def run():
        replica = Replica()
        replica.close(await replica.start_engines(40))
        await asyncio.sleep(away)
        replica.open(returning)
        return await replica.states(after=5)

    assert simulate(run())["down"] == down


@pytest.mark.parametrize(("seconds", "down"), [(20, 0), (40, 100)])
def test_engines_are_not_down_while_their_crowd_is_still_arriving_unless_that_never_ends(seconds, down):
    async def run():
        replica = Replica()
        replica.close(await replica.start_engines(10 * seconds + 100))
        for _ in range(seconds):
            replica.open(10)
            during = await replica.states(after=1)
        return during["down"], (await replica.states(after=4))["down"]

    assert simulate(run()) == (down, 100)


def test_an_engine_is_not_down_while_the_news_of_its_return_waits_unread():
    async def run():
        replica = Replica()
        replica.close(await replica.start_engines(1))
        await asyncio.sleep(0.1)
        replica.transport.hold(10)
        replica.open()
        return [await replica.states(after=8), await replica.states(after=8)]

    assert simulate(run()) == [{"partial": 1}] * 2


@pytest.mark.parametrize("set_back", [0.5, 3600])
@pytest.mark.parametrize(
    ("way", "first_heard"),
    [("same connection", 0), ("new connection", 0), ("new connection", 7), ("snapshot", 0), ("snapshot", 7)],
)
def test_a_restart_is_heard_although_the_clock_went_back(way, first_heard, set_back):
    async def run():
        replica = Replica()
        (connection,) = replica.open()
        for seq in range(1000):
            replica.send(connection, "a", seq, [] if seq else [stored()], 5000.0 + seq)
        if way != "same connection":
            replica.close([connection])
            await asyncio.sleep(1)
            replica = Replica(replica.stop()) if way == "snapshot" else replica
            (connection,) = replica.open()
        replica.send(connection, "a", first_heard, [blocks(0, 1)], 5999 - set_back)
        await asyncio.sleep(1)
        return replica.index.find("a", 0).status()

    status = simulate(run())
    assert (status.restarts, status.last_seq, status.blocks) == (1, first_heard, {"gpu": 1})
    assert status.state == ("partial" if first_heard else "live")


def test_a_backlog_that_a_peer_has_already_applied_is_no_restart():
    async def run():
        replica = None
        for _ in range(2):
            replica = Replica(replica and replica.stop(), is_own=False)
            (connection,) = replica.open()
            for seq in range(1000):
                replica.send(connection, "a", seq, [] if seq else [stored()], 5000.0 + seq)
            await asyncio.sleep(1)
        return replica.index.find("a", 0).report()

    report = simulate(run())
    assert (report.status.restarts, report.redeliveries) == (0, 1000)
