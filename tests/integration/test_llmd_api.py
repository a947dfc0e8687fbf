"""llm-d's scoring API. The gRPC client is compiled from `indexer.proto`, not from the service's messages."""

import runpy
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from tests.support.model_folders import BOS, bytes_with_bos
from tests.support.redis_servers import Server
from tests.support.service import RunningService
from tests.support.wire import B, stored

TEXT = "fifteen letters"
IDS = [BOS, *TEXT.encode()]
"""Exactly four blocks."""
CHAT = [{"role": "user", "content": "hello"}]
SCORES = {"whole:80": 4, "mixed": 3.3, "ranks": 2, "cpu": 0.8}
"""Worked out by llm-d's rule: a block of the unbroken prefix adds its best tier's weight."""


def block(i, medium="GPU"):
    return stored([i + 1], IDS[i * B : (i + 1) * B], i or None, medium=medium)


@pytest.fixture(scope="module", params=["memory", "valkey"])
def service(request, tmp_path_factory):
    flags = "--grpc-port=0", f"--tokenizer=m={bytes_with_bos(tmp_path_factory.mktemp('m'))}"
    with (
        Server() as valkey,
        RunningService(*flags, *[f"--store={valkey.url}"] * (request.param == "valkey")) as running,
    ):
        chat = running.http.post("/v1/tokenize", json={"messages": CHAT}).json()["token_ids"]
        for (pod, rank), events in {
            ("whole:80", 0): [block(i) for i in range(4)],
            ("mixed", 0): [block(0), block(0, "CPU"), block(1, "CPU"), block(2), block(3, "DISK")],
            ("ranks", 0): [block(0)],
            ("ranks", 1): [block(0), block(1), block(3)],
            ("cpu", 0): [block(0, "CPU")],
            ("chat", 0): [stored([7, 8, 9], chat[: 3 * B])],
        }.items():
            seq = running.publisher(f"kv@{pod}@m", rank).publish(events)
            running.wait_for_pod(pod, dp_rank=rank, last_seq=seq)
        yield running


@pytest.fixture(scope="module")
def ask(service, tmp_path_factory):
    out = tmp_path_factory.mktemp("proto")
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{Path(__file__).parent}", f"--python_out={out}"]
    subprocess.run([*command, "indexer.proto"], check=True)
    proto = runpy.run_path(str(out / "indexer_pb2.py"))
    with grpc.insecure_channel(
        f"127.0.0.1:{service.wait_for_line(r'gRPC is on port ([0-9]+)')[1]}"
    ) as channel:
        call = channel.unary_unary(
            "/indexer.v1.IndexerService/GetPodScores",
            proto["Question"].SerializeToString,
            proto["Answer"].FromString,
        )

        def get_pod_scores(text=TEXT, model="m", metadata=(), **fields):
            question = proto["Question"](text=text, model=model, **fields)
            answer, ended = call.with_call(question, timeout=60, metadata=metadata)
            warnings = {value for name, value in ended.trailing_metadata() if name == "kvindex-warning"}
            return {row.name: row.blocks for row in answer.rows}, warnings

        yield get_pod_scores


def complete(service, **fields):
    return service.http.post("/score_completions", json={"model": "m", "prompt": TEXT, **fields})


def test_grpc_gives_weighted_blocks(ask):
    assert ask()[0] == SCORES
    assert ask(TEXT[:-1])[0]["whole:80"] == 3
    assert ask("x")[0] == {}


def test_grpc_keeps_to_the_candidates(ask):
    assert ask(candidates=["whole", "ranks", "chat"]) == ({"whole": 4, "ranks": 2}, {"approximate"})
    assert ask(candidates=["whole:80", "absent"]) == ({"whole:80": 4}, {"unknown_pod"})


def test_grpc_warns_of_an_unknown_model_and_refuses_an_impossible_one(ask):
    assert ask(model="absent") == ({}, {"unknown_model"})
    with pytest.raises(grpc.RpcError) as error:
        ask(model="m" * 2000)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_http_gives_the_same_scores(service):
    assert complete(service).json() == complete(service, prompt=IDS).json() == SCORES
    assert complete(service, metadata={"prompt": ""}).json() == SCORES
    assert complete(service, prompt="x").json() == {}
    unknown = complete(service, model="absent")
    assert (unknown.json(), unknown.headers["kvindex-warning"]) == ({}, "unknown_model")


def test_the_engines_own_rule_still_spares_the_last_token(service):
    assert service.score(model="m", prompt=TEXT, pods=["whole:80"])["pods"][0]["cached_tokens"] == 3 * B


@pytest.mark.parametrize("field", ["messages", "conversation"])
def test_a_chat_is_scored_under_either_name(service, field):
    assert service.http.post("/score_chat_completions", json={"model": "m", field: CHAT}).json() == {
        "chat": 3
    }


def test_claims_do_not_show(service):
    body = {"model": "m", "prompt": "only claimed, and never cached"}
    service.http.post("/v1/claims", json=body | {"pod": "whole:80"}).raise_for_status()
    assert complete(service, **body).json() == {}


@pytest.mark.parametrize(
    ("path", "body", "status", "named"),
    [
        ("/score_completions", b"{nonsense", 400, "JSON"),
        ("/score_completions", b'{"model": "m"}', 400, "prompt"),
        ("/score_completions", b'{"model": "m", "prompt": ""}', 400, "prompt"),
        ("/score_completions", b'{"model": "m", "prompt": 5}', 400, "prompt"),
        ("/score_chat_completions", b'{"model": "m", "conversation": 5}', 400, "messages"),
        ("/score_chat_completions", b'[{"conversation": []}]', 400, "object"),
        ("/score_chat_completions", b'{"model": "m"}', 400, "messages"),
    ],
)
def test_errors_are_one_line_of_plain_text(service, path, body, status, named):
    reply = service.http.post(path, content=body)
    assert (reply.status_code, reply.headers["content-type"]) == (status, "text/plain; charset=utf-8")
    assert named in reply.text
    assert reply.text.index("\n") == len(reply.text) - 1


def test_another_method_is_refused(service):
    reply = service.http.get("/score_chat_completions")
    assert (reply.status_code, reply.text) == (405, "/score_chat_completions takes POST\n")


def test_grpc_takes_a_routing_group_from_its_metadata(service, ask):
    pod = "dynamo/red/1/0"
    service.wait_for_pod(pod, last_seq=service.publisher(f"kv@{pod}@m").publish([block(0)]))
    try:
        assert ask(metadata=[("kvindex-routing-group", "red")]) == ({pod: 1}, set())
        assert ask(metadata=[("kvindex-routing-group", "blue")]) == ({}, {"unknown_group"})
    finally:
        service.http.delete(f"/v1/pods/{pod}").raise_for_status()
