"""Runs a policy through a workload, and gives the figures by which runs are compared."""

import heapq
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from statistics import fmean
from typing import NamedTuple

import msgspec
import numpy as np

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.cache import BlockPool
from kvindex.app.tools.simulator.pod import Hit, ModelledPod, Offloaded, Step, encode_batch, encode_shared
from kvindex.app.tools.simulator.policies import EventIndex, InFlight, Policy
from kvindex.app.tools.simulator.workload import Batch, Job, TraceRequest, Workload

MAX_PARTS = 20
"""The most rows of a split by model or by salt."""


class Served(NamedTuple):
    """How one request fared."""

    pod: int
    arrival: float
    ttft: float
    """Seconds from arrival to the first token."""
    prefill_tokens: int
    expected_prefill_tokens: int
    hit: Hit


def run_policy(workload: Workload, policy: Policy, assumptions: Assumptions) -> list[Served]:
    """Return how each request fared, in order of arrival. A policy serves for one run."""
    simulation = _Simulation(policy, assumptions)
    for batch in workload.batches():
        simulation.send(batch)
    simulation.advance(math.inf)
    return [served for _, served in sorted(simulation.served.items())]


class _Sent(NamedTuple):
    """A request that has not ended, as its router knows it."""

    router: Policy
    in_flight: InFlight
    expected_prefill_tokens: int


class _Simulation:
    """A fleet under one policy.

    Pods run ahead to the end of a step. What they did reaches a router only when its time has come.
    """

    def __init__(self, policy: Policy, assumptions: Assumptions) -> None:
        self.served: dict[int, Served] = {}
        self._index = policy.events
        self._assumptions = assumptions
        self._shared = BlockPool(assumptions.shared_blocks)
        self._pods = [ModelledPod(assumptions, self._shared) for _ in range(assumptions.pods)]
        self._gauges = [pod.gauges for pod in self._pods]
        self._routers = [
            (router, InFlight([0] * assumptions.pods, [0] * assumptions.pods, [], self._gauges))
            for router in (policy, *(policy.another() for _ in range(1, assumptions.routers)))
        ]
        self._balancer = random.Random(0)
        self._sent: dict[int, _Sent] = {}
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = count()
        left = assumptions.restart_seconds
        self._return_time = math.inf if left is None else left + assumptions.away_seconds

    def send(self, batch: Batch) -> None:
        now, total = self._arrival(batch.jobs[0]), batch.prompt_tokens
        if now >= self._return_time:
            self._restart()
        self.advance(now)
        router, in_flight = self._balancer.choice(self._routers)
        in_flight.up[:] = self._assumptions.pods_up(now)
        pod, expected = router.pick(batch, in_flight, now)
        for job in batch.jobs:
            own = expected * job.request.prompt_tokens // total
            self._sent[job.number] = _Sent(router, in_flight, own)
            in_flight.requests[pod] += 1
            in_flight.prefill_tokens[pod] += own
            self._pods[pod].submit(job, now)

    def advance(self, now: float) -> None:
        for number, pod in enumerate(self._pods):
            for step in pod.run_until(now):
                if step.first_tokens or step.finished:
                    self._at(step.end, partial(self._see_replies, number, step))
                if step.changes and self._index:
                    heard = step.end + self._assumptions.event_delay
                    self._at(heard, partial(self._hear_events, self._index, number, pod, step))
        while self._due and self._due[0][0] <= now:
            heapq.heappop(self._due)[2]()

    def _restart(self) -> None:
        """Put an empty pod in the first one's place. The old one still finishes its requests, unheard."""
        now, self._return_time = self._return_time, math.inf
        self.advance(now)
        for step in self._pods[0].run_until(math.inf):
            self._at(step.end, partial(self._see_replies, 0, step))
        self._pods[0] = ModelledPod(self._assumptions, self._shared)
        self._gauges[0] = self._pods[0].gauges
        if self._index:
            self._index.restart(0, now)

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (time, next(self._serials), action))

    def _see_replies(self, pod: int, step: Step) -> None:
        for job, hit in step.first_tokens:
            arrival, (router, in_flight, expected) = self._arrival(job), self._sent[job.number]
            in_flight.prefill_tokens[pod] -= expected
            router.see_first_token(job, pod)
            computed = job.request.prompt_tokens - sum(hit)
            self.served[job.number] = Served(pod, arrival, step.end - arrival, computed, expected, hit)
            if self._assumptions.shared_blocks:
                self._share(job, step.end)
        for job in step.finished:
            router, in_flight, _ = self._sent.pop(job.number)
            in_flight.requests[pod] -= 1
            router.see_end(job, pod)

    def _share(self, job: Job, now: float) -> None:
        kept = self._shared.keep(job.path)
        if self._index and kept.stop > kept.start:
            payload = encode_shared(Offloaded(job, kept), now)
            self._at(now + self._assumptions.event_delay, partial(self._index.receive_shared, payload))

    def _hear_events(self, index: EventIndex, number: int, pod: ModelledPod, step: Step) -> None:
        if pod is self._pods[number]:
            index.receive(number, encode_batch(step, self._assumptions.block_size))

    def _arrival(self, job: Job) -> float:
        return job.request.arrival / self._assumptions.speed_up


class Percentiles(msgspec.Struct, frozen=True):
    """A distribution's median and tail."""

    p50: float
    p90: float
    p99: float


class Part(msgspec.Struct, frozen=True):
    """The figures of one model's or one salt's requests."""

    name: str
    requests: int
    prompt_tokens: int
    hit_rate: float
    mean_ttft_seconds: float


class PolicyResult(msgspec.Struct, frozen=True):
    """The figures of one policy's run."""

    policy: str
    hit_rate: float
    """The share of all prompt tokens that came from a cache."""
    prefill_tokens: int
    load_spread: float
    """The busiest pod's prefill tokens over the mean. 1 is even."""
    ttft_seconds: Percentiles
    requests_by_pod: list[int]
    prefill_tokens_by_pod: list[int]
    mean_ttft_seconds: float
    hit_rate_by_tier: dict[str, float]
    by_model: list[Part]
    by_salt: list[Part]


def summarize(
    policy: str, served: Sequence[Served], trace: Sequence[TraceRequest], num_pods: int
) -> PolicyResult:
    requests, tokens = [0] * num_pods, [0] * num_pods
    for one in served:
        requests[one.pod] += 1
        tokens[one.pod] += one.prefill_tokens
    total, prompt_tokens = sum(tokens), sum(request.prompt_tokens for request in trace)
    ttfts, hits = [one.ttft for one in served], np.sum([one.hit for one in served], axis=0) / prompt_tokens
    return PolicyResult(
        policy,
        1 - total / prompt_tokens,
        total,
        max(tokens) * num_pods / total,
        Percentiles(*np.percentile(ttfts, [50, 90, 99]).tolist()),
        requests,
        tokens,
        fmean(ttfts),
        dict(zip(Hit._fields, hits.tolist(), strict=True)),
        _split(served, (request.model or "no model" for request in trace)),
        _split(served, (request.salt_label or "no salt" for request in trace)),
    )


def _split(served: Sequence[Served], names: Iterable[str]) -> list[Part]:
    """Give the figures by name, the most prompt tokens first. The last part may stand for many names."""
    groups = defaultdict[str, list[Served]](list)
    for name, one in zip(names, served, strict=True):
        groups[name].append(one)
    parts = sorted((_part(*group) for group in groups.items()), key=lambda part: -part.prompt_tokens)
    if len(parts) > MAX_PARTS:
        rest = parts[MAX_PARTS - 1 :]
        parts[MAX_PARTS - 1 :] = [
            _part(f"{len(rest):,} others", [s for part in rest for s in groups[part.name]])
        ]
    return parts


def _part(name: str, served: Sequence[Served]) -> Part:
    cached = sum(sum(one.hit) for one in served)
    total = cached + sum(one.prefill_tokens for one in served)
    return Part(name, len(served), total, cached / total, fmean(one.ttft for one in served))
