"""The stream table, which lists the writers and, for each stream, its owner, metadata and progress."""

import re
import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeVar

import msgspec

from kvindex.errors import StoreError
from kvindex.indexer.backends.redis import schema
from kvindex.indexer.backends.redis.client import Argument, Command, RedisClient, Reply, Script, command, pack
from kvindex.indexer.backends.redis.schema import (
    Deletion,
    KeyNames,
    Lease,
    Owner,
    Progress,
    StreamMetadata,
    stream_id,
)
from kvindex.indexer.backends.redis.slices import SLICE_STREAMS, in_slices
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.index.doubts import read_doubt
from kvindex.indexer.index.stream import StreamName

SETTLE_MILLISECONDS = 1000
"""How long after the table was lost every living writer has had to say so."""
DELETION_MILLISECONDS = 3_600_000
"""How long a replica may be away from the store, and still learn of a deletion."""
LEDGER = Script("ledger")

_T = TypeVar("_T")
_SCRIPT = Script("table")
_ROW_FIELD = re.compile(rb"(?P<kind>[ocp]|forgotten)(?P<rank>\d+)@(?P<pod>.*)", re.DOTALL)
_ROW_KINDS = b"o", b"c", b"p", b"forgotten"
_HEADER_FIELDS = b"format", b"generation", b"version", b"edits", b"leases", b"ready"
_LEASES = msgspec.json.Decoder(dict[str, Lease])
_DELETIONS = msgspec.json.Decoder(dict[str, Deletion])
_METADATA = msgspec.msgpack.Decoder(StreamMetadata, dec_hook=read_doubt)
_PROGRESS = msgspec.msgpack.Decoder(Progress, dec_hook=read_doubt)


class _Dialled(msgspec.Struct):
    """The one field of a `Progress` that is wanted for every stream."""

    endpoint: str | None


_DIALLED = msgspec.msgpack.Decoder(_Dialled)


class Row(NamedTuple):
    """A stream's row, as its owner writes it. Empty metadata leaves the stored one."""

    name: StreamName
    owner: Owner
    progress: bytes
    metadata: bytes


@dataclass(frozen=True)
class TableHeader:
    """The small part of the table: its version and the writers' leases."""

    generation: bytes | None = None
    """Random, and new each time the table is made. None if there is no table."""
    version: bytes | None = None
    leases: dict[str, Lease] = field(default_factory=dict)
    """Only those that have not run out."""
    is_refilling: bool = False
    now: int = 0
    edits: int = 0
    """The number of the last edit that was noted."""


@dataclass(frozen=True)
class TableContents:
    """The table at one moment, or some of its rows. Its records are decoded only when they are wanted."""

    header: TableHeader = field(default_factory=TableHeader)
    deletions: dict[str, Deletion] = field(default_factory=dict)
    owners: dict[StreamName, Owner] = field(default_factory=dict)
    metadata: dict[StreamName, bytes] = field(default_factory=dict)
    progress: dict[StreamName, bytes] = field(default_factory=dict)
    forgotten: dict[StreamName, Owner] = field(default_factory=dict)
    """The removals that nobody asked for. An engine that was added by hand is still dialled after one."""
    endpoints: dict[StreamName, str] = field(default_factory=dict)
    """The engine's endpoint for each stream whose writer dials it, once `find_endpoints` has run."""
    names: set[StreamName] = field(default_factory=set)
    """The streams whose rows were read. If only some were, one that is in no other field is gone."""
    _decoded: dict[StreamName, Progress] = field(default_factory=dict)

    def lease_of(self, name: StreamName) -> Lease | None:
        owner = self.owners.get(name)
        return self.header.leases.get(owner.writer) if owner else None

    def progress_of(self, name: StreamName) -> Progress | None:
        if name in self.progress and name not in self._decoded:
            self._decoded[name] = _decode(_PROGRESS, self.progress[name])
        return self._decoded.get(name)

    async def find_endpoints(self) -> None:
        async for some in in_slices(self.progress.items(), 4 * SLICE_STREAMS):
            self.endpoints.update(
                {name: endpoint for name, raw in some if (endpoint := _decode(_DIALLED, raw).endpoint)}
            )

    def with_rows(self, later: "TableContents") -> "TableContents":
        """Return these contents with the header and the rows of a later reading."""
        return TableContents(
            later.header,
            later.deletions,
            _merged(self.owners, later.owners, later.names),
            _merged(self.metadata, later.metadata, later.names),
            _merged(self.progress, later.progress, later.names),
            _merged(self.forgotten, later.forgotten, later.names),
            _merged(self.endpoints, later.endpoints, later.names),
        )

    def take_fields(self, fields: Iterable[tuple[bytes, bytes | None]]) -> None:
        """Add those of the table's fields that belong to rows."""
        try:
            for name, value in fields:
                if not (row := _ROW_FIELD.fullmatch(name)):
                    continue
                kind, stream = row["kind"], (row["pod"].decode(), int(row["rank"]))
                self.names.add(stream)
                if value is None:
                    continue
                if kind in (b"c", b"p"):
                    (self.metadata if kind == b"c" else self.progress)[stream] = value
                else:
                    (self.owners if kind == b"o" else self.forgotten)[stream] = Owner.decode(value)
        except ValueError as error:
            raise _damaged(error) from None

    @cached_property
    def shared_tiers(self) -> dict[StreamName, str]:
        """The model of each stream that is a shared tier's."""
        rows = ((name, raw) for name, raw in self.metadata.items() if shared_tier_of(name[0]))
        return {name: model for name, raw in rows if (model := read_metadata(raw).model)}

    @cached_property
    def loads(self) -> Counter[str]:
        """How many streams each writer owns."""
        return Counter(owner.writer for owner in self.owners.values())


def _merged(
    earlier: dict[StreamName, _T], later: dict[StreamName, _T], read: set[StreamName]
) -> dict[StreamName, _T]:
    merged = earlier | later
    for name in read.difference(later):
        merged.pop(name, None)
    return merged


def milliseconds(clock: Reply) -> int:
    """Read the reply of TIME."""
    return 1000 * int(clock[0]) + int(clock[1]) // 1000


@lru_cache(maxsize=4)
def read_leases(encoded: bytes | None) -> Mapping[str, Lease]:
    return _decode(_LEASES, encoded or b"{}")


def read_metadata(encoded: bytes) -> StreamMetadata:
    return _decode(_METADATA, encoded)


class StreamTable:
    """Reads the stream table, and makes the commands that change it. `table.lua` runs those."""

    def __init__(self, client: RedisClient, names: KeyNames) -> None:
        self._client = client
        self._names = names
        self._key = names.table
        self._clock = Command(self._key, pack("TIME"))
        self.read_state = command("HMGET", self._key, "version", "leases"), self._clock
        """Send these with a score's lookup. `read_leases` and `milliseconds` read the replies."""

    async def header(self) -> TableHeader:
        fields = _HEADER_FIELDS
        values, size, clock = await self._client.run(
            [command("HMGET", self._key, *fields), command("HLEN", self._key), self._clock]
        )
        if size and values[0] is None:  # Either it was made between the two calls, or it is not ours.
            return (await self.contents()).header
        return self._header({f: v for f, v in zip(fields, values, strict=True) if v is not None}, clock)

    async def contents(self) -> TableContents:
        """Read the whole table at one moment, and then take it apart in slices."""
        flat, clock = await self._client.run([command("HGETALL", self._key), self._clock])
        return await self._take_apart(flat[::2], flat[1::2], clock)

    async def edited_since(self, known: TableHeader) -> TableContents | None:
        """Read the header, and the rows with a new owner or metadata. None if the table cannot tell."""
        if not (known.edits and known.version):
            return None
        (reply,) = await self._client.run([self._call("since", known.edits, known.version)])
        return await self._take_apart(*reply) if reply else None

    async def rows(self, names: Iterable[StreamName]) -> TableContents:
        """Read some rows, each at its own moment, and no header."""
        contents = TableContents()
        async for some in in_slices(names):
            fields = [kind + own for own in map(stream_id, some) for kind in _ROW_KINDS]
            (values,) = await self._client.run([command("HMGET", self._key, *fields)])
            contents.take_fields(zip(fields, values, strict=True))
        return contents

    async def deletions(self) -> dict[str, Deletion]:
        (encoded,) = await self._client.run([command("HGET", self._key, "deletions")])
        return _decode(_DELETIONS, encoded or b"{}")

    def renew(self, writer: str, lease: Lease, seconds: float, generation: bytes | None) -> Command:
        """Renew a lease, or end it with 0 seconds.

        The reply is the table's generation and version, the time, and whether the last renewal was missing.
        """
        encoded, span = msgspec.json.encode(lease), int(1000 * seconds)
        return self._call("renew", writer, encoded, span, generation or "", SETTLE_MILLISECONDS)

    def acquire(
        self, name: StreamName, expected: Owner | None, writer: str, above: int = 0, metadata: bytes = b""
    ) -> Command:
        """Give a stream to a writer with a higher fence, if its owner is as expected. Replies the owner."""
        fence, owner = (expected.fence, expected.encode()) if expected else (0, b"")
        return self._call("acquire", stream_id(name), owner, writer, max(above, fence) + 1, metadata)

    async def publish(self, rows: Sequence[Row]) -> list[bool]:
        """Write those rows that are still their owners', and say of each whether it was."""
        arguments: list[Argument] = []
        for name, owner, progress, metadata in rows:
            arguments += stream_id(name), owner.encode(), progress, metadata
        (reply,) = await self._client.run([self._call("publish", *arguments)])
        return [each == ord("1") for each in reply or bytes(len(rows))]

    def erase(self, name: StreamName, owner: Owner) -> list[Command]:
        """Erase the note of a stream's removal, and its ledger if that is still there."""
        ledger = LEDGER(self._names.ledger(name), "erase", owner.fence)
        return [ledger, self._call("erase", stream_id(name), owner.encode())]

    async def remove(self, name: StreamName, *, forgets: bool = True) -> None:
        """End a stream's scores at once, and have its writer stand down. Raises StoreError.

        `forgets` is false if its pod is known to be gone, so that one added by hand is no longer dialled.
        """
        owner = None
        while owner is None or owner.writer:
            fence, expected = (owner.fence, owner.encode()) if owner else (0, b"")
            call = self._call("acquire", stream_id(name), expected, "", fence + 1, "", int(forgets))
            (found,) = await self._client.run([call])
            if found is None:
                return
            owner = Owner.decode(found) if found else None
        await self.erase_ledgers([(name, owner.fence)])

    async def delete(
        self, endpoints: Mapping[str, Collection[str]], names: Sequence[StreamName]
    ) -> list[tuple[StreamName, int]]:
        """Delete pods, given with their endpoints, and their streams, all or none. Returns the new fences."""
        notes = msgspec.json.encode({pod: "\n".join(sorted(own)) for pod, own in endpoints.items()})
        streams = msgspec.json.encode([stream_id(name).decode() for name in names])
        (fences,) = await self._client.run([self._call("delete", DELETION_MILLISECONDS, notes, streams)])
        return list(zip(names, map(int, fences or ()), strict=False))

    async def erase_ledgers(self, fences: Iterable[tuple[StreamName, int]]) -> None:
        """Erase the ledgers of removed streams, but none that was taken with a higher fence."""
        if calls := [LEDGER(self._names.ledger(name), "erase", fence) for name, fence in fences]:
            await self._client.run(calls)

    def _call(self, verb: str, *arguments: Argument) -> Command:
        return _SCRIPT(self._key, verb, secrets.token_hex(8), *arguments)

    async def _take_apart(self, names: list[bytes], values: list[Reply], clock: Reply) -> TableContents:
        fields = dict(zip(names, values, strict=True))
        present = {name: fields[name] for name in _HEADER_FIELDS if fields.get(name) is not None}
        contents = TableContents(
            self._header(present or fields, clock), _decode(_DELETIONS, fields.get(b"deletions") or b"{}")
        )
        async for some in in_slices(fields.items(), len(_ROW_KINDS) * SLICE_STREAMS):
            contents.take_fields(some)
        return contents

    def _header(self, fields: dict[bytes, bytes], clock: Reply) -> TableHeader:
        now = milliseconds(clock)
        if not fields:
            return TableHeader(now=now)
        if (found := fields.get(b"format")) != schema.FORMAT:
            raise schema.unknown_format(self._client.address, found)
        try:
            leases = {w: lease for w, lease in _LEASES.decode(fields[b"leases"]).items() if lease.until > now}
            is_refilling = now < int(fields[b"ready"]) or any(lease.is_refilling for lease in leases.values())
            edits = int(fields.get(b"edits", 0))
            return TableHeader(fields[b"generation"], fields[b"version"], leases, is_refilling, now, edits)
        except (KeyError, ValueError, msgspec.DecodeError) as error:
            raise _damaged(error) from None


def _decode(decoder: msgspec.msgpack.Decoder[_T] | msgspec.json.Decoder[_T], encoded: bytes) -> _T:
    try:
        return decoder.decode(encoded)
    except (ValueError, msgspec.DecodeError) as error:
        raise _damaged(error) from None


def _damaged(error: Exception) -> StoreError:
    return StoreError(
        f"the store's stream table is damaged: {error!r:.200}. Delete it, and writers refill it"
    )
