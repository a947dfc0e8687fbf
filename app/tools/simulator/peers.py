"""Other projects' routing policies, each from its formula.

Each reads the same exact index as `/v1/route`, and learns of every first token and every end at once.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.policies import EventIndex, EventPolicy, InFlight, Pick, least
from kvindex.app.tools.simulator.workload import Batch, Job, PrefixNode
from kvindex.indexer.routing.picker import RouteSettings

STICKY_SHARE = 0.8
STICKY_EXCESS_TOKENS = 286_704
SGLANG_SHARE = 0.5
SGLANG_GAP = 32
SGLANG_RATIO = 1.1


class _Prompts:
    """Some prompts that a router has sent to one pod."""

    def __init__(self) -> None:
        self.num_blocks = 0
        """Those that several share count once."""
        self._users: Counter[PrefixNode] = Counter()

    def shared_blocks(self, job: Job) -> int:
        return sum(len(node.hashes) for node in job.path if node in self._users)

    def add(self, job: Job) -> None:
        self.num_blocks += sum(len(node.hashes) for node in job.path) - self.shared_blocks(job)
        self._users.update(job.path)

    def remove(self, job: Job) -> None:
        for node in job.path:
            self._users[node] -= 1
            if not self._users[node]:
                del self._users[node]
                self.num_blocks -= len(node.hashes)


class _Peer(EventPolicy):
    """A policy that goes by a formula over each pod's hit and load."""

    credits_sent_prompts = False
    """Whether a prompt counts as cached from the moment that it is sent."""

    def __init__(
        self, assumptions: Assumptions, settings: RouteSettings, events: EventIndex | None = None
    ) -> None:
        super().__init__(assumptions, settings, events)
        self._active = [_Prompts() for _ in range(assumptions.pods)]
        self._prefilling = [_Prompts() for _ in range(assumptions.pods)]

    def pick(self, batch: Batch, in_flight: InFlight, now: float) -> Pick:
        to_compute = [batch.prompt_tokens] * self._assumptions.pods
        for job in batch.jobs:
            for pod, cached in self.events.cached_tokens(job.request).items():
                sent = self._prefilling[pod].shared_blocks(job) if self.credits_sent_prompts else 0
                to_compute[pod] -= max(
                    cached, job.request.reusable_tokens(sent, self._assumptions.block_size)
                )
        pod = self._choose(batch, to_compute, in_flight)
        for job in batch.jobs:
            self._active[pod].add(job)
            self._prefilling[pod].add(job)
        return Pick(pod, to_compute[pod])

    def see_first_token(self, job: Job, pod: int) -> None:
        self._prefilling[pod].remove(job)

    def see_end(self, job: Job, pod: int) -> None:
        self._active[pod].remove(job)

    @abstractmethod
    def _choose(self, batch: Batch, to_compute: Sequence[int], in_flight: InFlight) -> int: ...


class LMetric(_Peer):
    """Picks the least product of the prefill, with this prompt's, and the requests, with this one."""

    def _choose(self, batch: Batch, to_compute: Sequence[int], in_flight: InFlight) -> int:
        terms = zip(to_compute, in_flight.prefill_tokens, in_flight.requests, strict=True)
        return least(
            [(queued + new) * (requests + 1) for new, queued, requests in terms], in_flight.up, batch
        )


class Dynamo(_Peer):
    """Picks the least sum of the blocks to prefill and the distinct blocks of the running prompts."""

    def _choose(self, batch: Batch, to_compute: Sequence[int], in_flight: InFlight) -> int:
        size = self._assumptions.block_size
        costs = [
            (queued + new) / size + active.num_blocks - sum(map(active.shared_blocks, batch.jobs))
            for new, queued, active in zip(to_compute, in_flight.prefill_tokens, self._active, strict=True)
        ]
        return least(costs, in_flight.up, batch)


class LlmdBlend(_Peer):
    """Picks llm-d's best blend of the hit, the engine's queue and its free cache, which it reads live."""

    credits_sent_prompts = True

    def _choose(self, batch: Batch, to_compute: Sequence[int], in_flight: InFlight) -> int:
        gauges = [read() for read in in_flight.gauges]
        queues = [gauges[pod].waiting for pod in in_flight.up]
        gap, total = max(queues) - min(queues) or 1, batch.prompt_tokens
        costs = [
            2 * new / total + waiting / gap + cache_usage
            for new, (waiting, cache_usage) in zip(to_compute, gauges, strict=True)
        ]
        return least(costs, in_flight.up, batch)


class LlmdSticky(_Peer):
    """Picks the least prefill among pods that hold 80% of the prompt, unless those are far behind."""

    credits_sent_prompts = True

    def _choose(self, batch: Batch, to_compute: Sequence[int], in_flight: InFlight) -> int:
        queued, total = in_flight.prefill_tokens, batch.prompt_tokens
        sticky = [pod for pod in in_flight.up if (total - to_compute[pod]) / total >= STICKY_SHARE]
        others = [queued[pod] for pod in set(in_flight.up).difference(sticky)]
        if sticky and others and min(queued[pod] for pod in sticky) - min(others) > STICKY_EXCESS_TOKENS:
            sticky = []
        costs = [own + new for own, new in zip(queued, to_compute, strict=True)]
        return least(costs, sticky or in_flight.up, batch)


class Sglang(_Peer):
    """Picks the best hit if it is over half the prompt and the load is even, and else the fewest requests."""

    credits_sent_prompts = True

    def _choose(self, batch: Batch, to_compute: Sequence[int], in_flight: InFlight) -> int:
        pods, loads = in_flight.up, [in_flight.requests[pod] for pod in in_flight.up]
        is_uneven = max(loads) - min(loads) > SGLANG_GAP and max(loads) > SGLANG_RATIO * min(loads)
        best = min(to_compute[pod] for pod in pods)
        if not is_uneven and 1 - best / batch.prompt_tokens > SGLANG_SHARE:
            pods = [pod for pod in pods if to_compute[pod] == best]
        return least(in_flight.requests, pods, batch)


PEERS: dict[str, type[EventPolicy]] = {
    "lmetric": LMetric,
    "dynamo": Dynamo,
    "llm-d-blend": LlmdBlend,
    "llm-d-sticky": LlmdSticky,
    "sglang": Sglang,
}
