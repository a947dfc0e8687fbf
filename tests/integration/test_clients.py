"""One behaviour for Client, AsyncClient and Embedded. The service's answers to plain JSON are the truth."""

import asyncio
import copy
import inspect
import json
import pickle
import secrets
import threading
from array import array
from contextlib import ExitStack, closing, contextmanager

import msgspec
import numpy as np
import pytest

import kvindex
from kvindex.app.queries import QueryService
from kvindex.app.tools.demo.vocabulary import write_tokenizer
from kvindex.app.tools.publisher import Publisher
from kvindex.errors import OverloadedError
from tests.support.service import ThreadService, wait_for
from tests.support.wire import PROMPT, stored

METHODS = [name for name in dir(kvindex.Client) if not name.startswith(("_", "close"))]
TEXT = bytes(PROMPT).decode()
LIMITS = {"max_prompt_tokens": 1000, "max_body_bytes": 50_000}


class Blocking:
    """Makes the calls of an async client, on a loop in another thread."""

    def __init__(self, client, loop):
        self.client, self.loop = client, loop

    def __getattr__(self, name):
        method = getattr(self.client, name)
        return lambda *a, **k: asyncio.run_coroutine_threadsafe(method(*a, **k), self.loop).result(60)


@contextmanager
def entered(client):
    with closing(asyncio.new_event_loop()) as loop:
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        blocking = Blocking(client, loop)
        try:
            blocking.__getattr__("__aenter__")()
            yield blocking
        finally:
            blocking.aclose()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


def fill(exits, endpoint, client):
    for pod, num_blocks in (("a", 4), ("b", 2)):
        publisher = exits.enter_context(closing(Publisher(f"kv@{pod}@m", connect=endpoint)))
        publisher.wait_for_subscriber()
        publisher.publish([stored([11, 12, 13, 14][:num_blocks])])
    wait_for(lambda: len(client.score({"token_ids": PROMPT}).pods) == 2, "the events")


@pytest.fixture(scope="module", autouse=True)
def allow_for_pauses():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvindex.indexer.ingest.ingestor._LATE_SECONDS", 60)
        patch.setattr("kvindex.indexer.backends.redis.freshness._LATE_SECONDS", 60)
        yield


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return {"tokenizer": f"m={folder}", **LIMITS}


@pytest.fixture(scope="module")
def service(settings):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    with ThreadService("--api-key=open-sesame", *flags) as running, ExitStack() as exits:
        fill(exits, running.endpoint, exits.enter_context(kvindex.Client(running.url, "open-sesame")))
        yield running


@pytest.fixture(scope="module", params=["Client", "AsyncClient", "Embedded", "Embedded on Valkey"])
def client(request, service, settings, valkey):
    with ExitStack() as exits:
        if request.param == "Client":
            yield exits.enter_context(kvindex.Client(service.url, "open-sesame"))
        elif request.param == "AsyncClient":
            yield exits.enter_context(entered(kvindex.AsyncClient(service.url, "open-sesame")))
        else:
            store = (
                {"store": valkey.url, "store_prefix": secrets.token_hex(4)}
                if "Valkey" in request.param
                else {}
            )
            embedded = kvindex.Embedded(zmq_bind="tcp://127.0.0.1:*", **settings, **store)
            blocking = exits.enter_context(entered(embedded))
            wait_for(blocking.ready, "the first catch-up")
            fill(exits, embedded.event_endpoints[0], blocking)
            yield blocking


def outcome(method, body, **options):
    """A call's result or refusal, as the status and the JSON that the service would send."""
    try:
        return 200, json.loads(msgspec.json.encode(method(body, **options)))
    except kvindex.RefusedError as error:
        return error.status, {"error": {"code": error.code, "message": error.message}}


def as_json(service, path, body, api=None):
    content = json.dumps(body, default=lambda ids: list(ids) if isinstance(ids, range) else ids.tolist())
    reply = service.http.post(path, content=content, params={"api": api} if api else None)
    return reply.status_code, reply.json()


def test_a_score_is_a_ranking(client):
    rows = [kvindex.PodScore(pod, 0, n / 17, n, {"gpu": n}, "live", True) for pod, n in (("a", 16), ("b", 8))]
    assert client.score({"token_ids": PROMPT}) == kvindex.Ranking("m", 17, rows, [])
    assert client.score({"prompt": TEXT}) == kvindex.Ranking("m", 17, rows, [])


IDS = [
    *(PROMPT, tuple(PROMPT), range(100, 117), list(np.array(PROMPT)), [PROMPT, PROMPT[:9]]),
    *(array(code, PROMPT) for code in "IBqd"),
    *(np.array(PROMPT, kind) for kind in ("u1", "i4", ">u4", "i8", "u8", "f4", "?", "O")),
    *(np.repeat(PROMPT, 2)[::2], np.array([PROMPT, PROMPT]), np.array(7), np.array([], "i8")),
    *([], [0], [2**32 - 1], [2**32], [-1], [1, True], [1, 2.0], [1, None], [1, "2"], {"1": 2}, 7, "text"),
    *(np.array([1, -1]), np.array([2**32]), array("q", [-1]), [1] * 1001),
]


@pytest.mark.parametrize("field", ["token_ids", "prompt", "input"])
def test_ids_in_any_form_are_answered_as_json_is(client, service, field):
    for ids in IDS:
        body = {field: ids, "return_token_ids": True}
        assert outcome(client.score, body) == as_json(service, "/v1/score", body), ids


@pytest.mark.parametrize("name", ["score", "explain", "tokenize"])
def test_other_fields_and_kinds_are_answered_as_json_is(client, service, name):
    others = [
        *({}, {"prompt": PROMPT}, {"input": "a"}, {"messages": None}, {"previous_response_id": "r"}),
        *({"truncate_prompt_tokens": 9}, {"echo": True, "logprobs": 1}, {"cache_salt": "line\nfeed é"}),
        *({"limit": -1}, {"model": "other"}, {"pods": ["b", "c"]}, {"routing_group": "none"}),
    ]
    for api in (None, "completions", "embeddings", "chat", "bogus"):
        for body in (
            {field: PROMPT, **each} for field in ("token_ids", "prompt", "input") for each in others
        ):
            expected = as_json(service, f"/v1/{name}", body, api)
            assert outcome(getattr(client, name), body, api=api) == expected, (api, body)


def test_the_callers_body_is_left_as_it_was(client):
    body = {"token_ids": list(PROMPT), "pods": ["a"], "mm_items": [kvindex.MediaItem("x", 0, 4)]}
    before = copy.deepcopy(body)
    client.score(body)
    assert body == before


def test_a_pick_is_claimed_until_it_is_released(client):
    body = {"token_ids": list(range(65)), "pods": ["a", "b"]}
    pick = client.route(body | {"hold_seconds": 600, "loads": {"a": 1000}})
    assert (pick.pod, pick.cached_tokens) == ("b", 0)
    assert client.score(body).pods[0].claimed_tokens == 64
    assert client.release(pick.claim_id) is None
    assert client.score(body).pods[0].claimed_tokens == 0


def test_a_claim_names_its_pod_and_its_time(client):
    claim = client.claim({"prompt": "x" * 65, "pod": "a", "hold_seconds": 60})
    client.release(claim.claim_id)
    assert claim == kvindex.Claim("a", 0, 64, 60, claim.claim_id)


@pytest.mark.parametrize("claim_id", ["A" * 22, "", "..", "../pods/a", "a?b", "é\n"])
def test_an_unknown_claim_is_no_error_and_reaches_no_other_route(client, claim_id):
    client.release(claim_id)
    assert [(status.pod, status.blocks) for status in client.pods()] == [("a", {"gpu": 4}), ("b", {"gpu": 2})]


def test_feedback_gets_a_verdict(client):
    report = {"pod": "a", "predicted_cached_tokens": 16, "prompt_tokens": 17, "cached_tokens": 16}
    assert client.feedback(report).verdict == "agrees"


def test_the_overview_has_the_pods(client):
    assert [row["pod"] for row in client.overview(since=0)["pods"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "body", "status", "code"),
    [
        ("route", {"token_ids": PROMPT, "routing_group": "none"}, 503, "no_pod"),
        ("claim", {"token_ids": PROMPT, "pod": "c"}, 400, "unknown_pod"),
        ("score", {"prompt": "x" * 60_000}, 413, "too_large"),
        ("score", {"prompt": b"bytes"}, 400, "bad_request"),
        ("score", {"prompt": object()}, 400, "bad_request"),
        ("score", "text", 400, "bad_request"),
        ("route", {"token_ids": PROMPT, "hold_seconds": float("nan")}, 400, "bad_request"),
        ("feedback", {}, 400, "bad_request"),
        ("release", None, 400, "bad_request"),
    ],
)
def test_a_refusal_has_its_code(client, name, body, status, code):
    with pytest.raises(kvindex.RefusedError) as raised:
        getattr(client, name)(body)
    assert (raised.value.status, raised.value.code, raised.value.retry_after) == (status, code, None)


def test_an_overloaded_service_says_when_to_try_again(client, monkeypatch):
    async def refuse(*_):
        raise OverloadedError("no time")

    monkeypatch.setattr(QueryService, "score", refuse)
    with pytest.raises(kvindex.RefusedError) as raised:
        client.score({"token_ids": PROMPT})
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.status, error.code, error.message, error.retry_after) == (503, "overloaded", "no time", 1)


def test_a_call_that_runs_out_of_time_leaves_the_client_usable(client, monkeypatch):
    async def stall(*_):
        await asyncio.sleep(0)
        await asyncio.sleep(600)

    with monkeypatch.context() as patch:
        patch.setattr(QueryService, "score", stall)
        for timeout in (0.05, 0, -1):
            with pytest.raises(kvindex.DeadlineError):
                client.score({"token_ids": PROMPT}, timeout=timeout)
    assert client.score({"token_ids": PROMPT}, timeout=float("inf")).prompt_tokens == 17


@pytest.mark.parametrize(
    "options", [{"timeout": "1"}, {"timeout": float("nan")}, {"headers": {"a": "b\r\nc: d"}}, {"headers": 7}]
)
def test_a_bad_option_is_named(client, options):
    with pytest.raises(kvindex.KvindexError, match=next(iter(options))):
        client.score({"token_ids": PROMPT}, **options)


@pytest.mark.parametrize("name", METHODS)
def test_the_three_have_the_same_methods(name):
    blocking, *others = (
        getattr(kind, name) for kind in (kvindex.Client, kvindex.AsyncClient, kvindex.Embedded)
    )
    assert {inspect.signature(method) for method in others} == {inspect.signature(blocking)}
    assert all(map(inspect.iscoroutinefunction, others))
