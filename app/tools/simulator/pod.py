"""A modelled engine: a queue, steps that batch chunked prefill with decoding, and their events."""

import heapq
import math
from array import array
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from kvindex.app.tools.engine import WireEvent, removed_event, stored_event
from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.cache import BlockPool, Kept
from kvindex.app.tools.simulator.workload import Job
from kvindex.indexer.buffers import EngineHashes

SHARED_MEDIUM = "SHARED_STORAGE"
_ARRAY_32 = b"\xdd"
_UINT_TAGS = {4: 0xCE, 8: 0xCF}


class StoredRange(NamedTuple):
    """The newly computed blocks of a job's prompt or reply, from `start` up to `stop`."""

    job: Job
    start: int
    stop: int


class Offloaded(NamedTuple):
    """What a tier did to keep a job's prompt."""

    job: Job
    kept: Kept

    @property
    def stored(self) -> EngineHashes:
        return EngineHashes(self.job.hashes()[self.kept.start : self.kept.stop])


Change: TypeAlias = "StoredRange | EngineHashes | Offloaded"
"""Blocks that have entered a pod's GPU, the hashes of some that have left it, or a change in its CPU tier."""


class Hit(NamedTuple):
    """The tokens of a prompt that came from each place."""

    gpu: int
    cpu: int
    shared: int


class FirstToken(NamedTuple):
    """The end of a request's prefill."""

    job: Job
    hit: Hit


class Step(NamedTuple):
    """What a pod did in one step, which others learn when the step ends."""

    end: float
    first_tokens: list[FirstToken]
    finished: list[Job]
    changes: list[Change]


class Gauges(NamedTuple):
    """What an engine's metrics say of its load."""

    waiting: int
    cache_usage: float
    """The share of its cache that running requests hold."""


@dataclass(slots=True)
class _Prefill:
    """The request whose prompt is being computed."""

    job: Job
    hit: Hit
    computed_tokens: int
    announced_blocks: int


class ModelledPod:
    """One engine's queue, cache and clock. Every request must fit in the cache on its own."""

    def __init__(self, assumptions: Assumptions, shared: BlockPool) -> None:
        """The pod only reads `shared`. Pods run ahead of each other, so the fleet writes it."""
        self._assumptions = assumptions
        self._pool = BlockPool(assumptions.cache_blocks)
        self._cpu = BlockPool(assumptions.cpu_blocks)
        self._shared = shared
        self._clock = 0.0
        """When the next step can start."""
        self._num_steps = 0
        self._waiting: deque[Job] = deque()
        self._prefill: _Prefill | None = None
        self._decoding: list[tuple[int, Job]] = []
        """A heap, by the step that ends each."""
        self._context_tokens = 0

    def submit(self, job: Job, now: float) -> None:
        """Queue a request. The pod must have been run until `now`."""
        self._clock = max(self._clock, now)
        self._waiting.append(job)

    def gauges(self) -> Gauges:
        return Gauges(len(self._waiting), 1 - self._pool.unused_blocks / self._assumptions.cache_blocks)

    def run_until(self, now: float) -> list[Step]:
        """Take each step that starts before `now`, since no later arrival can change it. It may end later."""
        steps = []
        while self._clock < now and (self._waiting or self._prefill or self._decoding):
            steps.append(self._mixed_step() if self._can_prefill() else self._decode_steps(now))
        return steps

    def _can_prefill(self) -> bool:
        if self._prefill or not self._waiting:
            return self._prefill is not None
        return self._pool.has_room(self._waiting[0].path, self._private_blocks(self._waiting[0]))

    def _mixed_step(self) -> Step:
        assumptions, seconds = self._assumptions, self._decode_seconds()
        first_tokens: list[FirstToken] = []
        changes: list[Change] = []
        budget = assumptions.step_tokens
        while budget and self._can_prefill():
            prefill = self._prefill = self._prefill or self._admit(changes)
            budget -= self._compute(prefill, budget, changes)
            job = prefill.job
            if prefill.computed_tokens == job.request.prompt_tokens:
                first_tokens.append(FirstToken(job, prefill.hit))
                if assumptions.cpu_blocks and (kept := self._cpu.keep(job.path)).stop > kept.start:
                    changes.append(Offloaded(job, kept))
                heapq.heappush(self._decoding, (self._num_steps + job.request.output_tokens, job))
                self._context_tokens += _length(job)
                self._prefill = None
        self._clock += seconds + (assumptions.step_tokens - budget) / assumptions.prefill_speed
        self._num_steps += 1
        return Step(self._clock, first_tokens, self._finish(changes), changes)

    def _decode_steps(self, now: float) -> Step:
        """Take as one all the steps until a request ends or arrives, since they are alike."""
        seconds = self._decode_seconds()
        count = math.ceil(min(self._decoding[0][0] - self._num_steps, (now - self._clock) / seconds))
        self._clock += count * seconds
        self._num_steps += count
        changes: list[Change] = []
        return Step(self._clock, [], self._finish(changes), changes)

    def _decode_seconds(self) -> float:
        return 1 / self._assumptions.decode_speed + self._context_tokens / self._assumptions.context_speed

    def _admit(self, changes: list[Change]) -> _Prefill:
        """Start on the next request. The step waits while the tiers load what the GPU lacks."""
        job = self._waiting.popleft()
        held_blocks = self._pool.held_blocks(job.path)
        if evicted := self._pool.acquire(job.path, self._private_blocks(job)):
            changes.append(evicted)
        assumptions = self._assumptions
        on_gpu = job.request.reusable_tokens(held_blocks, assumptions.block_size)
        on_cpu, in_store = (
            job.request.loadable_tokens(tier.held_blocks(job.path), assumptions.block_size)
            for tier in (self._cpu, self._shared)
        )
        hit = Hit(on_gpu, max(0, on_cpu - on_gpu), max(0, in_store - max(on_gpu, on_cpu)))
        self._clock += hit.cpu / assumptions.cpu_load_speed + hit.shared / assumptions.shared_load_speed
        return _Prefill(job, hit, sum(hit), held_blocks)

    def _compute(self, prefill: _Prefill, budget: int, changes: list[Change]) -> int:
        """Compute one chunk of a prompt, and return its length in tokens."""
        chunk = min(budget, prefill.job.request.prompt_tokens - prefill.computed_tokens)
        prefill.computed_tokens += chunk
        full_blocks = prefill.computed_tokens // self._assumptions.block_size
        if full_blocks > prefill.announced_blocks:
            changes.append(StoredRange(prefill.job, prefill.announced_blocks, full_blocks))
            prefill.announced_blocks = full_blocks
        return chunk

    def _finish(self, changes: list[Change]) -> list[Job]:
        finished = []
        while self._decoding and self._decoding[0][0] <= self._num_steps:
            _, job = heapq.heappop(self._decoding)
            self._pool.release(job.path, self._private_blocks(job))
            if job.reply and (kept := self._pool.keep([*job.path, *job.reply])).stop > kept.start:
                changes.append(StoredRange(job, kept.start, kept.stop))
            self._context_tokens -= _length(job)
            finished.append(job)
        return finished

    def _private_blocks(self, job: Job) -> int:
        assumptions = self._assumptions
        return assumptions.blocks_for(_length(job)) - job.request.prompt_tokens // assumptions.block_size


def _length(job: Job) -> int:
    return job.request.prompt_tokens + job.request.output_tokens


def encode_batch(step: Step, block_size: int) -> bytes:
    """Encode a step's events as vLLM's msgpack, without a Python object for each token."""
    events = list[WireEvent]()
    for change in step.changes:
        if isinstance(change, StoredRange):
            events.append(_stored(change, block_size))
        elif isinstance(change, Offloaded):
            events += _offloaded(change)
        else:
            events.append(removed_event(_packed(change)))
    return msgspec.msgpack.encode([step.end, events, 0])


def encode_shared(change: Offloaded, now: float) -> bytes:
    """Encode a change in the shared tier as llm-d's storage does: only hashes, each event packed again."""
    events: list[list[object]] = [["BlockStored", _packed(change.stored), 0, [], 0, None, SHARED_MEDIUM]]
    if change.kept.evicted:
        events.insert(0, ["BlockRemoved", _packed(change.kept.evicted), SHARED_MEDIUM])
    return msgspec.msgpack.encode([now, [msgspec.msgpack.encode(event) for event in events]])


def _offloaded(change: Offloaded) -> Iterator[WireEvent]:
    """Write a change in the CPU tier as vLLM's offloading does by default, with hashes alone."""
    if change.kept.evicted:
        yield removed_event(_packed(change.kept.evicted)) | {"medium": "CPU"}
    event = stored_event((), None, (), 0) | {"block_hashes": _packed(change.stored), "medium": "CPU"}
    del event["extra_keys"], event["kv_cache_spec_kind"]
    yield event


def _stored(blocks: StoredRange, block_size: int) -> WireEvent:
    job, start, stop = blocks
    hashes = job.hashes()
    return stored_event((), hashes[start - 1] if start else None, (), block_size) | {
        "block_hashes": _packed(hashes[start:stop]),
        "token_ids": _packed(job.tokens(start * block_size, stop * block_size)),
        "extra_keys": None,
        "cache_salt": None if start else job.request.salt,
    }


def _packed(numbers: "array[int]") -> msgspec.Raw:
    """Encode numbers as a msgpack array.

    >>> msgspec.msgpack.decode(_packed(array("Q", [1, 2**63])))
    [1, 9223372036854775808]
    """
    width = numbers.itemsize
    items = np.empty(len(numbers), [("tag", "u1"), ("value", f">u{width}")])
    items["tag"], items["value"] = _UINT_TAGS[width], np.frombuffer(numbers, f"u{width}")
    return msgspec.Raw(_ARRAY_32 + len(numbers).to_bytes(4, "big") + items.tobytes())
