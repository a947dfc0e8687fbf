"""The inline lane and the ordinary one, each on a runtime in this process. They must answer alike."""

import asyncio
import json
import re
import struct
import tracemalloc
from contextlib import asynccontextmanager, closing
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
import uvloop

from kvindex._bodies import PACKED
from kvindex.app import runtime as runtime_module
from kvindex.app.api import protocol
from kvindex.app.queries import QueryService
from kvindex.app.runtime import Runtime
from kvindex.app.settings import Settings
from kvindex.app.tools.publisher import Publisher
from tests.support.model_folders import bytes_with_bos
from tests.support.wire import PROMPT, stored

POD = "dynamo/default/1/0"
KEY = "Authorization: Bearer right"
JSON = "Content-Type: application/json"
IDS = {"model": "m", "token_ids": PROMPT}
TEXT = {"model": "m", "prompt": "some text"}
CHAT = [{"role": "user", "content": "hello"}]
FEEDBACK = {"pod": POD, "predicted_cached_tokens": 0, "prompt_tokens": 1, "cached_tokens": 0}


def post(path, body, *headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = "\r\n".join([f"POST {path} HTTP/1.1", *headers, f"Content-Length: {len(body)}", "X-After: 1"])
    return f"{head}\r\n\r\n".encode() + body


REQUESTS = [
    post("/v1/score", IDS, KEY),
    post("/v1/score", IDS | {"limit": 0, "user": "x" * 1000}, KEY),
    post("/v1/score", IDS, "Authorization: Bearer wrong"),
    post("/v1/score", IDS),
    post("/v1/score", b"\xef\xbb\xbf" + json.dumps(IDS).encode(), KEY),
    post("/v1/score", b"{}\n" + struct.pack("<17I", *PROMPT), KEY, f"Content-Type: {PACKED}"),
    post("/v1/score", TEXT | {"return_token_ids": True, "truncate_prompt_tokens": 4}, KEY),
    post("/v1/score", {"model": "absent", "prompt": "a"}, KEY),
    post("/v1/score", {"token_ids": [1] * 70_000, "return_token_ids": True}, KEY),
    post("/v1/score", IDS | {"user": "x" * 2_500_000}, KEY),
    post("/v1/score", IDS | {"user": "x" * 3_000_000}, KEY),
    post("/v1/score", b"", KEY),
    post("/v1/score", {"token_ids": [-1]}, KEY),
    post("/v1/score", IDS, KEY).replace(b"POST", b"PUT"),
    post("/v1/explain", IDS, KEY),
    post("/v1/explain", TEXT, KEY),
    post("/v1/route", IDS, KEY),
    post("/v1/claims", IDS | {"pod": POD}, KEY),
    post("/v1/claims", IDS | {"pod": "absent"}, KEY),
    *(
        f"DELETE /v1/claims/{name} HTTP/1.1\r\nHost: a\r\n{rest}\r\n\r\n".encode() + body
        for name, rest, body in [
            ("A" * 22, KEY, b""),
            ("other-_", KEY, b""),
            ("%41?b", KEY, b""),
            ("a", "X-Key: none", b""),
            ("a", f"{KEY}\r\nContent-Length: 2", b"{}"),
        ]
    ),
    post("/v1/claims/a", IDS, KEY),
    post("/v1/feedback", FEEDBACK, KEY),
    post("/v1/tokenize", TEXT, KEY),
    post("/v1/detokenize", {"model": "m", "token_ids": [72, 105]}, KEY),
    post("/score_completions", TEXT, KEY),
    post("/score_completions", {"model": "absent", "prompt": PROMPT}, KEY),
    post("/score_chat_completions", {"model": "m", "conversation": CHAT}, KEY),
    post("/score_chat_completions", b"{", KEY),
    post("/query", {"model_name": "m", "token_ids": PROMPT, "cache_salt": "s"}, KEY, JSON),
    post("/query", {"model_name": "m", "token_ids": PROMPT}, KEY, JSON),
    post("/query", {"model_name": "m", "token_ids": PROMPT}, KEY),
    post("/query", {"token_ids": PROMPT}, KEY, JSON),
]


class Client:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.close = reader, writer, writer.close

    async def reply(self):
        """Its status, its headers but the date, and its body but a claim's id."""
        status, *lines = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = dict(line.split(": ", 1) for line in lines)
        del headers["date"]
        body = await self.reader.readexactly(int(headers.get("content-length", 0)))
        while "transfer-encoding" in headers:
            size = int(await self.reader.readline(), 16)
            body += (await self.reader.readexactly(size + 2))[:size]
            if not size:
                break
        return int(status.split()[1]), headers, re.sub(rb'"claim_id":"[\w-]+"', b'"claim_id":""', body)

    async def ask(self, request):
        self.writer.write(request)
        return await self.reply()

    async def get(self, path):
        return (await self.ask(f"GET {path} HTTP/1.1\r\n{KEY}\r\n\r\n".encode()))[2]


async def connect(runtime):
    return Client(*await asyncio.open_connection("127.0.0.1", urlsplit(runtime.url).port))


@asynccontextmanager
async def serving(**settings):
    async with Runtime(Settings(port=0, zmq_bind=("tcp://127.0.0.1:*",), **settings)) as runtime:
        with closing(await connect(runtime)) as client:
            yield runtime, client


def drop_inline_lane(monkeypatch):
    def plain(routes, access, **options):
        return protocol.HttpProtocol(**options)

    monkeypatch.setattr(runtime_module, "InlineProtocol", plain)


@pytest.fixture(params=["inline", "ordinary"])
def lane(request, monkeypatch):
    if request.param == "ordinary":
        drop_inline_lane(monkeypatch)


async def converse(**settings):
    """Every request twice in a row, since a repeated head skips the parser, and then all of them at once."""
    async with serving(api_key=["right"], max_body_bytes=3_000_000, claim_seconds=3600, **settings) as both:
        runtime, client = both
        with closing(Publisher(f"kv@{POD}@m", connect=runtime.event_endpoints[0])) as engine:
            await asyncio.to_thread(engine.wait_for_subscriber)
            engine.publish([stored()])
            while b'"last_seq":0' not in await client.get("/v1/pods"):
                await asyncio.sleep(0.01)
            replies = [await client.ask(request) for request in REQUESTS for _ in range(2)]
            client.writer.write(b"".join(REQUESTS))
            replies += [await client.reply() for _ in REQUESTS]
            metrics = (await client.get("/metrics")).decode()
    return replies, sorted(
        re.findall(r"^kvindex_(?!loop)(?:\w+_count|unauthorized|prompt_tokens).*", metrics, re.M)
    )


@pytest.mark.parametrize("store", ["memory", "valkey"])
def test_both_lanes_give_the_same_replies_and_counts(store, request, monkeypatch, tmp_path):
    settings = {"tokenizer": (f"m={bytes_with_bos(tmp_path)}",)}
    if store == "valkey":
        settings["store"] = request.getfixturevalue("valkey").url
    inline, inline_counts = uvloop.run(converse(store_prefix="inline-lane", **settings))
    drop_inline_lane(monkeypatch)
    ordinary, ordinary_counts = uvloop.run(converse(store_prefix="ordinary-lane", **settings))
    assert {status for status, _, _ in inline} == {200, 400, 401, 405, 413, 415, 422}
    assert inline == ordinary
    assert inline_counts == ordinary_counts


def test_a_score_by_ids_in_memory_starts_no_task():
    async def tasks_started():
        started = []

        def create_task(loop, work, **options):
            started.append(work.__qualname__)
            return asyncio.Task(work, loop=loop, **options)

        async with serving() as (_, client):
            await client.get("/healthz")
            asyncio.get_running_loop().set_task_factory(create_task)
            for _ in range(3):
                assert (await client.ask(post("/v1/score", IDS)))[0] == 200
            return [name for name in started if name in ("HotRoute.serve", "RequestResponseCycle.run_asgi")]

    assert uvloop.run(tasks_started()) == []


def test_a_request_with_a_known_head_may_come_in_any_pieces(lane):
    async def replies():
        requests = [post("/v1/tokenize", {"token_ids": [n] * n}) for n in (1, 30, 7)]
        async with serving() as (_, client):
            whole = [await client.ask(request) for request in requests]
            data, head = requests[1] + requests[2], requests[1].index(b"{")
            for cuts in [head], [head + 1, head + 9], [head - 1], [head, len(requests[1]) + 5]:
                for start, end in pairwise([0, *cuts, len(data)]):
                    client.writer.write(data[start:end])
                    await asyncio.sleep(0.02)
                assert [await client.reply(), await client.reply()] == whole[1:]
            return whole

    assert [json.loads(body)["count"] for _, _, body in uvloop.run(replies())] == [1, 30, 7]


def test_a_body_that_looks_like_a_known_request_is_only_a_body(lane):
    async def statuses():
        request = post("/v1/score", IDS)
        async with serving() as (_, client):
            first = await client.ask(request)
            refusal = await client.ask(post("/nothing", request).removesuffix(request))
            client.writer.write(request)
            await asyncio.sleep(0.05)  # It is only more likely to come in a read of its own.
            return [first[0], refusal[0], (await client.ask(post("/v1/score", {})))[0]]

    assert uvloop.run(statuses()) == [200, 404, 400]


@pytest.mark.parametrize("cut", [0, 10, -3], ids=["idle", "in the head", "in the body"])
def test_a_connection_on_which_nothing_moves_is_closed(lane, set_timing, caplog, cut):
    set_timing(keep_alive=0)

    async def heard():
        async with serving() as (_, client):
            client.writer.write(post("/v1/score", IDS)[:cut])
            return await client.reader.read()

    assert uvloop.run(heard()) == b""
    assert "failed" not in caplog.text


def test_a_connection_that_waits_for_us_stays_open_until_a_stop_cuts_it(lane, monkeypatch, set_timing):
    set_timing(shutdown=0.01)

    async def heard():
        asked = asyncio.Event()

        async def hang(*_):
            await asyncio.sleep(0)
            asked.set()
            await asyncio.Event().wait()

        monkeypatch.setattr(QueryService, "score", hang)
        async with serving() as (runtime, idle):
            busy = await connect(runtime)
            busy.writer.write(post("/v1/score", IDS))
            await asked.wait()
            set_timing(keep_alive=0)
            await idle.reader.read()
            await asyncio.sleep(0.05)
            assert not busy.reader.at_eof()
        with closing(busy):
            return await busy.reader.read()

    assert uvloop.run(heard()) == b""


@pytest.mark.parametrize(
    ("method", "sent"),
    [("score", post("/v1/score", IDS)), ("describe", b"GET /v1/models/m HTTP/1.1\r\n\r\n")],
)
def test_a_bug_is_a_500_whose_text_is_in_no_reply_and_no_log(lane, monkeypatch, caplog, method, sent):
    prompt = "a private prompt"

    async def fail(*_):
        raise ValueError(prompt)

    async def reply():
        async with serving() as (_, client):
            return await client.ask(sent)

    monkeypatch.setattr(QueryService, method, fail)
    _, _, body = uvloop.run(reply())
    assert json.loads(body)["error"]["code"] == "internal_error"
    assert "failed with ValueError" in caplog.text
    assert prompt not in body.decode() + caplog.text


def test_a_trailer_does_not_pass_for_a_header(lane):
    async def status():
        async with serving(api_key=["right"]) as (_, client):
            head = "POST /v1/score HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
            return (await client.ask(f"{head}2\r\n{{}}\r\n0\r\n{KEY}\r\n\r\n".encode()))[0]

    assert uvloop.run(status()) == 401


def test_tiny_chunks_take_no_more_room_than_their_bytes_and_go_with_the_connection():
    async def settled(other):
        for _ in range(20):  # Each round trip lets the server read on.
            await other.ask(post("/v1/score", IDS))
        only = [tracemalloc.Filter(True, "*/uvicorn/*"), tracemalloc.Filter(True, "*/app/api/*")]
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(only).traces)

    async def held_and_left():
        async with serving() as (runtime, other):
            await other.get("/healthz")
            tracemalloc.start()
            try:
                with closing(await connect(runtime)) as client:
                    client.writer.write(b"POST /v1/score HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
                    client.writer.write(b"2\r\nab\r\n" * 100_000)
                    held = await settled(other)
                return held, await settled(other)
            finally:
                tracemalloc.stop()

    held, left = uvloop.run(held_and_left())
    assert 200_000 < held < 400_000
    assert left < 50_000


def test_a_client_that_leaves_with_its_replies_unread_is_no_error(caplog):
    async def leave():
        async with serving() as (runtime, other):
            client = await connect(runtime)
            client.writer.transport.pause_reading()
            client.writer.write(b"GET /openapi.json HTTP/1.1\r\n\r\n" * 500)
            for _ in range(500):  # Each round trip lets the server write on, until the socket is full.
                await other.get("/healthz")
            client.writer.transport.abort()

    uvloop.run(leave())
    assert "failed" not in caplog.text
