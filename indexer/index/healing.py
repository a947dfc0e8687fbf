"""Healing, which places a stream's orphans with the keys that other streams have for their parents."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice

from kvindex.indexer.events.types import Event, Stored
from kvindex.indexer.index.stream import Stream

MAX_WANTED = 65_536
MAX_LENDERS_ASKED = 64


class Healer:
    """Lends keys among one model's streams. It helps only where engines share a hash function and a seed."""

    def __init__(self) -> None:
        self._streams: dict[Stream, None] = {}
        """The last that could help comes last, and is asked first."""
        self._wanted: OrderedDict[int, set[Stream]] = OrderedDict()
        """Parents that nobody knew, and who waits for them."""

    @property
    def streams(self) -> list[Stream]:
        return list(self._streams)

    def join(self, stream: Stream) -> None:
        self._streams[stream] = None

    def leave(self, stream: Stream) -> None:
        del self._streams[stream]
        for parent in stream.ledger.tables.waiting.by_parent:
            if (needy := self._wanted.get(parent)) is not None:
                needy.discard(stream)

    def after(self, stream: Stream, events: Sequence[Event]) -> set[Stream]:
        """Call after a stream has applied a batch. Returns the streams that have changed."""
        healed = set()
        if stream.history.lost and stream.ledger.tables.waiting.by_parent:
            parents = [
                event.parent for event in events if isinstance(event, Stored) and event.parent is not None
            ]
            if self.seek(stream, parents):
                healed.add(stream)
        for event in events if self._wanted else ():
            if isinstance(event, Stored):
                for parent in self._wanted.keys() & event.hashes:
                    healed |= self._offer(stream, parent)
        return healed

    def seek(self, stream: Stream, parents: Iterable[int]) -> bool:
        """Ask the others for those of the parents that the stream waits for. Returns whether any knew."""
        tables, is_healed = stream.ledger.tables, False
        for parent in parents:
            # A parent that is an orphan itself gets its key when the start of its chain does.
            if parent not in tables.waiting.by_parent or tables.holds(parent):
                continue
            lenders = () if parent in self._wanted else islice(reversed(self._streams), MAX_LENDERS_ASKED)
            if lender := next((lender for lender in lenders if _lend(lender, stream, parent)), None):
                self._streams[lender] = self._streams.pop(lender)
                is_healed = True
            else:
                self._wanted.setdefault(parent, set()).add(stream)
                if len(self._wanted) > MAX_WANTED:
                    self._wanted.popitem(last=False)
        return is_healed

    def _offer(self, lender: Stream, parent: int) -> set[Stream]:
        if not lender.ledger.tables.known_key(parent):
            return set()
        return {
            needy
            for needy in self._wanted.pop(parent)
            if needy in self._streams and _lend(lender, needy, parent)
        }


def _lend(lender: Stream, needy: Stream, parent: int) -> bool:
    if lender.ledger.spec.scheme != needy.ledger.spec.scheme or lender is needy:
        return False
    key = lender.ledger.tables.known_key(parent)
    return bool(key) and needy.borrow(parent, key)
