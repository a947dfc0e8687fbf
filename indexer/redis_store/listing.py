"""The stream table, arranged for scoring."""

from dataclasses import dataclass

import msgspec

from indexer.errors import StoreError
from indexer.events.types import Reason
from indexer.fleet import StreamName
from indexer.layout import Layout
from indexer.pool import Pool
from indexer.redis_store.schema import Card, Lease, Progress
from indexer.redis_store.table import Pulse, View, read_card
from indexer.roster import Roster
from indexer.settings import IndexSettings
from indexer.status import UNWRITTEN, State, StreamReport

_LOST_BLOCKS = "the store has lost the pod's blocks"
_LAGGING = "the pod's events reach the store seconds late"
_REMEMBERED_MILLISECONDS = 600_000
_REFILLING = "the store has lost data, and is being refilled"
_EMPTIED = "the store has lost data, and no ingest replica is there to refill it"


@dataclass(slots=True, eq=False)
class _Listed:
    pod: str
    rank: int
    model: str | None
    connected: bool
    drift: str | None
    layout: Layout | None
    state: State
    doubts: tuple[str, ...]
    adapters: tuple[str, ...]
    writer: str | None


class Listing(Roster):
    """It never changes, so a score can keep to one across its round trips."""

    def __init__(
        self, settings: IndexSettings, view: View, digest: int | None, last: "Listing | None"
    ) -> None:
        super().__init__(settings)
        self.pulse = pulse = view.pulse
        self.digest = digest
        self.has_writer = bool(pulse.leases)
        self.has_blocks = False
        self.fault = _REFILLING if pulse.is_refilling else None
        """Why no score may be answered, if none may."""
        if last and pulse.generation is None and (last._streams or last.fault):
            self.fault = _EMPTIED
        self._streams: dict[StreamName, _Listed] = {}
        known = last._cards if last else {}
        self._cards: dict[bytes, Card] = {
            raw: known.get(raw) or read_card(raw) for raw in view.cards.values()
        }
        for name, raw in view.cards.items():
            self._add(name, self._cards[raw], view.lease_of(name))
        self._vanished: dict[StreamName, tuple[Card, int]] = {}
        """Streams that were lost with a table and have not come back, and until when to warn of them."""
        if last:
            self._add_vanished(view, last)
        for lease in pulse.leases.values():
            self.stray.update({Reason.TOPIC: lease.bad_topics, Reason.LIMIT: lease.refused_streams})
        self.stray = +self.stray

    def check(self) -> None:
        if self.fault:
            raise StoreError(self.fault)

    def agrees_with(self, pulse: Pulse, digest: int) -> bool:
        return digest == self.digest and _gist(pulse) == _gist(self.pulse)

    def report(self, name: StreamName, progress: Progress) -> StreamReport:
        stream, report = self._streams[name], progress.report
        doubts = (*stream.doubts, stream.drift) if stream.drift else stream.doubts
        status = msgspec.structs.replace(
            report.status, state=stream.state, doubts=doubts, writer=stream.writer
        )
        return msgspec.structs.replace(report, status=status)

    def _add_vanished(self, view: View, last: "Listing") -> None:
        now, vanished = view.pulse.now, dict(last._vanished)
        if view.pulse.generation != last.pulse.generation:
            for name, stream in last._streams.items():
                card = Card(stream.model, "partial", (_LOST_BLOCKS,), None, (), None, (), None)
                vanished.setdefault(name, (card, now + _REMEMBERED_MILLISECONDS))
        for name, (card, until) in vanished.items():
            if until > now and name not in view.owners:
                self._vanished[name] = card, until
                self._add(name, card, None)

    def _add(self, name: StreamName, card: Card, lease: Lease | None) -> None:
        doubts = card.doubts if lease else (*card.doubts, UNWRITTEN)
        if lease and lease.is_lagging:
            doubts += (_LAGGING,)
        self.has_blocks |= card.shards is not None
        layout = card.layout
        if card.shards not in (None, self.digest):
            doubts, layout = (*doubts, _LOST_BLOCKS), None  # Its slots may since have gone to another stream.
            if lease or not self.has_writer:
                self.fault = _REFILLING if lease else _EMPTIED
        state = "partial" if card.state == "live" and doubts != card.doubts else card.state
        writer = lease.name if lease else None
        stream = _Listed(
            *name, card.model, state != "down", card.drift, layout, state, doubts, card.adapters, writer
        )
        self._streams[name] = stream
        if card.model is not None:
            self.by_model.setdefault(card.model, Pool()).add(stream)


def _gist(pulse: Pulse) -> object:
    strays = {writer: (lease.bad_topics, lease.refused_streams) for writer, lease in pulse.leases.items()}
    return pulse.version, pulse.is_refilling, strays
