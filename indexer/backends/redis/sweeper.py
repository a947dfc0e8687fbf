"""Taking the slots that nobody uses any more out of the shards, in small slices, and freeing them."""

import asyncio
import time
from collections import defaultdict

from kvindex.indexer.backends.redis import shards
from kvindex.indexer.backends.redis.audit import Stamps
from kvindex.indexer.backends.redis.session import WriterSession
from kvindex.indexer.backends.redis.table import TableContents, read_metadata

SLICE_BLOCKS = 1000
REST_RATIO = 3
"""The pause after a slice, in lengths of that slice. So sweeping takes at most a quarter of the server."""

_MOST_SLOTS = 2048

Garbage = dict[int, dict[int, bytes]]
"""Shard → slot → its token."""


def find_garbage(session: WriterSession, contents: TableContents, stamps: Stamps) -> Garbage:
    """The slots that no card lists, and that are ours and unused, or a dead writer's."""
    garbage: Garbage = defaultdict(dict)
    others = {bytes.fromhex(writer) for writer in contents.header.leases if writer != session.writer}
    listed: set[int] | None = None
    for shard, of_shard in enumerate(stamps):
        for slot, found in enumerate(of_shard):
            if (
                found
                and found[: shards.MARK_BYTES] not in session.marks
                and found[: shards.WRITER_BYTES] not in others
            ):
                if listed is None:
                    listed = {
                        slot
                        for encoded in contents.metadata.values()
                        for slot in read_metadata(encoded).slots
                    }
                if slot not in listed and len(garbage[shard]) < _MOST_SLOTS:
                    garbage[shard][slot] = found
    return dict(garbage)


async def sweep(session: WriterSession, garbage: Garbage) -> None:
    """Raises StoreError. Whatever is left undone is found again."""
    mark, client = shards.new_mark(session.writer), session.client
    taken: Garbage = {}
    for shard, found in garbage.items():
        name = session.names.shards[shard]
        ours = {slot: shards.stamp(mark, shards.writes_in(stamp)) for slot, stamp in found.items()}
        replies = await client.run([shards.swap_stamp(name, slot, found[slot], ours[slot]) for slot in ours])
        taken[shard] = {slot: ours[slot] for slot, reply in zip(ours, replies, strict=True) if reply}
    # The first shard comes last, since a slot that is free there is allotted again.
    for shard in sorted(taken, reverse=True):
        name, ours = session.names.shards[shard], taken[shard]
        written = [slot for slot, stamp in ours.items() if shards.writes_in(stamp)]
        if ours and (not written or await _scan(session, name, mark, written)):
            await client.run([shards.swap_stamp(name, slot, stamp, b"") for slot, stamp in ours.items()])


async def _scan(session: WriterSession, shard: bytes, mark: bytes, slots: list[int]) -> bool:
    """Returns whether the whole shard was seen. A cursor means nothing to another server."""
    client, cursor = session.client, b"0"
    moves = client.moves
    while True:
        started = time.monotonic()
        (cursor,) = await client.run([shards.sweep(shard, cursor, SLICE_BLOCKS, mark, slots)])
        if cursor is None or client.moves != moves:
            return False
        if cursor == b"0":
            return True
        await asyncio.sleep(REST_RATIO * (time.monotonic() - started))
