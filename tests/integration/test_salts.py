"""A cache salt hides its prompts from every caller who does not carry it."""

import random
from array import array

import pytest

from kvindex.app.tools.demo.vocabulary import write_tokenizer
from kvindex.tokenization.backend import ModelSpec
from kvindex.tokenization.request import parse_request
from kvindex.tokenization.segments import SegmentCache
from kvindex.tokenization.tokenizer import ModelTokenizer
from tests.support.service import ThreadService
from tests.support.wire import B, as_array, removed, stored

BLOCKS = 8
PODS = "dynamo/default/1/0", "dynamo/default/2/0"


def salted(ids, salt, first_hash, **fields):
    extras = [[salt] if salt else None] + [None] * (BLOCKS - 1)
    return stored(range(first_hash, first_hash + BLOCKS), ids, extra_keys=extras, **fields)


def replies(service, guesses, salt):
    """Of every route that takes a prompt."""
    answers = []
    for text in guesses:
        common = {"model": "m", "cache_salt": salt, "prompt": text}
        bodies = {
            **dict.fromkeys(["/v1/score", "/v1/explain", "/v1/tokenize", "/score_completions"], common),
            "/score_chat_completions": common
            | {"prompt": None, "messages": [{"role": "user", "content": text}]},
            "/query": {"model_name": "m", "cache_salt": salt, "token_ids": list(text.encode())},
            "/v1/route": common,
            "/v1/claims": common | {"pod": PODS[0]},
        }
        for route, body in bodies.items():
            reply = service.http.post(route, json=body).raise_for_status()
            answers.append((route, reply.json() | {"claim_id": None}, reply.headers.get("kvindex-warning")))
    return answers


@pytest.mark.parametrize("store", ["memory", "valkey"])
@pytest.mark.parametrize(("ours", "theirs"), [("b", "a"), (None, "a"), ("b", None)])
def test_what_a_caller_is_told_does_not_depend_on_what_another_salt_has_cached(
    tmp_path, own, valkey, store, ours, theirs
):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    rng = random.Random(f"{ours} {theirs}")

    def text(start=""):
        return start + "".join(rng.choices("abcdefgh", k=B * BLOCKS - len(start)))

    secrets, decoys = [text() for _ in range(6)], [text() for _ in range(6)]
    cached = [text(secret[: rng.randrange(B * BLOCKS)]) for secret in secrets[:3]]
    guesses = [*secrets, *cached, *(text(secret[: rng.randrange(B * BLOCKS)]) for secret in secrets)]
    evicted = [rng.randrange(BLOCKS + 1) for _ in secrets]

    worlds = []
    for number, hidden in enumerate((secrets, decoys)):
        shared = [f"--store={valkey.url}", f"--store-prefix={tmp_path.name}{number}"] * (store == "valkey")
        service = own(ThreadService(f"--tokenizer=m={tmp_path}", "--claim-seconds=600", *shared))
        events = [salted(list(each.encode()), theirs, 100 * i) for i, each in enumerate(hidden)]
        events += [removed(*range(100 * i + count, 100 * i + BLOCKS)) for i, count in enumerate(evicted)]
        events += [salted(list(each.encode()), ours, 1000 + 100 * i) for i, each in enumerate(cached)]
        for pod, own_events in zip(PODS, (events, events[:3]), strict=True):
            service.wait_for_pod(pod, last_seq=service.publisher(f"kv@{pod}@m").publish(own_events))
        for each in hidden:
            claim = {"model": "m", "cache_salt": theirs, "prompt": each[::-1], "pod": PODS[1]}
            service.http.post("/v1/claims", json=claim).raise_for_status()
        worlds.append(replies(service, [guess + "!" for guess in guesses], ours))

    assert worlds[0] == worlds[1]
    assert any(reply["pods"] for route, reply, _ in worlds[0] if route == "/v1/score")


def test_a_salted_request_matches_nothing_on_an_engine_that_publishes_no_salts(fleet):
    fleet.send(as_array(stored(), 7))
    row = fleet.row(salt="b")
    assert row.cached_tokens == 0
    assert row.exact is False
    assert fleet.explain(salt="b") == {"a": (0, "not_held")}


def test_an_offloaded_block_whose_salt_was_missed_is_not_taken_for_a_plain_one(fleet):
    fleet.send(stored([1], [7] * B, extra_keys=[None]), stored(medium="CPU"), seq=5)
    assert fleet.cached() == {}


def test_the_segment_cache_shares_nothing_between_salts(tmp_path, monkeypatch):
    write_tokenizer(tmp_path)
    tokenizer, encoded = ModelTokenizer(tmp_path, ModelSpec("m"), SegmentCache(2**20)), []
    monkeypatch.setattr(tokenizer.encoder, "encode", lambda text: encoded.append(text) or array("I", [1]))
    counts = []
    for salt in (b'"a"', b'"a"', b'"b"', b"null", b'""'):
        tokenizer.encode(parse_request(b'{"prompt": "a secret", "cache_salt": %b}' % salt))
        counts.append(len(encoded))
    assert counts == [1, 1, 2, 3, 3]
