"""Comparing the store with what this writer put there, so that a flush, a failover or an eviction shows."""

from collections.abc import Collection, Iterator
from typing import NamedTuple, TypeAlias

from indexer.fleet import StreamName
from indexer.redis_store import shards
from indexer.redis_store.calls import command
from indexer.redis_store.duty import Duty
from indexer.redis_store.mirror import Mirror
from indexer.redis_store.schema import SlotState
from indexer.redis_store.session import Session
from indexer.redis_store.table import View

Tokens: TypeAlias = list[list[bytes | None]]
"""By shard, then by slot."""


class _Expectation(NamedTuple):
    """What the store had confirmed before the audit began. It may since have gone further, but not back."""

    name: StreamName
    duty: Duty
    mirror: Mirror
    writes: list[tuple[SlotState, list[int]]]
    fence: int
    step: int
    published: tuple[bytes | None, bytes | None]


async def audit(session: Session, duties: dict[StreamName, Duty]) -> tuple[View, Tokens]:
    """Tells each duty that has something to repair. Raises StoreError."""
    expected = list(_expectations(duties))
    tokens = await _read_tokens(session)
    ledgers = await session.link.run([each.mirror.stored.audit() for each in expected]) if expected else []
    view = await session.table.view()
    for each, ledger in zip(expected, ledgers, strict=True):
        mirror = each.mirror
        in_use = list(mirror.slots.by_place.values())
        lost_slots = any(_is_behind(tokens, *slot) for slot in each.writes if _is_among(slot[0], in_use))
        mirror.are_slots_lost |= lost_slots
        if (
            lost_slots
            or mirror.stored.is_behind(ledger, each.fence, each.step)
            or _is_table_behind(view, each)
        ):
            each.duty.check()
    return view, tokens


def _expectations(duties: dict[StreamName, Duty]) -> Iterator[_Expectation]:
    for name, duty in duties.items():
        if (mirror := duty.mirror) and not mirror.are_slots_lost:
            writes = [(state, list(state.writes)) for state in mirror.slots.by_place.values()]
            stored = mirror.stored
            yield _Expectation(name, duty, mirror, writes, stored.fence, stored.step, mirror.published)


async def _read_tokens(session: Session) -> Tokens:
    names = session.names.shards
    sizes = await session.link.run([command("HGET", name, "slots") for name in names])
    num_slots = max(int(size or 0) for size in sizes)
    tokens: Tokens = [[] for _ in names]
    for start in range(0, num_slots, shards.AUDIT_SLOTS):
        slots = range(start, min(start + shards.AUDIT_SLOTS, num_slots))
        replies = await session.link.run([shards.read_tokens(name, slots) for name in names])
        for of_shard, reply in zip(tokens, replies, strict=True):
            of_shard += reply
    return tokens


def _is_among(state: SlotState, states: Collection[SlotState]) -> bool:
    return any(state is other for other in states)


def _is_behind(tokens: Tokens, state: SlotState, writes: list[int]) -> bool:
    for of_shard, least in zip(tokens, writes, strict=True):
        found = of_shard[state.number] if state.number < len(of_shard) else None
        if not found or not found.startswith(state.mark) or shards.writes_in(found) < least:
            return True
    return False


def _is_table_behind(view: View, each: _Expectation) -> bool:
    """A record that was sent during the audit may or may not be in the view, so it is not judged."""
    mirror, name = each.mirror, each.name
    owner = view.owners.get(name)
    if owner is None or owner.writer != mirror.owner.writer or owner.fence < each.fence:
        return True
    return any(
        sent is not None and sent is current and stored.get(name) != sent
        for sent, current, stored in zip(
            each.published, mirror.published, (view.cards, view.progress), strict=True
        )
    )
