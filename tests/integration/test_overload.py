"""More work than there is time for: small forms of the trials, and freshness over real sockets."""

import asyncio
import json
import signal
import socket
import time
from contextlib import closing, suppress

import pytest
import uvloop
import zmq
from fastapi import FastAPI

from bench.overload import clearing, prefill, reconnecting
from bench.overload.callers import Caller
from bench.overload.trial import Store
from kvindex.app.api.server import ACCEPTS_A_TURN, HttpServer, listen
from kvindex.app.loop_share import LoopShare
from kvindex.app.tools.publisher import Publisher
from kvindex.errors import OverloadedError
from kvindex.indexer.ingest.sockets import Monitor
from kvindex.indexer.ingest.transport import LiveMessages
from kvindex.indexer.ingest.zmq_transport import ZmqTransport
from tests.support.redis_servers import Server
from tests.support.service import RunningService, ThreadService, wait_for
from tests.support.wire import CLEARED, PROMPT, stored

pytestmark = pytest.mark.freshness

SMALL_TRIALS = {
    "clearing": lambda store: clearing.run(store, num_pods=20, rate=100, num_callers=64, seconds=1),
    "prefill": lambda store: prefill.run(store, num_pods=10, rate=50, seconds=1),
    "reconnect": lambda store: reconnecting.run(store, num_engines=40),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("trial", SMALL_TRIALS)
def test_a_small_form_of_each_trial_holds(trial, is_shared):
    with Server() as server:
        figures = list(
            SMALL_TRIALS[trial](Store("valkey", server.url) if is_shared else Store("memory", "memory"))
        )
    untimed = [figure for figure in figures if figure.holds is not None and not figure.is_timed]
    assert len(untimed) > 0
    assert [figure for figure in untimed if not figure.holds] == []


def row(reply):
    return reply["pods"][0]["cached_tokens"], reply["pods"][0]["exact"]


@pytest.mark.parametrize("direction", ["bind", "connect"])
def test_a_request_that_is_read_before_a_frozen_services_backlog_gets_no_exact_old_hit(own, direction):
    if direction == "bind":
        service = own(RunningService())
        engine = service.publisher("kv@a@m")
    else:
        engine = own(closing(Publisher("kv@a@m")))
        service = own(RunningService(f"--connect={engine.endpoint}"))
        engine.wait_for_subscriber()
    service.wait_for_pod("a", last_seq=engine.publish([stored()]))

    async def ask_while_frozen():
        caller = await Caller.to(service.url)
        await caller.ask("GET /healthz")
        service.process.send_signal(signal.SIGSTOP)
        body = json.dumps({"token_ids": PROMPT, "pods": ["a"]}).encode()
        asking = asyncio.create_task(caller.ask("POST /v1/score", body))
        await asyncio.sleep(0.05)
        for events in [*[[]] * 3000, [CLEARED]]:
            engine.publish(events)
        await asyncio.sleep(1.1)
        service.process.send_signal(signal.SIGCONT)
        with closing(caller):
            return json.loads((await asking)[1])

    assert row(asyncio.run(ask_while_frozen())) != (16, True)
    service.wait_for_pod("a", last_seq=3001, state="live")
    assert row(service.score(token_ids=PROMPT, pods=["a"])) == (0, True)


def test_a_pause_with_no_backlog_costs_no_exact_answer():
    with RunningService() as service:
        service.wait_for_pod("a", last_seq=service.publisher("kv@a@m").publish([stored()]))
        service.process.send_signal(signal.SIGSTOP)
        time.sleep(1.2)
        service.process.send_signal(signal.SIGCONT)
        assert row(service.score(token_ids=PROMPT)) == (16, True)


def test_a_starved_pod_is_partial_and_in_doctor_until_its_backlog_is_gone(service, monkeypatch):
    engine = service.publisher("kv@a@m")
    service.wait_for_pod("a", last_seq=engine.publish([stored()]))
    with monkeypatch.context() as starving:
        starving.setattr(ZmqTransport, "receive", lambda _: None)
        engine.publish([CLEARED])
        time.sleep(1)
        assert row(service.score(token_ids=PROMPT)) == (16, False)
        assert "behind" in service.wait_for_pod("a", state="partial")["doubts"][0]
        assert "lagging" in [each["code"] for each in service.http.get("/v1/overview").json()["findings"]]
        assert service.metric("kvindex_ingest_backlog_seconds") > 1
    service.wait_for_pod("a", last_seq=engine.publish([]), state="live")
    assert row(service.score(token_ids=PROMPT, pods=["a"])) == (0, True)


@pytest.mark.parametrize("shares_the_socket", [False, True])
def test_a_neighbour_that_floods_holds_back_only_its_own_level(shares_the_socket):
    async def run(transport):
        transport.notify(lambda: None)
        first = transport.listen("tcp://127.0.0.1:*")
        endpoints = first, first if shares_the_socket else transport.listen("tcp://127.0.0.1:*")
        connections = {}

        async def take(count):
            while count > 0:
                transport.survey()
                if isinstance(delivery := transport.receive(), LiveMessages):
                    connections[delivery.topic] = delivery.connection
                    count -= len(delivery.queue)
                await asyncio.sleep(0)

        with closing(Publisher("quiet")) as quiet, closing(Publisher("loud")) as loud:
            for engine, endpoint in zip((quiet, loud), endpoints, strict=True):
                engine.also_connect(endpoint)
                while not engine.socket.poll(0):
                    transport.receive()
                    await asyncio.sleep(0.001)  # Only the loop tells the transport of a new connection.
                engine.publish([])
                await take(1)
            for _ in range(20_000):
                loud.publish_payload(bytes(1000))
            await asyncio.sleep(0.2)
            transport.survey()
            flooded = time.monotonic()
            await take(3000)
            assert transport.level_at(connections[b"quiet"]) > flooded
            await take(17_000 - 64)
            drained = time.monotonic()
            while transport.level_of_all < drained:
                transport.receive()
                transport.survey()
                await asyncio.sleep(0.001)

    async def with_transport():
        with closing(ZmqTransport(2**20, 2**20)) as transport:
            await asyncio.wait_for(run(transport), 60)

    asyncio.run(with_transport())


def test_every_route_on_a_schedulers_path_can_be_refused_and_no_other(service, monkeypatch):
    async def refuse(_):
        raise OverloadedError("no time")

    monkeypatch.setattr(LoopShare, "has_turn", lambda _: False)
    monkeypatch.setattr(LoopShare, "wait", refuse)
    for path in ("/v1/score", "/v1/route", "/v1/claims", "/v1/explain", "/score_completions", "/query"):
        for query in ("", "?ordinary=lane"):
            reply = service.http.post(path + query, json={"token_ids": PROMPT})
            assert (path, reply.status_code, reply.headers["retry-after"]) == (path, 503, "1")
    for path in ("/healthz", "/readyz", "/metrics", "/v1/pods"):
        assert service.http.get(path).status_code == 200


def test_a_crowd_of_new_connections_is_accepted_in_few_turns_of_the_loop(own):
    accepted = []

    class Hanging(asyncio.Protocol):
        def connection_made(self, transport):
            accepted.append(transport.close())

    async def count_turns():
        server, listener = HttpServer(FastAPI(), lambda **_: Hanging(), None), listen("127.0.0.1", 0)
        serving = asyncio.create_task(server.serve([listener]))
        while not server.started:
            await asyncio.sleep(0.01)
        callers, turns = [own(socket.create_connection(listener.getsockname())) for _ in range(320)], 0
        while len(accepted) < len(callers):
            await asyncio.sleep(0)
            turns += 1
        server.stop()
        await serving
        return turns

    assert uvloop.run(count_turns()) < 320 / ACCEPTS_A_TURN + 5


def test_a_socket_closes_with_thousands_of_monitor_events_unread():
    with zmq.Context() as context, context.socket(zmq.SUB) as watched:
        monitor = Monitor(watched, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        port = watched.bind_to_random_port("tcp://127.0.0.1")
        greetings = 0
        for _ in range(1300):
            with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
                greetings += connection.recv(1) == b"\xff"
        monitor.close()
    assert greetings == 1300


def test_a_message_of_many_frames_is_counted_and_one_without_end_loses_its_connection(caplog):
    with ThreadService("--max-frame-bytes=1000000") as service:
        engine = service.publisher("kv@a@m")
        engine.publish([stored()])
        engine.socket.send_multipart([b"kv@a@m", (1).to_bytes(8), *[bytes(1000)] * 68])
        service.wait_for_pod("a", rejected=1, state="live")
        host, port = service.endpoint.removeprefix("tcp://").split(":")
        with socket.create_connection((host, int(port)), timeout=30) as connection:
            ready = b"\x05READY\x0bSocket-Type" + (3).to_bytes(4) + b"PUB"
            connection.sendall(b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0"))
            connection.sendall(bytes([4, len(ready)]) + ready)
            frame, num_sent = b"\x03" + (900_000).to_bytes(8) + bytes(900_000), 0
            connection.settimeout(5)  # A sender whose window is shut gets the end, but no reset.
            with suppress(ConnectionError, TimeoutError):
                while num_sent < 1000:
                    connection.sendall(frame)
                    num_sent += 1
                    time.sleep(0.002)
            with suppress(ConnectionError):
                while connection.recv(4096):
                    pass
        assert num_sent < 1000
        wait_for(lambda: service.metric("kvindex_stray_messages_total") == 1, "the count")
        assert "a message of over" in caplog.text
        service.wait_for_pod("a", last_seq=engine.publish([]), state="live")
