"""The names of the store's keys, and the records in its stream table. This is a stored format."""

import re
from collections.abc import Iterable
from itertools import count
from typing import NamedTuple

import msgspec
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from kvindex.errors import SettingError, StoreRefusedError
from kvindex.indexer.index.doubts import Doubt
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.ledger.records import Place
from kvindex.indexer.index.status import State, StreamReport
from kvindex.indexer.index.stream import StreamName

FORMAT = b"1"
"""Each key holds this in its field `format`. `format.lua` checks it too."""
SHARDS = 16
SHARD_SHIFT = 60
"""A block key's top four bits are its shard."""


def _tag(shard: int) -> int:
    """Find the first number whose hash slot is in the shard's sixteenth, so that shards spread evenly."""
    return next(n for n in count() if key_slot(b"%d" % n) * SHARDS // REDIS_CLUSTER_HASH_SLOTS == shard)


class KeyNames:
    """The names of an index's keys under its prefix."""

    def __init__(self, prefix: str) -> None:
        if not re.fullmatch(r"[\w.:/-]{1,128}", prefix, re.ASCII):
            raise SettingError("--store-prefix must be 1 to 128 letters, digits and characters of _.:/-")
        self._prefix = prefix.encode()
        self.table = b"%s:{table}" % self._prefix
        self.claims = b"%s:{table}:claims:2" % self._prefix
        self.first_claims = b"%s:{table}:claims" % self._prefix
        """The claims of release 0.1.0, which could not be ended."""
        self.replicas = b"%s:{table}:replicas" % self._prefix
        self.shards = [b"%s:{%d}:shard" % (self._prefix, _tag(shard)) for shard in range(SHARDS)]

    def ledger(self, name: StreamName) -> bytes:
        return b"%s:{%s}:ledger" % (self._prefix, xxh3_128_hexdigest(stream_id(name)).encode())

    def unplaced(self, name: StreamName) -> bytes:
        return b"%s:{%s}:unplaced" % (self._prefix, xxh3_128_hexdigest(stream_id(name)).encode())


def stream_id(name: StreamName) -> bytes:
    return b"%d@%s" % (name[1], name[0].encode())


def shards_digest(identities: Iterable[bytes | None]) -> int:
    """Hash the shards' identities. Each is made at random with its shard, so a loss changes the hash."""
    return xxh3_64_intdigest(b",".join([identity or b"" for identity in identities]))


def unknown_format(store: object, found: bytes | None) -> StoreRefusedError:
    name = (found or b"none").decode(errors="replace")
    what = f"data of format {name!r:.20}" if name != "none" else "data that is not kvindex's"
    return StoreRefusedError(
        f"the store at {store} holds {what} under this --store-prefix, and this kvindex reads format "
        f"{FORMAT.decode()}. Nothing was changed"
    )


class Owner(NamedTuple):
    """The writer that may write a stream, and its fence, which rises each time the stream is acquired."""

    fence: int
    writer: str
    """Empty if the stream was removed."""

    def encode(self) -> bytes:
        return b"%d %s" % (self.fence, self.writer.encode())

    @classmethod
    def decode(cls, text: bytes) -> "Owner":
        fence, _, writer = text.partition(b" ")
        return cls(int(fence), writer.decode())


class Lease(msgspec.Struct, frozen=True):
    """A writer's sign of life, which covers all its streams."""

    name: str = ""
    bad_topics: int = 0
    refused_streams: int = 0
    is_busy: bool = False
    """Some changes have waited to be written."""
    is_refilling: bool = False
    """The table was lost, and not all of this writer's streams are back in it."""
    is_lagging: bool = False
    """They have waited for seconds. Only a scorer that does not know of `level` goes by this."""
    until: int = 0
    """Milliseconds, by the clock of the table's server."""
    level: int | None = None
    """The time up to which the store has all that had reached the writer. An older release gives none."""
    levels: dict[str, int] = {}
    """The earlier levels of a few of its streams, by their ids."""
    renewed: int = 0
    """The time of its last renewal. A writer sends the last that it knows of, or 0 after an audit."""

    def level_of(self, name: StreamName) -> int | None:
        return self.levels.get(stream_id(name).decode(), self.level)


class Deletion(msgspec.Struct, frozen=True):
    """The note that someone deleted a pod, on which every replica stops following it."""

    at: int
    """Milliseconds, by the clock of the table's server."""
    endpoints: str
    """Where its engines were dialled, one a line. A standby may not have heard the pod's name yet."""


class StreamMetadata(msgspec.Struct, frozen=True):
    """The part of a stream's row in the table that a score needs. It seldom changes."""

    model: str | None
    """None until a readable message or its source has named it."""
    state: State
    doubts: tuple[Doubt, ...]
    drift: Doubt | None
    adapters: tuple[str, ...]
    layout: Layout | None
    slots: tuple[int, ...]
    shards: int | None
    """The digest of the shards in which the slots were opened."""
    restarts: int = 0
    capacity_tokens: int = 0
    group: str | None = None


class Progress(msgspec.Struct, frozen=True):
    """The part of a stream's row in the table that changes with every message."""

    report: StreamReport
    seq: int
    timestamp: float
    endpoint: str | None
    is_heard: bool = True
    """Whether the writer is connected to the engine."""


class SlotState(msgspec.Struct, array_like=True):
    """A holder's slot, and the stamp that each shard must have for it."""

    place: Place
    number: int
    mark: bytes
    writes: list[int]


class LedgerHead(msgspec.Struct, array_like=True):
    """The head of a stored ledger: the stream's own head, its slots, and the shards' digest."""

    stream: msgspec.Raw
    slots: list[SlotState]
    shards: int | None
