"""Seeded schedules of faults, in simulated time: `python -m tests.support.chaos 10000 300`.

Messages are dropped, repeated and delayed; connections break; replay sockets stall, cut their replies short
or have forgotten; engines restart, some with their clock set back; kvindex restarts, with or without an old
snapshot; and its loop is starved or frozen, when no exact answer may be over a second old. The second number
counts the schedules in which two replicas write to a real Valkey, which also drops calls and replies, is
cut off, loses keys and is set back. All but the sockets is the product's own. Once all has settled, every
stream that says `live` must be exact.
"""

import asyncio
import logging
import random
import secrets
import sys
from array import array
from collections import Counter, deque
from contextlib import closing, suppress
from functools import partial

import msgspec
import redis

from kvindex.app.tools.engine import SimulatedEngine
from kvindex.errors import StoreError
from kvindex.indexer.backends.memory import MemoryBackend
from kvindex.indexer.backends.redis.backend import RedisBackend
from kvindex.indexer.backends.redis.replicator import Replicator
from kvindex.indexer.backends.snapshot import SnapshotReader, write_snapshot
from kvindex.indexer.events.cursor import Arrival
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.ingest.ingestor import FRESH_SECONDS, Ingestor
from kvindex.indexer.ingest.leases import Leases
from kvindex.indexer.ingest.recovery import IDLE_SECONDS
from kvindex.indexer.ingest.sources import Connect
from kvindex.indexer.ingest.transport import Connection, ConnectionChange, ReplayReply
from kvindex.indexer.scoring.types import Query, Target
from kvindex.indexer.settings import IndexSettings, IngestSettings
from tests.support.queue_transport import QueueTransport
from tests.support.redis_servers import Server
from tests.support.simulated_time import SimulatedClient, SimulatedLoop

REPLAY_PORT = 5558
LONGEST_DELAY = 0.5
"""Less than any restart takes, since a message does not outlive its connection by much."""
LEASE_SECONDS = 3


class Engine:
    def __init__(self, pod, rng, bound_ones_replay):
        self.pod, self.topic, self.is_dialled = pod, f"kv@{pod}@m".encode(), rng.random() < 0.6
        self.address = f"tcp://{pod}:5557" if self.is_dialled else pod
        has_replay = rng.random() < 0.8 if self.is_dialled else bound_ones_replay
        self.replay = rng.choice(["sound", "sound", "flaky"]) if has_replay else None
        self.buffer_steps = rng.choice([3, 10_000, 10_000])
        self.connections, self.life, self.clock_error = {}, 0, 0.0
        self.start(rng)

    def start(self, rng):
        self.cache = SimulatedEngine(16, 2, seed=rng.choice([b"", b"", rng.randbytes(2)]))
        self.buffer, self.seq, self.is_up = deque(maxlen=self.buffer_steps), 0, True
        self.life += 1
        self.clock_error -= rng.choice([0, 0, 0, 5, 100])

    @property
    def can_always_repair(self):
        return self.replay == "sound" and self.buffer_steps > 3


class Network(QueueTransport):
    def __init__(self, world):
        super().__init__(world.loop.time)
        self._world, self._requests = world, {}

    def notify(self, on_ready):
        """The reader is woken a little late, so that messages pile up and are applied as one batch."""
        super().notify(on_ready and partial(self._world.after, 0.003, on_ready))

    def ask_replay(self, key, endpoint, start):
        request = self._requests[key] = object()
        engine = self._world.engines[endpoint.removeprefix("tcp://").partition(":")[0]]
        self._world.after(self._world.rng.uniform(0.01, 0.3), self._answer, engine, key, request, start)

    def has_reply(self, key):
        return any(type(each) is tuple and each[1].key == key for each in self._deliveries)

    def end_replay(self, key):
        self._requests.pop(key, None)

    def receive(self):
        while type(delivery := super().receive()) is tuple:
            request, reply = delivery
            if self._requests.get(reply.key) is request:
                return reply
        return delivery

    def _answer(self, engine, key, request, start):
        rng = self._world.rng
        replies = [batch for batch in engine.buffer if batch[0] >= start] + [(None, b"")]
        if not engine.is_up or (engine.replay == "flaky" and rng.random() < 0.3):
            return
        if engine.replay == "flaky":  # A full socket drops later replies, and never the first.
            replies[1:] = [reply for reply in replies[1:] if rng.random() < 0.8]
        for i, reply in enumerate(replies):
            self._world.after(0.002 * i, self.put, (request, ReplayReply(key, engine.topic, *reply)))


class WatchedIndex(LocalIndex):
    """Notes the one case that nobody could tell: a restart that is first heard at the next number."""

    def __init__(self, world):
        super().__init__(IndexSettings())
        self._world = world

    def apply(self, message):
        world, pod = self._world, message.origin.pod
        stream, life = self.find(pod, 0), world.lives[pod, message.batch.timestamp]
        is_next = stream and stream.last_seq >= 0 and self.arrival(stream, message) is Arrival.NEXT
        if (
            is_next
            and life != world.lives[pod, stream.position[0]]
            and not world.engines[pod].can_always_repair
        ):
            world.blind.add((pod, life))
        return super().apply(message)

    def apply_following(self, stream, queue, *limits):
        num_queued = len(queue)
        events = super().apply_following(stream, queue, *limits)
        self._world.outcomes["merged messages"] += num_queued - len(queue)
        return events


class Replica:
    def __init__(self, world):
        self.index, self.network, self.cut_off_until = WatchedIndex(world), Network(world), 0.0
        settings = IngestSettings(
            replay_port=REPLAY_PORT if world.bound_ones_replay else None,
            max_held_bytes=world.rng.choice([2000, 2**20]),
        )
        self.backend, leases = world.make_backend(self)
        self.ingestor = Ingestor(self.index, self.network, leases, settings, world.loop.time)
        for engine in world.engines.values():
            if engine.is_dialled:
                self.ingestor.follow(Connect(engine.address, engine.replay and f"tcp://{engine.pod}:5558"))
        self.replicator = None
        self.task = asyncio.create_task(self._run(world, leases))

    async def _run(self, world, leases):
        await world.prepare(self, leases)
        for engine in world.engines.values():
            world.after(world.rng.uniform(0, 0.5), world.connect, engine)
        await self.ingestor.run()


class World:
    """Three engines, and one replica that keeps its index in memory."""

    num_replicas = 1
    weights = (("serve", 80), ("clear", 2), ("disconnect", 5), ("restart", 4), ("crash", 3), ("save", 5))

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.loop, self.outcomes = asyncio.get_running_loop(), Counter()
        self.bound_ones_replay = rng.random() < 0.7
        self.engines = {pod: Engine(pod, rng, self.bound_ones_replay) for pod in "abc"}
        self.trouble = rng.choice([0.02, 0.1, 0.3])
        self.prompts, self.lives, self.blind = [[]], {}, set()
        self.replicas, self.snapshot = [], None
        self._last_time = 0.0
        for _ in range(self.num_replicas):
            self.after(rng.choice([0, 0, 3]), self.start_replica)

    def after(self, seconds, action, *arguments):
        """Actions that are due at once keep their order."""
        self._last_time += 1e-9
        self.loop.call_later(seconds + self._last_time, action, *arguments)

    def start_replica(self):
        self.replicas.append(Replica(self))

    def make_backend(self, replica):
        return MemoryBackend(replica.index, lambda: replica.ingestor.keep_marks_current()), Leases()

    async def prepare(self, replica, leases):
        if self.snapshot and self.rng.random() < 0.8:
            with closing(SnapshotReader(replica.index)) as reader:
                reader.feed(self.snapshot)
                for stream in reader.finish()[0]:
                    replica.ingestor.adopt(stream, is_own=True)

    def connect(self, engine):
        """Every replica dials an engine, while one that connects by itself reaches only one."""
        if engine.is_up and self.replicas and (engine.is_dialled or not engine.connections):
            for replica in self.replicas if engine.is_dialled else [self.rng.choice(self.replicas)]:
                if replica not in engine.connections:
                    engine.connections[replica] = Connection(engine.address, is_dialled=engine.is_dialled)
                    replica.network.put(ConnectionChange(engine.connections[replica], True))

    def publish(self, engine, events):
        self._last_time += 1e-6
        rng, timestamp = self.rng, self.loop.time() + self._last_time + engine.clock_error
        seq, payload = engine.seq, msgspec.msgpack.encode([timestamp, events, 0])
        engine.seq += 1
        engine.buffer.append((seq, payload))
        self.lives[engine.pod, timestamp] = engine.life
        for replica, connection in engine.connections.items():
            for _ in range(rng.choice([0, 0, 2]) if rng.random() < self.trouble else 1):
                delay = rng.uniform(0, LONGEST_DELAY) if rng.random() < self.trouble else 0
                frames = [engine.topic, seq.to_bytes(8), payload]
                self.after(delay, replica.network.put_live, connection, engine.topic, frames)

    async def step(self):
        rng = self.rng
        (action,) = rng.choices(*zip(*self.weights, strict=True))
        getattr(self, action)(rng.choice(list(self.engines.values())))
        await asyncio.sleep(rng.choice([0, 0.01, 0.1, 0.4]))
        if rng.random() < 0.03:
            await self.starve(rng.choice(list(self.engines.values())))

    async def starve(self, engine):
        """Keep a clear from being applied, by freezing the loop or by giving ingest no turn, and score."""
        if not (self.replicas and engine.is_up and engine.connections):
            return
        seconds, is_frozen = self.rng.choice([0.5, 1.01, 2, 4]), self.rng.random() < 0.5
        for replica in self.replicas:
            replica.network.hold(seconds + 0.01)
        trouble, self.trouble = self.trouble, 0
        self.clear(engine)
        self.trouble = trouble
        await asyncio.sleep(0.002)
        arrived, scorer = self.loop.time(), self.scorer()
        self.loop.stall(seconds * is_frozen)
        while (age := self.loop.time() - arrived) < seconds + 0.5:
            with suppress(StoreError):
                await self._check_age(scorer, engine, age)
            await asyncio.sleep(0.101)

    async def _check_age(self, scorer, engine, age):
        """The engine has published nothing since its clear, so after a second no hit can be exact."""
        if age > FRESH_SECONDS:
            for prompt in self.prompts[-4:]:
                query = Query(Target("m", "m", None), array("I", prompt or [0]), pods=[engine.pod])
                (row,) = (await scorer.rank(query)).pods
                assert not (row.exact and row.cached_tokens), f"{engine.pod} is exact, and {age:.2f} s old"
                self.outcomes["exact after starving" if row.exact else "doubted while starved"] += 1

    def serve(self, engine):
        rng = self.rng
        for _ in range(rng.choice([1, 1, 3]) if engine.is_up else 0):
            self.prompts.append(rng.choice(self.prompts)[: rng.randrange(9)] + rng.choices(range(3), k=5))
            self.publish(engine, engine.cache.serve(self.prompts[-1]).events)

    def clear(self, engine):
        if engine.is_up:
            self.publish(engine, engine.cache.reset())

    def disconnect(self, engine):
        while engine.connections:
            replica, connection = engine.connections.popitem()
            replica.network.put(ConnectionChange(connection, False))
        self.after(self.rng.choice([0.1, 1, 5]), self.connect, engine)

    def restart(self, engine):
        if engine.is_up:
            engine.is_up, pause = False, self.rng.choice([1, 2, 6])
            self.disconnect(engine)
            self.after(pause, engine.start, self.rng)
            self.after(pause + self.rng.uniform(0, 1.5), self.connect, engine)

    def save(self, _):
        if self.replicas:
            self.snapshot = b"".join(write_snapshot(self.replicas[0].index, []))

    def crash(self, _):
        if not self.replicas:
            return None
        self.replicas.remove(replica := self.rng.choice(self.replicas))
        replica.task.cancel()
        for engine in self.engines.values():
            engine.connections.pop(replica, None)
            self.after(self.rng.uniform(0, 0.5), self.connect, engine)
        self.after(self.rng.choice([0.1, 2, 6]), self.start_replica)
        return replica

    async def settle(self):
        """Without a sound replay socket, only a later message can show that the last one was lost."""
        self.trouble = 0
        await asyncio.sleep(15)
        for engine in self.engines.values():
            if engine.replay != "sound":
                self.publish(engine, [])
        await asyncio.sleep(IDLE_SECONDS + 10)

    def scorer(self):
        return self.replicas[0].backend

    def must_be_live(self, engine):
        return engine.can_always_repair and engine.is_dialled and engine.seq

    async def check(self, seed):
        scorer = self.scorer()
        statuses = {report.status.pod: report.status for report in await scorer.reports()}
        for engine in self.engines.values():
            status = statuses.get(engine.pod)
            state = str(status.state) if status else "unheard"
            if state == "live" and not await self._is_exact(scorer, engine, status):
                assert (engine.pod, engine.life) in self.blind, (
                    f"seed {seed}: {engine.pod} is live, not exact"
                )
                state = "blind"
            if self.must_be_live(engine):
                assert state == "live", f"seed {seed}: pod {engine.pod} could be repaired, and is {status}"
            self.outcomes[state] += 1

    async def _is_exact(self, scorer, engine, status):
        for prompt in self.prompts[-60:]:
            ranking = await scorer.rank(Query(Target("m", "m", None), array("I", prompt), pods=[engine.pod]))
            if ranking.pods[0].cached_tokens != engine.cache.cached_tokens(prompt):
                return False
        return status.blocks["gpu"] == engine.cache.num_hashes


class SharedWorld(World):
    """The same with two replicas that write to one Valkey, and a third that only scores."""

    num_replicas = 2
    weights = (*World.weights[:-1], ("cut_off", 3), ("lose_keys", 2), ("back_up", 2), ("set_back", 2))

    def __init__(self, seed, server, connection):
        super().__init__(seed)
        self._client = partial(SimulatedClient, server, connection)
        self._server, self._prefix, self._backup = server.client, f"chaos-{secrets.token_hex(4)}", None
        self._has_lost_data, self._closings = False, []
        self._scorer = RedisBackend(
            lambda: self._client(lambda: False), self._prefix, LocalIndex(IndexSettings()), None
        )

    def make_backend(self, replica):
        def is_failing():
            return self.loop.time() < replica.cut_off_until or self.rng.random() < self.trouble / 100

        backend = RedisBackend(
            lambda: self._client(is_failing), self._prefix, replica.index, LEASE_SECONDS, self.loop.time
        )
        return backend, backend.leases

    async def prepare(self, replica, leases):
        replica.replicator = Replicator(leases, replica.ingestor, replica.index, 600)
        await replica.replicator.start()

    def crash(self, _):
        """Half of the time the replica stops cleanly, and otherwise it never reaches the store again."""
        if (replica := super().crash(_)) and replica.replicator:
            if self.rng.random() < 0.5:
                replica.cut_off_until = float("inf")
            self._closings.append(asyncio.create_task(replica.replicator.aclose()))

    def cut_off(self, _):
        until = self.loop.time() + self.rng.choice([0.3, 2, 5])
        for replica in self.replicas[: self.rng.randrange(1, 3)]:
            replica.cut_off_until = until

    def lose_keys(self, _):
        if keys := self._keys():
            self._server.delete(*self.rng.choice([keys, [self.rng.choice(keys)]]))
            self._has_lost_data = True

    def back_up(self, _):
        self._backup = {key: self._server.dump(key) for key in self._keys()}

    def set_back(self, _):
        if self._backup:
            self.delete_all()
            for key, data in self._backup.items():
                self._server.restore(key, 0, data)
            self._backup, self._has_lost_data = None, True

    def delete_all(self):
        with suppress(redis.ResponseError):  # There may be no key.
            self._server.delete(*self._keys())

    def scorer(self):
        """One scorer serves throughout, so that its view follows the table's edits."""
        return self._scorer

    def must_be_live(self, engine):
        """A ledger that is lost while it has no writer is not fetched again from the engine."""
        return super().must_be_live(engine) and not self._has_lost_data

    async def check(self, seed):
        try:
            await super().check(seed)
        except StoreError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        self.delete_all()

    def _keys(self):
        return sorted(self._server.keys(f"{self._prefix}:*"))


class _Faults(logging.Handler):
    """Collects what the product logs of a bug and then passes over, so that a schedule fails for it."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.traces = []

    def emit(self, record):
        if record.exc_info or record.module == "tasks":
            self.traces.append(self.format(record))


def run_schedule(seed, server=None):
    """Run one schedule, on a Valkey if one is given, and count how its streams ended."""

    async def run(connection):
        world = SharedWorld(seed, server, connection) if server else World(seed)
        for _ in range(world.rng.randrange(20, 150)):
            await world.step()
        await world.settle()
        await world.check(seed)
        return world.outcomes

    connection = redis.Connection(host="127.0.0.1", port=server.port, protocol=2) if server else None
    logging.getLogger().addHandler(faults := _Faults())
    try:
        with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
            outcomes = runner.run(run(connection))
    finally:
        logging.getLogger().removeHandler(faults)
        if connection:
            connection.disconnect()
        assert not faults.traces, f"seed {seed}: {faults.traces[0]}"
    return outcomes


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    num_in_memory, num_shared = map(int, sys.argv[1:])
    print("in memory:", dict(sum(map(run_schedule, range(num_in_memory)), Counter())))
    with Server() as valkey:
        print("on Valkey:", dict(sum((run_schedule(seed, valkey) for seed in range(num_shared)), Counter())))
