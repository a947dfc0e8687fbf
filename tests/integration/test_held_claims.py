"""Claims that last as long as their requests, and the picks that they lead to, on both stores."""

import asyncio
import random
import re
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import redis

from kvindex.app.prompts import PromptReader
from kvindex.budget import BodyBudget
from kvindex.indexer.backends.redis import claim_log
from kvindex.indexer.routing import book
from kvindex.indexer.routing.claims import claim_ids
from tests.support.redis_servers import Server
from tests.support.routed_fleet import PODS, A, B, Fleet, new_prompt
from tests.support.service import ThreadService, wait_for
from tests.support.wire import CLEARED, as_array, as_sglang, removed, stored


@pytest.fixture(params=["memory", "valkey"])
def start(request, own):
    store = request.getfixturevalue("valkey") if request.param == "valkey" else None
    return lambda *flags: Fleet(own, store, *flags)


def test_a_held_claim_outlasts_the_usual_time_and_ends_on_any_replica(start):
    fleet, prompt = start("--claim-seconds=0.001"), new_prompt(100)
    claim = fleet.claim(A, prompt, hold_seconds=600).json()
    assert claim["expires_in"] == 600
    assert re.fullmatch(r"[\w-]{22}", claim["claim_id"])
    assert fleet.credit(prompt) == {A: (0, 96)}
    for _ in range(2):
        assert fleet.release(claim).json() == {"claim_id": claim["claim_id"]}
        assert fleet.credit(prompt) == {}
        assert fleet.first.score(token_ids=prompt)["pods"] == []
    for unknown in ("nothing", "A" * 22, "format", "%00"):
        fleet.release({"claim_id": unknown})


def test_a_caller_that_dies_leaks_nothing_past_its_hold(start, valkey):
    fleet = start()
    fleet.route(new_prompt(100), hold_seconds=0.2)
    for replica in (fleet.first, fleet.second):
        wait_for(lambda replica=replica: not replica.metric("kvindex_claims"), "the hold to end")
    with redis.Redis(port=valkey.port) as client:
        wait_for(lambda: not fleet.stored_claims(client), "the store to drop it")


def test_finished_requests_are_no_load(start):
    fleet, prefix = start(), new_prompt(64)
    fleet.hold(A, prefix)
    for _ in range(40):
        reply = fleet.route(prefix + new_prompt(2000), hold_seconds=600, loads=dict.fromkeys(PODS, 0))
        assert reply["pod"] == A
        fleet.release(reply, fleet.first)


def test_a_prefill_is_load_until_its_blocks_are_in_the_index(start):
    fleet, prefix, long = start(), new_prompt(512), new_prompt(8000)
    fleet.hold(A, prefix)
    fleet.claim(A, long, hold_seconds=600).raise_for_status()

    def pick(**fields):
        reply = fleet.route(prefix + new_prompt(9), pods=[A, B], **fields)
        fleet.release(reply)
        return reply["pod"]

    assert pick() == B
    assert pick(loads={A: {"requests": 1, "prefill_tokens": 3000}}) == A, "a report takes the place of ours"
    fleet.hold(B, long)
    assert fleet.second.metric("kvindex_pending_prefill_tokens") == 8000
    fleet.hold(A, long)
    assert pick() == A
    assert fleet.second.metric("kvindex_pending_prefill_tokens") == 0
    assert fleet.second.metric("kvindex_claims") == 1
    fleet.send(A, CLEARED)
    assert A not in fleet.credit(long)


def test_a_pod_with_long_prompts_running_costs_more(start):
    fleet = start()
    for pod, length in ((A, 40_000), (B, 400)):
        fleet.hold(pod, prompt := new_prompt(length))
        fleet.claim(pod, prompt, hold_seconds=600).raise_for_status()
    for _ in range(6):
        reply = fleet.route(new_prompt(100), pods=[A, B])
        assert reply["pod"] == B
        fleet.release(reply)


@pytest.mark.parametrize(("running", "system_tokens"), [(3, 2048), (4, 16_384), (12, 2048), (256, 2048)])
def test_new_pods_get_their_share_of_a_popular_prefix(own, running, system_tokens):
    fleet, system, rng = Fleet(own), new_prompt(system_tokens), random.Random(running)
    fleet.engines["new"] = fleet.first.publisher("kv@new@m")
    fleet.hold("new", new_prompt(16))
    warm, picks, live = set(PODS[:3]), Counter(), deque()
    for pod in warm:
        fleet.hold(pod, system)
    for _ in range(running + 200):
        if len(live) == running:
            live.rotate(rng.randrange(2))
            fleet.release(live.popleft())
        live.append(reply := fleet.route(system + new_prompt(8), hold_seconds=600, limit=0))
        picks[reply["pod"]] += 1
        if reply["pod"] not in warm:
            warm.add(reply["pod"])
            fleet.hold(reply["pod"], system)
    assert min(picks[PODS[3]], picks["new"]) >= picks.total() / 5 / 2, picks


def test_a_lone_conversation_is_never_moved_to_feed_an_idle_pod(own):
    fleet, history = Fleet(own), new_prompt(4096)
    fleet.hold(A, history)
    fleet.claim(A, history, hold_seconds=600).raise_for_status()
    for _ in range(60):
        reply = fleet.route(history + new_prompt(8), hold_seconds=600)
        assert reply["pod"] == A
        fleet.release(reply)


def test_a_replica_that_starts_late_or_misses_many_changes_has_the_same_claims(own, valkey):
    fleet, kept, ended = Fleet(own, valkey), new_prompt(40), new_prompt(40)
    fleet.claim(A, kept, hold_seconds=600).raise_for_status()
    claim = fleet.claim(B, ended, hold_seconds=600).json()
    late = own(ThreadService(*fleet.flags, "--role=score"))
    assert [row["pod"] for row in late.score(token_ids=ended)["pods"]] == [B]
    with redis.Redis(port=valkey.port) as client, client.pipeline() as ring_goes_round:
        ring_goes_round.hdel(fleet.claims_key, claim["claim_id"])
        ring_goes_round.hincrby(fleet.claims_key, "next", 20_000).execute()
    assert late.score(token_ids=ended)["pods"] == []
    assert [row["pod"] for row in late.score(token_ids=kept)["pods"]] == [A]


def test_a_claim_outlasts_the_loss_of_the_store_and_can_still_be_ended(own, valkey):
    fleet, prompt = Fleet(own, valkey), new_prompt(40)
    claim = fleet.claim(A, prompt, hold_seconds=600).json()
    with redis.Redis(port=valkey.port) as client:
        client.delete(fleet.claims_key)
    assert fleet.first.score(token_ids=prompt)["pods"][0]["claimed_tokens"] == 32
    fleet.release(claim, fleet.second)
    assert fleet.first.score(token_ids=prompt)["pods"] == []


def test_an_end_that_the_store_refused_reaches_it_later(own):
    store = own(Server())
    fleet, prompt = Fleet(own, store), new_prompt(40)
    claim = fleet.claim(A, prompt, hold_seconds=600).json()
    with redis.Redis(port=store.port) as client:
        client.execute_command("ACL", "SETUSER", "default", "-evalsha", "-eval")
        assert fleet.first.http.delete(f"/v1/claims/{claim['claim_id']}").status_code == 503
        client.execute_command("ACL", "SETUSER", "default", "+@all")
        wait_for(lambda: not fleet.stored_claims(client), "the end to be sent again")
    assert fleet.credit(prompt) == {}


@pytest.mark.parametrize(("was_there", "claimed"), [(False, None), (True, 992)])
def test_a_prefill_ends_on_whichever_rank_the_engine_chose(own, was_there, claimed):
    fleet, prompt = Fleet(own), new_prompt(1000)

    def store_on_rank_1():
        seq = fleet.first.publisher(f"kv@{A}@m", rank=1).publish(
            [stored(new_prompt(62), prompt[:992], size=16)]
        )
        fleet.first.wait_for_pod(A, dp_rank=1, last_seq=seq)

    steps = [lambda: fleet.claim(A, prompt, dp_rank=0, hold_seconds=600).raise_for_status(), store_on_rank_1]
    for step in steps[:: -1 if was_there else 1]:
        step()
    rows = fleet.first.score(token_ids=prompt, pods=[A])["pods"]
    assert {row["dp_rank"]: row.get("claimed_tokens") for row in rows} == {0: claimed, 1: None}


def test_a_pod_whose_running_prompts_fill_its_cache_is_passed_over_even_with_the_prefix(start):
    fleet, prefix, running = start(), new_prompt(512), new_prompt(9600)
    fleet.hold(A, prefix)
    fleet.hold(A, running)
    claim = fleet.claim(A, running, hold_seconds=600).json()

    def pick():
        reply = fleet.route(prefix + new_prompt(2400), pods=[A, B], hold_seconds=600)
        fleet.release(reply)
        return reply["pod"]

    assert pick() == A, "a cache that has never evicted has room"
    fleet.send(A, stored([7], new_prompt(16), size=16))
    fleet.send(A, removed(7))
    assert pick() == B
    fleet.release(claim)
    assert pick() == A


@pytest.mark.parametrize("limit", [0, None])
@pytest.mark.parametrize(("spelt", "rank"), [("10.0.0.9", 0), ("10.0.0.9:8000", 8), ("10.0.0.9", 8)])
def test_a_pod_keeps_the_claims_from_before_it_was_known(start, spelt, rank, limit):
    fleet, pod, prompt = start(), "10.0.0.9:8000", new_prompt(4000)
    early = fleet.route(prompt, fleet.first, pods=[spelt], hold_seconds=600)
    fleet.engines[pod] = fleet.first.publisher(f"kv@{pod}@m", rank=rank)
    fleet.hold(pod, new_prompt(16))

    def pick(prompt):
        fleet.release(reply := fleet.route(prompt, pods=[A, spelt], limit=limit))
        return reply["pod"], reply["claimed_tokens"]

    assert pick(prompt) == (spelt, 3984)
    assert {pick(new_prompt(64)) for _ in range(8)} == {(A, 0)}
    fleet.hold(pod, prompt)
    assert pick(prompt) == (spelt, 0)
    assert fleet.second.metric("kvindex_pending_prefill_tokens") == 0
    fleet.release(early)
    assert {pick(new_prompt(64))[0] for _ in range(24)} == {A, spelt}


@pytest.mark.parametrize(("length", "fields"), [(500, {}), (2000, {"cache_salt": "s"})])
def test_a_prefill_that_no_event_can_show_does_not_last_for_the_whole_hold(start, length, fields):
    fleet = start("--claim-seconds=0.05")
    fleet.engines["wide"] = fleet.first.publisher("kv@wide@m")
    fleet.send("wide", as_array(stored([1], new_prompt(528), size=528), 7))
    fleet.claim("wide", new_prompt(length), hold_seconds=600, **fields).raise_for_status()
    fleet.claim("wide", new_prompt(1000), hold_seconds=600).raise_for_status()
    fleet.credit(new_prompt(16))
    wait_for(lambda: fleet.second.metric("kvindex_pending_prefill_tokens") == 1000, "one prefill to end")
    assert fleet.second.metric("kvindex_claims") == 2


@pytest.mark.parametrize("limit", [0, None])
@pytest.mark.parametrize("num_prompts", [1, 2])
def test_a_pod_that_is_deleted_while_a_prompt_is_read_is_not_picked(own, monkeypatch, num_prompts, limit):
    fleet, read = Fleet(own), PromptReader.read
    for pod in PODS[1:]:
        fleet.claim(pod, new_prompt(4000)).raise_for_status()

    async def read_slowly(*arguments):
        await asyncio.to_thread(lambda: fleet.first.http.delete(f"/v1/pods/{A}").raise_for_status())
        return await read(*arguments)

    monkeypatch.setattr(PromptReader, "read", read_slowly)
    body = {"prompt": [new_prompt(64) for _ in range(num_prompts)], "n": 2, "limit": limit}
    assert fleet.first.http.post("/v1/route", json=body).raise_for_status().json()["pod"] != A
    assert A not in {row["pod"] for row in fleet.first.pods()}


def test_an_end_reaches_the_store_later_even_from_a_replica_that_lacks_the_claim(own):
    store = own(Server())
    fleet = Fleet(own, store)
    store.ask("ACL", "SETUSER", "default", "-evalsha", "-eval")
    claim_id = next(claim_ids())
    assert fleet.second.http.delete(f"/v1/claims/{claim_id}").status_code == 503
    store.ask("ACL", "SETUSER", "default", "+@all")
    wait_for(lambda: b"0" * 16 + claim_id.encode() in store.ask("HVALS", fleet.claims_key), "the end")


def test_an_end_is_taken_while_bodies_fill_their_budget(own, valkey, monkeypatch):
    fleet, prompt = Fleet(own, valkey), new_prompt(40)
    claim = fleet.claim(A, prompt, hold_seconds=600).json()
    with monkeypatch.context() as patch:
        admit = BodyBudget.admit
        patch.setattr(BodyBudget, "admit", lambda _, *rest: admit(BodyBudget(1, 1), *rest))
        fleet.release(claim)
    assert fleet.credit(prompt) == {}


def _sglang(tokens, size=1, **fields):
    return as_sglang(_vllm(tokens, size, **fields))


def _vllm(tokens, size=16, first_extras=None, **fields):
    count = len(tokens) // size
    if first_extras:
        fields["extra_keys"] = [first_extras, *[None] * (count - 1)]
    return stored(new_prompt(count), tokens[: count * size], size=size, **fields)


def _with_lookahead(tokens):
    ahead = [[token] for token in tokens[16::16]]
    return _vllm(tokens[: 16 * len(ahead)], lookahead_token_ids=ahead)


def _hybrid(tokens):
    window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 64}
    return [
        _vllm(tokens, 32, group_idx=0, kv_cache_spec_kind="full_attention"),
        _vllm(tokens, group_idx=1, **window),
    ]


@pytest.mark.parametrize(
    ("announce", "fields"),
    [
        (_sglang, {}),
        (partial(_sglang, size=64, cache_salt="s"), {"cache_salt": "s"}),
        (partial(_vllm, first_extras=["s"]), {"cache_salt": "s"}),
        (partial(_vllm, lora_name="sql", lora_id=1), {"lora": "sql"}),
        (partial(_vllm, first_extras=[["cat", 4]]), {"mm_items": [{"id": "cat", "offset": 4, "length": 8}]}),
        (_with_lookahead, {}),
        (_hybrid, {}),
    ],
)
def test_a_prefill_ends_with_the_events_of_any_kind_of_engine(start, announce, fields):
    fleet, fields = start(), fields | {"model": "other"}
    engine = fleet.first.publisher("kv@pod@other")

    def store(prompt):
        events = announce(prompt)
        fleet.second.wait_for_pod(
            "pod", last_seq=engine.publish(events if isinstance(events, list) else [events])
        )

    store(new_prompt(129))
    for length in (256, 257, 300):
        prompt = new_prompt(length)
        fleet.route(prompt, fleet.first, hold_seconds=600, limit=0, **fields)
        ((cached, claimed),) = fleet.credit(prompt, **fields).values()
        assert (cached, fleet.second.metric("kvindex_pending_prefill_tokens")) == (0, length)
        store(prompt)
        ((cached, still_claimed),) = fleet.credit(prompt, **fields).values()
        assert (still_claimed, fleet.second.metric("kvindex_pending_prefill_tokens")) == (0, 0)
        assert cached - 16 < claimed <= cached


@pytest.mark.parametrize("seed", range(2))
def test_a_pick_without_rows_is_the_pick_with_them(own, monkeypatch, seed):
    monkeypatch.setattr(book, "CHECK_SECONDS_A_PROMPT", 0)
    rng, fleets, running = random.Random(seed), (Fleet(own), Fleet(own)), []
    prefixes = [new_prompt(length) for length in (0, 40, 512, 1500)]
    names = [*PODS[1:], "10.0.0.1", "absent"]
    for _ in range(150):
        prompt = rng.choice(prefixes) + new_prompt(rng.choice([1, 16, 100]))
        fields = {"hold_seconds": 600, **rng.choice([{}, {}, {"cache_salt": "s"}, {"lora": "sql"}])}
        if rng.random() < 0.5:
            fields |= {"pods": rng.sample(names, 3), "loads": {rng.choice(names): rng.randrange(9)}}
        brief, full = fleets[0].route(prompt, limit=0, **fields), fleets[1].route(prompt, **fields)
        assert brief | {"claim_id": ""} == full | {"claim_id": "", "pods": []}
        running.append((brief, full))
        pod, ends = rng.choice([full["pod"], rng.choice(PODS)]), rng.random() < 0.8
        ended = running.pop(rng.randrange(len(running))) if ends else (None, None)
        event = rng.choice([None, None, CLEARED, *[_vllm(prompt + [0] * 15)] * 4])
        for fleet, reply in zip(fleets, ended, strict=True):
            if event and pod in PODS:
                fleet.send(pod, event)
            if reply:
                fleet.release(reply)


def test_claims_that_race_on_three_replicas_all_end(own, valkey):
    fleet, prefix = Fleet(own, valkey), new_prompt(256)
    replicas = fleet.first, fleet.second, own(ThreadService(*fleet.flags, "--role=score"))

    def call(seed):
        rng = random.Random(seed)
        body = {"token_ids": prefix + [seed] * 40, "hold_seconds": 600, "limit": rng.choice([0, None])}
        if (reply := rng.choice(replicas).http.post("/v1/route", json=body)).status_code != 503:
            fleet.release(reply.json(), rng.choice(replicas))
        return reply.is_success

    with ThreadPoolExecutor(8) as callers:
        assert any(list(callers.map(call, range(300))))
    for replica in replicas:
        assert replica.score(token_ids=prefix)["pods"] == []
        assert replica.metric("kvindex_claims") == replica.metric("kvindex_pending_prefill_tokens") == 0
    with redis.Redis(port=valkey.port) as client:
        assert fleet.stored_claims(client) == []


def test_the_lapses_that_wait_for_a_store_are_bounded(own, monkeypatch):
    monkeypatch.setattr(claim_log, "_MOST_UNSENT", 3)
    tidy, backlogs = claim_log.ClaimLog.tidy, []

    async def watch(log):
        try:
            await tidy(log)
        finally:
            backlogs.append(len(log._unsent_lapses))

    monkeypatch.setattr(claim_log.ClaimLog, "tidy", watch)
    store = own(Server())
    fleet = Fleet(own, store, "--claim-seconds=0.001")
    store.ask("CONFIG", "SET", "min-replicas-to-write", 1)
    for _ in range(10):
        assert "claim_not_shared" in {each["code"] for each in fleet.route(new_prompt(40))["warnings"]}
    count = len(backlogs)
    wait_for(lambda: len(backlogs) > count + 4, "both replicas to tidy")
    assert max(backlogs) == 3
