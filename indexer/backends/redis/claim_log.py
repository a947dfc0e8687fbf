"""The log in the store by which replicas share their routing claims, and the ends of those."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import NamedTuple, TypeVar

import msgspec

from kvindex.errors import StoreError
from kvindex.indexer.backends.redis.client import Argument, Command, RedisClient, Reply, Script, command, pack
from kvindex.indexer.backends.redis.schema import FORMAT, KeyNames, unknown_format
from kvindex.indexer.backends.redis.table import milliseconds
from kvindex.indexer.routing.book import ClaimBook
from kvindex.indexer.routing.claims import CLAIM_ID, Claim, ClaimedPrompt, claim_ids

_SCRIPT = Script("claims")
_PAGE = 64
_ENDS_AT_ONCE = 1024
_MOST_UNSENT = 2**17
"""As many claims as fit in the default budget."""
_ENDED = b"0" * 16
"""What a change has in place of a replica, if it ends a claim."""

_T = TypeVar("_T")


class _FirstClaim(NamedTuple):
    """A claim as release 0.1.0 stored it."""

    replica: bytes
    claim: tuple[str, int, bytes, int]
    """Its pod, rank, keys and tokens to compute."""


class ClaimLog:
    """Keeps this replica's book and the store's claims alike. Its methods raise StoreError.

    Each replica's book tells when a claim runs out, and the first to notice removes it from the store.
    """

    def __init__(self, client: RedisClient, names: KeyNames, book: ClaimBook) -> None:
        self._client = client
        self._names = names
        self._key = names.claims
        self._book = book
        self._replica = secrets.token_hex(8)
        self._generation: bytes | None = None
        self._next = 0
        self._reading = asyncio.Lock()
        self._unsent_ends: list[str] = []
        self._unsent_lapses: list[str] = []
        self.read_head = command("HMGET", self._key, "format", "generation", "next")
        """Send it with a score's lookup, and give its reply to `catch_up`."""

    async def append(self, claim: Claim, seconds: float) -> None:
        await self._write(
            "add", self._replica, claim.id, msgspec.msgpack.encode(claim), round(1000 * seconds)
        )

    async def end(self, claim_id: str) -> None:
        """End a claim. If the store is away, `tidy` tells it of the claim later."""
        self._book.end(claim_id)
        try:
            await self._write("end", claim_id)
        except BaseException:
            # Even if it is unknown here: another replica may have made it since this one last read the log.
            if len(self._unsent_ends) < _MOST_UNSENT:
                self._unsent_ends.append(claim_id)
            raise

    async def tidy(self) -> None:
        """Remove from the store the claims that have ended here."""
        self._book.expire(time.monotonic())
        self._unsent_lapses += self._book.take_lapsed()
        del self._unsent_lapses[_MOST_UNSENT:]  # The latest are those that the store has refused to add.
        for verb, unsent in ("end", self._unsent_ends), ("lapse", self._unsent_lapses):
            while some := unsent[:_ENDS_AT_ONCE]:
                await self._write(verb, *some)
                del unsent[: len(some)]

    async def catch_up(self, head: Reply) -> None:
        """Read the changes that are new, given the reply to `read_head`."""
        found, generation, stop = head
        if found is None or (generation == self._generation and int(stop) == self._next):
            return
        if found != FORMAT:
            raise unknown_format(self._client.address, found)
        position = self._generation, self._next
        async with self._reading:
            if (self._generation, self._next) == position:  # Even if the log seems to have gone back.
                await self._read_changes()
            while generation == self._generation and self._next < int(stop) and await self._read_changes():
                pass

    async def take_first_claims(self) -> None:
        """Add to the book the claims of release 0.1.0 that still last. If none does, remove their key."""
        key, now, lasts = self._names.first_claims, await self._now(), False
        if await self._client.run([command("HGET", key, "format")]) != [FORMAT]:
            return
        ids = claim_ids()
        async for field, entry in self._scan(key):
            if field.isdigit():
                seconds, (_, (pod, rank, keys, tokens)) = self._decode(key, entry, now, _FirstClaim)
                if seconds > 0:
                    claim = Claim(next(ids), "", pod, rank, (ClaimedPrompt(keys, tokens),))
                    self._book.add(claim, time.monotonic(), seconds)
                    lasts = True
        if not lasts:
            await self._client.run([command("UNLINK", key)])

    async def _write(self, verb: str, *arguments: Argument) -> None:
        call = _SCRIPT(self._key, verb, secrets.token_hex(8), *arguments)
        ((generation, first, stop),) = await self._client.run([call])
        if (generation, first) == (self._generation, self._next) and not self._reading.locked():
            self._next = stop
            # A read that ended just before this reply may have added a claim that is now ended.
            for claim_id in arguments if verb != "add" else ():
                self._book.end(str(claim_id))

    async def _read_changes(self) -> bool:
        """Read some changes, or else the whole store if they are gone. Returns whether there are more."""
        call = _SCRIPT(self._key, "read", self._replica, self._generation or "", self._next, _PAGE)
        ((now, generation, stop, *changes),) = await self._client.run([call])
        if changes:
            self._next = changes[0]
            for claim_id, entry in zip(changes[1::2], changes[2::2], strict=True):
                self._note(claim_id.decode(), entry, now)
        else:
            await self._read_all(now, is_whole=generation == self._generation and stop > self._next)
            self._generation, self._next = generation, stop
        return bool(self._next < stop)

    async def _read_all(self, now: int, *, is_whole: bool) -> None:
        """Read every claim and end. Unless the store has lost data, one that it lacks has ended too."""
        unseen, started = set(self._book.live), time.monotonic()
        async for field, entry in self._scan(self._key):
            if CLAIM_ID.fullmatch(claim_id := field.decode("latin-1")):
                self._note(claim_id, entry, now + round(1000 * (time.monotonic() - started)))
                unseen.discard(claim_id)
            elif field.isdigit() and entry.startswith(_ENDED):
                self._book.end(entry.removeprefix(_ENDED).decode())
        for claim_id in unseen if is_whole else ():
            self._book.end(claim_id)

    async def _scan(self, key: bytes) -> AsyncIterator[tuple[bytes, bytes]]:
        cursor = None
        while cursor != b"0":
            ((cursor, page),) = await self._client.run([command("HSCAN", key, cursor or 0, "COUNT", 256)])
            for pair in zip(page[::2], page[1::2], strict=True):
                yield pair

    async def _now(self) -> int:
        (clock,) = await self._client.run([Command(self._key, pack("TIME"))])
        return milliseconds(clock)

    def _note(self, claim_id: str, entry: bytes | None, now: int) -> None:
        if entry is None:
            self._book.end(claim_id)
            return
        seconds, claim = self._decode(self._key, entry, now, Claim)
        if seconds > 0:
            self._book.add(claim, time.monotonic(), seconds)
        else:
            self._unsent_lapses.append(claim_id)

    @staticmethod
    def _decode(key: bytes, entry: bytes, now: int, kind: type[_T]) -> tuple[float, _T]:
        """Return the seconds for which a stored claim still lasts, and its record."""
        end, _, encoded = entry.partition(b" ")
        try:
            return (int(end) - now) / 1000, msgspec.msgpack.decode(encoded, type=kind)
        except (ValueError, msgspec.DecodeError):
            raise StoreError(f"the store's claims are damaged. Delete {key.decode()}") from None
