"""What a ledger remembers only to explain a miss. It is bounded, and never saved."""

from array import array
from typing import NamedTuple

from kvindex.indexer.buffers import Keys, no_keys

LEAST_GENERATION = 2048
MAX_ROOTS = 256


class Root(NamedTuple):
    """What besides tokens began a prompt's keys. The salt itself is not kept."""

    adapter: str | int | None
    is_salted: bool


class EvictionHistory:
    """The keys that a stream has lately evicted, and the roots that its prompts have had."""

    def __init__(self) -> None:
        self.roots: dict[int, Root] = {}
        """The root keys of recent prompts with a salt or an adapter, oldest first."""
        self.has_forgotten = False
        """Whether some block has gone that is not among the remembered evictions."""
        self._older, self._newer = no_keys(), no_keys()

    def note_root(self, key: int, root: Root) -> None:
        self.roots.pop(key, None)
        self.roots[key] = root
        if len(self.roots) > MAX_ROOTS:
            del self.roots[next(iter(self.roots))]

    def note_evicted(self, keys: Keys, num_held: int) -> None:
        """Remember evicted keys, at 8 bytes each: between half as many as the holder has and as many."""
        self._newer += keys
        if len(self._newer) > LEAST_GENERATION and 2 * len(self._newer) > num_held:
            self.has_forgotten |= bool(self._older)
            self._older, self._newer = self._newer, no_keys()

    def was_evicted(self, key: int) -> bool:
        """Tell whether a key is among the remembered evictions.

        Bytes are searched far faster than integers, and a match astride two keys is a mere collision.
        """
        wanted = array("Q", [key]).tobytes()
        return wanted in self._newer.tobytes() or wanted in self._older.tobytes()
