"""The directory of a model, which knows the key of each engine hash that its pods hold or lately held."""

from array import array
from collections.abc import Iterable
from itertools import compress
from typing import TypeAlias

from kvindex.indexer import core
from kvindex.indexer.buffers import EngineHashes, Keys, no_keys
from kvindex.indexer.index.stream import Stream

Names: TypeAlias = tuple[EngineHashes, Keys]
"""Engine hashes, and their shared keys. A key of 0 is not known."""

LEAST_GENERATION_BLOCKS = 65_536
_MIXER = 0x9E3779B97F4A7C15


def shared_keys(keys: Keys, block_size: int) -> Keys:
    """Return the keys under which a shared tier holds these blocks. A 0 stays a 0.

    Engines with other block sizes give a prefix the same key, but cannot read each other's files.
    """
    mask = block_size * _MIXER % 2**64
    if 0 in keys:
        return array("Q", [key and key ^ mask for key in keys])
    mixed = int.from_bytes(keys.tobytes()) ^ int.from_bytes(array("Q", [mask]).tobytes() * len(keys))
    return array("Q", mixed.to_bytes(8 * len(keys)))


def only_named(hashes: EngineHashes, keys: Keys) -> Names:
    return EngineHashes(array("Q", compress(hashes, keys))), array("Q", filter(None, keys))


class Directory:
    """Names hashes for a model's shared tiers, at a cost that does not grow with the number of pods.

    It follows no removals. It keeps two generations, and copies the ledgers into each new one, a ledger
    for each batch. So a block is known for at least a generation after the last pod has evicted it.
    """

    def __init__(self, streams: Iterable[Stream]) -> None:
        self._young, self._old = core.CopyTable(), core.CopyTable()
        self._streams: dict[Stream, None] = {}
        self._uncopied: dict[Stream, None] = {}
        """The ledgers that the young generation lacks."""
        self._newcomers: dict[Stream, None] = {}
        """The ledgers that both generations lack."""
        self._most_blocks = LEAST_GENERATION_BLOCKS
        for stream in streams:
            self.join(stream)

    def join(self, stream: Stream) -> None:
        stream.ledger.tables.news = stream.ledger.tables.news or []
        self._streams[stream] = self._uncopied[stream] = self._newcomers[stream] = None

    def leave(self, stream: Stream) -> None:
        stream.ledger.tables.news = None
        for streams in (self._streams, self._uncopied, self._newcomers):
            streams.pop(stream, None)

    def close(self) -> None:
        for stream in list(self._streams):
            self.leave(stream)

    def take_news(self, stream: Stream) -> list[Names]:
        """Learn and return what a stream's ledger has named since the last call."""
        tables, layout = stream.ledger.tables, stream.layout
        news, tables.news = tables.news, []
        if layout is None:
            return []
        if news is None:  # The engine has restarted, and its ledger is new.
            return self._copy(stream)
        learned = [(hashes, shared_keys(keys, layout.alignment)) for hashes, keys in news]
        for names in learned:
            self._young.add(*names)
        self._renew()
        return learned

    def look_up(self, hashes: EngineHashes) -> Keys:
        self._renew()
        keys = no_keys(len(hashes))
        if self._young.fill(hashes, keys) and self._old.fill(hashes, keys):
            for stream in self._newcomers:
                if any(found := keys_in(stream, hashes)):
                    keys = array("Q", [key or other for key, other in zip(keys, found, strict=True)])
        return keys

    def _renew(self) -> None:
        if self._uncopied:
            self._copy(next(iter(self._uncopied)))
        elif len(self._young) > self._most_blocks:
            held = sum(len(h.blocks) for each in self._streams for h in each.ledger.tables.holders.values())
            self._most_blocks = held + max(held // 2, LEAST_GENERATION_BLOCKS)
            self._young, self._old, self._uncopied = core.CopyTable(), self._young, dict(self._streams)

    def _copy(self, stream: Stream) -> list[Names]:
        self._uncopied.pop(stream, None)
        self._newcomers.pop(stream, None)
        copied: list[Names] = []
        if layout := stream.layout:
            for holder in stream.ledger.tables.holders.values():
                hashes, keys, _, _ = holder.blocks.dump()
                copied.append((EngineHashes(hashes), shared_keys(keys, layout.alignment)))
                self._young.add(*copied[-1])
        return copied


def keys_in(stream: Stream, hashes: EngineHashes) -> Keys:
    """Return the shared keys that one stream's ledger has for these hashes."""
    keys, layout = stream.ledger.tables.known_keys(hashes), stream.layout
    return shared_keys(keys, layout.alignment) if layout and any(keys) else keys
