"""Writes to the shards under the slots' stamps. Those of many slots share one script a shard: `shard.lua`."""

import secrets
import struct
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from kvindex.indexer.backends.redis.batches import Batcher
from kvindex.indexer.backends.redis.client import Argument, Script
from kvindex.indexer.backends.redis.schema import SHARD_SHIFT, SHARDS, SlotState
from kvindex.indexer.backends.redis.session import WriterSession
from kvindex.indexer.index.ledger.journal import KeyChanges

SLICE_KEYS = 3072
"""The most keys in one batch for all the shards. Lua can pass only 8,000 arguments to a command."""
WRITER_BYTES = 8
MARK_BYTES = WRITER_BYTES + 4
"""A stamp starts with a mark: the writer's id, and a random part that is new for each use of a slot."""
SCRIPT = Script("shard")

_BULK_KEYS = 256
_SWAPS_A_BATCH = 128
_WRITE = struct.Struct(f"<HHH{MARK_BYTES}sQ{MARK_BYTES}sQ")
"""Its number in the batch, its slot's group and bit, the stamp that it expects, and the one that it sets."""

Swaps: TypeAlias = Mapping[int, tuple[bytes, bytes]]
"""By shard, the stamp that a slot must have, and its new one. An empty stamp is none."""


def stamp_field(slot: int) -> bytes:
    return b"token%07d" % slot


def stamp(mark: bytes, writes: int) -> bytes:
    return mark + writes.to_bytes(8, "little")


def writes_in(found: bytes) -> int:
    return int.from_bytes(found[MARK_BYTES:], "little")


class _Write(NamedTuple):
    state: SlotState
    changes: KeyChanges


class ShardWriter:
    """Changes slots' keys and stamps. Each call raises StoreError, and may then be made again."""

    def __init__(self, session: WriterSession) -> None:
        self._client, self._names = session.client, session.names.shards
        self._small = Batcher(session.spawn, self._send_writes, SLICE_KEYS)
        # Large writes have a queue of their own, so that a refill holds up no other stream.
        self._bulk = Batcher(session.spawn, self._send_writes, SLICE_KEYS, most_at_once=2)
        self._swaps = Batcher(session.spawn, self._send_swaps, _SWAPS_A_BATCH)

    async def write(self, state: SlotState, changes: KeyChanges) -> bool:
        """Write a slice of changes, and count it in `state`. Returns whether the stamps were as expected."""
        size = len(changes.keys)
        shards = await (self._bulk if size > _BULK_KEYS else self._small).add(
            _Write(state, changes), size + 1
        )
        for shard in shards or ():
            state.writes[shard] += 1
        return shards is not None

    async def swap(self, slot: int, swaps: Swaps) -> dict[int, bytes]:
        """Open, take or free a slot. Returns the identity of each shard whose stamp was as expected."""
        return await self._swaps.add((slot, swaps), 1)

    async def _send_writes(self, writes: list[_Write]) -> list[list[int] | None]:
        """Returns the shards that each write has changed, or None if one refused it."""
        keys = np.frombuffer(b"".join([each.changes.keys for each in writes]), np.uint64)
        gains = np.frombuffer(b"".join([each.changes.gains for each in writes]), np.uint8)
        numbers = np.arange(len(writes), dtype="<u2").repeat([len(each.changes.keys) for each in writes])
        # Sorting groups the keys by shard, and puts the changes of one key together, in their order.
        order = keys.argsort(kind="stable")[len(keys) - np.count_nonzero(keys) :]  # An orphan has no key.
        keys, numbers = keys[order], numbers[order]
        packed, actions = keys.tobytes(), (2 * numbers + gains[order]).tobytes()
        shards = (keys >> np.uint64(SHARD_SHIFT)).astype(np.intp)
        counts = np.bincount(shards * len(writes) + numbers, minlength=SHARDS * len(writes)).reshape(
            SHARDS, -1
        )
        bounds = pairwise([0, *counts.sum(axis=1).cumsum().tolist()])
        slots = [(s, stamp_field(s.number), s.number // 16, 1 << s.number % 16) for s, _ in writes]
        changed: list[list[int]] = [[] for _ in writes]
        calls = []
        for shard, (of_shard, (start, stop)) in enumerate(zip(counts.tolist(), bounds, strict=True)):
            fields, heads = [], []
            for number, count in enumerate(of_shard):
                if count:
                    state, field, group, bit = slots[number]
                    done = state.writes[shard]
                    fields.append(field)
                    heads.append(_WRITE.pack(number, group, bit, state.mark, done, state.mark, done + 1))
                    changed[number].append(shard)
            if fields:
                fields.append(packed[8 * start : 8 * stop])
                own = b"".join(heads), b"".join(fields), actions[2 * start : 2 * stop]
                calls.append(SCRIPT(self._names[shard], "write", *own))
        refused = {number for reply in (await self._client.run(calls) if calls else ()) for number in reply}
        return [None if number in refused else own for number, own in enumerate(changed)]

    async def _send_swaps(self, parts: list[tuple[int, Swaps]]) -> list[dict[int, bytes]]:
        arguments: dict[int, list[Argument]] = {}
        for slot, swaps in parts:
            for shard, stamps in swaps.items():
                arguments.setdefault(shard, []).extend((slot, *stamps))
        calls = [SCRIPT(self._names[i], "swap", secrets.token_hex(8), *own) for i, own in arguments.items()]
        replies = dict(zip(arguments, map(iter, await self._client.run(calls)), strict=True))
        return [{shard: found for shard in swaps if (found := next(replies[shard]))} for _, swaps in parts]
