"""One stream's ledger in the store: a checkpoint, the log since, and a head. See `ledger.lua`."""

from collections.abc import AsyncIterator, Iterable, Iterator

import msgspec

from kvindex.errors import SavedStateError, SupersededError
from kvindex.indexer.backends.redis.client import Reply, command
from kvindex.indexer.backends.redis.schema import FORMAT, SHARDS, LedgerHead, SlotState
from kvindex.indexer.backends.redis.session import WriterSession, checked
from kvindex.indexer.backends.redis.table import LEDGER
from kvindex.indexer.buffers import Keys
from kvindex.indexer.index.ledger.records import (
    Added,
    Named,
    Piece,
    Place,
    Record,
    Waits,
    read_piece,
    unpack_keys,
)
from kvindex.indexer.index.stream import StreamName

_NO_PIECE = Piece(b"", [])
_PIECES_A_READ = 8
_PIECE_OVERHEAD_BYTES = 64


def read_ledger_head(head: bytes) -> LedgerHead:
    try:
        return msgspec.msgpack.decode(head, type=LedgerHead)
    except (msgspec.DecodeError, ValueError) as error:
        raise SavedStateError(f"its head is malformed: {error}") from None


async def read_keys(session: WriterSession, name: StreamName) -> list[tuple[SlotState, list[Keys]]]:
    """Read a stored ledger's slots, each with all the keys that its records have given it.

    It takes no fence, so it finds none if the ledger changes meanwhile. Raises StoreError or SavedStateError.
    """
    key = session.names.ledger(name)
    read_state = command("HMGET", key, "format", "fence", "first", "next", "head")
    (state,) = await session.try_once(read_state)
    if state[0] != FORMAT or None in state:
        return []
    keys: dict[Place, list[Keys]] = {}
    try:
        numbers = range(int(state[2]), int(state[3]))
        for start in range(0, len(numbers), _PIECES_A_READ):
            (pieces,) = await session.try_once(
                command("HMGET", key, *numbers[start : start + _PIECES_A_READ])
            )
            for record in (record for piece in pieces for record in read_piece(piece or b"")):
                if isinstance(record, Added | Named):
                    keys.setdefault(record.place, []).append(unpack_keys(record.keys))
    except (msgspec.DecodeError, ValueError) as error:
        raise SavedStateError(f"a piece of it is missing or malformed: {error}") from None
    slots = read_ledger_head(state[4]).slots if [state] == await session.try_once(read_state) else []
    return [(slot, keys.get(slot.place, [])) for slot in slots if len(slot.writes) == SHARDS]


class StoredLedger:
    """Reads and appends to one stream's ledger in the store, under a fence."""

    def __init__(self, session: WriterSession, name: StreamName) -> None:
        self.size = 0
        """The bytes of the checkpoint and the log."""
        self.fence = self.step = 0
        self._session = session
        self._key = session.names.ledger(name)
        self.audit = command("HMGET", self._key, "fence", "step")
        self._first = self._next = 0
        self._head: bytes | None = None
        self._has_erased = False
        """Whether a piece was replaced since the checkpoint, which the head does not show."""
        self._with_token_ids: dict[int, tuple[int, list[Record | None], int]] = {}
        """By a waiting store's identity: the number of its piece, that piece's records, and its position."""

    async def take(self, fence: int) -> tuple[bytes | None, bool]:
        """Shut out earlier writers. Returns the head, and whether all is as this object last left it."""
        ((found, first, following, head),) = await self._session.run(LEDGER(self._key, "take", fence))
        if int(found) > fence:
            raise SupersededError
        state = int(first), int(following), head
        is_as_left = head is not None and state == (self._first, self._next, self._head)
        self._first, self._next, self._head = state
        self.fence, self.step = fence, 0
        return head, is_as_left and not self._has_erased

    async def read(self) -> AsyncIterator[bytes]:
        self.size = 0
        for start in range(self._first, self._next, _PIECES_A_READ):
            numbers = range(start, min(start + _PIECES_A_READ, self._next))
            (pieces,) = await self._session.run(command("HMGET", self._key, *numbers))
            for piece in pieces:
                if piece is None:
                    raise SavedStateError("a piece of it is missing")
                self.size += len(piece) + _PIECE_OVERHEAD_BYTES
                yield piece

    async def append(self, pieces: Iterator[Piece], head: bytes, is_checkpoint: bool) -> None:
        """Add pieces, which count only once the head is there. A checkpoint then replaces all before it."""
        number, size = self._next, 0 if is_checkpoint else self.size
        first = number if is_checkpoint else self._first
        if is_checkpoint:
            self._with_token_ids, self._has_erased = {}, False
        piece = next(pieces, _NO_PIECE)
        for following in pieces:
            await self._add(number, piece, b"", first)
            number, size, piece = number + 1, size + len(piece.data) + _PIECE_OVERHEAD_BYTES, following
        oldest = await self._add(number, piece, head, first)
        self._first, self._next, self._head = first, number + bool(piece.data), head
        self.size = size + len(piece.data) + _PIECE_OVERHEAD_BYTES
        while oldest < first:
            oldest = await self._step(self._next, b"", head, first)

    async def erase_token_ids(self, shortened: Iterable[tuple[Waits, Waits | None]]) -> None:
        """Write the pieces that hold these waiting stores again, each with what is left of its store."""
        changed: dict[int, list[Record | None]] = {}
        for store, rest in shortened:
            number, records, position = place = self._with_token_ids.pop(id(store))
            records[position], changed[number] = rest, records
            if rest:
                self._with_token_ids[id(rest)] = place
        self._has_erased |= bool(changed)
        for number, records in changed.items():
            await self._step(number, msgspec.msgpack.encode(list(filter(None, records))), b"", self._first)

    def is_behind(self, reply: Reply, fence: int, step: int) -> bool:
        """Whether the reply to `audit` shows less than the fence and step that we had when it was sent."""
        return fence == self.fence and (reply[0] is None or int(reply[0]) != fence or int(reply[1]) < step)

    async def _add(self, number: int, piece: Piece, head: bytes, first: int) -> int:
        records: list[Record | None] = [*piece.records]
        for position, record in enumerate(records):
            if isinstance(record, Waits):
                self._with_token_ids[id(record)] = number, records, position
        return await self._step(number, piece.data, head, first)

    async def _step(self, number: int, piece: bytes, head: bytes, first: int) -> int:
        call = LEDGER(self._key, "append", self.fence, self.step + 1, number, piece, head, first)
        oldest: int = checked(await self._session.run(call))[0]
        self.step += 1
        return oldest
