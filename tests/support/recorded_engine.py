"""A server that gives the replies of a real `vllm serve`, from `engine_replies.json`.

To record them again, run the tests with RECORD_ENGINE set to the URL of a vLLM that serves SmolLM2 with
`--max-model-len 2048 --enable-scale-out --enable-auto-tool-choice --tool-call-parser hermes`.
"""

import json
import os
import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

from tests.support.closing import Closing
from tests.support.ports import free_port

_FILE = Path(__file__).with_name("engine_replies.json")
_LOCK = threading.Lock()


def reply_to(route, body):
    """The engine's status and reply. With no body, it is a GET."""
    with _LOCK:
        replies = json.loads(_FILE.read_text()) if _FILE.exists() else []
        if known := [each for each in replies if (each["route"], each["body"]) == (route, body)]:
            return known[0]["status"], known[0]["reply"]
        if "RECORD_ENGINE" not in os.environ:
            return 500, {"message": f"no reply is recorded for {route} {body}"}
        method, url = "GET" if body is None else "POST", os.environ["RECORD_ENGINE"] + route
        response = httpx.request(method, url, json=body, trust_env=False, timeout=60)
        status, reply = response.status_code, response.json()
        replies.append({"route": route, "body": body, "status": status, "reply": reply})
        _FILE.write_text("[\n" + ",\n".join(map(json.dumps, replies)) + "\n]\n")
        return status, reply


def without_render(route, body):
    return (403, {"detail": "Forbidden"}) if route.endswith("/render") else reply_to(route, body)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._answer(None)

    def do_POST(self):
        self._answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))

    def log_message(self, *_):
        pass

    def _answer(self, body):
        engine, authorization = self.server.engine, self.headers["authorization"]
        engine.calls.append((self.path, body))
        engine.authorizations.add(authorization)
        if engine.key and self.path.startswith(engine.guarded) and authorization != f"Bearer {engine.key}":
            status, reply = 401, {"error": "Unauthorized"}
        else:
            status, reply = engine.answer(self.path, body)
        with suppress(OSError):
            self.send_response(status)
            if status == 307:
                self.send_header("Location", reply)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())


class _Ipv6Server(ThreadingHTTPServer):
    address_family = socket.AF_INET6


class EngineServer(Closing):
    """An engine's HTTP port, which can be closed and opened again. `answer` is like `reply_to`."""

    guarded = "/v1/"
    """The start of the routes that need the key."""

    def __init__(self, answer=reply_to, *, key=None, certificate=None, host="127.0.0.1", port=None):
        self.answer, self.key = answer, key
        self.calls = []
        self.authorizations = set()
        self._address, self._certificate = (host.strip("[]"), port or free_port()), certificate
        self.pod = f"{host}:{self._address[1]}"
        self.url = f"{'https' if certificate else 'http'}://{self.pod}"
        self._server = None
        self.open()

    def open(self):
        kind = _Ipv6Server if ":" in self._address[0] else ThreadingHTTPServer
        self._server = server = kind(self._address, _Handler, bind_and_activate=False)
        server.engine, server.request_queue_size = self, 64
        server.server_bind()
        server.server_activate()
        if self._certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*self._certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        if server := self._server:
            self._server = None
            server.shutdown()
            server.server_close()


@contextmanager
def engine_server(answer=reply_to):
    with EngineServer(answer) as server:
        yield server.url
