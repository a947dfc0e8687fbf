"""A trace's prompts, cut wherever two of them part or one ends.

All the blocks of a segment belong to the same prompts, so a modelled cache can move them as one:

    prompt 1   a b c d          segments   [a b] [c d]
    prompt 2   a b e                       [a b] [e]
    prompt 3   a b c d f g                 [a b] [c d] [f g]
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xxhash import xxh64_intdigest

from kvindex.app.tools.simulator.request import TraceRequest
from kvindex.indexer import core
from kvindex.indexer.buffers import EngineHashes


@dataclass(eq=False, slots=True)
class Segment:
    hashes: EngineHashes
    parent: "Segment | None"


class Job(NamedTuple):
    """A request, with its place in the trace and its prompt's whole blocks."""

    number: int
    request: TraceRequest
    path: list[Segment]


class Workload:
    """`requests` are in order of arrival."""

    def __init__(self, requests: Sequence[TraceRequest], block_size: int) -> None:
        self.requests = requests
        self.prompt_tokens = sum(request.prompt_tokens for request in requests)
        self.reusable_tokens = 0
        """What one unlimited cache would save, if it had each prompt from the moment of its arrival."""
        self._by_first_hash: dict[int, Segment] = {}
        self._ends: list[Segment | None] = []
        for request in requests:
            seen_blocks = self._add(_hashes_of(request, block_size))
            self.reusable_tokens += request.reusable_tokens(seen_blocks, block_size)

    def jobs(self) -> Iterator[Job]:
        for number, (request, segment) in enumerate(zip(self.requests, self._ends, strict=True)):
            path = []
            while segment:
                path.append(segment)
                segment = segment.parent
            yield Job(number, request, path[::-1])

    def _add(self, hashes: EngineHashes) -> int:
        """Returns how many of the blocks an earlier prompt had."""
        seen, end = 0, None
        while seen < len(hashes) and (segment := self._by_first_hash.get(hashes[seen])):
            shared = _count_shared(segment.hashes, hashes, seen)
            end = segment if shared == len(segment.hashes) else self._split(segment, shared)
            seen += shared
        if seen < len(hashes):
            end = self._by_first_hash[hashes[seen]] = Segment(EngineHashes(hashes[seen:]), end)
        self._ends.append(end)
        return seen

    def _split(self, segment: Segment, num_blocks: int) -> Segment:
        """Returns the new head. The segment keeps its end, at which earlier prompts point."""
        head = Segment(EngineHashes(segment.hashes[:num_blocks]), segment.parent)
        segment.hashes, segment.parent = EngineHashes(segment.hashes[num_blocks:]), head
        self._by_first_hash.update({head.hashes[0]: head, segment.hashes[0]: segment})
        return head


def _hashes_of(request: TraceRequest, block_size: int) -> EngineHashes:
    seed = xxh64_intdigest((request.salt or "").encode())
    num_blocks = request.prompt_tokens // block_size
    return EngineHashes(core.chain_keys(request.tokens(), 0, num_blocks, seed, block_size, 0))


def _count_shared(own: EngineHashes, prompt: EngineHashes, start: int) -> int:
    """Hashes are chained, so after one differs, all do."""
    most = min(len(own), len(prompt) - start)
    return bisect_left(range(most), True, key=lambda i: own[i] != prompt[start + i])
