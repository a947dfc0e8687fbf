"""The backend that answers from a shared store. To score, it keeps only a copy of the stream table."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from kvindex.errors import StoreError, StoreRefusedError
from kvindex.indexer.backends.memory import WriterFigures
from kvindex.indexer.backends.redis.claim_log import ClaimLog
from kvindex.indexer.backends.redis.client import RedisClient, command
from kvindex.indexer.backends.redis.freshness import FreshnessJudge, LeaseReading
from kvindex.indexer.backends.redis.lease_table import LeaseTable
from kvindex.indexer.backends.redis.schema import FORMAT, KeyNames, unknown_format
from kvindex.indexer.backends.redis.session import WriterSession
from kvindex.indexer.backends.redis.shards import Lookup
from kvindex.indexer.backends.redis.slices import in_slices
from kvindex.indexer.backends.redis.table import (
    StreamTable,
    TableContents,
    TableHeader,
    milliseconds,
    read_leases,
)
from kvindex.indexer.backends.redis.view import StoredView
from kvindex.indexer.buffers import Keys
from kvindex.indexer.explaining.explainer import explain
from kvindex.indexer.explaining.types import Explanation
from kvindex.indexer.index.doubts import Doubt
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.status import StreamReport
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.routing.book import ClaimBook
from kvindex.indexer.routing.claims import Claim
from kvindex.indexer.scoring.lookup import Runs, Windows
from kvindex.indexer.scoring.scorer import Scorer
from kvindex.indexer.scoring.types import Query, Ranking
from kvindex.tasks import note_failure

logger = logging.getLogger("kvindex")

_T = TypeVar("_T")
_Steps: TypeAlias = Callable[[IndexView, Windows], Generator[list[Keys], list[Runs], _T]]

WINDOWS = Windows(first_blocks=1024, most_steps=16_384)
POLL_SECONDS = 0.25


class _OutdatedError(Exception):
    """The signal that the table has changed since the view was made."""


class _Found(NamedTuple):
    """What one round trip has found."""

    digest: int
    version: bytes | None
    reading: LeaseReading
    answers: list[Runs]


class RedisBackend:
    """Answers from a shared store, or raises StoreError while that is away or being refilled.

    On a replica that also writes, it has the leases for ingest to ask.
    """

    def __init__(
        self,
        connect: Callable[[], RedisClient],
        prefix: str,
        index: LocalIndex,
        lease_seconds: float | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Make a backend, which only reads if it has no `lease_seconds`."""
        self._names = names = KeyNames(prefix)
        # Scores have a client of their own, so that they never queue behind writes.
        self._reading, self._writing = connect(), connect()
        self.index = index
        self.claims = ClaimBook(index.settings.max_claim_bytes, notes_lapses=True)
        self.leases = (
            LeaseTable(WriterSession(self._writing, names, lease_seconds, clock), index)
            if lease_seconds
            else None
        )
        self._claim_log = ClaimLog(self._reading, names, self.claims)
        self.view = StoredView(index.settings, TableHeader(), clock(), None)
        self._clock = clock
        self._judge = FreshnessJudge()
        self._disputes: Mapping[str, Doubt] = {}
        self._table = StreamTable(self._reading, names)
        self._loading = asyncio.Lock()
        self._num_loads_begun = self._last_load = 0
        self._num_pinning = 0
        """The scores that must finish on the view as it is. It is edited only while there are none."""
        self._unpinned = asyncio.Event()
        self._scorer = Scorer(index.settings)

    @property
    def writer_figures(self) -> WriterFigures | None:
        if not (leases := self.leases):
            return None
        return WriterFigures(leases.lag_seconds, leases.slots.num_rewrites, leases.overdue_seconds)

    async def start(self) -> None:
        try:
            await self._check_formats()
            await self._claim_log.take_first_claims()
            await self._refresh()
        except StoreError as error:
            if isinstance(error, StoreRefusedError):
                raise

    async def run(self) -> None:
        """Watch the store until cancelled, since a lease runs out with no change to the table."""
        fault = None
        while True:
            try:
                await self._reading.check_master()
                await self._refresh()
            except StoreError as error:
                if str(error) != fault:
                    logger.warning("scores are refused: %s", error)
                fault = str(error)
            except Exception as error:
                note_failure("store", error)
            else:
                if fault:
                    logger.info("scores are answered again")
                fault = None
                with suppress(StoreError):  # A store that is full still answers scores.
                    await self._claim_log.tidy()
            await asyncio.sleep(POLL_SECONDS)

    async def rank(self, query: Query) -> Ranking:
        return await self._answer(lambda view, windows: self._scorer.steps(view, query, windows))

    async def explain(self, query: Query) -> Explanation:
        return await self._answer(partial(explain, self.index, query))

    async def share(self, claim: Claim, seconds: float) -> None:
        await self._claim_log.append(claim, seconds)

    async def end_claim(self, claim_id: str) -> None:
        await self._claim_log.end(claim_id)

    def contradict(self, pod: str, doubt: Doubt | None) -> None:
        self.view.contradict(pod, doubt)

    def dispute(self, doubts: Mapping[str, Doubt]) -> None:
        """Give a doubt to this replica's answers for each of these models, in place of the last ones."""
        self._disputes = doubts

    async def reports(self) -> list[StreamReport]:
        contents, view = await self._read_all()
        view.check()
        reports = []
        async for some in in_slices(sorted(contents.metadata)):
            reports += [
                view.report(name, progress) for name in some if (progress := contents.progress_of(name))
            ]
        return reports

    async def check(self) -> None:
        await self._refresh()
        if self.leases and self.leases.session.fault:
            raise StoreError(self.leases.session.fault)

    async def remove(self, pod: str) -> None:
        table, leases = StreamTable(self._writing, self._names), self.leases
        contents = await table.contents()
        names = [name for name, owner in contents.owners.items() if name[0] == pod and owner.writer]
        if leases:
            for name in [name for name in leases.by_name if name[0] == pod]:
                leases.drop(name)
        for name in names:
            is_ours = leases and contents.owners[name].writer == leases.session.writer
            if is_ours or not contents.lease_of(name):
                if leases and not is_ours:
                    await leases.slots.salvage(name)
                await table.remove(name, forgets=False)
        if leases:
            leases.session.forget_contents()

    async def delete(self, dialled: Mapping[str, Collection[str]]) -> bool:
        table = StreamTable(self._writing, self._names)
        contents = await table.contents()
        names = [name for name, owner in contents.owners.items() if name[0] in dialled and owner.writer]
        endpoints = {pod: set(own) for pod, own in dialled.items()}
        if not names and not any(endpoints.values()):
            return False
        for name in names:
            if (progress := contents.progress_of(name)) and progress.endpoint:
                endpoints[name[0]].add(progress.endpoint)
        fences = await table.delete(endpoints, names)
        # A stream with no writer is swept by the keys in its ledger, which a writer must read first.
        if self.leases:
            for name in (name for name in names if not contents.lease_of(name)):
                await self.leases.slots.salvage(name)
        elif contents.header.leases:
            fences = [(name, fence) for name, fence in fences if contents.lease_of(name)]
        with suppress(StoreError):  # The deletion holds, and writers erase the ledgers too.
            await table.erase_ledgers(fences)
        return True

    async def take_deletions(self) -> dict[str, list[str]]:
        if not self.leases:
            return {}
        return self.leases.take_deletions(await self.leases.session.table.deletions())

    async def close(self) -> None:
        await self._reading.aclose()
        await self._writing.aclose()

    async def _answer(self, lookup: _Steps[_T]) -> _T:
        if self.view.fault:
            await self._refresh()
        try:
            return await self._step_through(lookup, may_reload=True)
        except _OutdatedError:
            # The new view is younger than the request, so a further change need not be waited for.
            await self._load()
        self._num_pinning += 1
        try:
            return await self._step_through(lookup, may_reload=False)
        finally:
            self._num_pinning -= 1
            self._unpinned.set()

    async def _refresh(self) -> None:
        """Bring the view up to date, leases included. Raises StoreError unless scores can be answered."""
        header, digest = await self._table.header(), (await self._look_up([])).digest
        if not self.view.agrees_with(header, digest) and not (header.is_refilling and self.view.fault):
            await self._load()
        self.view.check()

    async def _check_formats(self) -> None:
        """Raise StoreRefusedError if the table or a shard holds data that this release does not know."""
        keys = [self._names.table, *self._names.shards]
        sizes = await self._reading.run([command("HLEN", key) for key in keys])
        formats = await self._reading.run([command("HGET", key, "format") for key in keys])
        for size, found in zip(sizes, formats, strict=True):
            if found != FORMAT and (found or size):
                raise unknown_format(self._reading.address, found)

    async def _step_through(self, lookup: _Steps[_T], may_reload: bool) -> _T:
        view = self.view
        header = view.header if may_reload else None
        steps = lookup(view, WINDOWS)
        try:
            asked = next(steps)
        except StopIteration:
            # It needs no key, but its rows were made before the store was heard. So they are made again.
            asked, steps = [], _after_a_pause(lookup(view, WINDOWS))
            next(steps)
        check = self.claims.begin_check(time.monotonic())
        first = found = await self._ask([*asked, check.keys] if check else asked, view, header)
        if check:
            self.claims.end_check(check, found.answers.pop(), view)
        while True:
            # Scores share the view, so the marks are set anew before each step that may make the rows.
            self._mark(view, self._reading_for(view, first))
            try:
                asked = steps.send(found.answers)
            except StopIteration as end:
                result: _T = end.value
                return result
            found = await self._ask(asked, view, header)

    @staticmethod
    def _reading_for(view: StoredView, found: _Found) -> LeaseReading:
        """Return the leases that vouch for an answer. Later ones may rest on a change that the view lacks."""
        return found.reading if found.version == view.header.version else view.reading

    def _mark(self, view: StoredView, reading: LeaseReading) -> None:
        view.mark(self._judge.late_streams(reading, self._clock()), self._disputes)

    async def _ask(self, asked: Sequence[Keys], view: StoredView, header: TableHeader | None) -> _Found:
        """Look up keys. If a header is given, both the store and the view must still be at it."""
        found = await self._look_up(asked)
        if header and (
            view.header is not header or (found.version, found.digest) != (header.version, view.digest)
        ):
            raise _OutdatedError
        view.check()
        if found.digest != view.digest and view.has_blocks:
            raise StoreError("the store has just lost or regained a part of the index")
        return found

    async def _look_up(self, asked: Sequence[Keys]) -> _Found:
        lookup, client, started = Lookup(self._names, asked), self._reading, self._clock()
        calls, moves = [*lookup.calls, *self._table.read_state, self._claim_log.read_head], client.moves
        *replies, (version, leases), now, claims = await client.run(calls)
        if client.moves != moves:  # TIME is never redirected, so it may have been another node's.
            (now,) = await client.run(self._table.read_state[1:])
        reading = LeaseReading(read_leases(leases), milliseconds(now), started)
        self._judge.note(reading)
        await self._claim_log.catch_up(claims)
        digest, answers = lookup.read(replies)
        return _Found(digest, version, reading, answers)

    async def _load(self) -> None:
        """Bring the view up to date. Requests share a load, but only one that began after they came."""
        wanted = self._num_loads_begun + 1
        async with self._loading:
            if self._last_load < wanted:
                self._num_loads_begun += 1
                self.view = await self._edited_view() or await self._new_view()
                self._last_load = self._num_loads_begun

    async def _edited_view(self) -> StoredView | None:
        asked = self._clock()
        if (edits := await self._table.edited_since(self.view.header)) is None:
            return None
        digest = (await self._look_up([])).digest
        while self._num_pinning:
            self._unpinned.clear()
            await self._unpinned.wait()
        if view := self.view.edited(edits, asked, digest):
            self._mark(view, view.reading)
        return view

    async def _new_view(self) -> StoredView:
        _, view = await self._read_all()
        if view.digest != self.view.digest:
            await self._check_formats()
        return view

    async def _read_all(self) -> tuple[TableContents, StoredView]:
        asked = self._clock()
        contents = await self._table.contents()
        digest = (await self._look_up([])).digest
        view = await self.view.succeeded_by(contents, asked, digest)
        self._mark(view, view.reading)
        return contents, view


def _after_a_pause(steps: Generator[list[Keys], list[Runs], _T]) -> Generator[list[Keys], list[Runs], _T]:
    yield []
    return (yield from steps)
