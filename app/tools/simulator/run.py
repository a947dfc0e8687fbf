"""One policy's run through a workload."""

import heapq
import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.pod import ModelledPod, Step
from kvindex.app.tools.simulator.policies import EventIndex, InFlight, Policy
from kvindex.app.tools.simulator.wire import encode_batch
from kvindex.app.tools.simulator.workload import Job, Workload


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
    for job in workload.jobs():
        simulation.send(job)
    simulation.advance(math.inf)
    return [served for _, served in sorted(simulation.served.items())]


class _Simulation:
    """A fleet under one policy.

    Pods run ahead to the end of a step. What they did reaches the router only when its time has come.
    """

    def __init__(self, policy: Policy, assumptions: Assumptions) -> None:
        self.served: dict[int, Served] = {}
        self._policy = policy
        self._assumptions = assumptions
        self._pods = [ModelledPod(assumptions) for _ in range(assumptions.pods)]
        self._in_flight = InFlight([0] * assumptions.pods, [0] * assumptions.pods)
        self._expected: dict[int, int] = {}
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = count()

    def send(self, job: Job) -> None:
        now = self._arrival(job)
        self.advance(now)
        pod, expected = self._policy.pick(job, self._in_flight, now)
        self._expected[job.number] = expected
        self._in_flight.requests[pod] += 1
        self._in_flight.prefill_tokens[pod] += expected
        self._pods[pod].submit(job, now)

    def advance(self, now: float) -> None:
        for number, pod in enumerate(self._pods):
            for step in pod.run_until(now):
                if step.first_tokens or step.num_finished:
                    self._at(step.end, partial(self._see_replies, number, step))
                if step.changes and (index := self._policy.events):
                    heard = step.end + self._assumptions.event_delay
                    self._at(heard, partial(self._hear_events, index, number, step))
        while self._due and self._due[0][0] <= now:
            heapq.heappop(self._due)[2]()

    def _at(self, time: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._due, (time, next(self._serials), action))

    def _see_replies(self, pod: int, step: Step) -> None:
        self._in_flight.requests[pod] -= step.num_finished
        for job, cached_tokens in step.first_tokens:
            arrival, expected = self._arrival(job), self._expected.pop(job.number)
            self._in_flight.prefill_tokens[pod] -= expected
            computed = job.request.prompt_tokens - cached_tokens
            self.served[job.number] = Served(pod, arrival, step.end - arrival, computed, expected)

    def _hear_events(self, index: EventIndex, pod: int, step: Step) -> None:
        index.receive(pod, encode_batch(step.end, step.changes, self._assumptions.block_size))

    def _arrival(self, job: Job) -> float:
        return job.request.arrival / self._assumptions.speed_up
