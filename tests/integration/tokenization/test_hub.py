"""Loading from a hub that is slow, gated or only a mirror."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kvindex.app.tools.demo.vocabulary import write_tokenizer
from tests.support.service import RunningService

CHAT = {"model": "m", "messages": [{"role": "user", "content": "a"}]}


class Hub(ThreadingHTTPServer):
    """A hub with the one model `org/name`. Like some mirrors, it has no `tree` listing."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = files
        self.commit = "a" * 40
        self.refusal = None
        """A part of the paths that are refused, and the error's code."""
        self.paths = []
        self.is_answering = threading.Event()
        self.is_answering.set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.paths.append(path)
        if not hub.is_answering.is_set():
            hub.is_answering.wait()
        elif hub.refusal and hub.refusal[0] in path:
            self.reply(401, b"{}", {"X-Error-Code": hub.refusal[1]})
        elif path.startswith("/api/models/org/name/revision/"):
            siblings = [{"rfilename": name} for name in hub.files]
            self.reply(200, json.dumps({"id": "org/name", "sha": hub.commit, "siblings": siblings}).encode())
        elif (body := hub.files.get(path.removeprefix(f"/org/name/resolve/{hub.commit}/"))) is not None:
            self.reply(200, body, {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha256(body).hexdigest()})
        else:
            self.reply(404, b"{}")

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    write_tokenizer(tmp_path)
    files = {"tokenizer.json": (tmp_path / "tokenizer.json").read_bytes(), "chat_template.jinja": b"one"}
    with Hub(files | {"model.safetensors": b"weights"}) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.is_answering.set()
        server.shutdown()


@pytest.fixture
def ask(hub, tmp_path):
    """Starts a service, always on the same cache, and gives its replies to some chats."""

    def ask(times=1):
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        environment |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_TOKEN": ""}
        with RunningService("--tokenizer=m=org/name", environment=environment) as service:
            return [service.http.post("/v1/tokenize", json=CHAT) for _ in range(times)]

    return ask


def text_of(replies):
    return bytes(replies[0].json()["token_ids"])


def test_a_first_load_takes_no_weights_and_a_later_one_follows_the_revision(hub, ask):
    assert text_of(ask()) == b"one"
    assert not any("safetensors" in path for path in hub.paths)
    hub.commit, hub.files["chat_template.jinja"] = "b" * 40, b"two"
    assert text_of(ask()) == b"two"


@pytest.mark.slow
def test_the_cache_serves_while_the_hub_stalls(hub, ask):
    assert text_of(ask()) == b"one"
    hub.is_answering.clear()
    assert text_of(ask()) == b"one"


def test_files_that_stay_on_the_hub_still_decide_the_format(hub, ask):
    hub.files |= {"tekken.json": b"{}", "consolidated.safetensors": b"weights"}
    assert "Mistral format" in ask()[0].text
    hub.refusal = ("/", "RepoNotFound")
    assert "Mistral format" in ask()[0].text


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        (("/resolve/", "GatedRepo"), "gated, and HF_TOKEN is not set"),
        (("/", "GatedRepo"), "gated, and HF_TOKEN is not set"),
        (("/", "RepoNotFound"), "does not exist, or is private"),
    ],
)
def test_a_refusal_is_explained_and_the_hub_is_left_alone(hub, ask, refusal, cause):
    hub.refusal = refusal
    assert all(reply.status_code == 404 and cause in reply.text for reply in ask(10))
    assert 1 <= sum("/revision/" in path for path in hub.paths) <= 2
