"""Runs several policies on one trace, and gives the figures by which they are compared."""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.policies import POLICIES
from kvindex.app.tools.simulator.run import Served, run_policy
from kvindex.app.tools.simulator.trace import Trace
from kvindex.app.tools.simulator.workload import Workload
from kvindex.indexer.routing.picker import RouteSettings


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
    )
    results = [summarize(name, served, total, assumptions.pods) for name, served in runs.items()]
    return Comparison(facts, assumptions, route, Bound(reusable / total, total - reusable), results), runs
