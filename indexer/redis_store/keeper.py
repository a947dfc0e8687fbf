"""A replica on a shared store: a reader, and a writer unless it only scores."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from indexer.errors import StoreError, StoreRefusedError
from indexer.explaining.explainer import explain
from indexer.explaining.types import Explanation
from indexer.fleet import Fleet
from indexer.keeper import WriterFigures
from indexer.redis_store.address import parse_address
from indexer.redis_store.claim_log import ClaimLog
from indexer.redis_store.link import Link
from indexer.redis_store.reader import Reader
from indexer.redis_store.removal import remove_stream
from indexer.redis_store.schema import KeyNames
from indexer.redis_store.table import Table
from indexer.redis_store.writer import Times, Writer
from indexer.roster import Roster
from indexer.routing.claims import Claim, ClaimBook
from indexer.scoring.scorer import Scorer
from indexer.scoring.types import Query, Ranking
from indexer.status import StreamReport


class RedisKeeper:
    def __init__(
        self, url: str, prefix: str, fleet: Fleet, times: Times | None, follows: Callable[[str], bool]
    ) -> None:
        """Without times it only reads. `follows` says whether this replica connects to an engine."""
        address, names = parse_address(url), KeyNames(prefix)
        self.fleet = fleet
        # Scores have a link of their own, so that they never queue behind writes.
        self._links = Link(address), Link(address)
        self.claims = ClaimBook(fleet.settings.max_claim_bytes)
        self._claim_log = ClaimLog(self._links[0], names, self.claims)
        self._reader = Reader(self._links[0], names, fleet.settings, self._claim_log)
        self._names = names
        self._scorer = Scorer(fleet.settings)
        self.on_removed: Callable[[str, str | None], None] = lambda pod, endpoint: None
        self._tasks: list[asyncio.Task[None]] = []
        self.writer: Writer | None = None
        if times:
            name = f"{socket.gethostname()}:{os.getpid()}"
            self.writer = Writer(self._links[1], names, fleet, name, times)
            self.writer.session.follows = follows
            self.writer.session.on_removed = lambda pod, endpoint: self.on_removed(pod, endpoint)

    @property
    def roster(self) -> Roster:
        return self._reader.listing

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
            if self.writer and self.writer.session.view is None:
                self.writer.session.note_fault(error)
        self._tasks.append(asyncio.create_task(self._reader.watch()))
        if self.writer:
            self._tasks.append(asyncio.create_task(self.writer.run()))

    async def rank(self, query: Query) -> Ranking:
        return await self._reader.run(lambda roster, windows: self._scorer.steps(roster, query, windows))

    async def explain(self, query: Query) -> Explanation:
        return await self._reader.run(partial(explain, self.fleet, query))

    async def share(self, claim: Claim, seconds: float) -> None:
        await self._claim_log.append(claim, seconds)

    async def reports(self) -> list[StreamReport]:
        return await self._reader.reports()

    async def check(self) -> None:
        await self._reader.check()
        if self.writer and self.writer.session.fault:
            raise StoreError(self.writer.session.fault)

    async def remove(self, pod: str, everywhere: bool) -> bool:
        link, writer = self._links[1], self.writer
        view = await Table(link, self._names).view()
        names = [name for name, owner in view.owners.items() if name[0] == pod and owner.writer]
        if writer:
            writer.drop(pod)
        for name in names:
            is_ours = writer and view.owners[name].writer == writer.session.writer
            if everywhere or is_ours or not view.lease_of(name):
                await remove_stream(link, self._names, name, forgets=False)
        if writer:
            writer.session.view = None  # A stream of that name must not be judged by the table as it was.
        return bool(names)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
        if self.writer:
            await self.writer.close()
        for link in self._links:
            await link.close()
