"""One stream's ledger in the store: a checkpoint, the log since, and a head. See `ledger.lua`."""

from collections.abc import AsyncIterator, Iterator

from indexer.errors import SavedStateError
from indexer.fleet import StreamName
from indexer.redis_store.calls import LEDGER, Call, Reply, command
from indexer.redis_store.session import Session, SupersededError, checked

_PIECES_A_READ = 8
_PIECE_OVERHEAD_BYTES = 64


class StoredLedger:
    def __init__(self, session: Session, name: StreamName) -> None:
        self.size = 0
        """The bytes of the checkpoint and the log."""
        self.fence = self.step = 0
        self._session = session
        self._key = session.names.ledger(name)
        self._first = self._next = 0
        self._head: bytes | None = None

    async def take(self, fence: int) -> tuple[bytes | None, bool]:
        """Shut out earlier writers. Returns the head, and whether all is as this object last left it."""
        ((found, first, following, head),) = await self._session.run(LEDGER(self._key, "take", fence))
        if int(found) > fence:
            raise SupersededError
        state = int(first), int(following), head
        is_as_left = head is not None and state == (self._first, self._next, self._head)
        self._first, self._next, self._head = state
        self.fence, self.step = fence, 0
        return head, is_as_left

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

    async def append(self, pieces: Iterator[bytes], head: bytes, is_checkpoint: bool) -> None:
        """The pieces count only once the head is there. A checkpoint then replaces all before it."""
        number, size = self._next, 0 if is_checkpoint else self.size
        first = number if is_checkpoint else self._first
        piece = next(pieces, b"")
        for following in pieces:
            await self._step(number, piece, b"", first)
            number, size, piece = number + 1, size + len(piece) + _PIECE_OVERHEAD_BYTES, following
        oldest = await self._step(number, piece, head, first)
        self._first, self._next, self._head = first, number + bool(piece), head
        self.size = size + len(piece) + _PIECE_OVERHEAD_BYTES
        while oldest < first:
            oldest = await self._step(self._next, b"", head, first)

    def audit(self) -> Call:
        return command("HMGET", self._key, "fence", "step")

    def is_behind(self, reply: Reply, fence: int, step: int) -> bool:
        """`fence` and `step` are ours from before the audit was sent."""
        return fence == self.fence and (reply[0] is None or int(reply[0]) != fence or int(reply[1]) < step)

    async def _step(self, number: int, piece: bytes, head: bytes, first: int) -> int:
        call = LEDGER(self._key, "append", self.fence, self.step + 1, number, piece, head, first)
        oldest: int = checked(await self._session.run(call))[0]
        self.step += 1
        return oldest
