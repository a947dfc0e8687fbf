"""A service without a key answers no web page but its own."""

import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from playwright.sync_api import expect

from kvindex.app.api.access import Access
from kvindex.app.settings import Settings
from kvindex.errors import UnauthorizedError
from tests.support.browser import browser
from tests.support.service import RunningService
from tests.support.wire import PROMPT, stored

CLAIM = {"model": "m", "token_ids": PROMPT, "pod": "a"}
FEEDBACK = {"pod": "a", "predicted_cached_tokens": 0, "prompt_tokens": 1, "cached_tokens": 0}
POSTS = {"/v1/claims": CLAIM, "/v1/route": CLAIM, "/v1/feedback": FEEDBACK, "/v1/score": CLAIM}
READS = "/v1/snapshot", "/v1/pods", "/v1/overview", "/metrics", "/workers", "/openapi.json"


@pytest.fixture(scope="module")
def keyless():
    with RunningService("--allowed-host=kv.example.com") as service:
        service.wait_for_pod("a", last_seq=service.publisher("kv@a@m").publish([stored()]))
        yield service


@pytest.mark.parametrize("path", READS)
@pytest.mark.parametrize(
    "headers",
    [
        {"host": "page.example"},
        {"host": "127.0.0.1.page.example:8080"},
        {"host": "localhost.page.example"},
        {"origin": "http://page.example"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
    ids=str,
)
def test_a_foreign_page_reads_nothing(keyless, path, headers):
    assert keyless.http.get(path, headers=headers).status_code == 401


@pytest.mark.parametrize("path", POSTS)
@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "http://page.example", "host": "page.example", "sec-fetch-site": "same-origin"},
    ],
    ids=str,
)
def test_a_foreign_page_posts_nothing(keyless, path, headers):
    reply = keyless.http.post(path, json=POSTS[path], headers={"content-type": "text/plain", **headers})
    assert reply.status_code == 401


@pytest.mark.parametrize(
    ("method", "path", "headers"),
    [
        ("POST", "/v1/score", {"host": "gateway.example.com"}),
        ("GET", "/readyz", {"host": "gateway.example.com"}),
        ("GET", "/metrics", {"host": "kvindex.llm.svc:8080"}),
        ("GET", "/v1/pods", {"host": "[::1]:8080"}),
        ("GET", "/v1/pods", {"host": "KV.example.com"}),
        ("POST", "/v1/explain", {"origin": "https://kv.example.com"}),
        ("POST", "/v1/explain", {"origin": "http://localhost:3000", "sec-fetch-site": "same-origin"}),
        ("GET", "/", {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}),
    ],
    ids=str,
)
def test_programs_and_the_dashboard_work_through_a_proxy(keyless, method, path, headers):
    body = CLAIM if method == "POST" else None
    assert keyless.http.request(method, path, json=body, headers=headers).status_code == 200


def test_state_is_not_changed_through_a_foreign_name(keyless):
    reply = keyless.http.delete("/v1/pods/a", headers={"host": "page.example"})
    assert "--allowed-host" in reply.json()["error"]["message"]


def test_beyond_loopback_only_a_browser_needs_a_name_of_ours():
    access, headers = Access(Settings(), "0.0.0.0"), {b"host": b"kv.example.com"}
    access.check("GET", "/metrics", headers)
    with pytest.raises(UnauthorizedError, match="--allowed-host"):
        access.check("GET", "/metrics", headers | {b"accept-language": b"en"})


def test_the_event_port_closes_an_http_request_at_the_handshake(keyless):
    with socket.create_connection(("127.0.0.1", int(keyless.endpoint.rpartition(":")[2])), 20) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nHost: x\r\n\r\n" + b"\x02\x00x" * 1000)
        with suppress(ConnectionResetError):
            while connection.recv(1024):
                pass
    assert keyless.metric("kvindex_stray_messages_total") == 0


class BlankPage(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()


TRY_ALL = """async ([base, events, posts, reads, mode]) => {
    const tried = (url, options) =>
        fetch(url, {mode, ...options}).then((reply) => reply.ok, () => false);
    return Promise.all([
        ...reads.map((path) => tried(base + path)),
        ...Object.entries(posts).map(([path, body]) =>
            tried(base + path, {method: "POST", body: JSON.stringify(body)})),
        tried(events, {method: "POST", body: "\\x02\\x00x".repeat(1000)}),
    ]);
}"""


@pytest.mark.slow
def test_in_a_browser_another_origin_gets_nothing_and_the_dashboard_works(keyless, own):
    site = own(HTTPServer(("127.0.0.1", 0), BlankPage))
    threading.Thread(target=site.serve_forever, daemon=True).start()
    rebound = keyless.url.replace("127.0.0.1", "page.example")
    events, refused_before = (
        keyless.endpoint.replace("tcp", "http"),
        keyless.metric("kvindex_unauthorized_total"),
    )
    with browser("--host-resolver-rules=MAP page.example 127.0.0.1") as chromium:
        page = chromium.new_page()
        for start, base, mode in (
            (f"http://127.0.0.1:{site.server_port}/", keyless.url, "no-cors"),
            (f"http://127.0.0.1:{site.server_port}/", keyless.url, "cors"),
            (f"{rebound}/healthz", rebound, "cors"),
        ):
            page.goto(start)
            assert not any(page.evaluate(TRY_ALL, [base, events, POSTS, READS, mode]))
        assert keyless.metric("kvindex_unauthorized_total") - refused_before >= 3 * (len(POSTS) + len(READS))
        for name in ("claims", "feedback_total", "stray_messages_total"):
            assert keyless.metric(f"kvindex_{name}") == 0

        page.goto(keyless.url)
        page.locator("textarea").fill(str(PROMPT))
        page.keyboard.press("Control+Enter")
        expect(page.locator("#matches b").first).to_contain_text("16", timeout=30_000)
    site.shutdown()
