"""The engine hashes that an event may yet name as a parent, so that an anonymizer can forget all others."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice

from kvindex.indexer.events.types import GPU, Cleared, Event, Rejection, Removed, Stored

RECENT_BLOCKS = 2**16
"""A block may be named some time after its removal, so this many that have gone still count."""
MAX_CACHED_BLOCKS = 2**23
"""Some tiers announce no removals. Past this, the older half of each holder's blocks counts as gone."""


class CachedHashes:
    """The hashes that each stream holds, and those that have lately gone."""

    def __init__(self) -> None:
        self._copies: defaultdict[tuple[str, int], defaultdict[tuple[str, int], Counter[int]]] = defaultdict(
            lambda: defaultdict(Counter)
        )
        """By pod and rank, and then by medium and group."""
        self._gone = array("Q")

    def note(self, pod: str, rank: int, seq: int, events: Iterable[Event | Rejection]) -> None:
        if not seq:  # The engine has started anew.
            self.drop(pod, rank)
        holders, gone = self._copies[pod, rank], self._gone
        for event in events:
            if isinstance(event, Removed):
                copies = holders[event.medium, event.group]
                for engine_hash in event.hashes:
                    if (count := copies.pop(engine_hash, 0)) > 1:
                        copies[engine_hash] = count - 1
                gone += event.hashes
            elif isinstance(event, Stored):
                holders[event.form.medium, event.form.group].update(event.hashes)
                if event.parent:  # One that was never announced stays for as long as it is named.
                    gone.append(event.parent)
            elif isinstance(event, Cleared):
                for place in [place for place in holders if place[0] == GPU]:
                    gone.extend(holders.pop(place))
        if len(gone) > 2 * RECENT_BLOCKS:
            del gone[:-RECENT_BLOCKS]

    def drop(self, pod: str, rank: int) -> None:
        for copies in self._copies.pop((pod, rank), {}).values():
            self._gone.extend(copies)

    def worth_keeping(self) -> Iterable[Iterable[int]]:
        holders = [copies for stream in self._copies.values() for copies in stream.values()]
        if sum(map(len, holders)) > MAX_CACHED_BLOCKS:
            for copies in holders:
                for engine_hash in list(islice(copies, len(copies) // 2)):
                    del copies[engine_hash]
        return [*holders, self._gone[-RECENT_BLOCKS:]]
