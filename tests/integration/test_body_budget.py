"""The budget for bodies, their deadline and callers that leave, in both of HTTP's lanes."""

import asyncio
import json
import select
import socket
import threading
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

from kvindex.tokenization.router import Tokenizers
from tests.support.hoarding import Pressure, press
from tests.support.model_folders import bytes_with_bos
from tests.support.service import RunningService, ThreadService, wait_for

LARGEST = 1_000_000
LIMITS = f"--max-body-bytes={LARGEST}", f"--max-buffered-bytes={5 * LARGEST // 2}"


@pytest.fixture(params=["", "?lane=ordinary"], ids=["inline", "ordinary"])
def lane(request):
    """The end of a URL. The inline lane takes only those that it knows."""
    return request.param


@pytest.fixture
def service(tmp_path):
    with ThreadService(*LIMITS, f"--tokenizer=m={bytes_with_bos(tmp_path)}") as running:
        yield running


@pytest.fixture
def send(service, own):
    def on_new_connection(data):
        client = own(socket.create_connection(("127.0.0.1", urlsplit(service.url).port), timeout=30))
        client.sendall(data)
        return client

    return on_new_connection


@pytest.fixture
def gate(monkeypatch):
    """Keeps every text waiting until it is set."""
    opened, encode = threading.Event(), Tokenizers.encode

    async def encode_later(*arguments):
        while not opened.is_set():
            await asyncio.sleep(0.005)
        return await encode(*arguments)

    monkeypatch.setattr(Tokenizers, "encode", encode_later)
    yield opened
    opened.set()


def post(path, size, version="1.1", **fields):
    body = json.dumps({"model": "m", **(fields or {"token_ids": [1]})}).ljust(size)
    head = f"POST {path} HTTP/{version}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n{body}".encode()


def reply(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, response.getheader("retry-after"), response.read()


def wait_for_buffered(service, num_bytes):
    wait_for(lambda: service.metric("kvindex_buffered_bytes") == num_bytes, f"{num_bytes} buffered bytes")


def test_a_body_after_a_known_head_takes_room_until_it_is_answered(service, send):
    client, request = send(post("/v1/score", 100)), post("/v1/score", LARGEST)
    assert reply(client)[0] == 200
    client.sendall(request[:-10])
    wait_for_buffered(service, LARGEST - 10)
    client.sendall(request[-10:])
    assert reply(client)[0] == 200
    wait_for_buffered(service, 0)


def test_a_declared_length_takes_no_room(service, send, lane):
    request = post(f"/v1/score{lane}", LARGEST)
    for _ in range(20):
        send(request[: 1 - LARGEST])
    wait_for_buffered(service, 20)
    assert reply(send(request))[0] == 200


@pytest.mark.parametrize(
    ("path", "start"),
    [
        ("/v1/score", b'{"error":{"code":"overloaded"'),
        ("/score_completions", b"request"),
        ("/query", b'{"error":"'),
    ],
)
def test_a_body_without_room_is_refused_in_its_apis_form(service, send, gate, lane, path, start):
    waiting = [send(post(f"/v1/score{lane}", LARGEST, prompt="a")) for _ in range(2)]
    wait_for_buffered(service, 2 * LARGEST)
    refused = send(post(path + lane, LARGEST))
    status, retry_after, body = reply(refused)
    assert (status, retry_after) == (503, "1")
    assert body.startswith(start)
    refused.sendall(post(f"/v1/score{lane}", 1000))
    assert reply(refused)[0] == 200
    gate.set()
    assert [reply(client)[0] for client in waiting] == [200, 200]
    wait_for_buffered(service, 0)
    assert f'count{{route="{path}",status="503"}} 1' in service.http.get("/metrics").text


def test_bodies_that_come_in_one_read_count_while_they_wait(service, send, gate, lane):
    waiting = [send(post(f"/v1/score{lane}", 50_000, prompt="a")) for _ in range(49)]
    wait_for_buffered(service, 49 * 50_000)
    assert reply(send(post(f"/v1/score{lane}", 50_000, prompt="a")))[0] == 503
    gate.set()
    assert {reply(client)[0] for client in waiting} == {200}


def test_a_route_that_is_not_hot_shares_the_budget(service, send):
    client = send(post("/register", 5000)[:-1000])
    wait_for_buffered(service, 4000)
    client.close()
    wait_for_buffered(service, 0)


def test_a_stalled_upload_gives_way(service, send, lane):
    request = post(f"/v1/score{lane}", LARGEST)
    stalled = [send(request[:-1]) for _ in range(2)]
    wait_for_buffered(service, 2 * LARGEST - 2)
    wait_for(lambda: reply(send(request))[0] == 200, "room", pause=0.3)
    for client in stalled:
        client.sendall(request[-1:])
    assert sorted(reply(client)[0] for client in stalled) == [200, 503]


def test_a_request_that_drips_is_ended_and_one_that_keeps_the_pace_is_not(service, send, set_timing, lane):
    set_timing(lag=1.5)
    request = post(f"/v1/score{lane}", LARGEST)
    drips = {send(request[:sent]): sent for sent in (10, 900_000)}
    steady, num_sent = send(b""), 0

    def go_on():
        nonlocal num_sent
        steady.sendall(request[num_sent : num_sent + 10_000])
        num_sent += 10_000
        ended = select.select(drips, [], [], 0)[0]
        for client in drips.keys() - ended:
            client.sendall(request[drips[client] :][:1])
            drips[client] += 1
        return len(ended) == len(drips)

    wait_for(go_on, "both refusals", pause=0.2)
    assert [reply(client)[0] for client in drips] == [408, 408]
    steady.sendall(request[num_sent:])
    assert reply(steady)[0] == 200
    wait_for_buffered(service, 0)


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_work_is_dropped_when_its_caller_hangs_up(service, send, gate, lane, version):
    client = send(post(f"/v1/score{lane}", LARGEST, version, prompt="a"))
    wait_for_buffered(service, LARGEST)
    client.close()
    wait_for_buffered(service, 0)
    assert 'count{route="/v1/score",status="499"} 1' in service.http.get("/metrics").text


def test_a_caller_that_only_shuts_its_side_reads_a_whole_reply(service, send, gate, lane):
    client = send(post(f"/v1/score{lane}", 100, prompt="a"))
    client.shutdown(socket.SHUT_WR)
    wait_for(lambda: client.recv(3, socket.MSG_PEEK) == b"HTT", "the first bytes")
    gate.set()
    status, _, body = reply(client)
    assert (status, json.loads(body)["prompt_tokens"]) == (200, 2)


def test_a_claim_counts_though_its_caller_has_left(service, send, gate, lane):
    client = send(post(f"/v1/claims{lane}", 100, prompt="a", pod="p"))
    wait_for_buffered(service, 100)
    client.close()
    assert service.http.get("/healthz").is_success
    gate.set()
    wait_for(lambda: 'route="/v1/claims",status="400"' in service.http.get("/metrics").text, "its answer")


def test_queued_requests_give_their_room_back(service, send, gate, lane):
    client = send(post(f"/v1/score{lane}", 100, prompt="a") * 5)
    wait_for_buffered(service, 500)
    client.close()
    gate.set()
    wait_for_buffered(service, 0)


@pytest.mark.parametrize("is_shared", [False, True], ids=["memory", "valkey"])
def test_small_scores_are_answered_while_others_would_take_all_memory(is_shared, valkey, smol_folder):
    flags = [f"--tokenizer=m={smol_folder}", "--max-prompt-tokens=500000"]
    flags += ["--max-body-bytes=4000000", "--max-buffered-bytes=16000000"]
    flags += [f"--store={valkey.url}", "--store-prefix=hoarding"] * is_shared
    with RunningService(*flags) as service:
        outcome = press(service, Pressure(10, 3_800_000, 20, 1_200_000))
    assert outcome.most_buffered_bytes <= 16_000_000
    assert set(outcome.small_statuses) == {200}
    assert outcome.text_statuses[-1] == 413
    assert outcome.next_chat_status == 200
