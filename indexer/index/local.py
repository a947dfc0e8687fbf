"""All the streams, and the way in for every message, live or recorded."""

import logging
from collections.abc import Callable
from typing import TypeAlias

import msgspec

from kvindex.indexer.events.cursor import Arrival
from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.events.types import Batch, Event, Rejection, RejectReason
from kvindex.indexer.index.healing import Healer
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.pods import PodTable
from kvindex.indexer.index.status import PodStatus
from kvindex.indexer.index.stream import Contact, Stream
from kvindex.indexer.index.table import BlockTable
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.settings import IndexSettings

logger = logging.getLogger("kvindex")

_BAD_TOPIC = Rejection(RejectReason.TOPIC, "a message whose topic is not kv@POD@MODEL")


StreamName: TypeAlias = tuple[str, int]
"""A pod and a data-parallel rank."""


class Message(msgspec.Struct, gc=False):
    """A message that has been read far enough to know its stream."""

    origin: Origin
    seq: int
    batch: Batch
    payload: bytes


class LocalIndex(IndexView):
    """Not thread-safe: one thread or event loop owns it."""

    def __init__(self, settings: IndexSettings) -> None:
        super().__init__(settings)
        self.table = BlockTable(settings.max_blocks)
        self.intake: Callable[[Message], None] = self.apply
        """Where `receive` sends a message. What holds messages back puts itself in front of this."""
        self.on_change: Callable[[Stream], None] | None = None
        self.on_stream: Callable[[Stream], None] = lambda stream: None
        """Told of each stream that is made or adopted."""
        self.on_remove: Callable[[StreamName], None] = lambda name: None
        self.is_ours: Callable[[StreamName], bool] = lambda name: True
        """False for a stream that another replica writes."""
        self.is_listed: Callable[[str], bool] = lambda endpoint: False
        """Whether a shared store has a stream from that endpoint."""
        self._healers: dict[str, Healer] = {}
        self._by_pod: dict[str, dict[int, Stream]] = {}
        self._num_streams = 0

    def receive(self, origin: Origin | None, seq: int, payload: bytes) -> Message | None:
        """Take in one message, and return it if it is readable. A fault is counted, never raised."""
        if origin is None:
            self._count_stray(_BAD_TOPIC)
            return None
        batch = decode_batch(payload, origin.rank)
        if isinstance(batch, Rejection):
            self.reject(origin, batch, seq)
            return None
        message = Message(origin, seq, batch, payload)
        self.intake(message)
        return message

    def apply(self, message: Message) -> None:
        origin, rank = message.origin, message.batch.rank
        stream = self.find(origin.pod, rank) or self.open_stream(origin, rank)
        if stream is None:
            return
        stream.endpoint, stream.peer = origin.endpoint, origin.peer
        listed_as, old_layout = _listed_as(stream), stream.ledger.layout
        try:
            model = self.settings.canonical(origin.model)
            events = stream.receive(model, message.seq, message.batch, message.payload)
        finally:
            self._relist(stream, listed_as, old_layout)
        self._follow_up(stream, events)

    def apply_more(self, stream: Stream, events: list[Event], num_messages: int) -> None:
        """The events of messages that a simple stream's cursor has been taken past, one after another."""
        old_layout = stream.ledger.layout
        try:
            stream.apply(events, num_messages)
        finally:
            self._relist(stream, stream.model, old_layout)
        self._follow_up(stream, events)

    def _follow_up(self, stream: Stream, events: list[Event]) -> None:
        for healed in self._healers[stream.model].after(stream, events) if events else ():
            self._relist(healed, healed.model, None)
        self.table.sweep()

    def arrival(self, stream: Stream, message: Message) -> Arrival:
        """Changes nothing."""
        model = self.settings.canonical(message.origin.model)
        return stream.arrival(model, message.seq, message.batch.timestamp, message.payload)

    def restart(self, stream: Stream, model: str) -> None:
        listed_as, old_layout = _listed_as(stream), stream.ledger.layout
        stream.restart(self.settings.canonical(model))
        self._relist(stream, listed_as, old_layout)

    def reject(self, origin: Origin | None, rejection: Rejection, seq: int | None = None) -> None:
        """Count a message that could not be read. Its rank is inside it, so its number must tell."""
        if origin is None:
            self._count_stray(rejection)
            return
        ranks = list(self._by_pod.get(origin.pod, {}).values())
        expecting = [stream for stream in ranks if stream.last_seq + 1 == seq]
        if len(expecting) > 1:
            expecting[0].count(rejection)
            for suspect in expecting:
                suspect.doubt_until_next_message("one of the pod's ranks sent an unreadable message")
                self.changed(suspect)
        elif stream := (expecting or ranks)[0] if ranks else self.open_stream(origin, origin.rank):
            stream.reject(rejection, seq)
            self.changed(stream)

    def set_contact(self, pod: str, rank: int, contact: Contact) -> None:
        if (stream := self.find(pod, rank)) and stream.contact != contact:
            stream.set_contact(contact)
            self.changed(stream)

    def note_dropped(self, pod: str) -> None:
        """A message was pushed out of a full queue, unread. The next of its stream will show a gap."""
        for stream in self._by_pod.get(pod, {}).values():
            stream.history.dropped_while_held += 1
            stream.doubt_until_next_message("kvindex fell too far behind")
            self.changed(stream)

    def refuse_stream(self, pod: str) -> None:
        self._count_stray(
            Rejection(RejectReason.LIMIT, f"pod {pod}: {self.settings.max_streams} streams is the limit")
        )

    def changed(self, stream: Stream) -> None:
        """Call after changing a stream."""
        if self.on_change:
            self.on_change(stream)

    def adopt(self, stream: Stream) -> None:
        """Follow a stream that was rebuilt, in place of any of the same name."""
        self.forget(stream.pod, stream.rank)
        self._by_pod.setdefault(stream.pod, {})[stream.rank] = stream
        self._num_streams += 1
        if stream.history.messages:
            self._list(stream)
            if stream.has_lost:
                self._healers[stream.model].seek(stream, list(stream.ledger.tables.waiting.by_parent))
        self.on_stream(stream)

    def remove(self, pod: str, rank: int) -> None:
        """Forget a stream, and have it removed from a shared store too."""
        if self.find(pod, rank):
            self.forget(pod, rank)
            self.on_remove((pod, rank))

    def forget(self, pod: str, rank: int) -> None:
        """Drop a stream, if it is known. Its blocks stop scoring at once."""
        if stream := self._by_pod.get(pod, {}).pop(rank, None):
            if not self._by_pod[pod]:
                del self._by_pod[pod]
            self._num_streams -= 1
            self._unlist(stream, _listed_as(stream))
            stream.ledger.tables.close()

    def find(self, pod: str, rank: int) -> Stream | None:
        ranks = self._by_pod.get(pod)
        return ranks.get(rank) if ranks else None

    def ranks_of(self, pod: str) -> list[int]:
        return list(self._by_pod.get(pod, ()))

    def streams(self) -> list[Stream]:
        return [ranks[rank] for _, ranks in sorted(self._by_pod.items()) for rank in sorted(ranks)]

    def streams_at(self, endpoint: str) -> list[Stream]:
        return [s for ranks in self._by_pod.values() for s in ranks.values() if s.endpoint == endpoint]

    def statuses(self) -> list[PodStatus]:
        return [stream.status() for stream in self.streams()]

    def open_stream(self, origin: Origin, rank: int) -> Stream | None:
        """Make a stream that is not there yet. None if it is past the limit, or not this replica's."""
        if self._num_streams >= self.settings.max_streams:
            self.refuse_stream(origin.pod)
            return None
        if not self.is_ours((origin.pod, rank)):
            return None
        stream = Stream(origin.pod, rank, self.settings.canonical(origin.model), self.settings, self.table)
        stream.endpoint, stream.peer = origin.endpoint, origin.peer
        logger.info("following %s, which serves %s", stream, stream.model)
        self._by_pod.setdefault(origin.pod, {})[rank] = stream
        self._num_streams += 1
        self.on_stream(stream)
        return stream

    def _relist(self, stream: Stream, listed_as: str | None, old_layout: Layout | None) -> None:
        if _listed_as(stream) != listed_as:
            self._unlist(stream, listed_as)
            self._list(stream)
        elif listed_as and stream.ledger.layout is not old_layout:
            self.by_model[listed_as].changed()
        self.changed(stream)

    def _list(self, stream: Stream) -> None:
        self.by_model.setdefault(stream.model, PodTable()).add(stream)
        self._healers.setdefault(stream.model, Healer()).streams[stream] = None

    def _unlist(self, stream: Stream, model: str | None) -> None:
        if model is not None:
            self.by_model[model].remove(stream)
            self._healers[model].leave(stream)
            if not self.by_model[model].streams:
                del self.by_model[model], self._healers[model]

    def _count_stray(self, rejection: Rejection) -> None:
        if not self.stray[rejection.reason]:
            logger.warning("skipped %s. More of this kind are only counted", rejection.detail)
        self.stray[rejection.reason] += 1


def _listed_as(stream: Stream) -> str | None:
    """A stream joins its model's pool only with a readable batch, so that junk cannot invent a model."""
    return stream.model if stream.history.messages else None
