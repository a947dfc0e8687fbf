"""Rebuilding a stream from the ledger that an earlier writer left in the store."""

import msgspec

from indexer.errors import SavedStateError
from indexer.fleet import Fleet, StreamName
from indexer.redis_store.mirror import Mirror
from indexer.redis_store.schema import SHARDS, LedgerHead, Progress
from indexer.redis_store.session import BehindError
from indexer.saving import Restoration, read_head
from indexer.stream import Stream


async def restore(fleet: Fleet, mirror: Mirror, head: bytes) -> Stream:
    """Raises SavedStateError. The shards are kept as they are if they match the ledger, which is usual."""
    try:
        stored = msgspec.msgpack.decode(head, type=LedgerHead)
    except msgspec.DecodeError as error:
        raise SavedStateError(f"its head is malformed: {error}") from None
    restoration = Restoration(fleet, read_head(bytes(stored.stream)))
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


def without_ledger(fleet: Fleet, name: StreamName, progress: Progress) -> Stream:
    """A stream of which the table is all that is left: it has no blocks, and says so."""
    report = progress.report
    stream = Stream(*name, report.status.model, fleet.settings, fleet.store)
    stream.endpoint, stream.history.messages = progress.endpoint, report.messages
    stream.cursor.resume(progress.seq, progress.timestamp)
    stream.lose("the store lost the pod's ledger while it had no writer")
    return stream
