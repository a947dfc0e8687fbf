"""A writer's comparison of the store with what it put there, so that a failover or an eviction shows."""

import heapq
import math
from typing import NamedTuple

from kvindex.indexer.backends.redis.client import Reply
from kvindex.indexer.backends.redis.lease import StreamLease
from kvindex.indexer.backends.redis.lease_table import LeaseTable
from kvindex.indexer.backends.redis.mirror import Confirmed, StreamMirror
from kvindex.indexer.backends.redis.slices import in_slices
from kvindex.indexer.backends.redis.slots import Stamps, read_stamps
from kvindex.indexer.backends.redis.table import TableContents
from kvindex.indexer.index.stream import StreamName

AUDIT_SECONDS = 1.0
STREAMS_AN_AUDIT = 256
"""A writer of more streams makes a full audit only once in as many as it takes to average this."""

_WITNESSES = 32
"""How many of the streams that were written last are checked, however long ago that was."""


class Findings(NamedTuple):
    """The table as an audit has found it."""

    contents: TableContents
    stamps: Stamps | None
    """Those of every slot, if the audit was a full one."""


class _Expected(NamedTuple):
    """What the store must hold of a stream, and what its ledger's key did hold."""

    lease: StreamLease
    mirror: StreamMirror
    confirmed: Confirmed
    ledger: Reply


class Auditor:
    """Checks the streams that were written lately, and all of them now and then, or at any sign of a loss.

    A server that is set back loses its latest writes, and a lost shard takes a part of every stream.
    """

    def __init__(self, leases: LeaseTable) -> None:
        self._leases = leases
        self._session = leases.session
        self._began = self._began_in_full = self._ended = -math.inf
        self._moves = self._session.client.moves
        self._witnesses: list[StreamName] = []

    @property
    def is_due(self) -> bool:
        return self._session.clock() - self._ended > AUDIT_SECONDS

    async def audit(self, *, in_full: bool) -> Findings:
        """Tell each lease whose stream the store has less of. Raises StoreError."""
        session, by_name, now = self._session, self._leases.by_name, self._session.clock()
        last, since, self._began = session.contents, self._began, now
        latest = heapq.nlargest(_WITNESSES, by_name, key=lambda name: by_name[name].flushed)
        witnesses, self._witnesses = {*self._witnesses, *latest}, latest
        is_recent = now - self._began_in_full < AUDIT_SECONDS * (len(by_name) // STREAMS_AN_AUDIT)
        findings = None
        if last and is_recent and not in_full and self._moves == session.client.moves:
            names = [name for name, lease in by_name.items() if lease.flushed >= since or name in witnesses]
            findings = await self._audit_some(names, last)
        findings = findings or await self._audit_all()
        self._ended = session.clock()
        return findings

    async def _audit_some(self, names: list[StreamName], last: TableContents) -> Findings | None:
        """Returns None if it takes a full audit to tell how things stand."""
        session, table = self._session, self._session.table
        expected = await self._expect(names)
        slots = [slot.number for each in expected for slot in each.confirmed.slots]
        stamps = await read_stamps(session.client, session.names, slots)
        # Progress is no edit, and standbys go by it. The edits come last, so that all owners fit the header.
        others = [name for name, owner in last.owners.items() if owner.writer != session.writer]
        rows = await table.rows({*names, *others})
        edits = await table.edited_since(last.header)
        if edits is None or edits.header.leases.keys() != last.header.leases.keys():
            return None
        await rows.find_endpoints()
        await edits.find_endpoints()
        contents = last.with_rows(rows).with_rows(edits)
        return None if await self._note_losses(expected, stamps, contents) else Findings(contents, None)

    async def _audit_all(self) -> Findings:
        session = self._session
        began, moves, self._began_in_full = session.clock(), session.client.moves, -math.inf
        expected = await self._expect(list(self._leases.by_name))
        stamps = await self._leases.slots.read_all_stamps()
        contents = await session.table.contents()
        await self._note_losses(expected, stamps, contents)
        await contents.find_endpoints()
        self._began_in_full, self._moves = began, moves
        return Findings(contents, stamps)

    async def _expect(self, names: list[StreamName]) -> list[_Expected]:
        expected: list[_Expected] = []
        async for some in in_slices(names):
            written = [
                (lease, lease.mirror, confirmed)
                for lease in map(self._leases.by_name.get, some)
                if lease and lease.mirror and (confirmed := lease.mirror.confirmed())
            ]
            if written:
                ledgers = await self._session.client.run([each.read_ledger for *_, each in written])
                expected += [_Expected(*each, ledger) for each, ledger in zip(written, ledgers, strict=True)]
        return expected

    @staticmethod
    async def _note_losses(expected: list[_Expected], stamps: Stamps, contents: TableContents) -> bool:
        has_lost = False
        async for some in in_slices(expected):
            for lease, mirror, confirmed, ledger in some:
                if mirror.is_behind(confirmed, stamps, ledger, contents):
                    lease.note_loss()
                    has_lost = True
        return has_lost
