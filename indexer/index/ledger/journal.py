"""What a ledger has changed since someone last took the changes away."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from kvindex.indexer.buffers import EngineHashes, Keys, no_keys
from kvindex.indexer.index.ledger.records import (
    RECORD_BLOCKS,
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

_RECORD_BYTES = 300

KeySources: TypeAlias = list[Iterable[Keys]]
"""Keys from several places, each of which gives them in slices."""


class KeyChanges(NamedTuple):
    """The keys that a holder has gained or lost, in order, and a byte for each that is 1 for a gain."""

    keys: Keys
    gains: bytearray

    @classmethod
    def of(cls, keys: Keys, *, is_gain: bool) -> "KeyChanges":
        return cls(keys, bytearray([is_gain]) * len(keys))

    def in_slices(self, size: int) -> Iterator["KeyChanges"]:
        for start in range(0, len(self.keys), size):
            yield KeyChanges(self.keys[start : start + size], self.gains[start : start + size])


class Journal:
    """A ledger's changes, for the writer of a shared store to take away."""

    def __init__(self) -> None:
        self.records: list[Change] = []
        """For a saved copy of the ledger."""
        self.keys: dict[Place, KeyChanges] = {}
        """For a copy of the store. Those of an emptied holder start at its emptying."""
        self.retired: dict[Place, KeySources] = {}
        """For each holder that was emptied or closed, keys among which are all that it had at the start."""
        self.shortened: list[tuple[Waits, Waits | None]] = []
        """Waiting stores, and what is left of each. A saved copy must erase the token ids that have gone."""
        self.is_abandoned = False
        self.size = 0
        """About how many bytes all this takes."""
        self.most_blocks = 0
        """The most that were stored or removed at once."""

    def abandon(self) -> None:
        self.is_abandoned, self.records, self.shortened = True, [], []
        self.keys.clear()
        self.retired.clear()

    def note(self, record: Change, size: int = 0) -> None:
        self.records.append(record)
        self.size += _RECORD_BYTES + size

    def added(self, place: Place, hashes: EngineHashes, keys: Keys, gained: Keys) -> None:
        if len(hashes) <= RECORD_BLOCKS:
            self.records.append(Added(place, hashes.tobytes(), keys.tobytes()))
        else:
            self.records += [Added(place, *columns) for columns in in_slices(hashes, keys)]
        self._changed(place, b"\1", gained, len(hashes))

    def named(self, place: Place, hashes: EngineHashes, keys: Keys, gained: Keys) -> None:
        self.records += [Named(place, *columns) for columns in in_slices(hashes, keys)]
        self._changed(place, b"\1", gained, len(hashes))

    def dropped(self, place: Place, hashes: EngineHashes, lost: Keys) -> None:
        if len(hashes) <= RECORD_BLOCKS:
            self.records.append(Dropped(place, hashes.tobytes()))
        else:
            self.records += [Dropped(place, *columns) for columns in in_slices(hashes)]
        self._changed(place, b"\0", lost, len(hashes))

    def departed(self, hashes: EngineHashes, keys: Keys) -> None:
        for columns in in_slices(hashes, keys):
            self.note(Departed(*columns), 2 * len(columns[0]))

    def empty(self, place: Place, keys: Iterable[Keys]) -> None:
        self.note(Emptied(place))
        self.retire(place, keys)

    def retire(self, place: Place, keys: Iterable[Keys]) -> None:
        """Note that a holder is giving up its slot, with these keys."""
        changes = self.keys.pop(place, None)
        if place not in self.retired:
            self.retired[place] = [keys, [changes.keys] if changes else []]

    def _changed(self, place: Place, gain: bytes, keys: Keys, num_blocks: int) -> None:
        if (changes := self.keys.get(place)) is None:
            changes = self.keys[place] = KeyChanges(no_keys(), bytearray())
        changes.keys.extend(keys)
        changes.gains.extend(gain * len(keys))
        self.size += _RECORD_BYTES + 24 * num_blocks
        if num_blocks > self.most_blocks:
            self.most_blocks = num_blocks
