"""Runs each policy on each fleet of a sweep, in several processes. A lone fleet is a sweep of one."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from typing import NamedTuple, cast

import msgspec

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.catalog import POLICIES
from kvindex.app.tools.simulator.comparison import PolicyResult, Served, run_policy, summarize
from kvindex.app.tools.simulator.trace import Trace
from kvindex.app.tools.simulator.workload import TraceRequest, Workload
from kvindex.errors import SettingError
from kvindex.indexer.routing.picker import RouteSettings

SWEPT = {
    "cache_tokens": "GPU cache",
    "cpu_cache_tokens": "CPU cache",
    "shared_cache_tokens": "shared cache",
    "pods": "pods",
}
"""The assumptions that may have several values, and what the report calls them."""
MAX_POINTS = 64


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
    repeated_replies: int
    """The requests whose reply a later prompt repeats."""


class Bound(msgspec.Struct, frozen=True):
    """What one unlimited cache would achieve."""

    hit_rate: float
    prefill_tokens: int


class Point(msgspec.Struct, frozen=True):
    """One fleet of a sweep, and how each policy did on it."""

    cache_tokens: int
    cpu_cache_tokens: int
    shared_cache_tokens: int
    pods: int
    policies: list[PolicyResult]

    def size(self, setting: str) -> int:
        return int(getattr(self, setting))

    @property
    def result(self) -> PolicyResult:
        """That of the policy by which fleets are compared: `route` if it ran, or else the first."""
        return next((each for each in self.policies if each.policy == "route"), self.policies[0])


class Comparison(msgspec.Struct, frozen=True):
    """A simulation's outcome, as `--json` prints it. `assumptions` and `policies` are the first fleet's."""

    trace: TraceFacts
    assumptions: Assumptions
    route: RouteSettings
    bound: Bound
    policies: list[PolicyResult]
    sweep: list[Point]
    token_bytes: int | None

    def sizes(self, setting: str) -> list[int]:
        """Return a setting's values, in the order in which they were given."""
        return list(dict.fromkeys(point.size(setting) for point in self.sweep))

    @property
    def swept(self) -> list[str]:
        return [setting for setting in SWEPT if len(self.sizes(setting)) > 1]

    def along(self, setting: str, **fixed: int) -> list[Point]:
        """Return the fleets that differ from the first only in one setting and `fixed`, smallest first."""
        others = {name: self.sweep[0].size(name) for name in SWEPT if name != setting} | fixed
        points = (point for point in self.sweep if all(point.size(k) == v for k, v in others.items()))
        return sorted(points, key=lambda point: point.size(setting))


class _Run(NamedTuple):
    """One policy on one fleet."""

    policy: str
    fleet: Assumptions
    route: RouteSettings
    keeps_requests: bool

    def on(self, workload: Workload) -> tuple[PolicyResult, list[Served]]:
        served = run_policy(workload, POLICIES[self.policy](self.fleet, self.route), self.fleet)
        result = summarize(self.policy, served, workload.requests, self.fleet.pods)
        return result, served if self.keeps_requests else []


def compare(
    file: str,
    trace: Trace,
    policies: Sequence[str],
    fleets: Sequence[Assumptions],
    route: RouteSettings,
    *,
    workers: int,
    on_progress: Callable[[int, int], None],
) -> tuple[Comparison, dict[str, list[Served]]]:
    """Return the figures, and how each request fared on the first fleet. Fleets differ only in `SWEPT`."""
    requests, first = trace.requests, fleets[0]
    workload = Workload(requests, first.block_size)
    runs = [_Run(name, fleet, route, fleet is first) for fleet in fleets for name in policies]
    is_parallel = workers > 1 and len(fleets) > 1
    outcomes = []
    on_progress(0, len(runs))
    for outcome in (
        _in_workers(runs, requests, workers) if is_parallel else (run.on(workload) for run in runs)
    ):
        outcomes.append(outcome)
        on_progress(len(outcomes), len(runs))
    results = (result for result, _ in outcomes)
    sweep = [
        Point(**f.model_dump(include=set(SWEPT)), policies=[next(results) for _ in policies]) for f in fleets
    ]
    total = workload.prompt_tokens
    has_tier = any(fleet.cpu_blocks or fleet.shared_blocks for fleet in fleets)
    reusable = workload.loadable_tokens if has_tier else workload.reusable_tokens
    facts = TraceFacts(
        file,
        len(requests),
        total,
        sum(request.output_tokens for request in requests),
        requests[-1].arrival / first.speed_up,
        trace.assumed_rate,
        trace.notes,
        workload.repeated_replies,
    )
    bound, token_bytes = Bound(reusable / total, total - reusable), first.token_bytes or trace.token_bytes
    comparison = Comparison(facts, first, route, bound, sweep[0].policies, sweep, token_bytes)
    return comparison, {result.policy: served for result, served in outcomes[: len(policies)]}


def _in_workers(
    runs: Sequence[_Run], requests: Sequence[TraceRequest], workers: int
) -> Iterator[tuple[PolicyResult, list[Served]]]:
    context, arguments = multiprocessing.get_context("spawn"), (requests, runs[0].fleet.block_size)
    pool = ProcessPoolExecutor(min(workers, len(runs)), context, _start_worker, arguments)
    try:
        yield from pool.map(_run_in_worker, runs)
    except BrokenProcessPool:
        raise SettingError("a worker was ended, perhaps for want of memory; try fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


_workload: Workload
"""A worker's own copy."""


def _start_worker(requests: Sequence[TraceRequest], block_size: int) -> None:
    global _workload
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _workload = Workload(requests, block_size)


def _end_with_parent() -> None:
    cast(BaseProcess, multiprocessing.parent_process()).join()
    os._exit(1)


def _run_in_worker(run: _Run) -> tuple[PolicyResult, list[Served]]:
    return run.on(_workload)
