"""A server that gives the replies of a real `vllm serve`, from `engine_replies.json`.

To record them again, run the tests with RECORD_ENGINE set to the URL of a vLLM that serves SmolLM2 with
`--max-model-len 1024 --enable-scale-out --enable-auto-tool-choice --tool-call-parser hermes`.
"""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

_FILE = Path(__file__).with_name("engine_replies.json")


def reply_to(route, body):
    """The engine's status and reply."""
    replies = json.loads(_FILE.read_text()) if _FILE.exists() else []
    if known := [each for each in replies if (each["route"], each["body"]) == (route, body)]:
        return known[0]["status"], known[0]["reply"]
    if "RECORD_ENGINE" not in os.environ:
        return 500, {"message": f"no reply is recorded for {route} {body}"}
    response = httpx.post(os.environ["RECORD_ENGINE"] + route, json=body, trust_env=False, timeout=60)
    replies.append({"route": route, "body": body, "status": response.status_code, "reply": response.json()})
    _FILE.write_text("[\n" + ",\n".join(map(json.dumps, replies)) + "\n]\n")
    return response.status_code, response.json()


def without_render(route, body):
    return (403, {"detail": "Forbidden"}) if route.endswith("/render") else reply_to(route, body)


@contextmanager
def engine_server(answer=reply_to):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, reply = answer(
                self.path, json.loads(self.rfile.read(int(self.headers["content-length"])))
            )
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
