"""The limits of the gRPC service and of the sidecar's llm-d calls, and their health check."""

import os
import signal
import threading
from contextlib import ExitStack

import grpc
import pytest
import uvloop

from kvindex.app.loop_share import LoopShare
from kvindex.app.runtime import Runtime
from kvindex.app.settings import Settings
from kvindex.errors import OverloadedError
from kvindex.protos import ProtoService
from kvindex.tokenization.sidecar.protocol import LLMD
from tests.support.model_folders import bytes_with_bos
from tests.support.ports import free_endpoint
from tests.support.service import RunningService, RunningSidecar, wait_for

Code = grpc.StatusCode
Question = ProtoService("kvindex.app.api.peers.llmd", "indexer.binpb").messages.GetPodScoresRequest
SCORES = "/indexer.v1.IndexerService/GetPodScores"
CHAT = "/tokenization.TokenizationService/RenderChatCompletion"
COMPLETION = "/tokenization.TokenizationService/RenderCompletion"
CHECK, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
LIMITS = "--max-body-bytes=4000000", "--max-buffered-bytes=6000000", "--max-prompt-tokens=1000"


def question(prompt="hi", **fields):
    return Question(prompt=prompt, model_name="m", **fields).SerializeToString()


def chat(count=1, **fields):
    messages = [{"role": "user", "content": "hi"}] * count
    return LLMD.messages.RenderChatCompletionRequest(
        model_name="m", messages=messages, **fields
    ).SerializeToString()


def completion(prompt):
    return LLMD.messages.RenderCompletionRequest(model_name="m", prompt=prompt).SerializeToString()


def connect(service):
    return grpc.insecure_channel(f"127.0.0.1:{service.wait_for_line(r'gRPC is on port ([0-9]+)')[1]}")


def outcome(channel, method, data, timeout=60):
    call = channel.unary_unary(method).future(data, timeout=timeout)
    return call.code(), call.details()


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    """To a service and to a sidecar, by the methods that each has."""
    folder = bytes_with_bos(tmp_path_factory.mktemp("m"))
    with ExitStack() as exits:
        own, flags = exits.enter_context, (f"--tokenizer=m={folder}", *LIMITS)
        service = own(RunningService("--grpc-port=0", *flags))
        sidecar = own(RunningSidecar(folder / "s", *flags))
        to_sidecar = own(grpc.insecure_channel(f"unix://{folder / 's'}"))
        yield {SCORES: own(connect(service)), CHAT: to_sidecar, COMPLETION: to_sidecar}
        assert "Traceback" not in service.log + sidecar.log


REFUSALS = {
    "not protobuf": (SCORES, b"\xff\xff\xff", Code.INVALID_ARGUMENT, "not a GetPodScoresRequest"),
    "long, and not protobuf": (SCORES, b"\xff" * 10**6, Code.INVALID_ARGUMENT, "not a GetPodScoresRequest"),
    "not UTF-8": (SCORES, question() + b"\x0a\x01\xff", Code.INVALID_ARGUMENT, "prompt: it is not UTF-8"),
    "very many pods": (SCORES, question() + b"\x1a\x01a" * 10**6, Code.RESOURCE_EXHAUSTED, "fields"),
    "a long pod": (SCORES, question(pod_identifiers=["a" * 10**6]), Code.INVALID_ARGUMENT, "pods[0]"),
    "control characters": (SCORES, question("\x01" * 10**6), Code.RESOURCE_EXHAUSTED, "as JSON"),
    "too many tokens": (SCORES, question("1" * 3_999_000), Code.RESOURCE_EXHAUSTED, "--max-prompt-tokens"),
    "too many bytes": (SCORES, question("1" * 4_000_000), Code.RESOURCE_EXHAUSTED, "4000000"),
    "sidecar: not protobuf": (CHAT, b"\xff\xff\xff", Code.INVALID_ARGUMENT, "in protobuf"),
    "sidecar: not UTF-8": (CHAT, chat() + b"\x12\x03\x0a\x01\xff", Code.INVALID_ARGUMENT, "role: it is not"),
    "sidecar: empty messages": (CHAT, chat() + b"\x12\x00" * 10**6, Code.RESOURCE_EXHAUSTED, "fields"),
    "sidecar: empty tools": (
        CHAT,
        chat(tools_json=f"[{'[],' * 10**6}[]]"),
        Code.RESOURCE_EXHAUSTED,
        "arrays",
    ),
    "sidecar: deep tools": (CHAT, chat(tools_json="[" * 300 + "]" * 300), Code.RESOURCE_EXHAUSTED, "nested"),
    "sidecar: a long chat": (CHAT, chat(1000), Code.RESOURCE_EXHAUSTED, "--max-prompt-tokens"),
    "sidecar: a long text": (COMPLETION, completion("1" * 3_000_000), Code.RESOURCE_EXHAUSTED, "1000 tokens"),
    "sidecar: too many bytes": (
        COMPLETION,
        completion("1" * 4_000_000),
        Code.RESOURCE_EXHAUSTED,
        "--max-body",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_call_past_a_limit_is_refused_with_its_cause(channels, name):
    method, data, code, cause = REFUSALS[name]
    got, details = outcome(channels[method], method, data)
    assert got is code
    assert cause in details


@pytest.mark.parametrize("method", [SCORES, CHAT])
def test_the_health_check_knows_the_server_and_its_service(channels, method):
    check, name = channels[method].unary_unary(CHECK), method.split("/")[1].encode()
    assert check(b"") == check(b"\x0a%c%b" % (len(name), name)) == SERVING
    assert outcome(channels[method], CHECK, b"\x0a\x01x")[0] is Code.NOT_FOUND
    assert outcome(channels[method], CHECK, b"\xff")[0] is Code.INVALID_ARGUMENT


def test_health_follows_readiness(own):
    service = own(RunningService("--grpc-port=0", "--drain-seconds=600"))
    channel = own(connect(service))
    statuses = channel.unary_stream(WATCH)(b"", timeout=60)
    assert next(statuses) == SERVING
    service.process.terminate()
    assert next(statuses) == channel.unary_unary(CHECK)(b"") == NOT_SERVING
    assert service.http.get("/readyz").status_code == 503
    service.process.kill()


def test_calls_share_the_budget_with_http_and_leave_it_with_their_deadline(own, tmp_path):
    os.mkfifo(bytes_with_bos(tmp_path) / "special_tokens_map.json")  # The load blocks, so that texts wait.
    limits = "--max-body-bytes=200000", "--max-buffered-bytes=400000"
    service = own(RunningService("--grpc-port=0", f"--tokenizer=m={tmp_path}", *limits))
    channel, waiting = own(connect(service)), []
    for count in range(1, 6):
        waiting.append(channel.unary_unary(SCORES).future(question(), timeout=60))
        wait_for(lambda count=count: service.metric("kvindex_buffered_bytes") == count * 65_536, "the call")
    code, details = outcome(channel, SCORES, question())
    assert (code, "--max-buffered-bytes" in details) == (Code.UNAVAILABLE, True)
    assert service.http.post("/v1/score", json={"prompt": "x" * 100_000}).status_code == 503
    assert channel.unary_unary(CHECK)(b"") == SERVING
    for call in waiting:
        call.cancel()
    wait_for(lambda: service.metric("kvindex_buffered_bytes") == 0, "the calls' end")
    assert outcome(channel, SCORES, question(), timeout=0.5)[0] is Code.DEADLINE_EXCEEDED
    counted = f'count{{route="{SCORES}",status="499"}} 6'
    wait_for(lambda: counted in service.http.get("/metrics").text, "their count")


def test_a_message_that_does_not_come_counts_as_the_largest_and_gives_way(own, tmp_path):
    service = own(RunningService("--grpc-port=0", *LIMITS))
    channel, never = own(connect(service)), threading.Event()
    stalled = channel.stream_unary(SCORES).future(iter(never.wait, True), timeout=60)
    try:
        wait_for(lambda: service.metric("kvindex_buffered_bytes") == 4_000_000, "its room")
        large = b'{"token_ids": [1]}'.ljust(4_000_000)
        wait_for(lambda: service.http.post("/v1/score", content=large).is_success, "room", pause=0.2)
        assert stalled.code() is Code.UNAVAILABLE
    finally:
        never.set()


def test_templates_that_loop_block_neither_others_nor_the_sidecars_stop(own, socket_path, tmp_path):
    sidecar = own(RunningSidecar(socket_path, f"--tokenizer=m={bytes_with_bos(tmp_path)}"))
    channel = own(grpc.insecure_channel(f"unix://{socket_path}"))
    loops = [channel.unary_unary(CHAT).future(chat(chat_template=LOOP)) for _ in range(8)]
    for _ in range(3):
        assert outcome(channel, CHAT, chat(chat_template="T"))[0] is Code.OK
    assert not all(call.done() for call in loops)
    sidecar.process.terminate()
    assert sidecar.process.wait(20) == 0


def test_a_frozen_sidecar_is_a_503_but_one_that_is_only_slow_is_not(own, socket_path, tmp_path):
    sidecar = own(RunningSidecar(socket_path))
    flags = f"--tokenizer-socket={socket_path}", f"--tokenizer=m={bytes_with_bos(tmp_path)}"
    service = own(RunningService(*flags, "--sidecar-seconds=1"))
    os.mkfifo(config := tmp_path / "special_tokens_map.json")
    threading.Timer(2, config.write_text, ["{}"]).start()
    assert service.score(prompt="hi")["prompt_tokens"] == 3
    sidecar.process.send_signal(signal.SIGSTOP)
    for prompt in ("hi", "x" * 2_000_000):
        response = service.http.post("/v1/score", json={"prompt": prompt})
        assert (response.status_code, "in 1 s (--sidecar-seconds)" in response.text) == (503, True)
    sidecar.process.send_signal(signal.SIGCONT)
    assert service.score(prompt="hi")["prompt_tokens"] == 3
    assert "Traceback" not in service.log


def test_a_call_by_grpc_is_refused_as_unavailable_and_the_next_is_served(monkeypatch, tmp_path):
    async def refuse(_):
        raise OverloadedError("no time")

    async def run():
        flags = {"port": 0, "grpc_port": 0, "zmq_bind": [free_endpoint()]}
        settings = Settings(**flags, tokenizer=[f"m={bytes_with_bos(tmp_path)}"])
        async with (
            Runtime(settings) as runtime,
            grpc.aio.insecure_channel(f"127.0.0.1:{runtime.grpc_port}") as channel,
        ):
            with monkeypatch.context() as overload:
                overload.setattr(LoopShare, "has_turn", lambda _: False)
                overload.setattr(LoopShare, "wait", refuse)
                refused = channel.unary_unary(SCORES)(question())
                assert await refused.code() is grpc.StatusCode.UNAVAILABLE
                assert await refused.details() == "no time"
                assert await channel.unary_unary(CHECK)(b"") == SERVING
            assert await channel.unary_unary(SCORES)(question()).code() is grpc.StatusCode.OK

    uvloop.run(run())
