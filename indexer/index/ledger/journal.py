"""What a ledger has changed since someone last took the changes away."""

from collections import defaultdict
from typing import TypeAlias

from kvindex.indexer.buffers import EngineHashes, Keys
from kvindex.indexer.index.ledger.records import (
    Added,
    Change,
    Departed,
    Dropped,
    Emptied,
    Named,
    Place,
    Waits,
    in_slices,
)

KeyChanges: TypeAlias = list[tuple[bool, Keys]]
"""In order: whether the holder has gained or lost them, and the keys."""

_RECORD_BYTES = 300


class Journal:
    """A ledger's changes, for the writer of a shared store to take away."""

    def __init__(self) -> None:
        self.records: list[Change] = []
        """For a saved copy of the ledger."""
        self.keys: defaultdict[Place, KeyChanges] = defaultdict(list)
        """For a copy of the store. Those of an emptied holder start at its emptying."""
        self.emptied: set[Place] = set()
        self.shortened: list[tuple[Waits, Waits | None]] = []
        """Waiting stores, and what is left of each. A saved copy must erase the token ids that have gone."""
        self.is_abandoned = False
        self.size = 0
        """About how many bytes all this takes."""

    def abandon(self) -> None:
        self.is_abandoned, self.records, self.shortened = True, [], []
        self.keys.clear()

    def note(self, record: Change, size: int = 0) -> None:
        self.records.append(record)
        self.size += _RECORD_BYTES + size

    def added(self, place: Place, hashes: EngineHashes, keys: Keys, gained: Keys) -> None:
        self.records += [Added(place, *columns) for columns in in_slices(hashes, keys)]
        self._changed(place, True, gained, len(hashes))

    def named(self, place: Place, hashes: EngineHashes, keys: Keys, gained: Keys) -> None:
        self.records += [Named(place, *columns) for columns in in_slices(hashes, keys)]
        self._changed(place, True, gained, len(hashes))

    def dropped(self, place: Place, hashes: EngineHashes, lost: Keys) -> None:
        self.records += [Dropped(place, *columns) for columns in in_slices(hashes)]
        self._changed(place, False, lost, len(hashes))

    def departed(self, hashes: EngineHashes, keys: Keys) -> None:
        for columns in in_slices(hashes, keys):
            self.note(Departed(*columns), 2 * len(columns[0]))

    def empty(self, place: Place) -> None:
        self.note(Emptied(place))
        self.keys.pop(place, None)
        self.emptied.add(place)

    def _changed(self, place: Place, is_gain: bool, keys: Keys, num_blocks: int) -> None:
        if keys:
            self.keys[place].append((is_gain, keys))
        self.size += _RECORD_BYTES + 24 * num_blocks
