"""The event streams and prompts that the index is measured with. All are seeded."""

import random
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from kvindex.app.tools.engine import WireEvent, removed_event, stored_event
from kvindex.indexer import core

MODEL = "bench"
VOCABULARY = 128_000
ENTRIES = 1_000_000
PREFILL_TOKENS = 2048
"""An engine announces a long prompt one scheduler step at a time."""
CACHE_BLOCKS = 16_384
STEP_SECONDS = 0.004
"""Between one warm pod's messages."""


class Message(NamedTuple):
    pod: str
    seq: int
    payload: bytes

    @property
    def frames(self) -> list[bytes]:
        return [f"kv@{self.pod}@{MODEL}".encode(), self.seq.to_bytes(8, "big"), self.payload]


class Probe(NamedTuple):
    """Prompts of one kind, and the `cached_tokens` by pod that each must get."""

    prompts: list[list[int]]
    expected: dict[str, int]


@dataclass
class Workload:
    block_size: int
    messages: list[Message] = field(default_factory=list)
    entries: int = 0
    blocks: int = 0
    """Blocks stored and removed."""
    probes: dict[str, Probe] = field(default_factory=dict)
    last_seq: dict[str, int] = field(default_factory=dict)
    rng: random.Random = field(default_factory=lambda: random.Random(1))

    def tokens(self, count: int) -> list[int]:
        tokens: list[int] = (np.frombuffer(self.rng.randbytes(4 * count), np.uint32) % VOCABULARY).tolist()
        return tokens

    def hashes(self, tokens: Sequence[int], parent: int | None) -> list[int]:
        size = self.block_size
        return core.chain_keys(array("I", tokens), 0, len(tokens) // size, parent or 0, size, 0).tolist()

    def store(
        self, pod: str, tokens: Sequence[int], parent: int | None = None, step: int = PREFILL_TOKENS
    ) -> list[int]:
        """Announce the tokens, `step` to a message. Returns their engine hashes, which all pods share."""
        size, hashes = self.block_size, self.hashes(tokens, parent)
        for start in range(0, len(tokens), step):
            some = hashes[start // size : (start + step) // size]
            event = stored_event(some, parent, tokens[start : start + step], size)
            if size == 1:  # SGLang's form.
                event = {name: event[name] for name in list(event)[:7]}
            self.send(pod, event)
            parent = some[-1]
        self.entries += len(hashes)
        self.blocks += len(hashes)
        return hashes

    def mark(self) -> list[int]:
        """Have every pod store one more block. Returns a prompt that only that block matches."""
        prompt = self.tokens(self.block_size + 1)
        for pod in self.last_seq:
            self.store(pod, prompt[:-1])
        return prompt

    def remove(self, pod: str, hashes: Sequence[int]) -> None:
        self.send(pod, removed_event(hashes))
        self.entries -= len(hashes)
        self.blocks += len(hashes)

    def send(self, pod: str, *events: WireEvent) -> None:
        seq = self.last_seq[pod] = self.last_seq.get(pod, -1) + 1
        self.messages.append(Message(pod, seq, msgspec.msgpack.encode([float(seq), events, 0])))


@dataclass
class _Request:
    """A request's tokens, and the hashes of those of its blocks that are still cached."""

    tokens: list[int] = field(default_factory=list)
    hashes: list[int] = field(default_factory=list)


class WarmFleet:
    """Pods with full caches, whose messages are shaped as vLLM's: each evicted block is an event of its own.

    Send `load.messages` first, which fill the caches, and then the steps in the order in which they were
    made, with `STEP_SECONDS` between those of one pod.
    """

    def __init__(self, num_pods: int = 8) -> None:
        self.load, self.pods = Workload(16), pod_names(num_pods)
        self._ended: dict[str, deque[_Request]] = {pod: deque() for pod in self.pods}
        self._running: dict[str, deque[_Request]] = {pod: deque() for pod in self.pods}
        self._evicted: dict[str, _Request] = {}
        for _ in range(CACHE_BLOCKS * 16 // PREFILL_TOKENS):
            for pod in self.pods:
                self.load.send(pod, self._prefill(pod))
        self.load.entries = self.load.blocks = CACHE_BLOCKS * num_pods

    def prefill_steps(self, count: int) -> list[Message]:
        """That many for each pod. Each has 128 removals, and a store of a new prompt's 128 blocks."""
        blocks = range(PREFILL_TOKENS // 16)
        return self._steps(count, lambda pod: [*(self._evict(pod) for _ in blocks), self._prefill(pod)])

    def decode_steps(self, count: int) -> list[Message]:
        """That many for each pod. In each, three running requests evict a block and store one."""
        return self._steps(
            count,
            lambda pod: [
                event for each in self._running[pod] for event in (self._evict(pod), self._extend(each, 16))
            ],
        )

    def probes(self) -> list[Probe]:
        """Prompts that are running, being evicted and gone, as they stand after all the steps so far.

        Each has a token after its last block, so that no last-token rule applies.
        """
        return [
            Probe([[*request.tokens, 0]], {pod: 16 * len(request.hashes)} if request.hashes else {})
            for pod in self.pods
            for request in (*self._running[pod], self._ended[pod][0], self._evicted.get(pod))
            if request
        ]

    def _steps(self, count: int, events_of: Callable[[str], list[WireEvent]]) -> list[Message]:
        steps = Workload(16, last_seq=self.load.last_seq)
        for _ in range(count):
            for pod in self.pods:
                steps.send(pod, *events_of(pod))
        return steps.messages

    def _prefill(self, pod: str) -> WireEvent:
        running = self._running[pod]
        if len(running) == 3:
            self._ended[pod].append(running.popleft())
        running.append(_Request())
        return self._extend(running[-1], PREFILL_TOKENS)

    def _extend(self, request: _Request, num_tokens: int) -> WireEvent:
        tokens, parent = self.load.tokens(num_tokens), request.hashes[-1] if request.hashes else None
        hashes = self.load.hashes(tokens, parent)
        request.tokens += tokens
        request.hashes += hashes
        return stored_event(hashes, parent, tokens, 16)

    def _evict(self, pod: str) -> WireEvent:
        """Evict the last block of the request that ended first."""
        ended = self._ended[pod]
        engine_hash = ended[0].hashes.pop()
        if not ended[0].hashes:
            self._evicted[pod] = ended.popleft()
        return {"type": "BlockRemoved", "block_hashes": [engine_hash], "medium": "GPU", "group_idx": 0}


def pod_names(count: int) -> list[str]:
    return [f"10.0.{i // 250}.{i % 250 + 1}:8000" for i in range(count)]


def shared_prompts(
    block_size: int, system_prompts: int, long_prompt: bool, entries: int = ENTRIES, num_pods: int = 8
) -> Workload:
    """All pods hold the same 8k-token system prompts. Conversations, each on two pods, make up the rest."""
    load, pods = Workload(block_size), pod_names(num_pods)

    def everywhere(prompts: list[list[int]]) -> Probe:
        return Probe(prompts, dict.fromkeys(pods, len(prompts[0]) - block_size))

    prompts = [load.tokens(8192) for _ in range(system_prompts)]
    ends = [{pod: load.store(pod, prompt)[-1] for pod in pods} for prompt in prompts]
    load.probes["1k"] = everywhere([prompt[:1024] for prompt in prompts])
    load.probes["8k"] = everywhere(prompts)
    load.probes["8k miss"] = Probe([load.tokens(8192)], {})
    if long_prompt:
        prompt = load.tokens(131_072)
        for pod in pods:
            load.store(pod, prompt)
        load.probes["128k"] = everywhere([prompt])
    while load.entries < entries:
        parents, tokens = load.rng.choice(ends), load.tokens(PREFILL_TOKENS)
        tokens[0] = len(load.messages) % VOCABULARY  # Or two might share a first block of one token.
        for pod in load.rng.sample(pods, 2):
            load.store(pod, tokens, parents[pod])
    return load


def nothing_shared() -> Workload:
    """No block is on two pods, which costs the most memory."""
    load, pods = Workload(16), pod_names(8)
    while load.entries < ENTRIES:
        load.store(load.rng.choice(pods), load.tokens(PREFILL_TOKENS))
    return load


def decoding() -> Workload:
    """One block a message, as an engine sends them while it generates."""
    load = Workload(16)
    for pod in pod_names(8):
        load.store(pod, load.tokens(16 * 12_500), step=16)
    load.messages.sort(key=lambda message: message.seq)
    return load


def evicting() -> Workload:
    """8 full pods each evict their oldest prompt, from its end, for each new one that they store."""
    load, pods = Workload(16), pod_names(8)
    held: dict[str, deque[list[int]]] = {pod: deque() for pod in pods}
    while load.blocks < 2 * ENTRIES:
        for pod in pods:
            if load.entries >= ENTRIES // 4:
                load.remove(pod, held[pod].popleft()[::-1])
            held[pod].append(load.store(pod, load.tokens(PREFILL_TOKENS)))
    return load


def ragged_prefix() -> Workload:
    """1,000 pods store one 8k-token prompt, and each evicts it back to a depth of its own."""
    load, pods = Workload(16), pod_names(1000)
    prompt, expected = load.tokens(8192), {}
    for pod in pods:
        depth = load.rng.randrange(1, 512)
        load.remove(pod, load.store(pod, prompt)[: depth - 1 : -1])
        expected[pod] = 16 * depth
    load.probes["8k"] = Probe([prompt], expected)
    while load.entries < ENTRIES:
        load.store(load.rng.choice(pods), load.tokens(PREFILL_TOKENS))
    return load
