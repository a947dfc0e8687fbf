"""The log in the store by which replicas share their routing claims."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from kvindex.errors import StoreError
from kvindex.indexer.backends.redis.client import Command, RedisClient, Reply, Script, command, pack
from kvindex.indexer.backends.redis.schema import FORMAT, KeyNames, unknown_format
from kvindex.indexer.backends.redis.table import milliseconds
from kvindex.indexer.routing.claims import LEAST_BYTES, Claim, ClaimBook

_SCRIPT = Script("claims")
_PAGE = 64


class _LoggedClaim(NamedTuple):
    """A claim in the log, with the replica that made it."""

    replica: bytes
    claim: Claim


_RECORD = msgspec.msgpack.Decoder(_LoggedClaim)


class ClaimLog:
    """Appends this replica's claims to the log, and reads the other replicas' into its book."""

    def __init__(self, client: RedisClient, names: KeyNames, book: ClaimBook) -> None:
        self._client = client
        self._key = names.claims
        self._book = book
        self._replica = secrets.token_bytes(8)
        self._generation: bytes | None = None
        self._next = 0
        self._reading = asyncio.Lock()
        self.read_head = command("HMGET", self._key, "format", "generation", "first", "next")
        """Send it with a score's lookup, and give its reply to `catch_up`."""

    async def append(self, claims: Sequence[Claim], seconds: float) -> None:
        """Share claims, or raise StoreError. If the reply is lost, other replicas may count them twice."""
        records = [msgspec.msgpack.encode(_LoggedClaim(self._replica, claim)) for claim in claims]
        limits = round(1000 * seconds), self._book.max_bytes, LEAST_BYTES
        calls = [_SCRIPT(self._key, "append", secrets.token_hex(8), record, *limits) for record in records]
        for generation, number in await self._client.run(calls):
            if (generation, number) == (self._generation, self._next) and not self._reading.locked():
                self._next += 1

    async def catch_up(self, head: Reply) -> None:
        """Read the claims that are new, given the reply to `read_head`. Raises StoreError."""
        found, generation, first, stop = head
        if found is None or (generation == self._generation and int(stop) == self._next):
            return
        if found != FORMAT:
            raise unknown_format(self._client.address, found)
        async with self._reading:
            # The head may have aged during the wait, and only a fresh one can show that the log went back.
            if generation != self._generation or int(stop) < self._next:
                ((_, generation, first, stop),) = await self._client.run([self.read_head])
                if generation != self._generation or int(stop or 0) < self._next:
                    self._generation, self._next = generation, 0
            await self._read(max(self._next, int(first or 0)), int(stop or 0))

    async def _read(self, start: int, stop: int) -> None:
        """Read claims, newest first, so that a replica that has been idle stops at those that have ended."""
        for end in range(stop, start, -_PAGE):
            fetch = command("HMGET", self._key, *range(max(start, end - _PAGE), end))
            entries, clock = await self._client.run([fetch, Command(self._key, pack("TIME"))])
            if not sum(self._note(entry, milliseconds(clock)) for entry in entries if entry):
                break
        self._next = max(self._next, stop)

    def _note(self, entry: bytes, now: int) -> bool:
        """Add another replica's claim to the book, and return whether the claim still lasts."""
        end, _, encoded = entry.partition(b" ")
        try:
            seconds, record = (int(end) - now) / 1000, _RECORD.decode(encoded)
        except (ValueError, msgspec.DecodeError):
            raise StoreError(f"the store's claims are damaged. Delete {self._key.decode()}") from None
        if seconds > 0 and record.replica != self._replica:
            self._book.add(record.claim, time.monotonic(), seconds)
        return seconds > 0
