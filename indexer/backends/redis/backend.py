"""The index on Redis, as one replica uses it."""

import time
from collections.abc import Callable
from functools import partial

from kvindex.errors import StoreError, StoreRefusedError
from kvindex.indexer.backends.memory import WriterFigures
from kvindex.indexer.backends.redis.claim_log import ClaimLog
from kvindex.indexer.backends.redis.client import RedisClient
from kvindex.indexer.backends.redis.lease import LeaseTable
from kvindex.indexer.backends.redis.reader import RedisReader
from kvindex.indexer.backends.redis.schema import KeyNames
from kvindex.indexer.backends.redis.session import WriterSession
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
    """Answers from a shared store. On a replica that also writes, it has the leases for ingest to ask."""

    def __init__(
        self,
        connect: Callable[[], RedisClient],
        prefix: str,
        index: LocalIndex,
        lease_seconds: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Without `lease_seconds` it only reads."""
        self._names = names = KeyNames(prefix)
        # Scores have a client of their own, so that they never queue behind writes.
        self._reading, self._writing = connect(), connect()
        self.index = index
        self.claims = ClaimBook(index.settings.max_claim_bytes)
        self.leases = (
            LeaseTable(WriterSession(self._writing, names, lease_seconds, clock), index)
            if lease_seconds
            else None
        )
        self._claim_log = ClaimLog(self._reading, names, self.claims)
        self._reader = RedisReader(self._reading, names, index.settings, self._claim_log)
        self._scorer = Scorer(index.settings)

    @property
    def view(self) -> IndexView:
        return self._reader.view

    @property
    def writer_figures(self) -> WriterFigures | None:
        leases = self.leases
        return WriterFigures(leases.lag_seconds, leases.slots.num_rewrites) if leases else None

    async def start(self) -> None:
        try:
            await self._reader.check_formats()
            await self._reader.check()
        except StoreError as error:
            if isinstance(error, StoreRefusedError):
                raise

    async def run(self) -> None:
        await self._reader.watch()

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
        if self.leases and self.leases.session.fault:
            raise StoreError(self.leases.session.fault)

    async def remove(self, pod: str, everywhere: bool) -> bool:
        table, leases = StreamTable(self._writing, self._names), self.leases
        contents = await table.contents()
        names = [name for name, owner in contents.owners.items() if name[0] == pod and owner.writer]
        if leases:
            for name in [name for name in leases.by_name if name[0] == pod]:
                leases.drop(name)
        for name in names:
            is_ours = leases and contents.owners[name].writer == leases.session.writer
            if everywhere or is_ours or not contents.lease_of(name):
                await table.remove(name, forgets=False)
        if leases:
            leases.session.forget_contents()
        return bool(names)

    async def close(self) -> None:
        await self._reading.aclose()
        await self._writing.aclose()
