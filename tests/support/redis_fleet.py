"""LocalFleet's twin on a shared store: one replica writes, and another that knows nothing else answers."""

import asyncio
import secrets
from contextlib import suppress
from functools import partial

import uvloop

from kvindex.errors import StoreError
from kvindex.indexer.backends.redis.address import parse_address
from kvindex.indexer.backends.redis.backend import RedisBackend
from kvindex.indexer.backends.redis.client import RedisClient
from kvindex.indexer.backends.redis.replicator import Replicator
from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.types import Batch
from kvindex.indexer.index.local import LocalIndex, Message
from kvindex.indexer.ingest.ingestor import Ingestor
from kvindex.indexer.scoring.names import find_target
from kvindex.indexer.settings import IngestSettings
from tests.support.local_fleet import LocalFleet
from tests.support.queue_transport import QueueTransport


class _AlwaysConnected(Ingestor):
    """An ingestor that takes itself for connected to every engine, since these tests have no sockets."""

    def follows(self, endpoint):
        return bool(endpoint)

    def is_connected(self, name):
        return True

    def level_of_all(self):
        """It does not run, so it surveys when it is asked."""
        self.survey()
        return super().level_of_all()

    def level_at(self, stream):
        return self.level_of_all()

    def adopt(self, stream):
        self._index.adopt(stream)


class RedisFleet(LocalFleet):
    def __init__(self, url, model_settings=None, *, prefix=None, lease_seconds=30, **settings):
        super().__init__(model_settings, **settings)
        self.url, self.prefix = url, prefix or f"test-{secrets.token_hex(4)}"
        self.level = True
        """Whether a change waits until scores can see it."""
        self._lease_seconds = lease_seconds
        self._connect = partial(RedisClient, parse_address(url))
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self.scorer = RedisBackend(self._connect, self.prefix, LocalIndex(self.index.settings), None)
        self.run(self._start_writer())
        self._watching = self.run(self._watch())

    def run(self, work):
        return self._runner.run(asyncio.wait_for(work, 60))

    def call(self, function, *arguments):
        async def calling():
            function(*arguments)
            self.backend.leases.note_changes()
            if self.level:
                await self.replicator.until_level()
            if self.index.stray:
                await self.replicator.tick()

        self.run(calling())

    def hand_over(self, meanwhile=lambda: None):
        """Stop the writer, and start one that has only the store to go by."""
        self.run(self._stop_writer())
        meanwhile()
        self.index = LocalIndex(self.index.settings)
        self.run(self._start_writer())

    def until(self, condition):
        async def waiting():
            while not condition():
                await asyncio.sleep(0.01)

        self.run(waiting())

    def _renew(self):
        """The writer runs only within `run`, so between two calls it has been frozen."""
        with suppress(StoreError):
            self.run(self.replicator.keep_lease())

    def statuses(self):
        self._renew()
        return [report.status for report in self.run(self.scorer.reports())]

    def remove(self, pod):
        self.run(self.backend.delete({pod: ()}))
        self.run(self.backend.take_deletions())

    def close(self):
        if self._runner:
            self._watching.cancel()
            self.run(self._stop_writer())
            self.run(self.scorer.close())
            self._runner.close()
            self._runner = None

    async def _watch(self):
        await self.scorer.start()
        return asyncio.create_task(self.scorer.run())

    async def _start_writer(self):
        self.backend = RedisBackend(self._connect, self.prefix, self.index, self._lease_seconds)
        self._ingestor = _AlwaysConnected(self.index, QueueTransport(), self.backend.leases, IngestSettings())
        self.replicator = Replicator(self.backend.leases, self._ingestor, self.index, 600)
        await self.backend.start()
        await self.replicator.start()

    async def _stop_writer(self):
        await self.replicator.aclose()
        await self.backend.close()

    def _receive(self, origin, seq, payload):
        if not isinstance(batch := decode_batch(payload), Batch):
            self.index.reject(origin, batch, seq)
        elif self.backend.leases.admits(message := Message(origin, seq, batch, payload)):
            self._ingestor.resume(message)

    def _target(self, model, lora):
        self._renew()
        self.run(self.scorer.check())
        return find_target(self.scorer.view, model, lora)

    def _rank(self, query):
        return self.run(self.scorer.rank(query))

    def _explain(self, query):
        return self.run(self.backend.explain(query)).pods
