"""Learning from the events which way each pod tokenizes, on one replica and on a scorer."""

import random
import time
from contextlib import ExitStack

import pytest

from kvindex.tokenization.hub import find_folder
from tests.support.announcing import Announcer
from tests.support.model_folders import bytes_with_bos, encoder_with
from tests.support.prose import prose
from tests.support.redis_servers import Server
from tests.support.service import ThreadService, wait_for

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
REPORT = {
    "predicted_prompt_tokens": 76,
    "predicted_cached_tokens": 0,
    "prompt_tokens": 76,
    "cached_tokens": 0,
}


def split_roles(own, url, prefix, *flags):
    store = f"--store={url}", f"--store-prefix={prefix}"
    ingest = own(ThreadService(*store, "--role=ingest"))
    scorer = own(ThreadService(*store, "--role=score", *flags))
    scorer.publisher = ingest.publisher
    return scorer


@pytest.fixture(params=["memory", "split roles"])
def service(request, own, valkey, smol_folder, tmp_path):
    flag = f"--tokenizer=m={smol_folder}"
    if request.param == "memory":
        return own(ThreadService(flag))
    return split_roles(own, valkey.url, tmp_path.name, flag)


@pytest.fixture(scope="module")
def ways(smol_folder):
    """SmolLM2's pipeline as its file has it, and as transformers' class rebuilds it."""
    return {"file": encoder_with(smol_folder), "class": encoder_with(smol_folder, pre_tokenizer=BYTE_LEVEL)}


def numbered(seed):
    """A text that the two ways tokenize unalike."""
    rng = random.Random(seed)
    return f"{prose(rng, 30)}\n\n1. {prose(rng, 400)}"


def engine(service, pod="a", kind="vllm"):
    announcer = Announcer(service, pod, "m", kind)
    announcer.serve([0] * 16)
    return announcer


def ask(service, pods=("a",), **body):
    reply = service.score(pods=pods, return_token_ids=True, **body)
    rows = {row["pod"]: (row["cached_tokens"], row["exact"]) for row in reply["pods"]}
    return rows, [warning["code"] for warning in reply["warnings"]], reply["token_ids"]


@pytest.mark.parametrize("way", ["file", "class"])
def test_a_request_on_which_engines_differ_is_not_exact_until_a_pod_has_served_one(service, ways, way):
    pod, encode, plain = engine(service), ways[way], "Nothing odd is in this text."
    assert ask(service, prompt=plain) == ({"a": (0, True)}, [], encode(plain))
    assert ask(service, prompt=numbered(0)) == (
        {"a": (0, False)},
        ["tokenizer_unverified"],
        ways["file"](numbered(0)),
    )
    pod.serve(ids := encode(numbered(0)))
    assert ask(service, prompt=numbered(1)) == ({"a": (0, True)}, [], encode(numbered(1)))
    assert ask(service, prompt=numbered(0)) == ({"a": (pod.cached(ids), True)}, [], ids)
    engine(service, "new")
    assert ask(service, ["new"], prompt=numbered(2)) == ({"new": (0, True)}, [], encode(numbered(2)))


def test_a_rolling_upgrade_is_followed(service, ways):
    pods = {name: engine(service, name) for name in "abc"}
    old, new = ways["file"](numbered(0)), ways["class"](numbered(0))
    for pod in pods.values():
        pod.serve(old)
    hit = pods["a"].cached(old)
    assert ask(service, list(pods), prompt=numbered(0)) == (dict.fromkeys(pods, (hit, True)), [], old)

    def upgrade(name):
        pods[name].restart()
        service.wait_for_pod(name, restarts=1)
        pods[name].serve(new)
        expected = pods[name].cached(new)
        wait_for(
            lambda: ask(service, list(pods), prompt=numbered(0))[0][name][0] == expected,
            "its hit",
            pause=0.05,
        )
        return expected

    new_hit = upgrade("a")
    rows = {"a": (new_hit, False), "b": (hit, True), "c": (hit, True)}
    assert ask(service, list(pods), prompt=numbered(0)) == (rows, ["tokenizer_drift"], old)
    assert ask(service, ["a"], prompt=numbered(0)) == ({"a": (new_hit, True)}, [], new)
    upgrade("b")
    upgrade("c")
    assert ask(service, list(pods), prompt=numbered(0)) == (dict.fromkeys(pods, (new_hit, True)), [], new)


def test_sglangs_rendering_is_learned_from_its_blocks(service):
    pod, rng = engine(service, kind="sglang"), random.Random(0)

    def chat_and_ids():
        texts = [prose(rng, 60).strip(), prose(rng, 300).strip()]
        joined = [{"role": "user", "content": " ".join(texts)}]
        ids = service.http.post("/v1/tokenize", json={"messages": joined}).json()["token_ids"]
        return [{"role": "user", "content": [{"type": "text", "text": text} for text in texts]}], ids

    chat, ids = chat_and_ids()
    assert ask(service, messages=chat)[:2] == ({"a": (0, False)}, ["tokenizer_unverified"])
    pod.serve(ids)
    chat, ids = chat_and_ids()
    assert ask(service, messages=chat) == ({"a": (pod.cached(ids), True)}, [], ids)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/score?api=messages", {"cache_salt": "another tenant", "max_tokens": 8}),
        ("/v1/score", {"truncate_prompt_tokens": 50}),
    ],
)
def test_another_requests_blocks_are_no_evidence(service, kind, path, fields):
    """Some engine ignores the field, and so makes of this request what the pod has made of the plain one."""
    pod, chat = engine(service, kind=kind), [{"role": "user", "content": "A plain sentence. " * 40}]
    pod.serve(ids := ask(service, messages=chat)[2])
    ignores_it = kind == "sglang" and "truncate_prompt_tokens" in fields
    for _ in range(3):
        (row,) = service.http.post(path, json={"messages": chat, "pods": ["a"]} | fields).json()["pods"]
        assert row["cached_tokens"] == pod.cached(ids) * ignores_it
        time.sleep(0.3)  # The rechecks have their say.
    assert ask(service, token_ids=ids, prompt_logprobs=0)[0]["a"][0] == pod.cached(ids) * (kind == "sglang")


def test_a_version_is_not_learned_from_blocks_that_were_there_before(tmp_path):
    body = {"prompt": "x" * 80, "truncate_prompt_tokens": 40}
    with ThreadService(f"--tokenizer=m={bytes_with_bos(tmp_path)}") as service:
        engine(service).serve(ask(service, **body)[2])
        for _ in range(2):
            assert ask(service, truncation_side="left", **body)[1] == ["tokenizer_unverified"]


def test_another_vocabulary_is_noticed_though_only_the_scorer_has_a_tokenizer(
    own, valkey, smol_folder, tmp_path
):
    scorer = split_roles(own, valkey.url, tmp_path.name, f"--tokenizer=m={smol_folder}")
    rng, encode = random.Random(0), encoder_with(find_folder("openai-community/gpt2"))
    pod = engine(scorer)

    def has_drifted():
        pod.serve(encode(prose(rng, 700)))
        return ask(scorer, prompt="hi")[:2] == ({"a": (0, False)}, ["tokenizer_drift"])

    wait_for(has_drifted, "drift", pause=0.05)


def report(service, count, **changes):
    for _ in range(count):
        service.http.post("/v1/feedback", json={"pod": "a"} | REPORT | changes).raise_for_status()


@pytest.mark.parametrize(
    "changes", [{"prompt_tokens": 78}, {"cached_tokens": 64}, {"predicted_cached_tokens": 64}]
)
def test_feedback_clears_exact_until_it_agrees_again_or_the_pod_restarts(service, changes):
    code = "feedback_disagrees"
    pod, _ = engine(service), engine(service, "b")

    def state():
        return ask(service, ["a", "b"], prompt="hi")[:2]

    sound, contradicted = ({"a": (0, True), "b": (0, True)}, []), ({"a": (0, False), "b": (0, True)}, [code])
    assert state() == sound
    report(service, 2, **changes)
    assert state() == sound
    report(service, 4, **changes)
    engine(service, "c")
    assert state() == contradicted
    assert "feedback" in service.wait_for_pod("a")["doubts"][0]
    report(service, 100)
    assert state() == sound
    report(service, 30, **changes)
    assert state() == contradicted
    pod.restart()
    service.wait_for_pod("a", restarts=1)
    assert state() == sound
    report(service, 1)
    assert state() == sound


def test_a_deleted_pods_feedback_does_not_count_against_its_successor():
    with ThreadService() as service:
        engine(service)
        report(service, 30, prompt_tokens=78)
        service.http.delete("/v1/pods/a").raise_for_status()
        engine(service)
        report(service, 1)
        assert service.wait_for_pod("a")["doubts"] == []


def test_feedback_to_one_replica_reaches_the_others(own, valkey, tmp_path):
    first = split_roles(own, valkey.url, tmp_path.name)
    second = own(ThreadService(f"--store={valkey.url}", f"--store-prefix={tmp_path.name}", "--role=score"))
    engine(first)
    first.score(token_ids=[1])

    def is_heard():
        report(first, 3, prompt_tokens=78)
        return not second.score(token_ids=[1], pods=["a"])["pods"][0]["exact"]

    wait_for(is_heard, "the second's doubt", pause=0.05)
    assert second.metric("kvindex_feedback_total") == 0


def test_a_store_that_refuses_the_channels_is_a_finding_and_scores_go_on(smol_folder):
    with Server("user app on >right ~* +@all -@pubsub") as server, ExitStack() as exits:
        url = server.url.replace("://", "://app:right@")
        scorer = split_roles(exits.enter_context, url, "kvindex", f"--tokenizer=m={smol_folder}")
        engine(scorer)
        findings = wait_for(lambda: scorer.http.get("/v1/overview").json()["findings"], "a finding")
        assert [finding["code"] for finding in findings] == ["relay_refused"]
        assert ask(scorer, prompt="hi")[:2] == ({"a": (0, True)}, [])
