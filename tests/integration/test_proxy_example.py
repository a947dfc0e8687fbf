"""The example proxy, between a client, a real service and two simulated OpenAI servers."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from kvindex.app.tools.engine import SimulatedEngine
from tests.support.ports import free_port
from tests.support.recorded import ROOT
from tests.support.service import wait_for


class Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        engine, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        served = engine.cache.serve(request["prompt"])
        engine.service.wait_for_pod(engine.pod, last_seq=engine.publisher.publish(served.events))
        details = {"cached_tokens": served.cached_tokens}
        end = json.dumps(
            {"usage": {"prompt_tokens": len(request["prompt"]), "prompt_tokens_details": details}}
        )
        self.send_response(200)
        self.end_headers()
        if request.get("stream"):
            self.wfile.write(b'data: {"usage": null}\n\n')
            engine.may_finish.wait(30)
            end = f"data: {end}\n\ndata: [DONE]\n\n"
        self.wfile.write(end.encode())


@pytest.fixture
def engines(service, own):
    servers = [own(ThreadingHTTPServer(("127.0.0.1", 0), Completions)) for _ in range(2)]
    may_finish = threading.Event()
    for server in servers:
        server.pod, server.cache = f"127.0.0.1:{server.server_port}", SimulatedEngine(4096)
        server.service, server.may_finish = service, may_finish
        server.publisher = service.publisher(f"kv@{server.pod}@m")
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
        *(engine.pod for engine in engines),
    ]
    command = [sys.executable, ROOT / "examples" / "openai_proxy.py", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stderr if "running on" in line)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=20) as client:
                yield client
        finally:
            process.kill()


def complete(proxy, prompt):
    reply = proxy.post("/v1/completions", json={"model": "m", "prompt": prompt}).raise_for_status()
    return reply.headers["X-Routed-To"], reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_each_next_turn_goes_where_its_conversation_is_and_is_reported(service, proxy):
    chats = [[n] * 2048 for n in range(6)]
    homes = [complete(proxy, chat)[0] for chat in chats]
    assert len(set(homes)) == 2
    assert [complete(proxy, [*chat, 9, 9]) for chat in chats] == [(home, 2048) for home in homes]
    assert service.metric("kvindex_feedback_total") == 12
    for source in ("kvindex", "engine"):
        lines = [
            line for line in service.http.get("/metrics").text.splitlines() if f'source="{source}"' in line
        ]
        assert sum(float(line.split()[-1]) for line in lines) == 6 * 2048


def test_a_stream_is_passed_on_before_it_ends(service, engines, proxy):
    with proxy.stream("POST", "/v1/completions", json={"prompt": [1] * 40, "stream": True}) as reply:
        lines = filter(None, reply.iter_lines())
        assert next(lines) == 'data: {"usage": null}'
        engines[0].may_finish.set()
        assert list(lines)[-1] == "data: [DONE]"
    wait_for(lambda: service.metric("kvindex_feedback_total") == 1, "the feedback")


def test_requests_go_on_without_kvindex(service, engines, proxy, monkeypatch):
    monkeypatch.setattr(service, "wait_for_pod", lambda *_, **__: None)
    service.stop()
    assert complete(proxy, [1] * 40) == (engines[0].pod, 0)


def test_an_engine_that_cannot_be_reached_is_passed_over(engines, proxy):
    engines[0].shutdown()
    engines[0].server_close()
    assert {complete(proxy, [n] * 40)[0] for n in range(6)} == {engines[1].pod}
