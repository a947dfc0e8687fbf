"""The HTTP contract: replies, errors and limits."""

import json

import pytest

from tests.support.service import RunningService
from tests.support.wire import PROMPT, removed, stored, tokenless

IDS = json.dumps(PROMPT)


@pytest.fixture(scope="module", params=["compiled", "python"])
def service(request):
    limits = (
        "--max-body-bytes",
        "4000000",
        "--max-prompt-tokens",
        "1000",
        "--model-setting",
        "short:max_model_len=9",
        "--model-setting=m:offload_chunk_tokens=4",
    )
    with RunningService(*limits, "--alias", "other-name=m", core=request.param) as running:
        seq = running.publisher("kv@10.0.0.1:8000@m").publish([stored(), tokenless(14), removed(14)])
        running.wait_for_pod("10.0.0.1:8000", last_seq=seq)
        yield running


def test_a_score_has_the_contracts_shape(service):
    row = {"pod": "10.0.0.1:8000", "dp_rank": 0, "score": pytest.approx(15.2 / 17), "cached_tokens": 16}
    row |= {"tiers": {"gpu": 12, "cpu": 4}, "state": "live", "exact": True}
    assert service.score(token_ids=PROMPT) == {
        "model": "m",
        "prompt_tokens": 17,
        "pods": [row],
        "warnings": [],
    }


def test_pods_have_the_contracts_shape(service):
    expected = {
        "pod": "10.0.0.1:8000",
        "dp_rank": 0,
        "model": "m",
        "state": "live",
        "last_seq": 0,
        "block_size": 4,
    }
    expected |= {
        "blocks": {"gpu": 3, "cpu": 1},
        "gaps": 0,
        "orphans": 0,
        "rejected": 0,
        "restarts": 0,
        "writer": None,
        "routing_group": None,
        "doubts": [],
    }
    assert service.pods() == [expected]


@pytest.mark.parametrize(
    "body",
    [
        f'{{"prompt": {IDS}, "max_tokens": 5, "stream": true, "messages": null}}',
        f'{{"prompt": [ {IDS} ]}}',
        f'\ufeff {{"model": "other-name", "token_ids"\r\n:\t{json.dumps(PROMPT, indent=2)}}}',
        f'{{"metadata": {{"token_ids": [1, 2]}}, "token_ids": {IDS}}}',
        f'{{"a\\"prompt": [1], "token_ids": {IDS}}}',
        f'{{"token_ids": [1], "token_ids": {IDS}}}',
        f'{{"token\\u005fids": {IDS}}}',
        f'{{"user": "{"x" * 2_500_000}", "token_ids": {IDS}}}',
        f'{{"token_ids": {IDS}, "x": {"[" * 199}{"]" * 199}, "y": "{"[" * 300}"}}',
        f'{{"token_ids": {json.dumps([1, 2, *PROMPT])}, "truncate_prompt_tokens": 17}}',
    ],
    ids=range(10),
)
def test_the_ids_are_found_however_the_body_is_written(service, body):
    reply = service.http.post("/v1/score", content=body).json()
    assert (reply["prompt_tokens"], reply["pods"][0]["cached_tokens"]) == (17, 16)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("", 400, "body"),
        ("{nope", 400, "body"),
        ("[1]", 400, "body"),
        (b'{"model": "\xff", "token_ids": [1]}', 400, "body"),
        ('{"token_ids": [1]} x', 400, "body"),
        ("{}", 400, "exactly one of token_ids, prompt, messages and input"),
        ('{"token_ids": [1], "prompt": "x"}', 400, "exactly one"),
        *[
            (f'{{"token_ids": {ids}}}', 400, "token_ids")
            for ids in ("[-1]", "[4294967296]", "[1.0]", "[true]", "[null]")
        ],
        *[
            (f'{{"token_ids": {ids}}}', 400, "token_ids")
            for ids in ('["1"]', '"1"', "[[1]]", "{}", "7", '["]"]')
        ],
        ('{"prompt": 7}', 400, "prompt"),
        ('{"prompt": [[1], 2]}', 400, "prompt"),
        ('{"input": [[1], [-2]]}', 400, "input"),
        ('{"prompt": [%s[1]]}' % ("[]," * 2048), 413, "prompt: a batch of more than 2048"),
        ('{"previous_response_id": "resp_1"}', 400, "previous_response_id"),
        ('{"model": "x", "prompt": ["a", 1]}', 400, "prompt"),
        ('{"model": "x", "messages": []}', 400, "messages"),
        ('{"model": "x", "messages": [{"content": "hi"}]}', 400, "messages[0]"),
        ('{"messages": "hi"}', 400, "messages"),
        ('{"token_ids": [1], "model": 3}', 400, "model"),
        ('{"token_ids": [1], "pods": "a"}', 400, "pods"),
        ('{"token_ids": [1], "limit": -1}', 400, "limit"),
        ('{"token_ids": [1], "cache_salt": 1}', 400, "cache_salt"),
        ('{"token_ids": [1], "mm_items": [{"id": "x", "offset": 0}]}', 400, "mm_items[0]"),
        (json.dumps({"token_ids": [1] * 1001}), 413, "--max-prompt-tokens"),
        ('{"token_ids": [1], "x": ' + "[" * 200 + "]" * 200 + "}", 413, "--max-nesting"),
        ('{"token_ids": [1], "pods": [' + '"",' * 999_999 + '""]}', 413, "strings, arrays and objects"),
        ("[" * 1_000_000, 413, "--max-nesting"),
        (" " * 4_000_001, 413, "--max-body-bytes"),
    ],
    ids=lambda value: str(value)[:40],
)
@pytest.mark.parametrize("route", ["/v1/score", "/v1/tokenize"])
def test_a_bad_request_names_its_field(service, route, body, status, cause):
    response = service.http.post(route, content=body)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"code", "message"}
    assert cause in response.json()["error"]["message"]


def test_media_past_the_prompts_end_is_refused(service):
    body = {"token_ids": [1], "mm_items": [{"id": "x", "offset": 10**18, "length": 10**18}]}
    assert service.http.post("/v1/score", json=body).json()["error"]["message"].startswith("mm_items")


def test_a_body_of_unstated_length_is_limited_too(service):
    assert service.http.post("/v1/score", content=iter([b" " * 1_000_000] * 5)).status_code == 413


@pytest.mark.parametrize(
    ("method", "path", "status", "code"),
    [
        ("GET", "/nope", 404, "not_found"),
        ("GET", "/v1/score", 405, "method_not_allowed"),
        ("PUT", "/healthz", 405, "method_not_allowed"),
    ],
)
def test_a_wrong_route_gets_the_same_form_of_error(service, method, path, status, code):
    response = service.http.request(method, path)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)


def test_an_unannounced_model_is_zeros_with_a_warning_and_loads_nothing(service):
    reply = service.score(model="/etc", prompt="hi", pods=["a"], return_token_ids=True)
    assert (reply["prompt_tokens"], reply["token_ids"], reply["pods"][0]["cached_tokens"]) == (None, None, 0)
    assert reply["warnings"][0]["code"] == "unknown_model"
    response = service.http.post("/v1/tokenize", json={"model": "/etc", "prompt": "hi"})
    assert response.status_code == 404
    assert "/etc" not in service.log


@pytest.mark.parametrize(
    ("fields", "cached"),
    [
        ({"prompt_logprobs": 0}, 0),
        ({"echo": True, "logprobs": 0}, 0),
        ({"echo": True}, 16),
        ({"logprobs": True}, 16),
    ],
)
def test_prompt_logprobs_bypass_the_cache(service, fields, cached):
    reply = service.score(token_ids=PROMPT, pods=["10.0.0.1"], **fields)
    assert (reply["pods"][0]["cached_tokens"], len(reply["warnings"])) == (cached, cached == 0)


def test_truncating_to_the_models_length_needs_that_length(service):
    body = {"token_ids": PROMPT, "truncate_prompt_tokens": -1}
    assert service.http.post("/v1/tokenize", json=body | {"model": "short"}).json() == {
        "token_ids": PROMPT[-8:],
        "count": 8,
    }
    reply = service.score(**body)
    assert not reply["pods"][0]["exact"]
    assert "max_model_len" in reply["warnings"][0]["message"]


def test_health_metrics_and_docs(service):
    assert [service.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
    service.score(token_ids=PROMPT)
    metrics = service.http.get("/metrics").text
    assert 'kvindex_request_seconds_count{route="/v1/score",status="200"}' in metrics
    assert 'kvindex_stream_blocks{dp_rank="0",model="m",pod="10.0.0.1:8000",tier="gpu"} 3.0' in metrics
    assert "https://" not in service.http.get("/docs").text
    style = "/docs/files/swagger-ui.css"
    size = len(service.http.get(style).raise_for_status().content)
    assert service.http.head(style).headers["content-length"] == str(size)
    description = service.http.get("/openapi.json").json()
    assert description["paths"].keys() >= {
        "/v1/score",
        "/v1/tokenize",
        "/v1/pods",
        "/healthz",
        "/readyz",
        "/metrics",
    }
    fields = description["components"]["schemas"]["ScoreBody"]["properties"]
    assert fields.keys() >= {"token_ids", "prompt", "messages", "tools", "pods", "cache_salt", "mm_items"}
