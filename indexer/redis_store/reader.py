"""Scoring from the store. A reader writes nothing, and keeps only a copy of the stream table."""

import asyncio
import logging
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

from indexer.buffers import Keys
from indexer.errors import StoreError
from indexer.redis_store.calls import command
from indexer.redis_store.claim_log import ClaimLog
from indexer.redis_store.link import Link
from indexer.redis_store.listing import Listing
from indexer.redis_store.schema import FORMAT, KeyNames, unknown_format
from indexer.redis_store.shards import Lookup
from indexer.redis_store.table import Table, View
from indexer.roster import Roster
from indexer.scoring.lookup import Runs, Windows
from indexer.settings import IndexSettings
from indexer.status import StreamReport

logger = logging.getLogger("kvindex")

_T = TypeVar("_T")
_Steps: TypeAlias = Callable[[Roster, Windows], Generator[list[Keys], list[Runs], _T]]

WINDOWS = Windows(first_blocks=1024, most_steps=16_384)
POLL_SECONDS = 0.25


class _OutdatedError(Exception):
    """The table has changed since it was listed."""


class Reader:
    """Each method raises StoreError rather than answer from a store that is away or being refilled."""

    def __init__(self, link: Link, names: KeyNames, settings: IndexSettings, claims: ClaimLog) -> None:
        self.listing = Listing(settings, View(), None, None)
        self._link = link
        self._names = names
        self._claims = claims
        self._table = Table(link, names)
        self._loading = asyncio.Lock()
        self._loads = 0

    async def run(self, lookup: _Steps[_T]) -> _T:
        if self.listing.fault:
            await self.check()
        try:
            return await self._run(lookup, may_reload=True)
        except _OutdatedError:
            # The new listing is younger than the request, so a further change need not be waited for.
            await self._load()
            return await self._run(lookup, may_reload=False)

    async def reports(self) -> list[StreamReport]:
        view, listing = await self._read_all()
        listing.check()
        return [
            listing.report(name, progress)
            for name in sorted(view.cards)
            if (progress := view.progress_of(name))
        ]

    async def check(self) -> None:
        """Bring the listing up to date, leases included. Raises StoreError unless scores can be answered."""
        pulse, (digest, _, _) = await self._table.pulse(), await self._look_up([])
        if not self.listing.agrees_with(pulse, digest) and not (pulse.is_refilling and self.listing.fault):
            await self._load()
        self.listing.check()

    async def check_formats(self) -> None:
        """Raises StoreRefusedError if the table or a shard holds data that this release does not know."""
        keys = [self._names.table, *self._names.shards]
        sizes = await self._link.run([command("HLEN", key) for key in keys])
        formats = await self._link.run([command("HGET", key, "format") for key in keys])
        for size, found in zip(sizes, formats, strict=True):
            if found != FORMAT and (found or size):
                raise unknown_format(self._link.address, found and found.decode(errors="replace"))

    async def watch(self) -> None:
        """A lease runs out with no change to the table, so someone has to look."""
        fault = None
        while True:
            try:
                await self._link.check_master()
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
        listing = self.listing
        steps = lookup(listing, WINDOWS)
        answers: list[Runs] | None = None
        while True:
            try:
                asked = next(steps) if answers is None else steps.send(answers)
            except StopIteration as end:
                result: _T = end.value
                if answers is None:
                    await self._ask([], listing, may_reload)
                return result
            answers = await self._ask(asked, listing, may_reload)

    async def _ask(self, asked: Sequence[Keys], listing: Listing, may_reload: bool) -> list[Runs]:
        digest, version, answers = await self._look_up(asked)
        if may_reload and (version != listing.pulse.version or digest != listing.digest):
            raise _OutdatedError
        listing.check()
        if digest != listing.digest and listing.has_blocks:
            raise StoreError("the store has just lost or regained a part of the index")
        return answers

    async def _look_up(self, asked: Sequence[Keys]) -> tuple[int, bytes | None, list[Runs]]:
        lookup = Lookup(self._names, asked)
        calls = [*lookup.calls, self._table.read_version, self._claims.read_head]
        *replies, version, claims = await self._link.run(calls)
        await self._claims.catch_up(claims)
        digest, answers = lookup.read(replies)
        return digest, version, answers

    async def _load(self) -> None:
        """Requests share a load, but only one that began after they came."""
        started = self._loads
        async with self._loading:
            if self._loads - started < 2:
                _, listing = await self._read_all()
                if listing.digest != self.listing.digest:
                    await self.check_formats()
                self.listing = listing
                self._loads += 1

    async def _read_all(self) -> tuple[View, Listing]:
        view = await self._table.view()
        digest, _, _ = await self._look_up([])
        return view, Listing(self.listing.settings, view, digest, self.listing)
