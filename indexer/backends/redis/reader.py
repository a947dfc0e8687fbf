"""Scoring from the store. A reader writes nothing, and keeps only a copy of the stream table."""

import asyncio
import logging
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from kvindex.errors import StoreError
from kvindex.indexer.backends.redis.calls import command
from kvindex.indexer.backends.redis.claim_log import ClaimLog
from kvindex.indexer.backends.redis.client import RedisClient
from kvindex.indexer.backends.redis.schema import FORMAT, KeyNames, unknown_format
from kvindex.indexer.backends.redis.shards import Lookup
from kvindex.indexer.backends.redis.table import StreamTable, TableContents
from kvindex.indexer.backends.redis.view import StoredView
from kvindex.indexer.buffers import Keys
from kvindex.indexer.index.status import StreamReport
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.scoring.lookup import Runs, Windows
from kvindex.indexer.settings import IndexSettings

logger = logging.getLogger("kvindex")

_T = TypeVar("_T")
_Steps: TypeAlias = Callable[[IndexView, Windows], Generator[list[Keys], list[Runs], _T]]

WINDOWS = Windows(first_blocks=1024, most_steps=16_384)
POLL_SECONDS = 0.25


class _OutdatedError(Exception):
    """The table has changed since it was listed."""


class RedisReader:
    """Each method raises StoreError rather than answer from a store that is away or being refilled."""

    def __init__(
        self, client: RedisClient, names: KeyNames, settings: IndexSettings, claims: ClaimLog
    ) -> None:
        self.view = StoredView(settings, TableContents(), None, None)
        self._client = client
        self._names = names
        self._claims = claims
        self._table = StreamTable(client, names)
        self._loading = asyncio.Lock()
        self._loads = 0

    async def run(self, lookup: _Steps[_T]) -> _T:
        if self.view.fault:
            await self.check()
        try:
            return await self._run(lookup, may_reload=True)
        except _OutdatedError:
            # The new listing is younger than the request, so a further change need not be waited for.
            await self._load()
            return await self._run(lookup, may_reload=False)

    async def reports(self) -> list[StreamReport]:
        contents, view = await self._read_all()
        view.check()
        return [
            view.report(name, progress)
            for name in sorted(contents.metadata)
            if (progress := contents.progress_of(name))
        ]

    async def check(self) -> None:
        """Bring the listing up to date, leases included. Raises StoreError unless scores can be answered."""
        header, (digest, _, _) = await self._table.header(), await self._look_up([])
        if not self.view.agrees_with(header, digest) and not (header.is_refilling and self.view.fault):
            await self._load()
        self.view.check()

    async def check_formats(self) -> None:
        """Raises StoreRefusedError if the table or a shard holds data that this release does not know."""
        keys = [self._names.table, *self._names.shards]
        sizes = await self._client.run([command("HLEN", key) for key in keys])
        formats = await self._client.run([command("HGET", key, "format") for key in keys])
        for size, found in zip(sizes, formats, strict=True):
            if found != FORMAT and (found or size):
                raise unknown_format(self._client.address, found and found.decode(errors="replace"))

    async def watch(self) -> None:
        """A lease runs out with no change to the table, so someone has to look."""
        fault = None
        while True:
            try:
                await self._client.check_master()
                await self.check()
            except StoreError as error:
                if str(error) != fault:
                    logger.warning("scores are refused: %s", error)
                fault = str(error)
            except Exception:
                logger.exception("the store could not be checked")
            else:
                if fault:
                    logger.info("scores are answered again")
                fault = None
            await asyncio.sleep(POLL_SECONDS)

    async def _run(self, lookup: _Steps[_T], may_reload: bool) -> _T:
        view = self.view
        steps = lookup(view, WINDOWS)
        answers: list[Runs] | None = None
        while True:
            try:
                asked = next(steps) if answers is None else steps.send(answers)
            except StopIteration as end:
                result: _T = end.value
                if answers is None:
                    await self._ask([], view, may_reload)
                return result
            answers = await self._ask(asked, view, may_reload)

    async def _ask(self, asked: Sequence[Keys], view: StoredView, may_reload: bool) -> list[Runs]:
        digest, version, answers = await self._look_up(asked)
        if may_reload and (version != view.header.version or digest != view.digest):
            raise _OutdatedError
        view.check()
        if digest != view.digest and view.has_blocks:
            raise StoreError("the store has just lost or regained a part of the index")
        return answers

    async def _look_up(self, asked: Sequence[Keys]) -> tuple[int, bytes | None, list[Runs]]:
        lookup = Lookup(self._names, asked)
        calls = [*lookup.calls, self._table.read_version, self._claims.read_head]
        *replies, version, claims = await self._client.run(calls)
        await self._claims.catch_up(claims)
        digest, answers = lookup.read(replies)
        return digest, version, answers

    async def _load(self) -> None:
        """Requests share a load, but only one that began after they came."""
        started = self._loads
        async with self._loading:
            if self._loads - started < 2:
                _, view = await self._read_all()
                if view.digest != self.view.digest:
                    await self.check_formats()
                self.view = view
                self._loads += 1

    async def _read_all(self) -> tuple[TableContents, StoredView]:
        contents = await self._table.contents()
        digest, _, _ = await self._look_up([])
        return contents, StoredView(self.view.settings, contents, digest, self.view)
