"""Taking the slots that nobody uses any more out of the shards, in small slices, and freeing them."""

import asyncio
import time
from collections import defaultdict

from indexer.redis_store import shards
from indexer.redis_store.audit import Tokens
from indexer.redis_store.session import Session
from indexer.redis_store.table import View, read_card

SLICE_BLOCKS = 1000
REST_RATIO = 3
"""The pause after a slice, in lengths of that slice. So sweeping takes at most a quarter of the server."""

_MOST_SLOTS = 2048

Garbage = dict[int, dict[int, bytes]]
"""Shard → slot → its token."""


def find_garbage(session: Session, view: View, tokens: Tokens) -> Garbage:
    """The slots that no card lists, and that are ours and unused, or a dead writer's."""
    garbage: Garbage = defaultdict(dict)
    others = {bytes.fromhex(writer) for writer in view.pulse.leases if writer != session.writer}
    listed: set[int] | None = None
    for shard, of_shard in enumerate(tokens):
        for slot, found in enumerate(of_shard):
            if (
                found
                and found[: shards.MARK_BYTES] not in session.marks
                and found[: shards.WRITER_BYTES] not in others
            ):
                if listed is None:
                    listed = {slot for encoded in view.cards.values() for slot in read_card(encoded).slots}
                if slot not in listed and len(garbage[shard]) < _MOST_SLOTS:
                    garbage[shard][slot] = found
    return dict(garbage)


async def sweep(session: Session, garbage: Garbage) -> None:
    """Raises StoreError. Whatever is left undone is found again."""
    mark, link = shards.new_mark(session.writer), session.link
    taken: Garbage = {}
    for shard, found in garbage.items():
        name = session.names.shards[shard]
        ours = {slot: shards.token(mark, shards.writes_in(token)) for slot, token in found.items()}
        replies = await link.run([shards.swap_token(name, slot, found[slot], ours[slot]) for slot in ours])
        taken[shard] = {slot: ours[slot] for slot, reply in zip(ours, replies, strict=True) if reply}
    # The first shard comes last, since a slot that is free there is allotted again.
    for shard in sorted(taken, reverse=True):
        name, ours = session.names.shards[shard], taken[shard]
        written = [slot for slot, token in ours.items() if shards.writes_in(token)]
        if ours and (not written or await _scan(session, name, mark, written)):
            await link.run([shards.swap_token(name, slot, token, b"") for slot, token in ours.items()])


async def _scan(session: Session, shard: bytes, mark: bytes, slots: list[int]) -> bool:
    """Returns whether the whole shard was seen. A cursor means nothing to another server."""
    link, cursor = session.link, b"0"
    moves = link.moves
    while True:
        started = time.monotonic()
        (cursor,) = await link.run([shards.sweep(shard, cursor, SLICE_BLOCKS, mark, slots)])
        if cursor is None or link.moves != moves:
            return False
        if cursor == b"0":
            return True
        await asyncio.sleep(REST_RATIO * (time.monotonic() - started))
