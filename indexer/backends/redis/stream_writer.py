"""One replica's part in one stream: stand by, claim it, write it, and stand down."""

import asyncio
import logging
import time

import msgspec

from kvindex.errors import SavedStateError, StoreError
from kvindex.indexer.backends.redis import takeover
from kvindex.indexer.backends.redis.backlog import Backlog
from kvindex.indexer.backends.redis.mirror import StreamMirror, marked_stale
from kvindex.indexer.backends.redis.schema import Owner
from kvindex.indexer.backends.redis.session import BehindError, SupersededError, WriterSession
from kvindex.indexer.backends.redis.standby import Decision, Standby
from kvindex.indexer.backends.redis.table import TableContents, read_metadata
from kvindex.indexer.index.local import Message, StreamName
from kvindex.indexer.index.stream import Stream

logger = logging.getLogger("kvindex")

PAUSE_SECONDS = 0.002
"""Between two flushes of a stream, so that a burst of messages is written as one."""

_MESSAGES_A_TURN = 16


class StreamWriter:
    """Until the store has said whose the stream is, its messages are both applied here and held."""

    def __init__(self, session: WriterSession, name: StreamName, backlog: Backlog) -> None:
        self.mirror: StreamMirror | None = None
        """There while this replica owns the stream and applies its messages."""
        self.unwritten_since: float | None = None
        self.is_settled = False
        """Whether the store is known to have the stream, from this replica or another."""
        self._session = session
        self._name = name
        self._backlog = backlog
        progress = session.contents.progress_of(name) if session.contents else None
        self.holds_only = progress is not None
        self._endpoint = progress.endpoint if progress else None
        self._generation: bytes | None = None
        self._changed = asyncio.Event()
        self._must_check = self._is_catching_up = False

    @property
    def may_apply(self) -> bool:
        """Also true during a takeover, while live messages queue behind the backlog."""
        return not self.holds_only or self._is_catching_up

    def admits(self, message: Message) -> bool:
        """Whether to apply the message here."""
        self._endpoint = message.origin.endpoint
        if self.mirror is None:
            self._backlog.add(message)
        return not self.holds_only

    def note_change(self, stream: Stream) -> None:
        self._wake()
        if self.mirror:
            self.mirror.bound_journal(stream)

    def check(self) -> None:
        """The store may not be as we left it."""
        self._must_check, self.is_settled = True, False
        if self.mirror:
            self._wake()

    async def run(self) -> None:
        """Ends when this replica has no more to do with the stream."""
        last_fence = 0
        try:
            while claim := await self._wait_for_claim(last_fence):
                mirror = StreamMirror(self._session, self._name, claim[0])
                try:
                    if not await self._take_over(mirror, *claim[1:]):
                        return
                    await self._write(mirror)
                except SupersededError:
                    logger.info("pod %s rank %d is no longer written by this replica", *self._name)
                finally:
                    mirror.slots.release()
                self._stand_down()
                last_fence = mirror.owner.fence
                await self._session.next_contents()
        finally:
            self._backlog.clear()

    def _wake(self) -> None:
        self.unwritten_since = self.unwritten_since or time.monotonic()
        self._changed.set()

    def _stand_down(self) -> None:
        self.mirror, self.unwritten_since, self.holds_only = None, None, True
        self._session.index.forget(*self._name)

    async def _wait_for_claim(self, last_fence: int) -> tuple[Owner, TableContents, bool] | None:
        """The lease, the table as it was, and whether no message can have passed unheard."""
        session = self._session
        standby = Standby(session, self._name, self._backlog, last_fence)
        while True:
            contents = session.contents
            verdict = standby.judge(contents) if contents else Decision.WAIT
            if verdict is Decision.STAND_BY:
                self._stand_down()
                self.is_settled = True
            elif verdict in (Decision.LEAVE, Decision.REMOVED):
                self._stand_down()
                if verdict is Decision.REMOVED:
                    session.on_removed(self._name[0], self._endpoint)
                return None
            elif contents and verdict is Decision.CLAIM:
                try:  # Only once: after an outage the verdict no longer holds.
                    # Without a writer the card was in doubt. It must stay so until the stream is restored.
                    metadata = None if contents.lease_of(self._name) else contents.metadata.get(self._name)
                    stale = msgspec.msgpack.encode(marked_stale(read_metadata(metadata))) if metadata else b""
                    last = contents.owners.get(self._name)
                    (found,) = await session.try_once(
                        session.table.claim(self._name, last, session.writer, 0, stale)
                    )
                    if found and (owner := Owner.decode(found)).writer == session.writer:
                        return owner, contents, standby.missed_nothing
                except StoreError as error:
                    session.note_fault(error)
            await session.next_contents()

    async def _take_over(self, mirror: StreamMirror, contents: TableContents, missed_nothing: bool) -> bool:
        """Returns False if nothing is known of the stream after all."""
        session, index, name = self._session, self._session.index, self._name
        self._must_check, self.unwritten_since = False, time.monotonic()
        head, _ = await mirror.stored.take(mirror.owner.fence)
        progress, stream = contents.progress_of(name), index.find(*name)
        mirror.needs_metadata, self._generation = True, contents.header.generation
        if progress:
            mirror.metadata, mirror.progress = read_metadata(contents.metadata[name]), contents.progress[name]
        is_whole = (
            stream
            and stream.state == "live"
            and (not progress or stream.cursor.timestamp >= progress.timestamp)
        )
        if head and not is_whole:
            self._stand_down()
            self.unwritten_since = time.monotonic()
            try:
                stream = await takeover.restore(index, mirror, head)
                logger.info("%s is resumed from the store at message %d", stream, stream.last_seq)
            except SavedStateError as error:
                logger.error("the stored ledger of pod %s rank %d cannot be read: %s", *name, error)
                stream = None
        else:
            mirror.are_slots_lost = progress is not None
        if self.holds_only:
            if progress and not stream:
                stream = takeover.without_ledger(index, name, progress)
            self._is_catching_up = True
            await self._catch_up(stream, missed_nothing)
            self._is_catching_up = False
        self._backlog.clear()
        self.mirror, self.holds_only = mirror, False
        self._wake()
        if index.find(*name) is None:
            await session.remove(name)
        return index.find(*name) is not None

    async def _catch_up(self, stream: Stream | None, missed_nothing: bool) -> None:
        session, backlog = self._session, self._backlog
        if stream:
            cursor = stream.cursor.timestamp, stream.cursor.seq
            if not backlog.trim(*cursor) and (backlog.has_trimmed_past(*cursor) or not missed_nothing):
                stream.doubt_until_next_message("no replica was listening for a time")
            session.index.adopt(stream)
        while backlog.held:
            for _ in range(min(_MESSAGES_A_TURN, len(backlog.held))):
                if message := backlog.pop().read_again():
                    session.apply(message)
            await asyncio.sleep(0)

    async def _write(self, mirror: StreamMirror) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            started = time.monotonic()
            try:
                if self._must_check:
                    await self._renew_claim(mirror)
                if (stream := self._session.index.find(*self._name)) is None:
                    raise SupersededError
                await mirror.flush(stream)
            except BehindError:
                self.check()
            else:
                self.is_settled = not self._must_check
                self.unwritten_since = started if self._changed.is_set() else None
            await asyncio.sleep(PAUSE_SECONDS)

    async def _renew_claim(self, mirror: StreamMirror) -> None:
        """Claim the stream anew, unless a later writer has it. An earlier one means a table set back."""
        session = self._session
        expected: Owner | None = mirror.owner
        while True:
            self._must_check = False
            (found,) = await session.run(
                session.table.claim(self._name, expected, session.writer, mirror.owner.fence)
            )
            expected = Owner.decode(found) if found else None
            if found is None:
                await session.next_contents()
            elif expected and expected.writer == session.writer and expected.fence > mirror.owner.fence:
                break
            elif expected and expected.fence > mirror.owner.fence and not await self._knows_better(expected):
                raise SupersededError
        self._generation = session.contents.header.generation if session.contents else self._generation
        mirror.owner, mirror.needs_metadata = expected, True
        _, is_as_left = await mirror.stored.take(expected.fence)
        mirror.needs_checkpoint |= not is_as_left

    async def _knows_better(self, successor: Owner) -> bool:
        """Whether the store was emptied while we were away, so that ours is the only whole ledger."""
        await self._session.next_contents()
        contents, stream = self._session.contents, self._session.index.find(*self._name)
        if not (contents and stream and successor.writer) or stream.has_lost:
            return False
        progress = contents.progress_of(self._name)
        return contents.header.generation != self._generation and not (
            progress and progress.report.status.state == "live"
        )
