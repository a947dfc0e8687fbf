"""All the streams, and the way in for every message, live or recorded."""

import logging
from collections.abc import Callable
from typing import TypeAlias

import msgspec

from indexer.events.decode import Batch, decode_batch
from indexer.events.topics import Origin
from indexer.events.types import Reason, Rejection
from indexer.pool import Pool
from indexer.roster import Roster
from indexer.settings import IndexSettings
from indexer.status import PodStatus
from indexer.store import MemoryStore
from indexer.stream import Stream

logger = logging.getLogger("kvindex")

_BAD_TOPIC = Rejection(Reason.TOPIC, "a message whose topic is not kv@POD@MODEL")


StreamName: TypeAlias = tuple[str, int]
"""A pod and a data-parallel rank."""


class Message(msgspec.Struct, gc=False):
    """A message that has been read far enough to know its stream."""

    origin: Origin
    seq: int
    batch: Batch
    payload: bytes


class Fleet(Roster):
    """Not thread-safe: one thread or event loop owns it."""

    def __init__(self, settings: IndexSettings) -> None:
        super().__init__(settings)
        self.store = MemoryStore(settings.max_blocks)
        self.intake: Callable[[Message], None] = self.apply
        """Where `receive` sends a message. What holds messages back puts itself in front of this."""
        self.on_change: Callable[[Stream], None] | None = None
        self._by_pod: dict[str, dict[int, Stream]] = {}
        self._num_streams = 0

    def receive(self, origin: Origin | None, seq: int, payload: bytes) -> None:
        """Apply one message. Whatever is wrong with it is counted, never raised."""
        if origin is None:
            self._count_stray(_BAD_TOPIC)
            return
        batch = decode_batch(payload)
        if isinstance(batch, Rejection):
            self.reject(origin, batch, seq)
        else:
            self.intake(Message(origin, seq, batch, payload))

    def apply(self, message: Message) -> None:
        origin = message.origin
        model = self.settings.canonical(origin.model)
        stream = self._stream(origin.pod, message.batch.rank, model)
        if stream is None:
            return
        stream.endpoint = origin.endpoint
        listed_as, old_layout = stream.model if stream.history.messages else None, stream.ledger.layout
        try:
            stream.receive(model, message.seq, message.batch, message.payload)
        finally:
            # A stream joins its model's pool only with a readable batch, so that junk cannot invent a model.
            if stream.history.messages and stream.model != listed_as:
                self._unlist(stream, listed_as)
                self._list(stream)
            elif stream.ledger.layout is not old_layout:
                self.by_model[stream.model].changed()
            self.changed(stream)
        self.store.sweep()

    def reject(self, origin: Origin | None, rejection: Rejection, seq: int | None = None) -> None:
        """Count a message that could not be read. Its rank is inside it, so its number must tell."""
        if origin is None:
            self._count_stray(rejection)
            return
        ranks = list(self._by_pod.get(origin.pod, {}).values())
        expecting = [stream for stream in ranks if stream.last_seq + 1 == seq]
        model = self.settings.canonical(origin.model)
        if len(expecting) > 1:
            expecting[0].count(rejection)
            for suspect in expecting:
                suspect.doubt_until_next_message("one of the pod's ranks sent an unreadable message")
                self.changed(suspect)
        elif stream := (expecting or ranks)[0] if ranks else self._stream(origin.pod, 0, model):
            stream.reject(rejection, seq)
            self.changed(stream)

    def set_connected(self, pod: str, rank: int, connected: bool) -> None:
        """A stream that is not connected keeps its blocks, but gets no credit for them."""
        if stream := self.find(pod, rank):
            stream.connected = connected
            self.changed(stream)

    def refuse_stream(self, pod: str) -> None:
        self._count_stray(
            Rejection(Reason.LIMIT, f"pod {pod}: {self.settings.max_streams} streams is the limit")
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

    def forget(self, pod: str, rank: int) -> None:
        """Drop a stream, if it is known. Its blocks stop scoring at once."""
        if stream := self._by_pod.get(pod, {}).pop(rank, None):
            if not self._by_pod[pod]:
                del self._by_pod[pod]
            self._num_streams -= 1
            self._unlist(stream, stream.model if stream.history.messages else None)
            stream.ledger.holdings.close()

    def find(self, pod: str, rank: int) -> Stream | None:
        ranks = self._by_pod.get(pod)
        return ranks.get(rank) if ranks else None

    def ranks_of(self, pod: str) -> list[int]:
        return list(self._by_pod.get(pod, ()))

    def streams(self) -> list[Stream]:
        return [ranks[rank] for _, ranks in sorted(self._by_pod.items()) for rank in sorted(ranks)]

    def statuses(self) -> list[PodStatus]:
        return [stream.status() for stream in self.streams()]

    def _stream(self, pod: str, rank: int, model: str) -> Stream | None:
        ranks = self._by_pod.get(pod)
        if ranks and rank in ranks:
            return ranks[rank]
        if self._num_streams >= self.settings.max_streams:
            self.refuse_stream(pod)
            return None
        stream = Stream(pod, rank, model, self.settings, self.store)
        logger.info("following %s, which serves %s", stream, model)
        self._by_pod.setdefault(pod, {})[rank] = stream
        self._num_streams += 1
        return stream

    def _list(self, stream: Stream) -> None:
        self.by_model.setdefault(stream.model, Pool()).add(stream)

    def _unlist(self, stream: Stream, model: str | None) -> None:
        if model is not None:
            self.by_model[model].remove(stream)
            if not self.by_model[model].streams:
                del self.by_model[model]

    def _count_stray(self, rejection: Rejection) -> None:
        if not self.stray[rejection.reason]:
            logger.warning("skipped %s. More of this kind are only counted", rejection.detail)
        self.stray[rejection.reason] += 1
