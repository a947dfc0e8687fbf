"""A trace's requests, and the radix tree of their prompts.

A node ends wherever two prompts part or one ends. So all its blocks belong to the same prompts, and a
modelled cache can move them as one:

    prompt 1   a b c d          nodes   [a b] [c d]
    prompt 2   a b e                    [a b] [e]
    prompt 3   a b c d f g              [a b] [c d] [f g]

A trace has no replies. But if a prompt repeats the whole of an earlier one, and goes on for at least that
one's output, it is taken for the next turn. It then shows the reply, whose blocks the engine already has.
"""

import random
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xxhash import xxh64_intdigest

from kvindex.indexer import core
from kvindex.indexer.buffers import EngineHashes, Tokens, no_keys

_LAST_TOKEN = 2**32 - 1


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
    is_hashed: bool = False
    """Whether its ids are hashes of blocks. The last changes as its block fills, which hides a next turn."""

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

    def loadable_tokens(self, held_blocks: int, block_size: int) -> int:
        """The same for a tier. Of a whole prompt, it loads the last block too, and one token is computed."""
        return min(held_blocks * block_size, self.prompt_tokens - 1)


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
    reply: Sequence[PrefixNode] = ()
    """The blocks that its output fills."""
    next_turn: TraceRequest | None = None

    def hashes(self) -> EngineHashes:
        """Return the hashes of its prompt's blocks, and then its reply's."""
        hashes = no_keys()
        for node in (*self.path, *self.reply):
            hashes += node.hashes
        return EngineHashes(hashes)

    def tokens(self, start: int, stop: int) -> Tokens:
        """Return some tokens of its prompt and reply. A reply that no prompt repeats is made up."""
        beyond = stop - self.request.prompt_tokens
        if beyond > 0 and self.next_turn:
            return self.next_turn.tokens()[start:stop]
        own = self.request.tokens()[start:stop]
        return own + array("I", [_LAST_TOKEN - self.number]) * (stop - start - len(own))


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
        """What one unlimited cache would save, if it had each prompt and reply from the request's arrival."""
        self.loadable_tokens = 0
        """The same for an unlimited tier."""
        self._block_size = block_size
        self._by_first_hash: dict[int, PrefixNode] = {}
        self._ends: list[PrefixNode | None] = []
        self._replies: dict[int, tuple[PrefixNode | None, TraceRequest | None]] = {}
        """By request: the end of its reply, and its next turn."""
        self._last_turns: dict[PrefixNode | str | None, dict[bytes, int]] = {}
        """The requests with no next turn yet: by last whole block or else salt, then by the tokens left."""
        for number, request in enumerate(requests):
            tokens = request.tokens()
            seen_blocks = self._add(_hashes_of(tokens, request.salt, block_size))
            if not request.is_hashed:
                seen_blocks = self._follow_turn(number, tokens, seen_blocks)
                whole = len(tokens) - len(tokens) % block_size
                turns = self._last_turns.setdefault(self._ends[number] or request.salt, {})
                turns[tokens[whole:].tobytes()] = number
            self.reusable_tokens += request.reusable_tokens(seen_blocks, block_size)
            self.loadable_tokens += request.loadable_tokens(seen_blocks, block_size)
        self._last_turns.clear()
        self.repeated_replies = len(self._replies)
        self._make_up_replies()

    def jobs(self) -> Iterator[Job]:
        for number, (request, end) in enumerate(zip(self.requests, self._ends, strict=True)):
            reply_end, next_turn = self._replies.get(number, (end, None))
            yield Job(number, request, _path(None, end), _path(end, reply_end), next_turn)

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

    def _follow_turn(self, number: int, tokens: Tokens, seen_blocks: int) -> int:
        """Find the request whose reply this prompt is the first to show. Return the blocks seen with it."""
        request, size = self.requests[number], self._block_size
        depth = len(tokens) // size
        for node in (*reversed(_path(None, self._ends[number])), None):
            turns = self._last_turns.get(node or request.salt, {}) if depth <= seen_blocks else {}
            lengths = range(size) if len(turns) > size else {len(rest) // tokens.itemsize for rest in turns}
            for length in sorted(lengths, reverse=True):
                rest = tokens[depth * size : depth * size + length].tobytes()
                if (turn := turns.get(rest)) is None:
                    continue
                earlier = self.requests[turn]
                num_blocks = self._blocks_at_end(earlier)
                has_room = earlier.prompt_tokens + earlier.output_tokens <= len(tokens)
                if has_room and earlier.arrival < request.arrival and num_blocks > seen_blocks:
                    self._replies[turns.pop(rest)] = self._end_at(number, num_blocks), request
                    return num_blocks
            depth -= len(node.hashes) if node else 0
        return seen_blocks

    def _blocks_at_end(self, request: TraceRequest) -> int:
        """Count the whole blocks that a request leaves. Its last token is never fed back."""
        return (request.prompt_tokens + request.output_tokens - 1) // self._block_size

    def _end_at(self, number: int, num_blocks: int) -> PrefixNode:
        """Return a node that ends after so many blocks of a prompt."""
        for node in _path(None, self._ends[number]):
            if num_blocks <= len(node.hashes):
                break
            num_blocks -= len(node.hashes)
        return node if num_blocks == len(node.hashes) else self._split(node, num_blocks)

    def _make_up_replies(self) -> None:
        """Give blocks of their own to the replies that no prompt repeats, since those take room too."""
        generator = random.Random(0)
        for number, (request, end) in enumerate(zip(self.requests, self._ends, strict=True)):
            num_blocks = self._blocks_at_end(request) - request.prompt_tokens // self._block_size
            if num_blocks and not request.is_hashed and number not in self._replies:
                hashes = EngineHashes(array("Q", generator.randbytes(8 * num_blocks)))
                self._replies[number] = PrefixNode(hashes, end), None

    def _split(self, node: PrefixNode, num_blocks: int) -> PrefixNode:
        """Split a node, and return its new head. The node keeps its end, at which earlier prompts point."""
        head = PrefixNode(EngineHashes(node.hashes[:num_blocks]), node.parent)
        node.hashes, node.parent = EngineHashes(node.hashes[num_blocks:]), head
        self._by_first_hash.update({head.hashes[0]: head, node.hashes[0]: node})
        return head


def _path(after: PrefixNode | None, end: PrefixNode | None) -> list[PrefixNode]:
    path = []
    while end and end is not after:
        path.append(end)
        end = end.parent
    return path[::-1]


def _hashes_of(tokens: Tokens, salt: str | None, block_size: int) -> EngineHashes:
    seed = xxh64_intdigest((salt or "").encode())
    return EngineHashes(core.chain_keys(tokens, 0, len(tokens) // block_size, seed, block_size, 0))


def _count_shared(own: EngineHashes, prompt: EngineHashes, start: int) -> int:
    """Count the blocks that a node and a prompt share. Hashes are chained, so after one differs, all do."""
    most = min(len(own), len(prompt) - start)
    return bisect_left(range(most), True, key=lambda i: own[i] != prompt[start + i])
