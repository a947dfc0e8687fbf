"""Client and AsyncClient, against servers that are slow, broken, foreign or newer."""

import asyncio
import gc
import json
import logging
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

import kvindex
from tests.support.ports import free_port
from tests.support.service import ThreadService

SECRET = "open-sesame"
BODY = {"token_ids": [1, 2]}
ROW = {"pod": "a", "dp_rank": 0, "score": 1, "cached_tokens": 1, "tiers": {}, "state": "live", "exact": True}
RANKING = {"model": "m", "prompt_tokens": 2, "pods": [ROW], "warnings": []}


@pytest.fixture(params=["Client", "AsyncClient"])
def ask(request):
    """Makes one call, with a client of its own."""

    def blocking(url, name, *arguments, api_key=None, timeout=60):
        with kvindex.Client(url, api_key, timeout=timeout) as client:
            return getattr(client, name)(*arguments)

    async def awaiting(url, name, *arguments, api_key=None, timeout=60):
        async with kvindex.AsyncClient(url, api_key, timeout=timeout) as client:
            return await getattr(client, name)(*arguments)

    return blocking if request.param == "Client" else lambda *a, **k: asyncio.run(awaiting(*a, **k))


@contextmanager
def serving(behave):
    """A server that hands its one connection to `behave`."""

    def serve():
        with suppress(OSError), listener.accept()[0] as connection:
            behave(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def replying(status, body, heard=None):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()

    def behave(connection):
        request = connection.recv(65536)
        connection.sendall(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, len(content), content))
        while more := connection.recv(65536):
            request += more
        if heard:
            heard(request)

    return serving(behave)


@pytest.mark.parametrize(
    "start", [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n"]
)
def test_the_timeout_bounds_a_reply_that_trickles(ask, start):
    def trickle(connection):
        connection.sendall(start)
        for _ in range(2000):  # After that it hangs up, which is another error.
            connection.sendall(b"x")
            time.sleep(0.01)

    with serving(trickle) as url, pytest.raises(kvindex.DeadlineError):
        ask(url, "score", BODY, timeout=0.2)


def test_the_timeout_bounds_a_request_that_is_read_slowly(ask):
    def sip(connection):
        while connection.recv(65536):
            time.sleep(0.01)

    with serving(sip) as url, pytest.raises(kvindex.DeadlineError):
        ask(url, "score", {"prompt": "x" * 2**24}, timeout=0.3)


def test_the_timeout_bounds_the_look_up_of_a_name(monkeypatch):
    may_fail = threading.Event()

    def stall(*_, **__):
        may_fail.wait(20)
        raise socket.gaierror(socket.EAI_NONAME, "no such name")

    monkeypatch.setattr(socket, "getaddrinfo", stall)
    with kvindex.Client("localhost:1") as client:
        with pytest.raises(kvindex.DeadlineError):
            client.pods(timeout=0.05)
        may_fail.set()
        with pytest.raises(kvindex.UnreachableError, match="no such name"):
            client.pods()


def test_a_closed_port_and_a_hang_up_are_unreachable(ask):
    with pytest.raises(kvindex.UnreachableError):
        ask(f"localhost:{free_port()}", "pods")
    with serving(lambda connection: connection.recv(65536)) as url, pytest.raises(kvindex.UnreachableError):
        ask(url, "pods")


@pytest.mark.parametrize(
    ("status", "body"),
    [(502, b"<html>"), (200, b"<html>"), (200, {}), (200, RANKING | {"pods": [7]}), (404, {"error": "no"})],
)
def test_another_programs_reply_is_unreachable(ask, status, body):
    with replying(status, body) as url, pytest.raises(kvindex.UnreachableError, match=f"answered {status}"):
        ask(url, "score", BODY)


def test_a_newer_services_fields_and_codes_are_read(ask):
    row = ROW | {"state": "warming", "ends_at": 1, "cause": "moved", "message": "", "more": 1}
    newer = RANKING | {"pods": [row], "warnings": [{"code": "new", "message": "", "more": 1}], "more": 1}
    with replying(200, newer) as url:
        ranking = ask(url, "score", BODY)
    assert ranking.pods == [kvindex.PodScore("a", 0, 1.0, 1, {}, "warming", True)]
    assert ranking.warnings == [kvindex.Caveat("new", "")]
    with replying(200, newer) as url:
        assert ask(url, "explain", BODY).pods[0].cause == "moved"


def test_a_service_that_is_catching_up_is_not_ready(ask):
    with replying(503, {"error": {"code": "not_ready", "message": ""}}) as url:
        assert ask(url, "ready") is False


def test_ids_go_packed_under_the_urls_path(ask):
    heard = Future()
    with replying(200, RANKING, heard.set_result) as url:
        ask(f"{url}/kv/", "score", BODY)
    assert heard.result(20).startswith(b"POST /kv/v1/score ")
    assert heard.result().endswith(b"\r\n\r\n{}\n\1\0\0\0\2\0\0\0")


@pytest.mark.parametrize("is_key", [True, False])
def test_a_secret_that_a_server_repeats_is_not_shown(ask, caplog, is_key):
    caplog.set_level(logging.INFO)
    refusal = replying(401, {"error": {"code": "unauthorized", "message": f"not {SECRET}"}})
    garbage = serving(lambda peer: (peer.recv(65536), peer.sendall(f"{SECRET}\r\n\r\n".encode())))
    for server in (refusal, garbage):
        with server as url, pytest.raises(kvindex.KvindexError) as raised:
            ask(
                url if is_key else url.replace("//", f"//me:{SECRET}@"),
                "pods",
                api_key=(is_key and SECRET) or None,
            )
        assert SECRET not in repr(raised.value) + "".join(traceback.format_exception(raised.value))
    assert SECRET not in caplog.text


@pytest.mark.parametrize("kind", [kvindex.Client, kvindex.AsyncClient])
def test_a_bad_url_or_key_is_refused_without_being_quoted(kind):
    assert SECRET not in repr(kind(f"http://me:{SECRET}@127.0.0.1:1", SECRET))
    urls = (
        f"http://me:{SECRET}/x@h",
        f"http://me:1/{SECRET}@h",
        f"ftp://{SECRET}@h",
        "http://h:99999",
        "",
        None,
    )
    for url, key in (*((url, None) for url in urls), ("h", f"{SECRET}\n"), ("h", ""), ("h", 7)):
        with pytest.raises(kvindex.KvindexError) as raised:
            kind(url, key)
        assert SECRET not in str(raised.value)


def test_a_closed_client_says_so():
    with kvindex.Client("127.0.0.1:1") as client:
        pass
    with pytest.raises(kvindex.UnreachableError, match="closed"):
        client.pods()


def test_a_score_key_works_over_tls_with_a_trusted_certificate(ask, certificate, monkeypatch):
    cert, key = certificate
    with ThreadService(f"--tls-cert={cert}", f"--tls-key={key}", f"--score-key={SECRET}") as service:
        with pytest.raises(kvindex.UnreachableError, match="CERTIFICATE"):
            ask(service.url, "score", BODY, api_key=SECRET)
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        assert (
            ask(service.url, "score", {"token_ids": [1] * 100_000}, api_key=SECRET).prompt_tokens == 100_000
        )
        with pytest.raises(kvindex.RefusedError, match="--score-key does not open"):
            ask(service.url, "pods", api_key=SECRET)


def test_threads_share_a_client(service):
    with kvindex.Client(service.url) as client, ThreadPoolExecutor(8) as pool:
        rankings = pool.map(client.score, ({"token_ids": [1] * count} for count in range(1, 100)))
        assert [ranking.prompt_tokens for ranking in rankings] == list(range(1, 100))


def test_a_forked_process_does_not_use_its_parents_connection(service):
    program = """
import os, sys, kvindex, psutil
def ports():
    client.ready()
    return {each.laddr.port for each in psutil.Process().net_connections()}
client = kvindex.Client(sys.argv[1])
parents = ports()
if not os.fork():
    print("new in the child:", len(ports() - parents), flush=True)
    os._exit(0)
os.wait()
print("new in the parent:", len(ports() - parents))
"""
    output = subprocess.check_output([sys.executable, "-c", program, service.url], text=True)
    assert output == "new in the child: 1\nnew in the parent: 0\n"


@pytest.mark.parametrize("name", ["Client", "AsyncClient", "Embedded"])
def test_a_timeout_that_no_call_could_meet_is_refused_at_once(name):
    with pytest.raises(kvindex.KvindexError, match="give None"):
        getattr(kvindex, name)(*["127.0.0.1:1"] * (name != "Embedded"), timeout=0)


def test_calls_that_are_cancelled_at_any_step_leave_no_connection(service):
    async def main():
        async with kvindex.AsyncClient(service.url) as client:
            for num_turns in range(60):
                call = asyncio.create_task(client.score(BODY))
                for _ in range(num_turns):
                    await asyncio.sleep(0)
                call.cancel()
                await asyncio.wait([call])
            assert (await client.score(BODY)).prompt_tokens == 2
            gc.collect()  # anyio leaves it a socket whose connecting was cancelled.
            await asyncio.sleep(0.01)
            return [each for each in psutil.Process().net_connections() if each.raddr[1:] == (port,)]

    port = int(service.url.rpartition(":")[2])
    assert len(asyncio.run(main())) == 1


def test_an_async_client_outlives_its_event_loop(service):
    client = kvindex.AsyncClient(service.url)
    assert [asyncio.run(client.pods()) for _ in range(2)] == [[], []]
    asyncio.run(client.aclose())
