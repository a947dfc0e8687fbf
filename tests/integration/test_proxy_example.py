"""The example proxy, between a client, a real service and two simulated OpenAI servers."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from string import ascii_letters

import httpx
import pytest

from kvindex.app.loop_share import LoopShare
from kvindex.app.queries import QueryService
from kvindex.app.tools.engine import SimulatedEngine
from kvindex.errors import OverloadedError
from tests.support.ports import free_port
from tests.support.recorded import ROOT
from tests.support.service import ThreadService, wait_for

TEXT = "A prefix that is cached need not be computed again. " * 12
KEYS = "--api-key=for-the-tests", "--score-key=for-the-proxy"
TURN = [{"role": "user", "content": TEXT}]
PATHS = {api: f"/v1/{api}" for api in ("completions", "responses", "messages", "embeddings")}
PATHS["chat"] = "/v1/chat/completions"
BODIES = {
    "chat": {"messages": TURN},
    "completions": {"prompt": TEXT},
    "responses": {"input": TEXT, "instructions": "Be kind."},
    "messages": {"messages": TURN, "system": "Be brief.", "max_tokens": 8},
    "embeddings": {"input": TEXT},
}


def answers(engine, api, total, cached):
    """The whole answer and a stream's events, with the usage where the engine puts it."""
    if api == "embeddings":
        return {"usage": {"prompt_tokens": total}}, []
    if api == "responses":
        details = {"cached_tokens": cached} | ({} if engine.is_sglang else {"cached_tokens_per_turn": []})
        whole = {
            "id": f"resp_{engine.pod}",
            "usage": {"input_tokens": total, "input_tokens_details": details},
        }
        return whole, [{"response": whole | {"usage": None}}, {"response": whole}]
    if api == "messages" and engine.is_sglang:
        usage = {"input_tokens": total - cached} | ({"cache_read_input_tokens": cached} if cached else {})
        return {"usage": usage}, [{"message": {"usage": usage}}, {"usage": {"output_tokens": 1}}]
    if api == "messages":
        usage = {"input_tokens": total % 16, "cache_read_input_tokens": cached}
        usage["cache_creation_input_tokens"] = total - total % 16 - cached
        return {"usage": usage}, [{"message": {"usage": {"input_tokens": total}}}, {"usage": usage}]
    whole = {"usage": {"prompt_tokens": total, "prompt_tokens_details": {"cached_tokens": cached}}}
    return whole, [{"usage": None}, whole]


class Engine(BaseHTTPRequestHandler):
    def do_GET(self):
        told = self.server.ranks if self.path == "/kv_event_sources" else {"data": []}
        self.reply(200 if told else 404, json.dumps(told).encode())

    def do_POST(self):
        engine, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        engine.seen.append((self.path, self.headers))
        if mishap := json.loads(body).get("user") if body.startswith(b'{"user"') else None:
            return self.misbehave(mishap)
        api = next(api for api, path in PATHS.items() if self.path.startswith(path))
        rendered = engine.render(api, body)
        if rendered.is_error:
            return self.reply(418, body)
        ids = rendered.json()["token_ids"]
        for prompt in ids if isinstance(ids[0], list) else [ids]:
            served = engine.cache.serve(prompt)
            engine.service.wait_for_pod(engine.pod, last_seq=engine.publisher.publish(served.events))
        whole, events = answers(engine, api, rendered.json()["count"], served.cached_tokens)
        if not json.loads(body).get("stream"):
            return self.reply(200, json.dumps(whole).encode())
        self.reply(200, f"data: {json.dumps(events[0])}\n\n".encode())
        engine.may_finish.wait(30)
        return self.wfile.write(f"data: {json.dumps(events[1])}\n\ndata: [DONE]\n\n".encode())

    def misbehave(self, mishap):
        if mishap == "is busy":
            self.wfile.write(b"HTTP/1.0 429 Busy\r\nRetry-After: 7\r\nX-Request-Id: r1\r\n\r\n{}")
        if mishap.endswith("in the stream"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nYes\r\n")
        if mishap.startswith("waits"):
            self.server.hang_ups.append(self.rfile.read(1))

    def reply(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(content)


@pytest.fixture
def service(smol_folder):
    with ThreadService(f"--tokenizer=m={smol_folder}", "--claim-seconds=0.001", *KEYS) as running:
        yield running


@pytest.fixture
def engines(service, own):
    servers = [own(ThreadingHTTPServer(("127.0.0.1", 0), Engine)) for _ in range(2)]
    may_finish = threading.Event()
    for number, server in enumerate(servers):
        server.pod, server.cache = f"127.0.0.1:{server.server_port}", SimulatedEngine(4096)
        server.service, server.may_finish, server.seen, server.is_sglang = service, may_finish, [], False
        server.hang_ups, server.ranks = [], None
        server.render = lambda api, body: service.http.post(f"/v1/tokenize?api={api}", content=body)
        server.publisher = service.publisher(f"kv@{server.pod}@m")
        first = server.cache.serve([100 + number] * 20)
        service.wait_for_pod(server.pod, last_seq=server.publisher.publish(first.events))
        threading.Thread(target=server.serve_forever, daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()


@pytest.fixture
def proxy(service, engines):
    port = free_port()
    flags = [
        f"--kvindex={service.url}",
        f"--port={port}",
        "--feedback=1",
        "--timeout=20",
        engines[0].pod,
        f"http://{engines[1].pod}/v1/",
    ]
    command = [sys.executable, ROOT / "examples" / "openai_proxy.py", *flags]
    environment = os.environ | {"KVINDEX_API_KEY": "for-the-proxy"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if "running on" in line)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=20) as client:
                yield client
        finally:
            process.kill()


def complete(proxy, prompt):
    reply = proxy.post("/v1/completions", json={"model": "m", "prompt": prompt}).raise_for_status()
    return reply.headers["X-Routed-To"], reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def verdicts(service, count):
    wait_for(lambda: service.metric("kvindex_feedback_total") >= count, "the feedback")
    found = re.findall(r'verdict="(\w+)"} (\d+)', service.http.get("/metrics").text)
    return Counter(verdict for verdict, times in found for _ in range(int(times)))


def test_each_next_turn_goes_where_its_conversation_is_and_is_reported(service, proxy):
    chats = [[n] * 2048 for n in range(24)]
    homes = [complete(proxy, chat)[0] for chat in chats]
    wait_for(lambda: not service.metric("kvindex_claims"), "the claims to end")
    assert len(set(homes)) == 2
    assert [complete(proxy, [*chat, 9, 9]) for chat in chats] == [(home, 2048) for home in homes]
    assert verdicts(service, 48) == {"agrees": 48}
    for source in ("kvindex", "engine"):
        lines = [
            line for line in service.http.get("/metrics").text.splitlines() if f'source="{source}"' in line
        ]
        assert sum(float(line.split()[-1]) for line in lines) == 24 * 2048


def test_a_stream_is_passed_on_before_it_ends(service, engines, proxy):
    with proxy.stream("POST", "/v1/completions", json={"prompt": [1] * 40, "stream": True}) as reply:
        lines = filter(None, reply.iter_lines())
        assert next(lines) == 'data: {"usage": null}'
        engines[0].may_finish.set()
        assert list(lines)[-1] == "data: [DONE]"
    wait_for(lambda: service.metric("kvindex_feedback_total") == 1, "the feedback")


def test_requests_go_on_without_kvindex(service, engines, proxy, monkeypatch):
    monkeypatch.setattr(service, "wait_for_pod", lambda *_, **__: None)
    engines[0].render = lambda *_: httpx.Response(200, json={"token_ids": [1] * 40, "count": 40})
    service.stop()
    assert complete(proxy, [1] * 40) == (engines[0].pod, 0)


def test_requests_go_on_while_kvindex_is_overloaded_and_are_routed_again_after(engines, proxy, monkeypatch):
    refusals = []

    async def refuse(_):
        refusals.append(OverloadedError("no time"))
        raise refusals[-1]

    with monkeypatch.context() as overload:
        for engine in engines:
            ids = httpx.Response(200, json={"token_ids": [1] * 40, "count": 40})
            overload.setattr(engine, "render", lambda *_, ids=ids: ids)
        overload.setattr(LoopShare, "has_turn", lambda _: False)
        overload.setattr(LoopShare, "wait", refuse)
        pod, _ = complete(proxy, [1] * 40)
    assert refusals
    assert complete(proxy, [1] * 40) == (pod, 32)


def test_an_engine_that_cannot_be_reached_is_passed_over(engines, proxy):
    engines[0].shutdown()
    engines[0].server_close()
    assert {complete(proxy, [n] * 40)[0] for n in range(6)} == {engines[1].pod}


@pytest.mark.parametrize("is_sglang", [False, True])
def test_each_kind_finds_its_cache_and_its_usage_is_read(service, engines, proxy, is_sglang):
    engines[0].may_finish.set()
    for engine in engines:
        engine.is_sglang = is_sglang
    for api, body in BODIES.items():
        text = json.dumps({"model": "m", **body}).replace("A prefix", f"The {api} prefix")
        streams = [False, False, api != "embeddings"]
        replies = [proxy.post(PATHS[api], json=json.loads(text) | {"stream": stream}) for stream in streams]
        assert len({reply.raise_for_status().headers["X-Routed-To"] for reply in replies}) == 1
    # No embedding tells its cached tokens. Nor does SGLang for a miss of the Responses or Messages API.
    count = 10 if is_sglang else 12
    assert verdicts(service, count) == {"agrees": count}


def test_an_unfair_comparison_is_not_reported(service, proxy):
    for api, body in (
        ("completions", {"prompt": [[1] * 40, [2] * 40]}),
        ("completions", {"prompt": [3] * 40, "n": 2}),
        ("completions", {"prompt": [4] * 40, "extra_key": "a"}),
        ("responses", {"input": TEXT, "tools": [{"type": "web_search"}]}),
        ("completions", {"prompt": [5] * 40}),
    ):
        proxy.post(PATHS[api], json=body).raise_for_status()
    assert verdicts(service, 1) == {"agrees": 1}


def test_a_pod_that_feedback_has_contradicted_is_still_reported_on(service, engines, proxy):
    wrong = {"predicted_cached_tokens": 16, "prompt_tokens": 40, "cached_tokens": 0}
    for engine in engines * 5:
        service.http.post("/v1/feedback", json={"pod": engine.pod, **wrong}).raise_for_status()
    rows = service.score(token_ids=[1], pods=[engine.pod for engine in engines])["pods"]
    assert [row["exact"] for row in rows] == [False, False]
    complete(proxy, [1] * 40)
    assert verdicts(service, 11) == {"overstated": 10, "agrees": 1}


def test_the_clients_headers_and_query_reach_the_engine(engines, proxy):
    headers = {"x-api-key": "k", "anthropic-version": "2023-06-01", "authorization": "Bearer k"}
    headers |= {"x-request-id": "r1", "traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "a=b"}
    proxy.post("/v1/messages?beta=true", json=BODIES["messages"], headers=headers).raise_for_status()
    [(path, seen)] = engines[0].seen + engines[1].seen
    assert (path, {name: seen[name] for name in headers}) == ("/v1/messages?beta=true", headers)
    assert proxy.get("/v1/models").json() == {"data": []}


def test_what_kvindex_cannot_score_reaches_an_engine_as_it_came(proxy):
    for body in (b"{", b"[1]", b'{"input": "a", "previous_response_id": "resp_unknown"}'):
        reply = proxy.post("/v1/responses", content=body)
        assert (reply.status_code, reply.content) == (418, body)


def test_a_stored_conversation_stays_on_its_engine(proxy):
    firsts = [
        proxy.post("/v1/responses", json={"instructions": letter, "input": TEXT}) for letter in ascii_letters
    ]
    homes = {reply.json()["id"]: reply.headers["X-Routed-To"] for reply in firsts}
    assert len(homes) == 2
    for name, home in homes.items():
        reply = proxy.post("/v1/responses", json={"input": "More.", "previous_response_id": name})
        assert reply.headers["X-Routed-To"] == home


def test_the_engines_headers_reach_the_client(proxy):
    reply = proxy.post("/v1/completions", json={"user": "is busy", "prompt": [1] * 40})
    assert (reply.status_code, reply.headers["Retry-After"], reply.headers["X-Request-Id"]) == (
        429,
        "7",
        "r1",
    )


@pytest.mark.parametrize("mishap", ["waits before the headers", "waits in the stream"])
def test_a_client_that_leaves_ends_its_request_and_its_claim(service, engines, proxy, mishap):
    body = json.dumps({"user": mishap, "prompt": [1] * 40})
    with socket.create_connection(("127.0.0.1", proxy.base_url.port)) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_for(lambda: engines[0].seen + engines[1].seen, "the request to reach an engine")
        if mishap.endswith("in the stream"):
            assert client.recv(12) == b"HTTP/1.1 200"
        assert service.metric("kvindex_claims") == 1
    wait_for(lambda: engines[0].hang_ups + engines[1].hang_ups == [b""], "the engine to be hung up on")
    wait_for(lambda: not service.metric("kvindex_claims"), "the claim to end")


def test_an_end_that_fails_is_sent_again(service, proxy, monkeypatch):
    release, refused = QueryService.release, []

    async def refuse_the_first(queries, claim_id):
        if not refused:
            refused.append(claim_id)
            raise OverloadedError("away")
        await release(queries, claim_id)

    monkeypatch.setattr(QueryService, "release", refuse_the_first)
    proxy.post("/v1/completions", json={"prompt": [1] * 40}).raise_for_status()
    wait_for(lambda: refused and not service.metric("kvindex_claims"), "the claim to end")


def test_an_engine_that_fails_ends_its_claim(service, proxy):
    assert proxy.post("/v1/completions", json={"user": "fails", "prompt": [1] * 40}).status_code == 502
    with pytest.raises(httpx.RemoteProtocolError):
        proxy.post("/v1/completions", json={"user": "fails in the stream", "prompt": [1] * 40})
    wait_for(lambda: not service.metric("kvindex_claims"), "the claims to end")


@pytest.mark.parametrize(
    ("told", "heard", "hit", "sent"),
    [
        (range(8, 16), [10], 10, "2"),
        (None, range(8, 16), 8, "0"),
        (range(4), [2, 3], 3, "3"),
        (None, [1], 1, "1"),
    ],
)
def test_a_hit_is_sent_to_its_rank_as_its_server_counts(service, engines, proxy, told, heard, hit, sent):
    engine, prompt = engines[0], list(range(64))
    engine.ranks = told and {rank: {} for rank in told}
    service.http.delete(f"/v1/pods/{engine.pod}").raise_for_status()
    for rank in heard:
        events = SimulatedEngine(64).serve(prompt if rank == hit else [rank] * 20).events
        seq = service.publisher(f"kv@{engine.pod}@m", rank=rank).publish(events)
        service.wait_for_pod(engine.pod, dp_rank=rank, last_seq=seq)
    proxy.post("/v1/completions", json={"user": "is busy", "prompt": prompt})
    assert engine.seen[0][1]["X-data-parallel-rank"] == sent
