"""The real picker with our plugin, a real kvindex and simulated engines, driven as Envoy drives it."""

import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvindex.app.tools.engine import SimulatedEngine, stored_event
from tests.support.picker import RunningPicker, shipped_config
from tests.support.picker_fleet import MODEL, Fleet
from tests.support.picks import LASTING_CLAIMS, count, keep_running, new_ids, pick, wait_for_count
from tests.support.ports import free_port
from tests.support.prose import chat, prose
from tests.support.recorded import ROOT
from tests.support.service import RunningService, wait_for
from tests.support.storage import kept, storage_payload


def claimed_pods(fleet, **body):
    rows = fleet.service.score(model=MODEL, pods=list(fleet.pods), **body)["pods"]
    return {row["pod"] for row in rows if row.get("claimed_tokens")}


def verdicts(fleet, pod, verdict):
    lines = fleet.service.http.get("/metrics").text.splitlines()
    marks = "kvindex_feedback_total{", f'pod="{pod}"', f'verdict="{verdict}"'
    return sum(float(line.split()[-1]) for line in lines if all(mark in line for mark in marks))


@pytest.mark.parametrize("config", ["one-pool", "local"])
def test_a_conversations_next_turn_goes_to_the_pod_that_holds_it(pool, start_picker, config):
    picker, rng = start_picker(pool, config), random.Random(config)
    for name, pod in pool.pods.items():
        messages = chat(rng, 5, 400)
        held = pool.token_ids({"model": MODEL, "messages": messages[:1]})
        pod.serve(held)
        second = pool.complete(picker, {"model": MODEL, "messages": messages[:3]})
        third = pool.complete(picker, {"model": MODEL, "messages": messages})
        assert (second.pod, third.pod) == (name, name)
        assert (second.cached_tokens, third.cached_tokens) == (
            len(held) // 16 * 16,
            second.prompt_tokens // 16 * 16,
        )
    assert count(picker, "scores") == 8


def test_completions_go_to_their_holder_by_text_or_by_ids(pool, start_picker):
    picker, rng = start_picker(pool), random.Random("completions")
    for name, pod in pool.pods.items():
        text = prose(rng, 1000)
        ids = pool.token_ids({"model": MODEL, "prompt": text})
        pod.serve(ids)
        assert {pick(picker, prompt) for prompt in (text, [text], ids, [ids])} == {name}
        with picker.gateway.route({"model": MODEL, "token_ids": ids}, "/inference/v1/generate") as exchange:
            assert exchange.pod == name


def test_every_field_of_a_chat_with_tools_reaches_the_template(own, start_picker, smol_folder, tmp_path):
    template = tmp_path / "all.jinja"
    template.write_text("{{ mood }}{{ tools | tojson }}{{ messages | tojson }}")
    flags = f"--tokenizer={MODEL}={smol_folder}", f"--model-setting={MODEL}:chat_template={template}"
    fleet = own(Fleet(["decode"] * 2, *flags))
    picker = start_picker(fleet)
    schema = {"type": "object", "properties": {"zone": {"type": "number", "maximum": 1.0}, "a<b": {}}}
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"zone": 1}'}}
    body = {
        "model": MODEL,
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": schema}}],
        "chat_template_kwargs": {"mood": "dry"},
        "messages": [
            {"role": "assistant", "content": None, "reasoning": "Look it up.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c1", "content": "Rain in Århus"},
        ],
    }
    ids, holder = fleet.token_ids(body), list(fleet.pods.values())[1]
    holder.serve(ids)
    assert fleet.complete(picker, body).pod == holder.name
    assert picker.metric("kvindex_plugin_tokens_total", kind="prompt") == len(ids)
    assert picker.metric("kvindex_plugin_tokens_total", kind="picked") == (len(ids) - 1) // 16 * 16


def test_each_kind_goes_to_its_holder_with_the_engines_ids(own, start_picker, smol_folder, tmp_path):
    template = tmp_path / "all.jinja"
    template.write_text(
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    )
    flags = f"--tokenizer={MODEL}={smol_folder}", f"--model-setting={MODEL}:chat_template={template}"
    fleet, rng = own(Fleet(["decode"] * 2, *flags)), random.Random("kinds")
    picker, holder = start_picker(fleet, claims=False), list(fleet.pods.values())[1]
    schema = {"type": "object", "properties": {"zone": {"type": "number", "maximum": 1.0}, "area": {}}}
    tool, cached = {"type": "function", "name": "weather", "parameters": schema}, 0
    for api, body in (
        ("responses", {"input": prose(rng, 600), "instructions": "Be brief.", "tools": [tool]}),
        ("messages", {"messages": chat(rng, 1, 600), "system": "Be kind.", "max_tokens": 8}),
        ("embeddings", {"input": prose(rng, 600)}),
        ("embeddings", {"input": new_ids("embedded")}),
    ):
        body["model"] = MODEL
        ids = fleet.service.http.post(f"/v1/tokenize?api={api}", json=body).json()["token_ids"]
        holder.serve(ids)
        cached += (len(ids) - 1) // 16 * 16
        with picker.gateway.route(body, f"/v1/{api}?beta=true") as exchange:
            assert exchange.pod == holder.name
        assert picker.metric("kvindex_plugin_tokens_total", kind="picked") == cached


def test_a_batch_goes_where_most_of_it_is_and_is_claimed_whole(pool, start_picker, own):
    picker, rng, holder = start_picker(pool), random.Random("batch"), list(pool.pods.values())[2]
    batches = [prose(rng, 900), prose(rng, 900)], [new_ids("first of two"), new_ids("second of two")]
    for number, batch in enumerate(batches, 1):
        new, held = pool.token_ids({"model": MODEL, "prompt": batch})
        holder.serve(held)
        assert keep_running(own, picker, batch) == holder.name
        wait_for_count(picker, "claims", number)
        assert claimed_pods(pool, token_ids=new) == {holder.name}


def test_salt_and_adapter_lead_to_their_own_blocks(pool, start_picker, own):
    picker, text = start_picker(pool, feedbackRate=1), prose(random.Random("keys"), 600)
    ids = pool.token_ids({"model": MODEL, "prompt": text})
    plain, salted, adapted, _ = pool.pods.values()
    event = stored_event([1, 2, 3, 4], None, ids[:64], 16)
    plain.publish([event])
    salted.publish([event | {"extra_keys": [["pepper"], None, None, None]}])
    adapted.publish([event | {"lora_name": "sql", "lora_id": 1, "extra_keys": [["sql"]] * 4}])
    for prompt in (text, ids):
        assert keep_running(own, picker, prompt) == plain.name
        assert keep_running(own, picker, prompt, cache_salt="pepper") == salted.name
        assert keep_running(own, picker, prompt, model="sql") == adapted.name
    wait_for_count(picker, "claims", 6)
    assert claimed_pods(pool, token_ids=ids) == {plain.name}
    assert claimed_pods(pool, token_ids=ids, cache_salt="pepper") == {salted.name}
    assert claimed_pods(pool, token_ids=ids, lora="sql") == {adapted.name}
    pool.complete(picker, {"model": "sql", "prompt": ids})
    wait_for_count(picker, "feedback", 1)


def test_a_simultaneous_burst_with_one_new_prefix_lands_together(pool, start_picker):
    picker, system = start_picker(pool), new_ids("system")
    for pod in pool.pods.values():
        pod.serve(system)
    prompts = [system + new_ids("document") + new_ids(question, 40) for question in range(32)]
    # kvindex answers none until all are on their way, so that claims come too late for most.
    pool.service.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(len(prompts)) as threads:
        try:
            picks = threads.map(lambda prompt: pick(picker, prompt), prompts)
            wait_for(lambda: picker.log.count("EPP received request") == len(prompts), "the burst")
        finally:
            pool.service.process.send_signal(signal.SIGCONT)
        assert len(set(picks)) == 1
    others = {pick(picker, system + new_ids(f"other {number}")) for number in range(100)}
    assert others == pool.pods.keys()


@pytest.mark.parametrize("is_answered", [True, False])
def test_a_claim_lasts_until_its_request_is_answered_or_its_client_leaves(own, start_picker, is_answered):
    fleet, prompt = own(Fleet(["decode"], "--claim-seconds=0.001")), new_ids("held")
    picker = start_picker(fleet)
    with picker.gateway.route({"model": MODEL, "prompt": prompt}) as exchange:
        wait_for_count(picker, "claims", 1)
        assert claimed_pods(fleet, token_ids=prompt) == {exchange.pod}
        if is_answered:
            exchange.respond("application/json", [b"{}"])
            wait_for_count(picker, "releases", 1)
    wait_for_count(picker, "releases", 1)
    assert fleet.service.metric("kvindex_claims") == 0


def test_a_claim_draws_the_next_requests_until_load_says_otherwise(pool, start_picker):
    picker = start_picker(pool)
    for name in pool.pods:
        prefix = new_ids(f"claimed on {name}")
        pool.service.http.post("/v1/claims", json={"token_ids": prefix, "pod": name}).raise_for_status()
        assert {pick(picker, prefix + new_ids(question, 100)) for question in range(4)} == {name}

    hot, prefix = next(iter(pool.pods.values())), new_ids("hot")
    hot.serve(prefix)
    assert pick(picker, prefix) == hot.name
    hot.load.waiting_requests = 17
    try:
        assert wait_for(lambda: pick(picker, prefix) != hot.name, "the load to be seen")
    finally:
        hot.load.waiting_requests = 0


@pytest.mark.parametrize("stream", [False, True])
def test_feedback_compares_our_prediction_with_the_engines_usage(own, start_picker, stream):
    fleet = own(Fleet(["decode"]))
    picker, (pod,) = start_picker(fleet, feedbackRate=1), fleet.pods.values()
    body = {"model": MODEL, "prompt": new_ids("feedback"), "stream": stream}
    fleet.complete(picker, body, reports_cache=False)
    assert fleet.complete(picker, body).cached_tokens == 496
    pod.engine.reset()  # Its event is lost, which leaves phantom blocks.
    assert fleet.complete(picker, body).cached_tokens == 0
    wait_for_count(picker, "feedback", 2)
    assert [verdicts(fleet, pod.name, verdict) for verdict in ("agrees", "overstated")] == [1, 1]
    assert fleet.service.metric("kvindex_feedback_total") == 2


def test_shadow_mode_reports_but_neither_steers_nor_claims(pool, start_picker):
    picker, prefix = start_picker(pool, shadow=True, feedbackRate=1), new_ids("shadow")
    next(iter(pool.pods.values())).serve(prefix)
    assert len({pick(picker, prefix + new_ids(number, 100)) for number in range(40)}) > 1
    best, picked = (picker.metric("kvindex_plugin_tokens_total", kind=kind) for kind in ("best", "picked"))
    assert picked < best == 40 * len(prefix)

    turn = pool.complete(picker, {"model": MODEL, "prompt": prefix})
    wait_for_count(picker, "feedback", 1)
    assert verdicts(pool, turn.pod, "agrees") == 1
    assert picker.metric("kvindex_plugin_claims_total") == 0


def test_prefill_and_decode_pods_are_each_picked_and_claimed_by_their_own_cache(
    own, start_picker, smol_folder
):
    fleet = own(Fleet(["prefill"] * 2 + ["decode"] * 2, f"--tokenizer={MODEL}={smol_folder}", LASTING_CLAIMS))
    picker, rng = start_picker(fleet, "prefill-decode", feedbackRate=1), random.Random("roles")
    pods = list(fleet.pods.values())
    for number, (prefiller, decoder) in enumerate([(pods[0], pods[3]), (pods[1], pods[2])], 1):
        body = {"model": MODEL, "messages": chat(rng, 1, 6000)}
        ids = fleet.token_ids(body)
        prefiller.serve(ids[:320])
        decoder.serve(ids[:160])
        with picker.gateway.route(body) as exchange:
            assert (exchange.prefill_pod, exchange.pod) == (prefiller.name, decoder.name)
            wait_for_count(picker, "claims", 2 * number)
            assert claimed_pods(fleet, token_ids=ids) == {prefiller.name, decoder.name}
        wait_for_count(picker, "releases", 2 * number)
    assert count(picker, "scores") == 2

    assert fleet.complete(picker, body) == (decoder.name, prefiller.name, len(ids), 320)
    body["messages"] += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Sure?"}]
    assert fleet.complete(picker, body)[:2] == (decoder.name, None)
    wait_for_count(picker, "feedback", 2)
    assert [verdicts(fleet, pod.name, "agrees") for pod in pods] == [0, 1, 1, 0]


@pytest.mark.parametrize(
    ("has_pod_per_port", "rank_per_port"), [(False, True), (True, True), (True, False)], ids=str
)
def test_each_port_of_a_wide_pod_is_picked_and_claimed_as_its_rank(own, has_pod_per_port, rank_per_port):
    service, first = own(RunningService(LASTING_CLAIMS)), free_port(in_a_row=8)
    ports = {8 + index: first + index for index in range(8)}
    endpoints = [
        {"name": f"rank-{rank}", "address": "127.0.0.1", "port": str(port), "rankIndex": port - first}
        for rank, port in ports.items()
    ]
    config = shipped_config("one-pool", url=service.url, timeout="30s", rankPerPort=rank_per_port)
    picker = own(RunningPicker(config, endpoints))
    for rank, port in ports.items():
        pod = f"127.0.0.1:{port if has_pod_per_port else first}"
        events = SimulatedEngine(64).serve(new_ids(rank)).events
        last_seq = service.publisher(f"kv@{pod}@{MODEL}", rank).publish(events)
        service.wait_for_pod(pod, dp_rank=rank, last_seq=last_seq)
    for num_claims, (rank, port) in enumerate(reversed(ports.items()), 1):
        prompt = new_ids(rank) + new_ids("more")
        assert keep_running(own, picker, prompt) == f"127.0.0.1:{port}"
        wait_for_count(picker, "claims", num_claims)
        rows = service.score(token_ids=prompt)["pods"]
        assert [row["dp_rank"] for row in rows if row.get("claimed_tokens")] == [rank]
    assert picker.metric("kvindex_plugin_warnings_total", code="unknown_pod") == 0


def test_the_demo_keeps_each_conversation_on_one_pod():
    command = sys.executable, "-m", "tests.support.picker_demo"
    *turns, last = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert len(turns) == 9
    assert len({(words[1], words[4]) for words in map(str.split, turns)}) == 3
    assert last.endswith("1 score counted as unreachable")


def test_a_shared_tier_is_never_picked_and_a_copy_on_the_gpu_beats_it(own, start_picker):
    fleet = own(Fleet(["decode"] * 3))
    picker, storage = start_picker(fleet), fleet.service.publisher(f"kv@SHARED_STORAGE@{MODEL}")
    storage.next_seq = 1
    for number, (name, pod) in enumerate(fleet.pods.items(), 1):
        ids = list(range(1000 * number, 1000 * number + 321))
        _, events = pod.engine.serve(ids)
        pod.publish(events)
        storage.publish_payload(storage_payload(kept(*events[0]["block_hashes"])))
        wait_for(
            lambda ids=ids: len(fleet.service.score(model=MODEL, token_ids=ids)["pods"]) == 3, "the store"
        )
        assert pick(picker, ids) == name
    assert count(picker, "scores") == 3
