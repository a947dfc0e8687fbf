"""The modelled engines: against sums done by hand, a plain engine, and the real index."""

import math

import pytest

from kvindex.app.tools.engine import SimulatedEngine
from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.cache import BlockPool
from kvindex.app.tools.simulator.catalog import POLICIES
from kvindex.app.tools.simulator.comparison import run_policy, summarize
from kvindex.app.tools.simulator.policies import RoundRobin
from kvindex.app.tools.simulator.workload import Workload
from kvindex.indexer.routing.picker import RouteSettings
from tests.support.traces import branching_prompts, request

SLOW = Assumptions(
    pods=1,
    cache_tokens=1000,
    block_size=10,
    prefill_speed=100,
    decode_speed=10,
    context_speed=1e15,
    step_tokens=200,
    event_delay=0,
)
"""A step takes 0.1 s, and 1 s more for each 100 prompt tokens."""


def run(requests, policy="round-robin", **changes):
    assumptions = SLOW.model_copy(update=changes)
    workload = Workload(requests, assumptions.block_size)
    return run_policy(workload, POLICIES[policy](assumptions, RouteSettings()), assumptions)


def ttfts(requests, **changes):
    return pytest.approx([served.ttft for served in run(requests, **changes)])


def test_prefill_goes_in_chunks_and_a_hit_skips_all_but_the_last_block():
    assert ttfts([request(0, [1] * 500), request(10, [1] * 500), request(20, [1] * 501)]) == [5.3, 0.2, 0.11]


def test_requests_share_a_step_and_wait_for_the_one_under_way():
    assert ttfts([request(0, [1] * 50), request(0, [2] * 50), request(0.5, [3] * 50)]) == [1.1, 1.1, 1.2]


def test_a_speed_up_brings_arrivals_closer():
    requests = [request(0, [1] * 100), request(2, [2] * 100)]
    assert ttfts(requests) == [1.1, 1.1]
    assert ttfts(requests, speed_up=4) == [1.1, 1.7]


def test_decoding_slows_the_pod():
    """The first request's 200 tokens add 0.2 s to a step. Its fourth step ends at 2.0."""
    assert ttfts([request(0, [1] * 100, 100), request(1.8, [2] * 100)], context_speed=1000) == [1.1, 1.5]


def test_decoding_holds_its_blocks_until_it_ends():
    requests = [request(0, [1] * 100, 801), request(2, [2] * 100)]
    assert ttfts(requests) == [1.1, 1.1 + 80 - 2 + 1.1]


def test_a_prefix_in_use_is_not_paid_for_twice():
    assert ttfts([request(0, [1] * 601, 300), request(6.46, [1] * 601)]) == [6.41, 0.16]


@pytest.mark.parametrize("seed", range(5))
def test_the_pool_holds_what_a_block_by_block_engine_does(seed):
    prompts = [prompt for prompt in branching_prompts(seed) if len(prompt) % 4]
    engine, pool = SimulatedEngine(40, block_size=4), BlockPool(40)
    evictions = 0
    for job, prompt in zip(Workload([request(0, p) for p in prompts], 4).jobs(), prompts, strict=True):
        cached_tokens, events = engine.serve(prompt)
        assert 4 * pool.held_blocks(job.path) == cached_tokens
        evicted = len(pool.acquire(job.path, 0))
        assert evicted == sum(event["type"] == "BlockRemoved" for event in events)
        pool.release(job.path, 0)
        evictions += evicted
    assert evictions > 100


@pytest.mark.parametrize("seed", range(3))
def test_the_bound_is_what_a_huge_engine_reuses(seed):
    prompts, engine = branching_prompts(seed), SimulatedEngine(10_000, block_size=4)
    reused = sum(engine.serve(prompt).cached_tokens for prompt in prompts)
    assert Workload([request(0, prompt) for prompt in prompts], 4).reusable_tokens == reused > 0


@pytest.mark.parametrize("block_size", [1, 4, 16, 24])
def test_the_real_index_predicts_each_hit_from_the_events(core, block_size):
    prompts = branching_prompts(block_size)
    requests = [request(100 * i, p, 5, salt=[None, "s"][i % 7 == 0]) for i, p in enumerate(prompts)]
    assumptions = SLOW.model_copy(
        update={"pods": 3, "cache_tokens": 200, "block_size": block_size, "step_tokens": 25}
    )
    policy, workload = POLICIES["route"](assumptions, RouteSettings()), Workload(requests, block_size)
    served = run_policy(workload, policy, assumptions)
    assert [one.expected_prefill_tokens for one in served] == [one.prefill_tokens for one in served]
    assert 0 < workload.prompt_tokens - sum(one.prefill_tokens for one in served) < workload.reusable_tokens
    statuses = [stream.status() for stream in policy.events.index.streams()]
    assert [(s.state, s.gaps, s.orphans, s.rejected) for s in statuses] == [("live", 0, 0, 0)] * 3
    assert all(0 < status.blocks["gpu"] <= assumptions.cache_blocks for status in statuses)


@pytest.mark.parametrize(("arrival", "known"), [(2.5, 0), (2.7, 200), (3.7, 200), (3.8, 300)])
def test_the_index_hears_of_a_chunk_only_after_its_step_and_the_delay(arrival, known):
    served = run([request(0, [1] * 301), request(arrival, [1] * 301)], "affinity", event_delay=0.5)
    assert served[1].expected_prefill_tokens == 301 - known


def test_a_policy_sees_a_reply_only_once_it_has_come():
    seen = []

    class Watching(RoundRobin):
        def pick(self, batch, in_flight, now):
            seen.append((in_flight.requests[0], in_flight.prefill_tokens[0]))
            return super().pick(batch, in_flight, now)

    for arrival in (1.05, 1.15, 2.05):
        workload = Workload([request(0, [1] * 100, 10), request(arrival, [2])], 10)
        run_policy(workload, Watching(SLOW, RouteSettings()), SLOW)
    assert seen[1::2] == [(1, 100), (1, 0), (0, 0)]


def test_a_burst_scatters_by_affinity_and_stays_together_by_claims():
    burst = [request(0, [1] * 640 + [i]) for i in range(4)]
    assert len({served.pod for served in run(burst, "affinity", pods=4)}) == 4
    assert len({served.pod for served in run(burst, "route", pods=4)}) == 1


def test_the_approximate_index_misses_what_output_pushed_out():
    requests = [request(0, [1] * 301), request(10, [2] * 10, 990), request(500, [1] * 301)]
    guessed, heard = run(requests, "approximate")[2], run(requests, "route")[2]
    assert (guessed.expected_prefill_tokens, guessed.prefill_tokens) == (1, 301)
    assert (heard.expected_prefill_tokens, heard.prefill_tokens) == (301, 301)


def test_least_loaded_counts_requests_and_least_tokens_their_prompts():
    requests = [request(0, [1] * 500), *(request(0, [i]) for i in range(2, 7))]
    assert sum(served.pod == 0 for served in run(requests, "least-loaded", pods=2)) == 3
    assert sum(served.pod == 0 for served in run(requests, "least-tokens", pods=2)) == 1


@pytest.mark.parametrize("policy", POLICIES)
def test_an_overloaded_fleet_serves_everything_in_the_end(policy):
    requests = [request(i / 100, prompt, 1 + i % 20) for i, prompt in enumerate(branching_prompts(9))]
    served = run(requests, policy, pods=2, cache_tokens=120, block_size=4)
    assert [one.arrival for one in served] == [one.arrival for one in requests]
    assert all(0.1 < one.ttft < math.inf for one in served)


def test_the_figures_of_a_run():
    requests = [request(0, [1] * 100), request(5, [2] * 290), request(10, [1] * 110)]
    result = summarize("round-robin", run(requests, pods=2), requests, 2)
    assert (result.requests_by_pod, result.prefill_tokens_by_pod) == ([2, 1], [110, 290])
    assert (result.hit_rate, result.load_spread) == pytest.approx((0.2, 1.45))
    assert (result.ttft_seconds.p50, result.ttft_seconds.p90) == pytest.approx((1.1, 2.7))
