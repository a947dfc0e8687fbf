"""A modelled pod's pool of blocks."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from kvindex.app.tools.simulator.workload import Segment
from kvindex.indexer.buffers import EngineHashes, no_keys


class BlockPool:
    """Blocks in use stay. Of the others, the least recently used goes first, and a prompt's end first.

    A request uses its prompt's `path`, and `private` blocks that nobody else can: the prompt's last,
    partial block and the output.
    """

    def __init__(self, num_blocks: int) -> None:
        self._empty = num_blocks
        self._unused = num_blocks
        """Empty or idle."""
        self._users: Counter[Segment] = Counter()
        self._idle: OrderedDict[Segment, int] = OrderedDict()
        """How many of its first blocks each still has, next to be evicted first."""

    def held_blocks(self, path: Sequence[Segment]) -> int:
        """The length of the cached prefix. Changes nothing."""
        total = 0
        for segment in path:
            held = len(segment.hashes) if segment in self._users else self._idle.get(segment, 0)
            total += held
            if held < len(segment.hashes):
                break
        return total

    def has_room(self, path: Sequence[Segment], private: int) -> bool:
        return private + sum(len(s.hashes) for s in path if s not in self._users) <= self._unused

    def acquire(self, path: Sequence[Segment], private: int) -> EngineHashes:
        """There must be room. Returns the blocks that were evicted."""
        self._empty -= private
        self._unused -= private
        for segment in path:
            if segment not in self._users:
                self._empty -= len(segment.hashes) - self._idle.pop(segment, 0)
                self._unused -= len(segment.hashes)
            self._users[segment] += 1
        return self._evict()

    def release(self, path: Sequence[Segment], private: int) -> None:
        self._empty += private
        self._unused += private
        for segment in reversed(path):
            self._users[segment] -= 1
            if not self._users[segment]:
                del self._users[segment]
                self._idle[segment] = len(segment.hashes)
                self._unused += len(segment.hashes)

    def _evict(self) -> EngineHashes:
        evicted = no_keys()
        while self._empty < 0:
            segment, held = next(iter(self._idle.items()))
            kept = max(0, held + self._empty)
            evicted += segment.hashes[kept:held][::-1]
            self._empty += held - kept
            if kept:
                self._idle[segment] = kept
            else:
                del self._idle[segment]
        return EngineHashes(evicted)
