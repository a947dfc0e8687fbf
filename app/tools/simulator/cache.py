"""The pool of blocks of a modelled GPU or tier."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from kvindex.app.tools.simulator.workload import PrefixNode
from kvindex.indexer.buffers import EngineHashes, no_keys


class Kept(NamedTuple):
    """What a pool did to keep a prefix. Its blocks from `start` up to `stop` are new there."""

    start: int
    stop: int
    evicted: EngineHashes


class BlockPool:
    """A prefix cache that evicts idle blocks: the least recently used first, and a prompt's end first.

    A request uses its prompt's `path`, and `private` blocks that nobody else can: the prompt's last, partial
    block and the output.
    """

    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._empty = num_blocks
        self._unused = num_blocks
        """Empty or idle."""
        self._users: Counter[PrefixNode] = Counter()
        self._idle: OrderedDict[PrefixNode, int] = OrderedDict()
        """How many of its first blocks each still has, next to be evicted first."""

    @property
    def unused_blocks(self) -> int:
        return self._unused

    def held_blocks(self, path: Sequence[PrefixNode]) -> int:
        """The length of the cached prefix. Changes nothing."""
        total = 0
        for node in path:
            held = len(node.hashes) if node in self._users else self._idle.get(node, 0)
            total += held
            if held < len(node.hashes):
                break
        return total

    def has_room(self, path: Sequence[PrefixNode], private: int) -> bool:
        return private + sum(len(n.hashes) for n in path if n not in self._users) <= self._unused

    def acquire(self, path: Sequence[PrefixNode], private: int) -> EngineHashes:
        """Take a request's blocks, for which there must be room. Return the blocks that were evicted."""
        self._take(path, private)
        return self._evict()

    def keep(self, path: Sequence[PrefixNode]) -> Kept:
        """Make a prefix the most recently used. Of one that is longer than the pool, the start is kept."""
        start, length = self.held_blocks(path), sum(len(node.hashes) for node in path)
        self._take(path, 0)
        self.release(path, 0)
        evicted, stop = self._evict(), min(length, self._num_blocks)
        del evicted[len(evicted) - (length - stop) :]
        return Kept(start, stop, evicted)

    def _take(self, path: Sequence[PrefixNode], private: int) -> None:
        self._empty -= private
        self._unused -= private
        for node in path:
            if node not in self._users:
                self._empty -= len(node.hashes) - self._idle.pop(node, 0)
                self._unused -= len(node.hashes)
            self._users[node] += 1

    def release(self, path: Sequence[PrefixNode], private: int) -> None:
        self._empty += private
        self._unused += private
        for node in reversed(path):
            self._users[node] -= 1
            if not self._users[node]:
                del self._users[node]
                self._idle[node] = len(node.hashes)
                self._unused += len(node.hashes)

    def _evict(self) -> EngineHashes:
        evicted = no_keys()
        while self._empty < 0:
            node, held = next(iter(self._idle.items()))
            kept = max(0, held + self._empty)
            evicted += node.hashes[kept:held][::-1]
            self._empty += held - kept
            if kept:
                self._idle[node] = kept
            else:
                del self._idle[node]
        return EngineHashes(evicted)
