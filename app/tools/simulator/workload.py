"""A trace's requests, and the radix tree of their prompts.

A node ends wherever two prompts part or one ends. So all its blocks belong to the same prompts, and a
modelled cache can move them as one:

    prompt 1   a b c d          nodes   [a b] [c d]
    prompt 2   a b e                    [a b] [e]
    prompt 3   a b c d f g              [a b] [c d] [f g]
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh64_intdigest

from kvindex.indexer import core
from kvindex.indexer.buffers import EngineHashes, Tokens


class TraceRequest(NamedTuple):
    """One request of a trace, or one prompt of a batch."""

    arrival: float
    """In seconds from the trace's start."""
    ids: Tokens
    """Each stands for `tokens_per_id` equal tokens, so that a trace of block hashes stays small."""
    prompt_tokens: int
    output_tokens: int
    tokens_per_id: int = 1
    salt: str | None = None
    """Only requests with the same salt share blocks."""
    continues_batch: bool = False
    """Whether it came in one request with the prompt before it, and so goes to the same pod."""
    model: str = ""
    """The base model, or nothing if the trace names none."""
    salt_label: str = ""
    """Stands for its `cache_salt` in results, which must not show that: `salt 1`, or nothing for none."""

    def tokens(self) -> Tokens:
        """Return the prompt's token ids.

        >>> TraceRequest(0.0, array("I", [7, 9]), prompt_tokens=5, output_tokens=1, tokens_per_id=3).tokens()
        array('I', [7, 7, 7, 9, 9])
        """
        if self.tokens_per_id == 1:
            return self.ids
        repeated = np.frombuffer(self.ids, np.uint32).repeat(self.tokens_per_id)
        return array("I", repeated[: self.prompt_tokens].tobytes())

    def reusable_tokens(self, held_blocks: int, block_size: int) -> int:
        """Return how much of a held prefix an engine reuses. It always computes the prompt's last token."""
        return min(held_blocks, (self.prompt_tokens - 1) // block_size) * block_size


@dataclass(eq=False, slots=True)
class PrefixNode:
    """Consecutive blocks that belong to the same prompts."""

    hashes: EngineHashes
    parent: "PrefixNode | None"


class Job(NamedTuple):
    """A request, with its place in the trace and its prompt's whole blocks."""

    number: int
    request: TraceRequest
    path: list[PrefixNode]


class Batch(NamedTuple):
    """The jobs for which one pod is picked. Most requests have one."""

    number: int
    jobs: list[Job]

    @property
    def prompt_tokens(self) -> int:
        return sum(job.request.prompt_tokens for job in self.jobs)


class Workload:
    """The radix tree of a trace's prompts. `requests` are in order of arrival."""

    def __init__(self, requests: Sequence[TraceRequest], block_size: int) -> None:
        self.requests = requests
        self.prompt_tokens = sum(request.prompt_tokens for request in requests)
        self.reusable_tokens = 0
        """What one unlimited cache would save, if it had each prompt from the moment of its arrival."""
        self._by_first_hash: dict[int, PrefixNode] = {}
        self._ends: list[PrefixNode | None] = []
        for request in requests:
            seen_blocks = self._add(_hashes_of(request, block_size))
            self.reusable_tokens += request.reusable_tokens(seen_blocks, block_size)

    def jobs(self) -> Iterator[Job]:
        for number, (request, node) in enumerate(zip(self.requests, self._ends, strict=True)):
            path = []
            while node:
                path.append(node)
                node = node.parent
            yield Job(number, request, path[::-1])

    def batches(self) -> Iterator[Batch]:
        batch = Batch(0, [])
        for job in self.jobs():
            if batch.jobs and not job.request.continues_batch:
                yield batch
                batch = Batch(batch.number + 1, [])
            batch.jobs.append(job)
        if batch.jobs:
            yield batch

    def _add(self, hashes: EngineHashes) -> int:
        """Add a prompt, and return how many of its blocks an earlier one had."""
        seen, end = 0, None
        while seen < len(hashes) and (node := self._by_first_hash.get(hashes[seen])):
            shared = _count_shared(node.hashes, hashes, seen)
            end = node if shared == len(node.hashes) else self._split(node, shared)
            seen += shared
        if seen < len(hashes):
            end = self._by_first_hash[hashes[seen]] = PrefixNode(EngineHashes(hashes[seen:]), end)
        self._ends.append(end)
        return seen

    def _split(self, node: PrefixNode, num_blocks: int) -> PrefixNode:
        """Split a node, and return its new head. The node keeps its end, at which earlier prompts point."""
        head = PrefixNode(EngineHashes(node.hashes[:num_blocks]), node.parent)
        node.hashes, node.parent = EngineHashes(node.hashes[num_blocks:]), head
        self._by_first_hash.update({head.hashes[0]: head, node.hashes[0]: node})
        return head


def _hashes_of(request: TraceRequest, block_size: int) -> EngineHashes:
    seed = xxh64_intdigest((request.salt or "").encode())
    num_blocks = request.prompt_tokens // block_size
    return EngineHashes(core.chain_keys(request.tokens(), 0, num_blocks, seed, block_size, 0))


def _count_shared(own: EngineHashes, prompt: EngineHashes, start: int) -> int:
    """Count the blocks that a node and a prompt share. Hashes are chained, so after one differs, all do."""
    most = min(len(own), len(prompt) - start)
    return bisect_left(range(most), True, key=lambda i: own[i] != prompt[start + i])
