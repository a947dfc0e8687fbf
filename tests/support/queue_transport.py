"""A transport without sockets, which delivers whatever a test puts into it."""

import asyncio
import time
from collections import deque

from kvindex.indexer.ingest.transport import LiveMessages


class QueueTransport:
    has_set_aside = False

    def __init__(self, clock=time.monotonic):
        self._deliveries, self._on_ready = deque(), None
        self._clock, self._times = clock, deque()
        self.level_of_all = self._held_until = clock()

    def level_at(self, connection):
        return self.level_of_all

    def hold(self, seconds):
        """Deliver nothing for a time, as when ingest does not get its turn."""
        self._held_until = self._clock() + seconds
        asyncio.get_running_loop().call_later(seconds + 1e-6, lambda: self._on_ready and self._on_ready())

    def survey(self):
        self.level_of_all = self._times[0] if self._times else self._clock()

    def put(self, delivery):
        self._deliveries.append(delivery)
        self._times.append(self._clock())
        if self._on_ready:
            self._on_ready()

    def put_live(self, connection, topic, *messages):
        """Deliver frames, in one group with those before them if those still wait, as a socket does."""
        last = self._deliveries[-1] if self._deliveries else None
        if isinstance(last, LiveMessages) and (last.connection, last.topic) == (connection, topic):
            last.queue.extend(messages)
        else:
            self.put(LiveMessages(connection, topic, deque(messages)))

    @property
    def is_idle(self):
        return not self._deliveries

    def notify(self, on_ready):
        self._on_ready = on_ready
        if on_ready:
            on_ready()

    def receive(self):
        if not self._deliveries or self._clock() < self._held_until:
            return None
        self._times.popleft()
        return self._deliveries.popleft()

    def dial(self, endpoint):
        pass

    def hang_up(self, endpoint):
        pass

    def ask_replay(self, key, endpoint, start):
        pass

    def has_reply(self, key):
        return False

    def end_replay(self, key):
        pass
