"""Calls on the shards, which map block keys to holder sets. `shard.lua` describes a shard."""

import secrets
import struct
from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, groupby, pairwise
from typing import TypeAlias

import numpy as np

from kvindex.indexer.backends.redis.calls import Command, Reply, Script, command
from kvindex.indexer.backends.redis.client import RedisClient
from kvindex.indexer.backends.redis.schema import SHARD_SHIFT, SHARDS, KeyNames, SlotState, shards_digest
from kvindex.indexer.buffers import Keys, no_keys
from kvindex.indexer.index.ledger.journal import KeyChanges
from kvindex.indexer.scoring.lookup import Runs

SLICE_KEYS = 2048
"""The most keys in one write to all the shards, which then holds the server for about 3 ms."""
AUDIT_SLOTS = 512
MAX_SLOTS = 2**20
WRITER_BYTES = 8
MARK_BYTES = WRITER_BYTES + 4
"""A stamp starts with a mark: the writer's id, and a random part that is new for each use of a slot."""

Stamps: TypeAlias = list[list[bytes | None]]
"""By shard, and then by slot."""

_SCRIPT = Script("shard")
_FIELD = np.dtype([("size", "S4"), ("key", "<u8"), ("end", "S2")])


def new_mark(writer: str) -> bytes:
    return bytes.fromhex(writer) + secrets.token_bytes(4)


def stamp(mark: bytes, writes: int) -> bytes:
    return mark + writes.to_bytes(8, "little")


def writes_in(found: bytes) -> int:
    return int.from_bytes(found[MARK_BYTES:], "little")


def allot(shard: bytes, first: int, new: bytes) -> Command:
    return _SCRIPT(shard, "allot", first, new, secrets.token_hex(8))


def swap_stamp(shard: bytes, slot: int, expected: bytes, new: bytes) -> Command:
    """An empty stamp is none, so this also opens a slot and frees it."""
    return _SCRIPT(shard, "write", slot, expected, new, "" if expected else secrets.token_hex(8), "")


def write(shard: bytes, slot: int, mark: bytes, writes: int, gained: Keys, lost: Keys) -> Command:
    before, after = stamp(mark, writes), stamp(mark, writes + 1)
    return _SCRIPT(shard, "write", slot, before, after, gained.tobytes(), lost.tobytes())


def sweep(shard: bytes, cursor: bytes, count: int, mark: bytes, slots: Sequence[int]) -> Command:
    return _SCRIPT(shard, "sweep", cursor, count, mark, *slots)


async def read_all_stamps(client: RedisClient, names: KeyNames) -> Stamps:
    sizes = await client.run([command("HGET", name, "slots") for name in names.shards])
    num_slots = max(int(size or 0) for size in sizes)
    stamps: Stamps = [[] for _ in names.shards]
    for start in range(0, num_slots, AUDIT_SLOTS):
        fields = [b"token%07d" % slot for slot in range(start, min(start + AUDIT_SLOTS, num_slots))]
        replies = await client.run([command("HMGET", name, *fields) for name in names.shards])
        for of_shard, reply in zip(stamps, replies, strict=True):
            of_shard += reply
    return stamps


def is_behind(stamps: Stamps, slot: SlotState, writes: list[int]) -> bool:
    """Whether some shard has lost a slot, or some of so many writes to it."""
    for of_shard, least in zip(stamps, writes, strict=True):
        found = of_shard[slot.number] if slot.number < len(of_shard) else None
        if not found or not found.startswith(slot.mark) or writes_in(found) < least:
            return True
    return False


def in_slices(changes: KeyChanges) -> Iterator[dict[int, tuple[Keys, Keys]]]:
    """The keys gained and lost, by shard, a slice at a time. Within one, a key's last change wins."""
    net: dict[int, bool] = {}
    for is_gain, keys in changes:
        start = 0
        while start < len(keys):
            stop = start + SLICE_KEYS - len(net)
            net.update(dict.fromkeys(keys[start:stop], is_gain))
            start = stop
            if len(net) == SLICE_KEYS:
                yield _by_shard(net)
                net = {}
    if net:
        yield _by_shard(net)


def _by_shard(net: dict[int, bool]) -> dict[int, tuple[Keys, Keys]]:
    net.pop(0, None)  # An orphan has no key.
    sorts: list[tuple[list[int], list[int]]] = [([], []) for _ in range(SHARDS)]
    for key, is_gain in net.items():
        sorts[key >> SHARD_SHIFT][is_gain].append(key)
    return {
        i: (array("Q", gained), array("Q", lost)) for i, (lost, gained) in enumerate(sorts) if gained or lost
    }


class Lookup:
    """One HMGET for each shard. It also reads the shard's identity, so that a lost shard is never a miss."""

    def __init__(self, names: KeyNames, asked: Sequence[Keys]) -> None:
        self._lengths = [len(keys) for keys in asked]
        keys = np.frombuffer(sum(asked, no_keys()), np.uint64)
        shards = (keys >> np.uint64(SHARD_SHIFT)).astype(np.uint8)
        self._order = shards.argsort(kind="stable")
        fields = np.empty(len(keys), _FIELD)
        fields["size"], fields["key"], fields["end"] = b"$8\r\n", keys[self._order], b"\r\n"
        packed = fields.tobytes()
        edges = pairwise([0, *np.bincount(shards, minlength=SHARDS).cumsum().tolist()])
        self.calls = [
            Command(
                name,
                b"*%d\r\n$5\r\nHMGET\r\n$%d\r\n%s\r\n%s$2\r\nid\r\n"
                % (
                    3 + stop - start,
                    len(name),
                    name,
                    packed[start * _FIELD.itemsize : stop * _FIELD.itemsize],
                ),
            )
            for name, (start, stop) in zip(names.shards, edges, strict=True)
        ]

    def read(self, replies: Sequence[Reply]) -> tuple[int, list[Runs]]:
        """The shards' digest, and the runs of each array of keys. Uses up the replies."""
        digest = shards_digest([reply.pop() for reply in replies])
        values = np.empty(len(self._order), object)
        values[self._order] = np.fromiter(chain.from_iterable(replies), object, len(values))
        answers, start = [], 0
        for length in self._lengths:
            pieces = groupby(values[start : start + length].tolist())
            answers.append([(len(list(piece)), _holders(value)) for value, piece in pieces])
            start += length
        return digest, answers


@lru_cache(maxsize=4096)
def _holders(value: bytes | None) -> int:
    return sum(bits << 16 * group for group, bits in struct.iter_unpack("<HH", value or b""))
