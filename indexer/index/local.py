"""The index in this process, through which every message passes, live or recorded."""

import logging
import math
from collections import deque
from collections.abc import Collection, Iterator

import msgspec

from kvindex.indexer.events.cursor import Arrival
from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.events.topics import Origin
from kvindex.indexer.events.types import Batch, Event, Rejection, RejectReason
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.healing import Healer
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.learned import Learned, Standing
from kvindex.indexer.index.pods import PodTable, is_common_store
from kvindex.indexer.index.shared import SharedStream
from kvindex.indexer.index.sharing import Sharing
from kvindex.indexer.index.stream import Contact, Count, Head, Stream
from kvindex.indexer.index.table import BlockTable
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.settings import IndexSettings

logger = logging.getLogger("kvindex")


class Message(msgspec.Struct, gc=False):
    """A message that has been decoded, and so names its stream."""

    origin: Origin
    seq: int
    batch: Batch
    payload: bytes
    is_replayed: bool = False


class Sample(msgspec.Struct):
    """The batches that were applied first since a reader made room for some."""

    batches: deque[tuple[Stream, list[Event]]] = msgspec.field(default_factory=deque)
    room: int = 0
    """Below 0 once a batch has been left out."""


class LocalIndex(IndexView):
    """Owns the streams, their ledgers and the block table.

    It calls nothing above it: it returns results, and records which streams have changed. A fault in a
    message is counted, never raised. One thread or event loop at a time may use it.
    """

    lists_silent_pods = True
    """Whether a pod that has answered is listed before its first message."""

    def __init__(self, settings: IndexSettings) -> None:
        super().__init__(settings)
        self.table = BlockTable(settings.max_blocks)
        self.standing: Standing = {}
        self.sample = Sample()
        self._healers: dict[str, Healer] = {}
        self.sharing: dict[str, Sharing] = {}
        """For each model that has a shared tier, here or on another replica."""
        self._shared_elsewhere: Collection[str] = ()
        self._by_pod: dict[str, dict[int, Stream]] = {}
        self._by_endpoint: dict[str, dict[Stream, None]] = {}
        self._num_streams = 0
        self._changed: dict[Stream, None] = {}

    def find(self, pod: str, rank: int) -> Stream | None:
        ranks = self._by_pod.get(pod)
        return ranks.get(rank) if ranks else None

    def streams(self) -> list[Stream]:
        by_pod = self._by_pod  # Sorting its items would make enough objects to start full collections.
        return [by_pod[pod][rank] for pod in sorted(by_pod) for rank in sorted(by_pod[pod])]

    def in_any_order(self) -> Iterator[Stream]:
        return (stream for ranks in self._by_pod.values() for stream in ranks.values())

    def streams_of(self, pod: str) -> list[Stream]:
        return list(self._by_pod.get(pod, {}).values())

    def streams_at(self, endpoint: str) -> list[Stream]:
        return list(self._by_endpoint.get(endpoint, ()))

    def arrival(self, stream: Stream, message: Message) -> Arrival:
        """Say what a message's number means for a stream. Changes nothing."""
        model = self.settings.canonical(message.origin.model)
        return stream.arrival(model, message.seq, message.batch.timestamp, message.payload)

    def take_changed(self) -> list[Stream]:
        """Return the streams that have changed since the last call."""
        changed = [stream for stream in self._changed if self.find(*stream.name) is stream]
        self._changed.clear()
        return changed

    def receive(self, origin: Origin, seq: int, payload: bytes) -> list[Event]:
        """Decode and apply one message. Returns the events that were applied."""
        batch = decode_batch(payload, origin.rank)
        if isinstance(batch, Rejection):
            self.reject(origin, batch, seq, payload)
            return []
        return self.apply(Message(origin, seq, batch, payload))

    def apply(self, message: Message) -> list[Event]:
        """Apply one message, whatever its number. Returns the events that were applied."""
        origin, rank = message.origin, message.batch.rank
        stream = self.find(origin.pod, rank) or self.open_stream(origin, rank)
        if stream is None:
            return []
        model, listed_as, old_layout = (
            self.settings.canonical(origin.model),
            _listed_as(stream),
            stream.layout,
        )
        if origin.endpoint != stream.origin.endpoint:
            self.set_origin(stream, origin)
        if listed_as is None and model in self.sharing:  # Its first batch may evict what it stores.
            stream.ledger.tables.news = []
        try:
            events = stream.receive(origin, model, message.seq, message.batch, message.payload)
        finally:
            self._relist(stream, listed_as, old_layout)
        self._heal_and_sweep(stream, events)
        return events

    def apply_following(
        self,
        stream: Stream,
        queue: deque[list[bytes]],
        max_frame_bytes: float = math.inf,
        not_before: float = -math.inf,
    ) -> list[Event]:
        """Take from the queue some frames that simply follow a stream's last, and apply them as one batch.

        They must have that message's origin. One that is older than `not_before` is left, like any odd one.
        """
        model, old_layout, num_queued = stream.model, stream.layout, len(queue)
        if model != self.settings.canonical(stream.origin.model):
            return []
        # A block takes at least a byte. One that does not fit must be judged before a later clear.
        room = self.table.max_entries - self.table.entries
        events = stream.take_following(queue, room, max_frame_bytes, not_before)
        if len(queue) < num_queued:
            try:
                stream.apply(events, num_queued - len(queue))
            finally:
                self._relist(stream, model, old_layout)
            self._heal_and_sweep(stream, events)
        return events

    def reject(
        self, origin: Origin, rejection: Rejection, seq: int | None = None, payload: bytes | None = None
    ) -> None:
        """Count a message that could not be read. Its rank is inside it, so its number must tell."""
        ranks = self.streams_of(origin.pod)
        expecting = [stream for stream in ranks if stream.last_seq + 1 == seq]
        if len(expecting) > 1:
            expecting[0].count_rejection(rejection)
            for suspect in expecting:
                suspect.suspect(Doubt(DoubtKind.RANK_UNREADABLE))
        elif stream := (expecting or ranks)[0] if ranks else self.open_stream(origin, origin.rank):
            stream.reject(rejection, seq)

    def reject_stray(self, rejection: Rejection, frames: list[bytes] | None = None) -> None:
        """Count a message that belongs to no stream."""
        if not self.stray[rejection.reason]:
            logger.warning("skipped %s. More of this kind are only counted", rejection.detail)
        self.stray[rejection.reason] += 1

    def note_dropped(self, pod: str, count: int) -> None:
        """Count messages that a full queue pushed out unread. The next of their stream will show a gap."""
        for stream in self.streams_of(pod):
            stream.count(Count.DROPPED_WHILE_HELD, count)
            stream.suspect(Doubt(DoubtKind.QUEUE_FULL))

    def restart(self, stream: Stream, model: str) -> None:
        listed_as, old_layout = _listed_as(stream), stream.layout
        stream.restart(self.settings.canonical(model))
        self._relist(stream, listed_as, old_layout)

    def teach(self, model: str, pod: str | None, facts: Learned) -> None:
        """Give facts to the streams that a model has now, or to those of one of its pods."""
        streams = self.streams_of(pod) if pod else self.in_any_order()
        own = (each for each in streams if each.model == model and not isinstance(each, SharedStream))
        taught = [stream for stream in own if stream.learn(facts)]
        if taught and model in self.by_model:
            self.by_model[model].note_new_layout()

    def set_contact(self, stream: Stream, contact: Contact) -> None:
        stream.set_contact(contact)

    def expect(self, stream: Stream) -> None:
        """List a stream that has sent nothing, since its engine has answered."""
        listed_as = _listed_as(stream)
        stream.expect()
        if listed_as is None:
            self._list(stream)

    def set_group(self, stream: Stream, group: str | None) -> None:
        if group != stream.history.group and not isinstance(stream, SharedStream):
            stream.set_group(group)
            if table := self.by_model.get(stream.model):
                table.note_new_layout()

    def set_origin(self, stream: Stream, origin: Origin) -> None:
        self._leave_endpoint(stream)
        stream.set_origin(origin)
        self._join_endpoint(stream)

    def open_stream(self, origin: Origin, rank: int) -> Stream | None:
        """Make and follow a stream that is not there yet, unless it is past the limit."""
        if self._num_streams >= self.settings.max_streams:
            self.refuse_stream(origin.pod)
            return None
        stream = self.make_stream(Head.new(origin, rank, self.settings.canonical(origin.model)))
        logger.info("following %s, which serves %s", stream, stream.model)
        self.adopt(stream)
        return stream

    def make_stream(self, head: Head) -> Stream:
        """Make a stream that no score sees until it is adopted."""
        if shared_tier_of(head.pod):
            return SharedStream(head, self.settings, self.table, self._changed, self._all_tiers)
        return Stream(head, self.settings, self.table, self._changed, self.standing)

    def adopt(self, stream: Stream) -> None:
        """Follow a stream that was made here, in place of any of the same name."""
        if old := self.find(*stream.name):
            self._drop(old)
        if self.standing:  # Some may have come while it was being restored.
            stream.take_standing()
        self._by_pod.setdefault(stream.pod, {})[stream.rank] = stream
        self._join_endpoint(stream)
        self._num_streams += 1
        self._changed[stream] = None
        if _listed_as(stream):
            self._list(stream)
            if stream.has_lost and not isinstance(stream, SharedStream):
                self._healers[stream.model].seek(stream, list(stream.ledger.tables.waiting.by_parent))

    def forget(self, pod: str, rank: int) -> None:
        """Drop a stream, if it is known. Its blocks stop scoring at once."""
        if stream := self.find(pod, rank):
            self._leave_pools(stream, stream.model, stream.layout)
        self.hand_over(pod, rank)

    def hand_over(self, pod: str, rank: int) -> None:
        """Drop a stream that another replica follows from now on."""
        if stream := self.find(pod, rank):
            self._drop(stream)
            self.note_room()

    def share_names(self, models: Collection[str]) -> None:
        """Keep a directory for just these models, besides those whose shared tiers are followed here."""
        self._shared_elsewhere = models
        for model in {*models, *self.sharing}:
            self._sharing_of(model)
            self._end_idle_sharing(model)

    def refuse_stream(self, pod: str) -> None:
        limit = self.settings.max_streams
        self.reject_stray(Rejection(RejectReason.LIMIT, f"pod {pod}: {limit} streams is the limit"))
        self.leaves_out_streams = True

    def note_room(self) -> None:
        """Note that a stream or an engine has gone, so that one which was refused may fit now."""
        self.leaves_out_streams &= self._num_streams >= self.settings.max_streams

    def _drop(self, stream: Stream) -> None:
        del self._by_pod[stream.pod][stream.rank]
        if not self._by_pod[stream.pod]:
            del self._by_pod[stream.pod]
        self._leave_endpoint(stream)
        self._num_streams -= 1
        self._changed.pop(stream, None)
        self._unlist(stream, _listed_as(stream))
        stream.ledger.tables.close()

    def _join_endpoint(self, stream: Stream) -> None:
        if endpoint := stream.origin.endpoint:
            self._by_endpoint.setdefault(endpoint, {})[stream] = None

    def _leave_endpoint(self, stream: Stream) -> None:
        if endpoint := stream.origin.endpoint:
            del self._by_endpoint[endpoint][stream]
            if not self._by_endpoint[endpoint]:
                del self._by_endpoint[endpoint]

    def _heal_and_sweep(self, stream: Stream, events: list[Event]) -> None:
        if events and not isinstance(stream, SharedStream):
            self.sample.room -= 1
            if self.sample.room >= 0:
                self.sample.batches.append((stream, events))
            healed = self._healers[stream.model].after(stream, events)
            if healed:
                self.by_model[stream.model].note_new_layout()
            if self.sharing and (sharing := self.sharing.get(stream.model)):
                for changed in (stream, *healed):
                    sharing.after(changed)
        self.table.sweep()

    def _relist(self, stream: Stream, listed_as: str | None, old_layout: Layout | None) -> None:
        if stream.layout is old_layout and stream.model == listed_as:
            return
        if _listed_as(stream) != listed_as:
            self._unlist(stream, listed_as)
            self._list(stream)
        if stream.layout is not old_layout and listed_as in self.by_model:
            self.by_model[listed_as].note_new_layout()
            if not _common_stores(stream.layout):  # The engine has restarted, if it had any.
                self._leave_pools(stream, listed_as, old_layout)

    def _leave_pools(self, stream: Stream, model: str, layout: Layout | None) -> None:
        """Tell a common store's other pods that it holds blocks which no ledger lists any more."""
        if (tiers := _common_stores(layout)) and model in self._healers:
            for other in self._healers[model].streams:
                for tier in tiers & _common_stores(other.layout) if other is not stream else ():
                    other.lose_tier(tier.upper())
            self.by_model[model].note_new_layout()

    def _list(self, stream: Stream) -> None:
        if isinstance(stream, SharedStream):
            self.shared_tiers.setdefault(stream.model, []).append(stream)
            self._sharing_of(stream.model).add_tier(stream)
            return
        self.by_model.setdefault(stream.model, PodTable()).add(stream)
        self._healers.setdefault(stream.model, Healer()).join(stream)
        if sharing := self.sharing.get(stream.model):
            sharing.add_pod(stream)

    def _unlist(self, stream: Stream, model: str | None) -> None:
        if model is None:
            return
        if isinstance(stream, SharedStream):
            self.shared_tiers[model].remove(stream)
            if not self.shared_tiers[model]:
                del self.shared_tiers[model]
            self.sharing[model].tiers.remove(stream)
            self._end_idle_sharing(model)
            return
        self.by_model[model].remove(stream)
        self._healers[model].leave(stream)
        if sharing := self.sharing.get(model):
            sharing.directory.leave(stream)
        if not self.by_model[model].streams:
            del self.by_model[model], self._healers[model]

    def _all_tiers(self) -> Iterator[SharedStream]:
        return (tier for sharing in self.sharing.values() for tier in sharing.tiers)

    def _sharing_of(self, model: str) -> Sharing:
        if model not in self.sharing:
            self.sharing[model] = Sharing(self._healers[model].streams if model in self._healers else ())
        return self.sharing[model]

    def _end_idle_sharing(self, model: str) -> None:
        if not self.sharing[model].tiers and model not in self._shared_elsewhere:
            self.sharing.pop(model).directory.close()


def _common_stores(layout: Layout | None) -> set[str]:
    sources = zip(layout.offloads, layout.tier_rules, strict=False) if layout else ()
    return {offload.tier for offload, rule in sources if is_common_store(offload, rule)}


def _listed_as(stream: Stream) -> str | None:
    """Return the model that lists a stream."""
    return stream.model if stream.is_introduced or isinstance(stream, SharedStream) else None
