"""Seeded schedules of faults, in simulated time: `python -m tests.support.chaos 10000`.

Messages are dropped, repeated and delayed; connections break; replay sockets stall, cut their replies short
or have forgotten; engines restart; and the indexer restarts, with or without an old snapshot. The follower
and the fleet are the product's own. Once all has settled, every stream that says `live` must be exact.
"""

import heapq
import logging
import random
import sys
from array import array
from collections import Counter, deque
from contextlib import closing
from functools import partial
from itertools import count

import msgspec

from kvindex.app.tools.engine import SimulatedEngine
from kvindex.indexer.backends.snapshot import SnapshotReader, write_snapshot
from kvindex.indexer.events.cursor import Arrival
from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.index.local import LocalIndex, Message
from kvindex.indexer.ingest.follower import Follower, IngestSettings
from kvindex.indexer.ingest.liveness import Connection
from kvindex.indexer.ingest.recovery import IDLE_SECONDS
from kvindex.indexer.ingest.sources import Connect
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.types import Query, Target
from kvindex.indexer.settings import IndexSettings

REPLAY_PORT = 5558
LONGEST_DELAY = 0.5
"""Less than any restart takes, since a message does not outlive its connection by much."""


class Engine:
    def __init__(self, pod, rng, bound_ones_replay):
        self.pod, self.is_dialled = pod, rng.random() < 0.6
        has_replay = rng.random() < 0.8 if self.is_dialled else bound_ones_replay
        self.replay = rng.choice(["sound", "sound", "flaky"]) if has_replay else None
        self.buffer_steps = rng.choice([3, 10_000, 10_000])
        self.origin = Origin(pod, "m", pod, None) if self.is_dialled else Origin(pod, "m", None, pod)
        self.life, self.line, self.is_up = 0, None, True
        self.start(rng)

    def start(self, rng):
        self.cache = SimulatedEngine(16, 2, seed=rng.choice([b"", b"", rng.randbytes(2)]))
        self.buffer, self.seq, self.is_up = deque(maxlen=self.buffer_steps), 0, True
        self.life += 1

    @property
    def can_always_repair(self):
        return self.replay == "sound" and self.buffer_steps > 3


class Channel:
    def __init__(self, world, key):
        self.world, self.key, self.request = world, key, None
        self.engine = world.engines[key if isinstance(key, str) else key[0]]

    def ask(self, start):
        self.request = object()
        self.world.after(self.world.rng.uniform(0.01, 0.3), partial(self._answer, self.request, start))

    def hang_up(self):
        self.request = None

    def _answer(self, request, start):
        rng, engine = self.world.rng, self.engine
        replies = [batch for batch in engine.buffer if batch[0] >= start] + [None]
        if not engine.is_up or (engine.replay == "flaky" and rng.random() < 0.3):
            return
        if engine.replay == "flaky":  # A full socket drops later replies, and never the first.
            replies[1:] = [reply for reply in replies[1:] if rng.random() < 0.8]
        for i, reply in enumerate(replies):
            self.world.after(0.002 * i, partial(self._deliver, request, reply))

    def _deliver(self, request, reply):
        recovery = self.world.follower and self.world.follower.recoveries.get(self.key)
        if recovery and request is self.request and self in self.world.channels:
            if reply is None:
                recovery.ended()
            else:
                self.world.follower.replayed(
                    self.key, Message(self.engine.origin, reply[0], decode_batch(reply[1]), reply[1])
                )


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now, self._agenda, self._order = 0.0, [], count()
        self.bound_ones_replay = rng.random() < 0.7
        self.engines = {pod: Engine(pod, rng, self.bound_ones_replay) for pod in "abc"}
        self.trouble = rng.choice([0.02, 0.1, 0.3])
        self.prompts, self.lives = [[]], {}
        self.snapshot = self.follower = None
        self.blind = set()
        self.after(rng.choice([0, 0, 3]), self.start_indexer)

    def after(self, seconds, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action))

    def run_for(self, seconds):
        end = self.now + seconds
        while self._agenda and self._agenda[0][0] <= end:
            self.now, _, action = heapq.heappop(self._agenda)
            action()
        self.now = end

    def start_indexer(self):
        self.index, self.channels = LocalIndex(IndexSettings()), set()
        settings = IngestSettings(
            replay_port=REPLAY_PORT if self.bound_ones_replay else None,
            max_held_bytes=self.rng.choice([2000, 2**20]),
        )
        self.index.apply = partial(self._apply, self.index.apply)
        self.follower = follower = Follower(self.index, settings, lambda: self.now, self._open_channel)
        for engine in self.engines.values():
            if engine.is_dialled:
                follower.follow(Connect(engine.pod, engine.replay))
        self.applied, self.blind = {}, set()
        if self.snapshot and self.rng.random() < 0.8:
            data, self.applied, self.blind = self.snapshot[0], dict(self.snapshot[1]), set(self.snapshot[2])
            with closing(SnapshotReader(self.index)) as reader:
                reader.feed(data)
                reader.finish()
        for engine in self.engines.values():
            self.after(self.rng.uniform(0, 0.5), partial(self.connect, engine))
        self._tick(follower)

    def _open_channel(self, key, endpoint):
        self.channels.add(channel := Channel(self, key))
        return channel

    def _tick(self, follower):
        if follower is self.follower:
            follower.tick()
            self.after(0.2, partial(self._tick, follower))

    def _apply(self, apply, message):
        """Notes the one case that nobody could tell: a restart that is first heard at the next number."""
        pod, life = message.origin.pod, self.lives[message.origin.pod, message.payload]
        stream = self.index.find(pod, 0)
        arrival = self.index.arrival(stream, message) if stream else Arrival.RESTART
        if arrival is Arrival.RESTART or stream.last_seq < 0:
            self.blind.discard(pod)
        elif (
            arrival is Arrival.NEXT and life != self.applied[pod] and not self.engines[pod].can_always_repair
        ):
            self.blind.add(pod)
        if arrival is not Arrival.REDELIVERY:
            self.applied[pod] = life
        apply(message)

    def connect(self, engine):
        if self.follower and engine.is_up and not engine.line:
            engine.line = Connection(engine.pod, engine.is_dialled)
            self.follower.opened(engine.line)

    def disconnect(self, engine):
        if engine.line:
            line, engine.line = engine.line, None
            self.follower.closed(line)

    def publish(self, engine, events):
        rng, self.now = self.rng, self.now + 1e-6
        seq, payload = engine.seq, msgspec.msgpack.encode([self.now, events, 0])
        engine.seq += 1
        engine.buffer.append((seq, payload))
        self.lives[engine.pod, payload] = engine.life
        copies = rng.choice([0, 0, 2]) if rng.random() < self.trouble else 1
        for _ in range(copies if engine.line else 0):
            delay = rng.uniform(0, LONGEST_DELAY) if rng.random() < self.trouble else 0
            self.after(delay, partial(self._deliver, self.follower, engine.line, engine.origin, seq, payload))

    def _deliver(self, follower, *message):
        if follower is self.follower:
            follower.receive(*message)

    def step(self):
        rng, engine = self.rng, self.rng.choice(list(self.engines.values()))
        action = rng.choices(["serve", "clear", "break", "restart", "save", "crash"], [80, 2, 5, 4, 5, 3])[0]
        if action == "serve" and engine.is_up:
            self.prompts.append(rng.choice(self.prompts)[: rng.randrange(9)] + rng.choices(range(3), k=5))
            self.publish(engine, engine.cache.serve(self.prompts[-1]).events)
        elif action == "clear" and engine.is_up:
            self.publish(engine, engine.cache.reset())
        elif action == "break":
            self.disconnect(engine)
            self.after(rng.choice([0.1, 1, 5]), partial(self.connect, engine))
        elif action == "restart" and engine.is_up:
            self.disconnect(engine)
            engine.is_up, pause = False, rng.choice([1, 2, 6])
            self.after(pause, partial(engine.start, rng))
            self.after(pause + rng.uniform(0, 1.5), partial(self.connect, engine))
        elif action == "save" and self.follower:
            self.snapshot = b"".join(write_snapshot(self.index, [])), dict(self.applied), set(self.blind)
        elif action == "crash" and self.follower:
            self.follower = None
            for each in self.engines.values():
                each.line = None
            self.after(rng.choice([0.1, 2, 6]), self.start_indexer)
        self.run_for(rng.choice([0, 0.01, 0.1, 0.4]))

    def settle(self):
        """Without a sound replay socket, only a later message can show that the last one was lost."""
        self.trouble = 0
        self.run_for(10)
        for engine in self.engines.values():
            if engine.replay != "sound":
                self.publish(engine, [])
        self.run_for(IDLE_SECONDS + 10)

    def is_exact(self, engine):
        scorer = Scorer(self.index.settings)
        for prompt in self.prompts[-60:]:
            query = Query(Target("m", "m", None), array("I", prompt), pods=[engine.pod])
            if scorer.rank(self.index, query).pods[0].cached_tokens != engine.cache.cached_tokens(prompt):
                return False
        return self.index.find(engine.pod, 0).status().blocks["gpu"] == engine.cache.num_hashes


def run_schedule(seed):
    """How each of its streams ended."""
    world, outcomes = World(seed), Counter()
    for _ in range(world.rng.randrange(20, 150)):
        world.step()
    world.settle()
    for engine in world.engines.values():
        stream = world.index.find(engine.pod, 0)
        state = stream.state if stream else "unheard"
        if state == "live" and not world.is_exact(engine):
            assert engine.pod in world.blind, f"seed {seed}: pod {engine.pod} says live, and is not exact"
            state = "blind"
        if engine.can_always_repair and engine.is_dialled and engine.seq:
            assert state == "live", f"seed {seed}: pod {engine.pod} could be repaired, and is {state}"
        outcomes[state] += 1
    return outcomes


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print(dict(sum(map(run_schedule, range(int(sys.argv[1]))), Counter())))
