"""All the streams, and the way in for every message, live or recorded."""

import logging
from collections import Counter

from indexer.events.decode import decode_batch
from indexer.events.topics import Origin
from indexer.events.types import Reason, Rejection
from indexer.pool import Pool
from indexer.settings import IndexSettings
from indexer.store import MemoryStore
from indexer.stream import PodStatus, Stream

logger = logging.getLogger("kvindex")

_BAD_TOPIC = Rejection(Reason.TOPIC, "a message whose topic is not kv@POD@MODEL")


class Fleet:
    """Not thread-safe: one thread or event loop owns it."""

    def __init__(self, settings: IndexSettings) -> None:
        self.settings = settings
        self.store = MemoryStore(settings.max_blocks)
        self.by_model: dict[str, Pool] = {}
        self.stray: Counter[Reason] = Counter()
        """Skipped messages that belong to no stream."""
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
            return
        model = self.settings.canonical(origin.model)
        stream = self._stream(origin.pod, batch.rank, model)
        if stream is None:
            return
        listed_as, old_layout = stream.model if stream.messages else None, stream.ledger.layout
        try:
            stream.receive(model, seq, batch, payload)
        finally:
            # A stream joins its model's pool only with a readable batch, so that junk cannot invent a model.
            if stream.messages and stream.model != listed_as:
                self._move(stream, listed_as)
            elif stream.ledger.layout is not old_layout:
                self.by_model[stream.model].changed()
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
                suspect.doubt_until_next_message()
        elif stream := (expecting or ranks)[0] if ranks else self._stream(origin.pod, 0, model):
            stream.reject(rejection, seq)

    def set_connected(self, pod: str, rank: int, connected: bool) -> None:
        """A stream that is not connected keeps its blocks, but gets no credit for them."""
        if stream := self._by_pod.get(pod, {}).get(rank):
            stream.connected = connected

    def streams(self) -> list[Stream]:
        return [ranks[rank] for _, ranks in sorted(self._by_pod.items()) for rank in sorted(ranks)]

    def statuses(self) -> list[PodStatus]:
        return [stream.status() for stream in self.streams()]

    def _stream(self, pod: str, rank: int, model: str) -> Stream | None:
        ranks = self._by_pod.get(pod)
        if ranks and rank in ranks:
            return ranks[rank]
        if self._num_streams >= self.settings.max_streams:
            self._count_stray(Rejection(Reason.LIMIT, f"pod {pod}: {self._num_streams} streams is the limit"))
            return None
        stream = Stream(pod, rank, model, self.settings, self.store)
        logger.info("following %s, which serves %s", stream, model)
        self._by_pod.setdefault(pod, {})[rank] = stream
        self._num_streams += 1
        return stream

    def _move(self, stream: Stream, old_model: str | None) -> None:
        self.by_model.setdefault(stream.model, Pool()).add(stream)
        if old_model is not None:
            self.by_model[old_model].remove(stream)
            if not self.by_model[old_model].streams:
                del self.by_model[old_model]

    def _count_stray(self, rejection: Rejection) -> None:
        if not self.stray[rejection.reason]:
            logger.warning("skipped %s. More of this kind are only counted", rejection.detail)
        self.stray[rejection.reason] += 1
