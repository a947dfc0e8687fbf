"""LocalFleet's twin on a shared store: one keeper writes, and another that knows nothing else answers."""

import asyncio
import secrets

import uvloop

from kvindex.indexer.backends.redis.backend import RedisBackend
from kvindex.indexer.backends.redis.replicator import Times
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.scoring.names import find_target
from tests.support.local_fleet import LocalFleet


class RedisFleet(LocalFleet):
    def __init__(self, url, model_settings=None, *, prefix=None, lease_seconds=30, **settings):
        super().__init__(model_settings, **settings)
        self.url, self.prefix = url, prefix or f"test-{secrets.token_hex(4)}"
        self.level = True
        """Whether a change waits until scores can see it."""
        self._lease_seconds = lease_seconds
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self.scorer = RedisBackend(url, self.prefix, LocalIndex(self.index.settings), None, lambda _: False)
        self._start_writer()
        self.run(self.scorer.start())

    def run(self, work):
        return self._runner.run(asyncio.wait_for(work, 60))

    def call(self, function, *arguments):
        async def calling():
            function(*arguments)
            if self.level:
                await self.keeper.writer.until_level()
            if self.index.stray:
                await self.keeper.writer.tick()

        self.run(calling())

    def hand_over(self, meanwhile=lambda: None):
        """Stop the writer, and start one that has only the store to go by."""
        self.run(self.keeper.close())
        meanwhile()
        self.index = LocalIndex(self.index.settings)
        self._start_writer()

    def until(self, condition):
        async def waiting():
            while not condition():
                await asyncio.sleep(0.01)

        self.run(waiting())

    def statuses(self):
        return [report.status for report in self.run(self.scorer.reports())]

    def close(self):
        if self._runner:
            self.run(self.keeper.close())
            self.run(self.scorer.close())
            self._runner.close()
            self._runner = None

    def _start_writer(self):
        self.keeper = RedisBackend(
            self.url, self.prefix, self.index, Times(self._lease_seconds, 600), lambda _: True
        )
        self.run(self.keeper.start())

    def _target(self, model, lora):
        self.run(self.scorer.check())
        return find_target(self.scorer.view, model, lora)

    def _rank(self, query):
        return self.run(self.scorer.rank(query))

    def _explain(self, query):
        return self.run(self.keeper.explain(query)).pods
