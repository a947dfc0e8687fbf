"""Runs policies through a workload, and gives the figures by which they are compared."""

import heapq
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

import msgspec
import numpy as np

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.catalog import POLICIES
from kvindex.app.tools.simulator.pod import ModelledPod, Step, encode_batch
from kvindex.app.tools.simulator.policies import EventIndex, InFlight, Policy
from kvindex.app.tools.simulator.trace import Trace
from kvindex.app.tools.simulator.workload import Batch, Job, Workload
from kvindex.indexer.routing.picker import RouteSettings


class Served(NamedTuple):
    """How one request fared."""

    pod: int
    arrival: float
    ttft: float
    """Seconds from arrival to the first token."""
    prefill_tokens: int
    expected_prefill_tokens: int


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
        self._pods = [ModelledPod(assumptions) for _ in range(assumptions.pods)]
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
        self._pods[0] = ModelledPod(self._assumptions)
        self._gauges[0] = self._pods[0].gauges
        if self._index:
            self._index.restart(0, now)

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (time, next(self._serials), action))

    def _see_replies(self, pod: int, step: Step) -> None:
        for job, cached_tokens in step.first_tokens:
            arrival, (router, in_flight, expected) = self._arrival(job), self._sent[job.number]
            in_flight.prefill_tokens[pod] -= expected
            router.see_first_token(job, pod)
            computed = job.request.prompt_tokens - cached_tokens
            self.served[job.number] = Served(pod, arrival, step.end - arrival, computed, expected)
        for job in step.finished:
            router, in_flight, _ = self._sent.pop(job.number)
            in_flight.requests[pod] -= 1
            router.see_end(job, pod)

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


def summarize(policy: str, served: Sequence[Served], prompt_tokens: int, num_pods: int) -> PolicyResult:
    requests, tokens = [0] * num_pods, [0] * num_pods
    for one in served:
        requests[one.pod] += 1
        tokens[one.pod] += one.prefill_tokens
    total = sum(tokens)
    ttft = Percentiles(*np.percentile([one.ttft for one in served], [50, 90, 99]).tolist())
    spread = max(tokens) * num_pods / total
    return PolicyResult(policy, 1 - total / prompt_tokens, total, spread, ttft, requests, tokens)


class TraceFacts(msgspec.Struct, frozen=True):
    """The size of a trace."""

    file: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    seconds: float
    """From the first arrival to the last, after any speed-up."""
    assumed_rate: float | None
    notes: list[str]
    """What was left out of it, or assumed."""


class Bound(msgspec.Struct, frozen=True):
    """What one unlimited cache would achieve."""

    hit_rate: float
    prefill_tokens: int


class Comparison(msgspec.Struct, frozen=True):
    """The outcome of a simulation, as `--json` prints it."""

    trace: TraceFacts
    assumptions: Assumptions
    route: RouteSettings
    bound: Bound
    policies: list[PolicyResult]


def compare(
    file: str,
    trace: Trace,
    policies: Sequence[str],
    assumptions: Assumptions,
    route: RouteSettings,
    on_start: Callable[[str], None],
) -> tuple[Comparison, dict[str, list[Served]]]:
    """Run each policy. Return the figures, and how each request fared under each policy."""
    requests = trace.requests
    workload = Workload(requests, assumptions.block_size)
    total, reusable = workload.prompt_tokens, workload.reusable_tokens
    runs = {}
    for name in policies:
        on_start(name)
        runs[name] = run_policy(workload, POLICIES[name](assumptions, route), assumptions)
    facts = TraceFacts(
        file,
        len(requests),
        total,
        sum(request.output_tokens for request in requests),
        requests[-1].arrival / assumptions.speed_up,
        trace.assumed_rate,
        trace.notes,
    )
    results = [summarize(name, served, total, assumptions.pods) for name, served in runs.items()]
    return Comparison(facts, assumptions, route, Bound(reusable / total, total - reusable), results), runs
