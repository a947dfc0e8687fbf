"""Running several policies on one trace."""

from collections.abc import Callable, Sequence

import msgspec

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.policies import POLICIES
from kvindex.app.tools.simulator.results import Result, summarize
from kvindex.app.tools.simulator.run import Served, run_policy
from kvindex.app.tools.simulator.trace import Trace
from kvindex.app.tools.simulator.workload import Workload
from kvindex.indexer.routing.picker import RouteSettings


class TraceFacts(msgspec.Struct, frozen=True):
    file: str
    requests: int
    prompt_tokens: int
    output_tokens: int
    seconds: float
    """From the first arrival to the last, after any speed-up."""
    assumed_rate: float | None


class Bound(msgspec.Struct, frozen=True):
    """What one unlimited cache would do."""

    hit_rate: float
    prefill_tokens: int


class Comparison(msgspec.Struct, frozen=True):
    trace: TraceFacts
    assumptions: Assumptions
    route: RouteSettings
    bound: Bound
    policies: list[Result]


def compare(
    file: str,
    trace: Trace,
    policies: Sequence[str],
    assumptions: Assumptions,
    route: RouteSettings,
    on_start: Callable[[str], None],
) -> tuple[Comparison, dict[str, list[Served]]]:
    """The figures, and how each request fared under each policy."""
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
