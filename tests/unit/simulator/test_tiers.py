"""The modelled tiers and replies: against sums done by hand, the real index, and vLLM's own scheduler."""

import base64
import gzip
import json
import random
from pathlib import Path

import msgspec
import pytest

from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.catalog import POLICIES
from kvindex.app.tools.simulator.comparison import run_policy
from kvindex.app.tools.simulator.workload import Workload
from kvindex.indexer.routing.picker import RouteSettings
from tests.support.traces import branching_prompts, request
from tests.unit.simulator.test_model import SLOW, run

CAPTURES = Path(__file__).parents[2] / "captures"
FIRST, OTHER = [1] * 601, [2] * 900
PUSHED_OUT = [request(0, FIRST), request(100, OTHER), request(200, FIRST)]
"""The second leaves the GPU 90 tokens of the first."""


@pytest.mark.parametrize(
    ("tiers", "hit", "ttft"),
    [
        ({}, (90, 0, 0), 0.3 + 5.11),
        ({"cpu_cache_tokens": 2000}, (90, 510, 0), 0.11 + 0.51),
        ({"shared_cache_tokens": 2000}, (90, 0, 510), 0.11 + 1.02),
        ({"cpu_cache_tokens": 1200, "shared_cache_tokens": 2000}, (90, 210, 300), 0.11 + 0.21 + 0.6),
        ({"cpu_cache_tokens": 500}, (90, 0, 0), 0.3 + 5.11),
    ],
    ids=str,
)
def test_each_tier_loads_what_the_faster_ones_lack(tiers, hit, ttft):
    last = run(PUSHED_OUT, cpu_load_speed=1000, shared_load_speed=500, **tiers)[-1]
    assert (last.hit, last.ttft) == (hit, pytest.approx(ttft))


@pytest.mark.parametrize(("arrival", "loaded"), [(6, 0), (7, 600)])
def test_another_pod_loads_a_prompt_only_once_it_is_computed(arrival, loaded):
    requests = [request(0, FIRST), request(arrival, FIRST), request(100, OTHER)]
    assert run(requests, pods=2, shared_cache_tokens=2000, cpu_cache_tokens=2000)[1].hit == (0, 0, loaded)


def test_a_tier_loads_all_but_the_last_token_of_a_whole_prompt():
    assert run([request(0, [1] * 100), request(9, [1] * 100)], cpu_cache_tokens=100)[1].hit == (90, 9, 0)


def test_a_restart_empties_the_cpu_tier_and_not_the_shared_one():
    requests = [request(0, FIRST), request(10, OTHER), request(100, FIRST)]
    tiers = {"cpu_cache_tokens": 2000, "shared_cache_tokens": 2000}
    last = run(requests, pods=2, restart_seconds=50, **tiers)[-1]
    assert (last.pod, last.hit) == (0, (0, 0, 600))


TURN = request(0, [1] * 105, 46)


@pytest.mark.parametrize(
    ("second", "cached"),
    [
        (request(50, [1] * 105 + [2] * 60), 150),
        (request(50, [1] * 104 + [2] * 61), 100),
        (request(50, [1] * 105 + [2] * 45), 100),
        (request(50, [1] * 105 + [2] * 60, salt="s"), 0),
    ],
    ids=["the next turn", "another ending", "no room for the reply", "another salt"],
)
def test_a_reply_is_reused_by_a_prompt_that_repeats_the_whole_turn(second, cached):
    assert run([TURN, second])[1].hit.gpu == Workload([TURN, second], 10).reusable_tokens == cached


def test_a_request_has_one_reply_and_only_its_pod_has_that_once_it_ends():
    second, rival = request(50, [1] * 105 + [2] * 60), request(60, [1] * 105 + [3] * 60)
    assert [one.hit.gpu for one in run([TURN, second, rival])] == [0, 150, 100]
    assert run([TURN, second._replace(arrival=2)])[1].hit.gpu == 100
    assert run([TURN, second], pods=2, shared_cache_tokens=2000)[1].hit == (0, 0, 100)


def test_hashes_show_no_reply():
    requests = [each._replace(is_hashed=True) for each in (TURN, request(50, [1] * 105 + [2] * 60))]
    assert run(requests)[1].hit.gpu == 100


def test_a_reply_that_nobody_repeats_takes_room():
    requests = [request(0, FIRST), request(10, [2] * 10, 301), request(100, [3] * 301), request(200, FIRST)]
    assert run(requests)[-1].hit.gpu == 1000 - 310 - 310


@pytest.mark.parametrize(("cpu", "shared"), [(0, 0), (600, 0), (0, 2000), (400, 1200), (40, 40)])
@pytest.mark.parametrize("block_size", [4, 16])
def test_the_real_index_follows_every_tier_and_reply(core, block_size, cpu, shared):
    generator, requests = random.Random(cpu + shared), []
    for prompt in branching_prompts(block_size, 150):
        if requests and generator.random() < 0.5:
            prompt = generator.choice(requests[-40:]).ids.tolist()[:100] + prompt
        prompt = prompt + [7] * (len(prompt) % block_size == 0)  # vLLM reports a whole prompt as loaded.
        salt = generator.choice([None, None, None, "s"])
        requests.append(request(100 * len(requests), prompt, generator.randint(1, 20), salt))
    sizes = {"cache_tokens": 240, "cpu_cache_tokens": cpu, "shared_cache_tokens": shared}
    fleet = SLOW.model_copy(update=sizes | {"pods": 2, "block_size": block_size, "step_tokens": 25})
    policy, workload = POLICIES["affinity"](fleet, RouteSettings()), Workload(requests, block_size)
    served = run_policy(workload, policy, fleet)
    assert [one.expected_prefill_tokens for one in served[5:]] == [one.prefill_tokens for one in served[5:]]
    assert sum(sum(one.hit) for one in served) <= workload.loadable_tokens
    assert any(job.next_turn for job in workload.jobs())
    assert cpu < 240 or any(one.hit.cpu for one in served)
    assert shared < 240 or any(one.hit.shared for one in served)
    statuses = [stream.status() for stream in policy.events.index.streams()]
    assert {(s.state, s.gaps, s.orphans, s.rejected) for s in statuses} == {("live", 0, 0, 0)}


def read_capture(name):
    """Returns a capture's requests, its queries, and the most blocks that its CPU tier held.

    A query has no output length. The blocks that the GPU stored after it give that, to within a block.
    """
    queries, on_cpu, most = [], set(), 0
    with gzip.open(CAPTURES / f"{name}.jsonl.gz") as file:
        for line in map(json.loads, file):
            if line["type"] == "query":
                queries.append(line | {"end": len(line["token_ids"]) // 16})
            elif line["type"] == "message":
                for event in msgspec.msgpack.decode(base64.b64decode(line["payload"]))[1]:
                    is_store, hashes = event["type"] == "BlockStored", set(event["block_hashes"])
                    if event["medium"] == "CPU":
                        on_cpu = on_cpu | hashes if is_store else on_cpu - hashes
                        most = max(most, len(on_cpu))
                    elif is_store and event["token_ids"][-16:] not in blocks_of(queries[-1]["token_ids"]):
                        queries[-1]["end"] += len(hashes)
    requests = [
        request(
            100 * number,
            query["token_ids"],
            max(1, 16 * query["end"] + 1 - len(query["token_ids"])),
            query["request"].get("cache_salt"),
        )
        for number, query in enumerate(queries)
    ]
    return requests, queries, most


def blocks_of(tokens):
    return [tokens[start : start + 16] for start in range(0, len(tokens), 16)]


@pytest.mark.parametrize(
    ("name", "most_points"), [("offload_default", 0.1), ("v0_35_offload", 0.1), ("offload_described", 2.5)]
)
def test_the_hit_rate_with_a_cpu_tier_is_that_of_vllms_scheduler(name, most_points):
    """The last capture offloads in chunks of four blocks, which the model does not have."""
    requests, queries, cpu_blocks = read_capture(name)
    total = sum(each.prompt_tokens for each in requests)
    real, real_gpu = (sum(query[key] for query in queries) for key in ("cached_tokens", "gpu_cached_tokens"))
    fleet = Assumptions(
        pods=1, cache_tokens=69 * 16, cpu_cache_tokens=cpu_blocks * 16
    )  # vLLM keeps one of 70.
    served = run_policy(Workload(requests, 16), POLICIES["route"](fleet, RouteSettings()), fleet)
    modelled, gpu = sum(sum(one.hit) for one in served), sum(one.hit.gpu for one in served)
    same = sum(
        abs(sum(one.hit) - query["cached_tokens"]) <= 1 for one, query in zip(served, queries, strict=True)
    )
    print(f"{name}: vLLM {real / total:.2%}, model {modelled / total:.2%}, within a token in {same} requests")
    print(f"on the GPU: vLLM {real_gpu / total:.2%}, model {gpu / total:.2%}")
    assert 100 * (real - real_gpu) / total > 4
    assert 100 * abs(modelled - real) / total < most_points
    assert 100 * abs(gpu - real_gpu) / total < 0.5
