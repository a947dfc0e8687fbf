"""Claims, picks, feedback and packed ids, over HTTP: on one memory replica, and across two on Valkey."""

import json
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from unittest.mock import ANY

import pytest
import redis

from tests.support.redis_servers import Cluster, Server
from tests.support.routed_fleet import PODS, A, B, Fleet, new_prompt
from tests.support.service import wait_for
from tests.support.wire import CLEARED

PACKED = {"Content-Type": "application/vnd.kvindex.packed"}


@pytest.fixture(params=["memory", "valkey"])
def start(request, own):
    store = request.getfixturevalue("valkey") if request.param == "valkey" else None
    return lambda *flags: Fleet(own, store, *flags)


def test_a_claim_shows_apart_until_its_event_comes(start):
    fleet, prompt = start(), new_prompt(1024)
    fleet.hold(A, prompt[:160])
    claim = fleet.claim(A, prompt).json()
    assert claim == {"pod": A, "dp_rank": 0, "claimed_tokens": 1024, "expires_in": 600, "claim_id": ANY}
    fleet.claim("10.0.0.2", prompt[:520]).raise_for_status()
    assert fleet.credit(prompt) == {A: (160, 848), B: (0, 512)}
    assert [row["score"] for row in fleet.second.score(token_ids=prompt)["pods"]] == [160 / 1024, 0]
    assert fleet.credit(prompt[:300] + new_prompt(99), pods=["10.0.0.2"]) == {"10.0.0.2": (0, 288)}
    assert fleet.credit(prompt, limit=1) == {A: (160, 848)}
    for other in ({"cache_salt": "s"}, {"lora": "x"}, {"prompt_logprobs": 1}):
        assert fleet.credit(prompt, **other) == {}
    assert fleet.credit(prompt, mm_items=[{"id": "i", "offset": 200, "length": 9}]) == {
        A: (160, 32),
        B: (0, 192),
    }
    fleet.hold(B, prompt)
    assert fleet.credit(prompt)[B] == (1008, 0)


def test_a_claim_expires_and_takes_no_real_block_with_it(start):
    fleet, prompt = start("--claim-seconds=0.3"), new_prompt(100)
    fleet.hold(A, prompt[:48])

    def claim_and_see_it():  # On a busy machine, a claim can end before it is looked at.
        fleet.claim(A, prompt).raise_for_status()
        return fleet.credit(prompt) == {A: (48, 48)}

    wait_for(claim_and_see_it, "the claim to show")
    wait_for(lambda: fleet.credit(prompt) == {A: (48, 0)}, "the claim to end")
    wait_for(lambda: fleet.first.metric("kvindex_claims") == 0, "the claim to be forgotten")


def test_a_claim_counts_in_the_pods_own_blocks_and_not_while_it_is_down(start):
    fleet, prompt = start(), new_prompt(200)
    fleet.engines["wide"] = fleet.first.publisher("kv@wide@m")
    fleet.hold("wide", new_prompt(128), size=128)
    fleet.claim("wide", prompt).raise_for_status()
    assert fleet.credit(prompt) == {"wide": (0, 128)}
    fleet.engines["wide"].close()
    fleet.second.wait_for_pod("wide", state="down")
    assert fleet.credit(prompt) == {}
    assert fleet.route(prompt, pods=["wide", A], loads={A: 1000})["pod"] == A
    assert fleet.route(prompt, pods=["wide"])["pod"] == "wide"


def test_claims_are_bounded(start, valkey):
    fleet, prompts = start("--max-claim-bytes=4096"), [new_prompt(33) for _ in range(30)]
    for prompt in prompts:
        fleet.claim(A, prompt).raise_for_status()
    assert [bool(fleet.credit(prompt)) for prompt in prompts] == [False] * 22 + [True] * 8
    assert fleet.first.metric("kvindex_claims_dropped_total") == 22
    with redis.Redis(port=valkey.port) as client:
        wait_for(lambda: len(fleet.stored_claims(client)) <= 8, "the store to drop them too")


def test_a_burst_with_one_new_prefix_lands_together_until_load_says_otherwise(start):
    fleet, prefix = start(), new_prompt(4096)
    with ThreadPoolExecutor(32) as pool:
        burst = list(pool.map(fleet.route, [prefix + new_prompt(20) for _ in range(32)]))
    (home,) = {reply["pod"] for reply in burst}
    assert Counter(reply["claimed_tokens"] for reply in burst) == {0: 1, 4096: 31}
    assert fleet.route(prefix + new_prompt(20), fleet.first)["pod"] == home
    assert fleet.route(prefix + new_prompt(20), loads={home: 500})["pod"] != home


def test_a_burst_lands_together_through_two_replicas_at_once(own, valkey):
    fleet, prefix = Fleet(own, valkey), new_prompt(2048)
    with ThreadPoolExecutor(32) as pool:
        burst = pool.map(
            fleet.route, [prefix + new_prompt(8) for _ in range(32)], [fleet.first, fleet.second] * 16
        )
    assert len({reply["pod"] for reply in burst}) == 1


def test_a_hot_prefix_spreads_over_the_fleet(start):
    fleet, prefix = start(), new_prompt(512)
    fleet.hold(A, prefix)
    replicas = cycle([fleet.first, fleet.second])
    picks = [fleet.route(prefix + new_prompt(100), next(replicas))["pod"] for _ in range(120)]
    assert picks[:3] == [A] * 3
    assert [25 <= picks.count(pod) <= 35 for pod in PODS] == [True] * 4


def test_no_prefix_is_long_enough_to_overload_its_pod(own):
    fleet, prefix = Fleet(own), new_prompt(32_768)
    fleet.hold(A, prefix)
    picks = [fleet.route(prefix + new_prompt(9), loads={A: n})["pod"] for n in (64, 65)]
    assert [pod == A for pod in picks] == [True, False]


def test_a_pick_weighs_the_cache_against_reported_load(own):
    fleet = Fleet(own, None, "--route-affinity=2", "--route-request-tokens=100", "--claim-seconds=0.001")
    prompt = new_prompt(1001)
    fleet.hold(A, prompt[:800])

    def pick(load, name=A):
        wait_for(lambda: not fleet.first.metric("kvindex_claims"), "the last claim to end")
        return fleet.route(prompt, pods=[A, B], loads={name: load})

    reply = pick(15, "10.0.0.1")
    assert (reply["pod"], reply["cached_tokens"], reply["prompt_tokens"], reply["warnings"]) == (
        A,
        800,
        1001,
        [],
    )
    assert "token_ids" not in reply
    assert pick(17, "10.0.0.1")["pod"] == B
    assert [pick({"requests": 10, "prefill_tokens": n})["pod"] for n in (599, 601)] == [A, B]
    assert [warning["code"] for warning in pick(17, "typo")["warnings"]] == ["unknown_pod"]


def test_a_fleet_that_has_sent_nothing_is_routed_by_claims(service):
    def route(**body):
        return service.http.post("/v1/route", json={"model": "m", **body})

    refusal = route(token_ids=[1])
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "no_pod")
    prompts = [new_prompt(512) for _ in PODS]
    homes = [route(token_ids=prompt, pods=PODS).json()["pod"] for prompt in prompts]
    assert sorted(homes) == PODS
    assert route(token_ids=prompts[0], pods=PODS).json()["pod"] == homes[0]
    reply = route(prompt="text", pods=[A], return_token_ids=True).json()
    assert (reply["pod"], reply["token_ids"], reply["warnings"][0]["code"]) == (A, None, "no_events")


def test_ranks_are_claimed_and_picked_apart(own):
    fleet, prompt = Fleet(own), new_prompt(2000)
    seq = fleet.first.publisher(f"kv@{A}@m", rank=1).publish([CLEARED])
    fleet.first.wait_for_pod(A, dp_rank=1, last_seq=seq)
    assert fleet.claim(A, prompt, dp_rank=1).json()["dp_rank"] == 1
    reply = fleet.route(prompt)
    assert (reply["pod"], reply["dp_rank"], reply["claimed_tokens"]) == (A, 1, 1984)


@pytest.mark.slow
def test_claims_are_shared_on_a_cluster_and_after_the_store_loses_them(own):
    cluster = own(Cluster())
    fleet = Fleet(own, cluster)
    with redis.RedisCluster.from_url(cluster.url.split(",")[0].replace("valkey", "redis")) as client:
        for length in (100, 1):
            prompts = [new_prompt(17) for _ in range(length)]
            for prompt in prompts:
                fleet.claim(A, prompt).raise_for_status()
            assert [fleet.credit(prompt) for prompt in prompts] == [{A: (0, 16)}] * length
            assert client.delete(fleet.claims_key) == 1


def test_a_full_store_refuses_a_claim_and_a_pick_says_so(own):
    store = own(Server())
    fleet, prompt = Fleet(own, store), new_prompt(40)
    with redis.Redis(port=store.port) as client:
        client.config_set("maxmemory", 1)
    assert fleet.claim(A, prompt).json()["error"]["code"] == "store_unavailable"
    assert "claim_not_shared" in [warning["code"] for warning in fleet.route(prompt)["warnings"]]


def test_feedback_is_counted_for_each_pod_while_it_lasts(own):
    service = Fleet(own).first
    prediction = {
        "predicted_prompt_tokens": 100,
        "predicted_cached_tokens": 32,
        "predicted_claimed_tokens": 16,
    }
    cases = {(100, 32): "agrees", (100, 48): "agrees", (100, 16): "overstated", (100, 64): "understated"}
    for (length, cached), verdict in (cases | {(101, 32): "prompt_differs"}).items():
        report = {"pod": "10.0.0.1", **prediction, "prompt_tokens": length, "cached_tokens": cached}
        assert service.http.post("/v1/feedback", json=report).json() == {"verdict": verdict}
    text = service.http.get("/metrics").text
    assert f'kvindex_feedback_total{{pod="{A}",verdict="agrees"}} 2.0' in text
    assert f'kvindex_feedback_cached_tokens_total{{pod="{A}",source="engine"}} 192.0' in text
    service.http.delete(f"/v1/pods/{A}").raise_for_status()
    assert service.metric("kvindex_feedback_total") == 0


def test_packed_ids_mean_what_json_ids_do(own):
    fleet, prompt = Fleet(own), [10, 2**32 - 1, *new_prompt(99)]
    fleet.hold(A, prompt[:64])

    def post(path, **fields):
        body = json.dumps(fields).encode() + b"\n" + array("I", prompt).tobytes()
        return fleet.first.http.post(path, content=body, headers=PACKED).json()

    assert post("/v1/score", return_token_ids=True) == fleet.first.score(
        token_ids=prompt, return_token_ids=True
    )
    assert post("/v1/claims", pod=A)["claimed_tokens"] == 96
    assert (post("/v1/route")["cached_tokens"], fleet.credit(prompt)) == (64, {A: (64, 32)})


def test_bad_input_is_refused_with_its_cause(own):
    http = Fleet(own, None, "--max-prompt-tokens=100").first.http
    report = {"pod": A, "predicted_cached_tokens": 0, "prompt_tokens": 5, "cached_tokens": 0}
    for path, body, code, cause in [
        ("/v1/claims", {"token_ids": [1]}, "bad_request", "pod"),
        ("/v1/claims", {"token_ids": [1], "pod": "nobody"}, "unknown_pod", A),
        ("/v1/claims", {"token_ids": [1], "pod": A, "model": "other"}, "unknown_pod", "'other'"),
        ("/v1/claims", {"token_ids": [1], "pod": A, "dp_rank": 3}, "unknown_pod", "rank 3"),
        ("/v1/route", {"token_ids": [1], "loads": {A: -1}}, "bad_request", "loads"),
        ("/v1/route", {"token_ids": [1], "loads": {A: {"request": 1}}}, "bad_request", "`request`"),
        ("/v1/route", {"token_ids": [1], "hold_seconds": 3601}, "bad_request", "3600"),
        ("/v1/claims", {"token_ids": [1], "pod": A, "hold_seconds": 0}, "bad_request", "hold_seconds"),
        ("/v1/route", {"token_ids": [1], "pods": []}, "no_pod", "names none"),
        ("/v1/feedback", report | {"pod": "nobody"}, "unknown_pod", A),
        ("/v1/feedback", report | {"cached_tokens": 6}, "bad_request", "cached_tokens"),
        ("/v1/feedback", report | {"cached_tokens": None}, "bad_request", "cached_tokens"),
        ("/v1/score", b"{}", "bad_request", "line feed"),
        ("/v1/score", b"{}\n12345", "bad_request", "5 follow"),
        ("/v1/score", b'{"token_ids": [1]}\n1234', "bad_request", "takes none"),
        ("/v1/score", b"{}\n" + bytes(404), "too_large", "--max-prompt-tokens"),
    ]:
        sent = {"content": body, "headers": PACKED} if isinstance(body, bytes) else {"json": body}
        error = http.post(path, **sent).json()["error"]
        assert error["code"] == code, error
        assert cause in error["message"], error
    assert "kvindex_claims 0.0" in http.get("/metrics").text
