"""The peers' formulas against sums done by hand, the built-in workloads, and fleets that change."""

import json

import pytest

from kvindex.app.cli.main import run
from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.catalog import POLICIES
from kvindex.app.tools.simulator.chats import WORKLOADS
from kvindex.app.tools.simulator.comparison import run_policy
from kvindex.app.tools.simulator.pod import Gauges, Step, StoredRange, encode_batch
from kvindex.app.tools.simulator.policies import InFlight
from kvindex.app.tools.simulator.workload import Workload
from kvindex.indexer.routing.picker import RouteSettings
from tests.support.traces import request

TWO = Assumptions(pods=2, block_size=10)


@pytest.mark.parametrize(
    ("policy", "held", "requests", "queued", "gauges", "expected"),
    [
        ("lmetric", 800, 3, 40, (0, 0), 0),
        ("lmetric", 800, 3, 60, (0, 0), 1),
        ("dynamo", 800, 99, 790, (0, 0), 0),
        ("dynamo", 800, 0, 810, (0, 0), 1),
        ("llm-d-blend", 800, 99, 9999, (5, 0.59), 0),
        ("llm-d-blend", 800, 0, 0, (5, 0.61), 1),
        ("llm-d-sticky", 800, 99, 286_704, (0, 0), 0),
        ("llm-d-sticky", 800, 0, 286_705, (0, 0), 1),
        ("llm-d-sticky", 790, 0, 800, (0, 0), 1),
        ("sglang", 510, 32, 0, (0, 0), 0),
        ("sglang", 510, 33, 0, (0, 0), 1),
        ("sglang", 500, 1, 0, (0, 0), 1),
    ],
)
def test_a_peer_leaves_a_warm_pod_for_an_idle_one_where_its_formula_says(
    policy, held, requests, queued, gauges, expected
):
    (batch,) = Workload([request(0, list(range(1000)))], 10).batches()
    peer = POLICIES[policy](TWO, RouteSettings())
    peer.events.receive(0, encode_batch(Step(1.0, [], [], [StoredRange(batch.jobs[0], 0, held // 10)]), 10))
    in_flight = InFlight([requests, 0], [queued, 0], [0, 1], [lambda: Gauges(*gauges), lambda: Gauges(0, 0)])
    assert peer.pick(batch, in_flight, 2).pod == expected


def serve(requests, policy, **changes):
    fleet = TWO.model_copy(update=changes)
    return run_policy(Workload(requests, 10), POLICIES[policy](fleet, RouteSettings()), fleet)


@pytest.mark.parametrize("policy", ["dynamo", "route-held"])
def test_a_long_prompt_is_load_until_its_request_ends(policy):
    others = [request(10 * n, [n] * 100) for n in range(1, 20)]
    first, *rest = serve([request(0, [0] * 5000, 4750), *others], policy)
    assert first.pod not in {one.pod for one in rest[:9]}
    assert first.pod in {one.pod for one in rest[10:]}


@pytest.mark.parametrize("policy", POLICIES)
def test_a_pod_gets_nothing_while_it_restarts_and_comes_back_empty(policy):
    requests = [request(n, [1] * 101, 200) for n in range(30)]
    served = serve(requests, policy, late_pods=1, join_seconds=10, restart_seconds=10, away_seconds=5)
    assert [one.pod for one in served[:15]] == [0] * 10 + [1] * 5
    assert [one.prefill_tokens for one in served[15:] if one.pod == 0][:1] in ([], [101])


def test_the_index_hears_of_a_restart():
    requests = [request(n, [1] * 101) for n in (0, 20)]
    served = serve(requests, "route-held", late_pods=1, join_seconds=5, restart_seconds=10, away_seconds=5)
    assert (served[1].expected_prefill_tokens, served[1].prefill_tokens) == (101, 101)


def test_routers_do_not_see_each_others_requests():
    burst = [request(0, [n] * 10) for n in range(8)]
    spreads = [len({one.pod for one in serve(burst, "round-robin", pods=8, routers=n)}) for n in (1, 4)]
    assert spreads[0] == 8 > spreads[1]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_depends_on_its_seed_alone(name):
    first, again, other = (WORKLOADS[name].trace(seed, TWO).requests for seed in (1, 1, 2))
    assert first == again != other


def test_on_small_caches_every_pod_works_and_the_output_names_the_winner(capsys):
    flags = ["--workload=small-caches", "--block-size=256", "--policy=round-robin,route-held"]
    assert run(["simulate", *flags, "--json"]) == 0
    reply = json.loads(capsys.readouterr().out)
    blind, held = reply["policies"]
    assert (reply["assumptions"]["cache_tokens"], reply["assumptions"]["block_size"]) == (100_000, 256)
    assert min(held["requests_by_pod"]) > 0.2 * reply["trace"]["requests"]
    assert held["ttft_seconds"]["p99"] < blind["ttft_seconds"]["p99"]
    margin = blind["ttft_seconds"]["p90"] / held["ttft_seconds"]["p90"] - 1
    assert reply["verdict"].startswith("route-held wins")
    assert reply["verdict"].endswith(f"round-robin +{margin:,.1%}.")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "either a trace or --workload"),
        (["trace.jsonl", "--workload=restart"], "either a trace or --workload"),
        (["--workload=hot"], "hot-prefix"),
        (["--workload=scale-up", "--pods=2"], "--late-pods"),
        (["--workload=restart", "--pods=1"], "a second pod"),
        (["--workload=restart", "--cache-tokens=1000"], "--cache-tokens"),
    ],
)
def test_a_workload_that_cannot_run_is_refused_with_the_cause(capsys, flags, cause):
    assert run(["simulate", *flags]) == 2
    assert cause in capsys.readouterr().err
