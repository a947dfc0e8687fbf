"""HTTP itself, over a bare socket."""

import json
import signal
import socket
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

from tests.support.service import RunningService

HEALTH = b"GET /healthz HTTP/1.1\r\n\r\n"
CHUNKED = (
    b"POST /v1/score HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    b'7\r\n{"token\r\nc\r\n_ids":[1,2]}\r\n0\r\nX-Trailer: 1\r\n\r\n'
)


def score(count, *headers, path=b"/v1/score"):
    body = json.dumps({"token_ids": [1] * count}).encode()
    return b"\r\n".join([b"POST %b HTTP/1.1" % path, *headers, b"Content-Length: %d" % len(body), b"", body])


class Wire:
    def __init__(self, service):
        address = urlsplit(service.url)
        self.socket = socket.create_connection((address.hostname, address.port), timeout=20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall

    def makefile(self, _):
        return self

    def __getattr__(self, name):
        return (lambda: None) if name == "close" else getattr(self.file, name)

    def reply(self, method="POST"):
        """Its status, and its count of tokens or its error's code."""
        response = HTTPResponse(self, method=method)
        response.begin()
        body = json.loads(response.read() or "{}")
        return response.status, body.get("prompt_tokens") or body.get("count") or body.get("error", {}).get(
            "code"
        )


@pytest.fixture(scope="module")
def shared():
    with RunningService("--max-body-bytes=1000000") as service:
        yield service
        assert "Traceback" not in service.log


@pytest.fixture
def wire(shared):
    wire = Wire(shared)
    with wire.socket, wire.file:
        yield wire


def test_pipelined_requests_are_answered_in_order_whether_or_not_they_wait(wire):
    wire.send(b"".join([score(1), HEALTH, score(2, path=b"/v1/tokenize"), score(3), HEALTH, score(4)] * 50))
    assert [wire.reply() for _ in range(300)] == [(200, n) for n in (1, None, 2, 3, None, 4)] * 50


def test_a_request_may_be_cut_anywhere(wire):
    requests = score(10) + score(11, b"X-A: b") + score(9, b"X-A: b")
    for cut in range(1, len(requests)):
        wire.send(requests[:cut])
        if cut >= len(score(10)):
            assert wire.reply() == (200, 10)
        wire.send(requests[cut:])
        expected = [(200, 10), (200, 11), (200, 9)][cut >= len(score(10)) :]
        assert [wire.reply() for _ in expected] == expected


def test_requests_with_like_heads_are_each_checked(wire):
    for count, reply in [(5, 200), (50, 200), (400_000, 413), (300_000, 200), (1, 200)]:
        wire.send(score(count))
        assert wire.reply() == (reply, count if reply == 200 else "too_large")
    wire.send(score(1).replace(b"Length: ", b"Length: +"))
    assert wire.reply() == (400, "bad_request")


def test_a_chunked_body_is_read(wire):
    for _ in range(2):
        wire.send(CHUNKED)
        assert wire.reply() == (200, 2)


def test_a_request_that_follows_a_chunked_one_is_answered(wire):
    wire.send(CHUNKED + score(5) + CHUNKED + HEALTH)
    assert [wire.reply() for _ in range(4)] == [(200, 2), (200, 5), (200, 2), (200, None)]


def test_an_offer_to_upgrade_is_declined_and_its_body_kept(wire):
    offer = b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AA"
    wire.send(
        score(3, *offer) + HEALTH.replace(b"\r\n", b"\r\n%b\r\n" % b"\r\n".join(offer), 1) + score(4, *offer)
    )
    assert [wire.reply() for _ in range(3)] == [(200, 3), (200, None), (200, 4)]


def test_a_client_that_waits_to_send_its_body_is_told_to(wire):
    for _ in range(2):
        head, _, body = score(3, b"Expect: 100-continue").partition(b"{")
        wire.send(head)
        assert wire.readline() + wire.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        wire.send(b"{" + body)
        assert wire.reply() == (200, 3)
    wire.send(score(400_000, b"Expect: 100-continue").partition(b"{")[0])
    assert (wire.reply(), wire.read()) == ((413, "too_large"), b"")


def test_head_gets_no_body_and_an_absolute_url_its_route(wire):
    wire.send(b"HEAD /nothing HTTP/1.1\r\n\r\n" + score(2, path=b"http://host/v1/%73core?a=b"))
    assert [wire.reply("HEAD"), wire.reply()] == [(404, None), (200, 2)]


@pytest.mark.parametrize(
    "path", [b"/healthz", b"/readyz", b"/metrics", b"/v1/snapshot", b"/workers", b"/docs"]
)
def test_head_is_answered_on_a_get_route(wire, path):
    wire.send(b"HEAD %b HTTP/1.1\r\n\r\n" % path + score(2))
    assert [wire.reply("HEAD"), wire.reply()] == [(200, None), (200, 2)]


@pytest.mark.parametrize("headers", [(), (b"Connection: close",)])
@pytest.mark.parametrize("path", [b"/v1/scores", b"/v1/score/"])
def test_a_mistyped_path_is_not_found_however_large_its_body(wire, path, headers):
    wire.send(score(4_000_000, *headers, path=path))
    assert wire.reply() == (404, "not_found")


def test_a_client_that_has_shut_its_side_is_still_answered(wire):
    wire.send(HEALTH + score(2))
    wire.socket.shutdown(socket.SHUT_WR)
    assert [wire.reply(), wire.reply(), wire.read()] == [(200, None), (200, 2), b""]


@pytest.mark.parametrize(
    ("sent", "reply"),
    [
        (score(2, b"Connection: close"), (200, 2)),
        (score(2).replace(b"1.1", b"1.0"), (200, 2)),
        (b"\x16\x03\x01 no HTTP", (400, "bad_request")),
        (score(2, b"Content-Length: 1"), (400, "bad_request")),
        (score(2, b"Transfer-Encoding: chunked"), (400, "bad_request")),
        (score(4_000_000, b"Connection: close"), (413, "too_large")),
        (b"\r\n\r\n" + score(2, b"Connection: close").replace(b"th: ", b"th: " + b"0" * 5000), (200, 2)),
        (score(2, b"Expect: 100-continue").replace(b"1.1", b"1.0"), (200, 2)),
        (CHUNKED.replace(b"Transfer", b"Transfer-Encoding: gzip\r\nTransfer"), (400, "bad_request")),
        (CHUNKED + b"\x00 junk", (200, 2)),
        (b"GET / HTTP/1.1\r\nX: " + b"x" * 66_000, (431, "too_large")),
        (score(2, b"X: " + b"x" * 66_000), (431, "too_large")),
        (score(2, path=b"/v1/score?" + b"x" * 66_000), (431, "too_large")),
        (score(2, b"Connection: keep-alive").replace(b"1.1", b"1.0"), (200, 2)),
        (score(2, b"Connection: Upgrade, close", b"Upgrade: h2c"), (200, 2)),
        (CHUNKED.replace(b"c\r\n", b"no size\r\n"), (400, "bad_request")),
        (b"CONNECT host:80 HTTP/1.1\r\n\r\n", (400, "bad_request")),
    ],
    ids=range(17),
)
def test_these_end_the_connection(wire, sent, reply):
    wire.send(sent)
    assert (wire.reply(), wire.read()) == (reply, b"")


def test_a_stop_closes_idle_connections_and_awaits_a_request_that_has_begun(own):
    service = own(RunningService())
    idle, busy, request = Wire(service), Wire(service), score(2, b"Expect: 100-continue")
    with idle.socket, idle.file, busy.socket, busy.file:
        idle.send(score(1))
        busy.send(request[:-3])
        assert (idle.reply(), busy.readline() + busy.readline()) == (
            (200, 1),
            b"HTTP/1.1 100 Continue\r\n\r\n",
        )
        service.process.send_signal(signal.SIGTERM)
        assert idle.read() == b""
        busy.send(request[-3:])
        assert (busy.reply(), busy.read(), service.process.wait(20)) == ((200, 2), b"", 0)


def test_an_old_client_gets_a_stream_without_chunks(shared, wire):
    wire.send(b"GET /v1/snapshot HTTP/1.0\r\n\r\n")
    assert wire.read().partition(b"\r\n\r\n")[2] == shared.http.get("/v1/snapshot").content
