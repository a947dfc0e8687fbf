"""Comparing the store with what this writer put there, so that a flush, a failover or an eviction shows."""

from collections.abc import Collection, Iterator
from typing import NamedTuple, TypeAlias

from kvindex.indexer.backends.redis import shards
from kvindex.indexer.backends.redis.calls import command
from kvindex.indexer.backends.redis.mirror import StreamMirror
from kvindex.indexer.backends.redis.schema import SlotState
from kvindex.indexer.backends.redis.session import WriterSession
from kvindex.indexer.backends.redis.stream_writer import StreamWriter
from kvindex.indexer.backends.redis.table import TableContents
from kvindex.indexer.index.local import StreamName

Stamps: TypeAlias = list[list[bytes | None]]
"""By shard, then by slot."""


class _Expectation(NamedTuple):
    """What the store had confirmed before the audit began. It may since have gone further, but not back."""

    name: StreamName
    duty: StreamWriter
    mirror: StreamMirror
    writes: list[tuple[SlotState, list[int]]]
    fence: int
    step: int
    published: tuple[bytes | None, bytes | None]


async def audit(
    session: WriterSession, duties: dict[StreamName, StreamWriter]
) -> tuple[TableContents, Stamps]:
    """Tells each duty that has something to repair. Raises StoreError."""
    expected = list(_expectations(duties))
    stamps = await _read_stamps(session)
    ledgers = await session.client.run([each.mirror.stored.audit() for each in expected]) if expected else []
    contents = await session.table.contents()
    for each, ledger in zip(expected, ledgers, strict=True):
        mirror = each.mirror
        in_use = list(mirror.slots.by_place.values())
        lost_slots = any(_is_behind(stamps, *slot) for slot in each.writes if _is_among(slot[0], in_use))
        mirror.are_slots_lost |= lost_slots
        if (
            lost_slots
            or mirror.stored.is_behind(ledger, each.fence, each.step)
            or _is_table_behind(contents, each)
        ):
            each.duty.check()
    return contents, stamps


def _expectations(duties: dict[StreamName, StreamWriter]) -> Iterator[_Expectation]:
    for name, duty in duties.items():
        if (mirror := duty.mirror) and not mirror.are_slots_lost:
            writes = [(state, list(state.writes)) for state in mirror.slots.by_place.values()]
            stored = mirror.stored
            yield _Expectation(name, duty, mirror, writes, stored.fence, stored.step, mirror.published)


async def _read_stamps(session: WriterSession) -> Stamps:
    names = session.names.shards
    sizes = await session.client.run([command("HGET", name, "slots") for name in names])
    num_slots = max(int(size or 0) for size in sizes)
    stamps: Stamps = [[] for _ in names]
    for start in range(0, num_slots, shards.AUDIT_SLOTS):
        slots = range(start, min(start + shards.AUDIT_SLOTS, num_slots))
        replies = await session.client.run([shards.read_stamps(name, slots) for name in names])
        for of_shard, reply in zip(stamps, replies, strict=True):
            of_shard += reply
    return stamps


def _is_among(state: SlotState, states: Collection[SlotState]) -> bool:
    return any(state is other for other in states)


def _is_behind(stamps: Stamps, state: SlotState, writes: list[int]) -> bool:
    for of_shard, least in zip(stamps, writes, strict=True):
        found = of_shard[state.number] if state.number < len(of_shard) else None
        if not found or not found.startswith(state.mark) or shards.writes_in(found) < least:
            return True
    return False


def _is_table_behind(contents: TableContents, each: _Expectation) -> bool:
    """A record that was sent during the audit may or may not be in the view, so it is not judged."""
    mirror, name = each.mirror, each.name
    owner = contents.owners.get(name)
    if owner is None or owner.writer != mirror.owner.writer or owner.fence < each.fence:
        return True
    return any(
        sent is not None and sent is current and stored.get(name) != sent
        for sent, current, stored in zip(
            each.published, mirror.published, (contents.metadata, contents.progress), strict=True
        )
    )
