"""Rebuilding a stream from the ledger that an earlier writer left in the store."""

import msgspec

from kvindex.errors import SavedStateError
from kvindex.indexer.backends.redis.mirror import StreamMirror
from kvindex.indexer.backends.redis.schema import SHARDS, LedgerHead, Progress
from kvindex.indexer.backends.redis.session import BehindError
from kvindex.indexer.index.local import LocalIndex, StreamName
from kvindex.indexer.index.saving import Restoration, read_head
from kvindex.indexer.index.stream import Stream


async def restore(index: LocalIndex, mirror: StreamMirror, head: bytes) -> Stream:
    """Raises SavedStateError. The shards are kept as they are if they match the ledger, which is usual."""
    try:
        stored = msgspec.msgpack.decode(head, type=LedgerHead)
    except msgspec.DecodeError as error:
        raise SavedStateError(f"its head is malformed: {error}") from None
    restoration = Restoration(index, read_head(bytes(stored.stream)))
    try:
        async for piece in mirror.stored.read():
            restoration.apply(piece)
        stream = restoration.finish()
        try:
            if restoration.is_cut_short or any(len(slot.writes) != SHARDS for slot in stored.slots):
                raise BehindError
            await mirror.slots.adopt(stored.slots, stored.shards)
        except BehindError:
            mirror.are_slots_lost = True
    except BaseException:
        restoration.abandon()
        raise
    mirror.follow(stream)
    mirror.needs_checkpoint |= restoration.has_token_ids
    return stream


def without_ledger(index: LocalIndex, name: StreamName, progress: Progress) -> Stream:
    """A stream of which the table is all that is left: it has no blocks, and says so."""
    report = progress.report
    stream = Stream(*name, report.status.model, index.settings, index.table)
    stream.endpoint, stream.history.messages = progress.endpoint, report.messages
    stream.cursor.resume(progress.seq, progress.timestamp)
    stream.lose("the store lost the pod's ledger while it had no writer")
    return stream
