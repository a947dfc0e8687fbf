"""A replica on a shared store: a reader, and a writer unless it only scores."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kvindex.errors import StoreError, StoreRefusedError
from kvindex.indexer.backends.memory import WriterFigures
from kvindex.indexer.backends.redis.address import parse_address
from kvindex.indexer.backends.redis.claim_log import ClaimLog
from kvindex.indexer.backends.redis.client import RedisClient
from kvindex.indexer.backends.redis.reader import RedisReader
from kvindex.indexer.backends.redis.removal import remove_stream
from kvindex.indexer.backends.redis.replicator import Replicator, Times
from kvindex.indexer.backends.redis.schema import KeyNames
from kvindex.indexer.backends.redis.table import StreamTable
from kvindex.indexer.explaining.explainer import explain
from kvindex.indexer.explaining.types import Explanation
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.status import StreamReport
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.routing.claims import Claim, ClaimBook
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.types import Query, Ranking


class RedisBackend:
    def __init__(
        self, url: str, prefix: str, index: LocalIndex, times: Times | None, follows: Callable[[str], bool]
    ) -> None:
        """Without times it only reads. `follows` says whether this replica connects to an engine."""
        address, names = parse_address(url), KeyNames(prefix)
        self.index = index
        # Scores have a link of their own, so that they never queue behind writes.
        self._clients = RedisClient(address), RedisClient(address)
        self.claims = ClaimBook(index.settings.max_claim_bytes)
        self._claim_log = ClaimLog(self._clients[0], names, self.claims)
        self._reader = RedisReader(self._clients[0], names, index.settings, self._claim_log)
        self._names = names
        self._scorer = Scorer(index.settings)
        self.on_removed: Callable[[str, str | None], None] = lambda pod, endpoint: None
        self._tasks: list[asyncio.Task[None]] = []
        self.writer: Replicator | None = None
        if times:
            name = f"{socket.gethostname()}:{os.getpid()}"
            self.writer = Replicator(self._clients[1], names, index, name, times)
            self.writer.session.follows = follows
            self.writer.session.on_removed = lambda pod, endpoint: self.on_removed(pod, endpoint)

    @property
    def view(self) -> IndexView:
        return self._reader.view

    @property
    def writer_figures(self) -> WriterFigures | None:
        writer = self.writer
        return WriterFigures(writer.lag_seconds, writer.session.rewrites) if writer else None

    async def start(self) -> None:
        """Raises StoreRefusedError. A store that is only away is waited for in the background."""
        try:
            await self._reader.check_formats()
            if self.writer:
                await self.writer.tick()
            await self._reader.check()
        except StoreRefusedError:
            raise
        except StoreError as error:
            if self.writer and self.writer.session.contents is None:
                self.writer.session.note_fault(error)
        self._tasks.append(asyncio.create_task(self._reader.watch()))
        if self.writer:
            self._tasks.append(asyncio.create_task(self.writer.run()))

    async def rank(self, query: Query) -> Ranking:
        return await self._reader.run(lambda view, windows: self._scorer.steps(view, query, windows))

    async def explain(self, query: Query) -> Explanation:
        return await self._reader.run(partial(explain, self.index, query))

    async def share(self, claim: Claim, seconds: float) -> None:
        await self._claim_log.append(claim, seconds)

    async def reports(self) -> list[StreamReport]:
        return await self._reader.reports()

    async def check(self) -> None:
        await self._reader.check()
        if self.writer and self.writer.session.fault:
            raise StoreError(self.writer.session.fault)

    async def remove(self, pod: str, everywhere: bool) -> bool:
        client, writer = self._clients[1], self.writer
        contents = await StreamTable(client, self._names).contents()
        names = [name for name, owner in contents.owners.items() if name[0] == pod and owner.writer]
        if writer:
            writer.drop(pod)
        for name in names:
            is_ours = writer and contents.owners[name].writer == writer.session.writer
            if everywhere or is_ours or not contents.lease_of(name):
                await remove_stream(client, self._names, name, forgets=False)
        if writer:
            writer.session.contents = None  # A stream of that name must not be judged by the table as it was.
        return bool(names)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        if self.writer:
            await self.writer.close()
        for client in self._clients:
            await client.close()
