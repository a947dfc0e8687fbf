"""A streaming proxy for the OpenAI and Anthropic APIs, which sends each request where `/v1/route` says.

Usage: python openai_proxy.py [--kvindex URL] [--port N] [--feedback SHARE] [--timeout SECONDS] ENGINE...
Each ENGINE is a URL as `kvindex serve --engine` got it, or a HOST:PORT as in the engine's event topic.
Any key of kvindex's is in KVINDEX_API_KEY. A --score-key will do.
"""

import argparse
import asyncio
import json
import logging
import os
import random
import re
from collections.abc import Coroutine, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any

import httpx
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from kvindex import AsyncClient, KvindexError, Pick, RefusedError

Json = dict[str, Any]

APIS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/v1/embeddings": "embeddings",
}
TRACE_HEADERS = "traceparent", "tracestate", "baggage"
PASSED_HEADERS = "authorization", "content-type", "x-api-key", "x-request-id", "anthropic-", "openai-"
OWN_HEADERS = (
    b"connection",
    b"keep-alive",
    b"transfer-encoding",
    b"content-length",
    b"content-encoding",
    b"date",
    b"server",
)
"""The engine's values for these would be wrong for our own reply."""
OWN_FIELDS = {"token_ids", "mm_items", "lora", "limit", "return_token_ids", "routing_group"}
"""They mean something to kvindex and not to an engine, so a client's values for them are left out."""
REQUEST_WARNINGS = {"approximate", "tokenizer_unverified", "tokenizer_drift"}
"""With one of these, the request itself may be why a row is not exact."""
CLIENT_TOOLS = None, "function", "custom", "namespace"
MAX_HOMES = 100_000
HOLD_SECONDS = 600
"""How long a request counts as running, if this proxy dies before it can say that it has ended."""


def engine(text: str) -> tuple[str, str]:
    """The pod's name, and the URL to which a request's path is added."""
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise ValueError from error
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError
    name = url.netloc.decode() + ("" if url.port else ":443" if url.scheme == "https" else ":80")
    return name if "://" in text else text, str(url).rstrip("/").removesuffix("/v1")


parser = argparse.ArgumentParser(description="A streaming OpenAI and Anthropic proxy that routes by kvindex")
parser.add_argument("engines", nargs="+", type=engine, metavar="ENGINE", help="a URL, or HOST:PORT")
parser.add_argument("--kvindex", default="http://127.0.0.1:8080", metavar="URL")
parser.add_argument("--port", type=int, default=9000)
parser.add_argument("--feedback", type=float, default=0.1, metavar="SHARE", help="of requests to report on")
parser.add_argument("--timeout", type=float, default=1, metavar="SECONDS", help="to wait for kvindex")
options = parser.parse_args()

key = os.environ.get("KVINDEX_API_KEY")
if key is not None and not (key := key.strip()):
    parser.error("KVINDEX_API_KEY is empty")

try:
    kvindex = AsyncClient(options.kvindex, key, timeout=options.timeout)
except KvindexError as error:
    parser.error(str(error))
engines = httpx.AsyncClient(
    timeout=httpx.Timeout(None, connect=5), limits=httpx.Limits(max_connections=None), trust_env=False
)
urls = dict(options.engines)
running = dict.fromkeys(urls, 0)
homes: dict[str, str] = {}
"""The pod of each recent answer of the Responses API. Only that engine has its history."""
first_ranks: dict[str, int] = {}
background: set[asyncio.Task[None]] = set()
logger = logging.getLogger("uvicorn.error")
app = FastAPI(openapi_url=None)


class Forwarding(Response):
    """The answer to a request, which an engine gives. If the client leaves, the engine is hung up on."""

    def __init__(self, request: Request, content: bytes) -> None:
        super().__init__()
        self.request, self.content, self.fields = request, content, read_object(content)
        self.api = APIS.get(request.url.path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work, leaving = asyncio.create_task(self.forward(send)), asyncio.ensure_future(receive())
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
        work.cancel()
        leaving.cancel()
        with suppress(asyncio.CancelledError):
            await work

    async def forward(self, send: Send) -> None:
        home = homes.get(str(self.fields.get("previous_response_id")))
        pods, failure = [home] if home else list(urls), "no engine can be reached"
        while pods:
            picking = asyncio.create_task(self.pick([] if home else pods))
            try:
                route = await asyncio.shield(picking)
                pod = route.pod if route else min(pods, key=running.__getitem__)
                with counted(pod):
                    try:
                        answer = await engines.send(await self.for_engine(pod, route), stream=True)
                    except (httpx.ConnectError, httpx.ConnectTimeout):
                        pods.remove(pod)  # It never got the request, so another may.
                    except httpx.HTTPError as error:
                        pods, failure = [], f"{pod} did not answer: {error!r}"
                    else:
                        return await self.relay(answer, pod, route, send)
            finally:
                in_background(end_claim(picking))
        refusal = JSONResponse({"error": {"message": failure}}, 502)
        return await refusal(self.request.scope, self.request.receive, send)

    async def pick(self, pods: list[str]) -> Pick | None:
        """None if kvindex cannot say. That never fails a request: the least busy pod gets it."""
        if not (self.api and pods):
            return None
        question = {name: value for name, value in self.fields.items() if name not in OWN_FIELDS}
        # The loads also count the requests that kvindex did not route.
        question |= {"pods": pods, "loads": {pod: running[pod] for pod in pods}, "hold_seconds": HOLD_SECONDS}
        headers = self.request.headers
        trace = {name: ",".join(headers.getlist(name)) for name in TRACE_HEADERS if name in headers}
        try:
            return await kvindex.route(question, api=self.api, headers=trace)
        except KvindexError as error:
            # Not a refusal's message, which may quote the prompt.
            logger.warning(
                "routing by load alone: %s", error.code if isinstance(error, RefusedError) else error
            )
            return None

    def headers_like(self, prefixes: tuple[str, ...]) -> list[tuple[bytes, bytes]]:
        return [pair for pair in self.request.headers.raw if pair[0].decode().startswith(prefixes)]

    async def for_engine(self, pod: str, route: Pick | None) -> httpx.Request:
        request, headers = self.request, self.headers_like(PASSED_HEADERS + TRACE_HEADERS)
        # Only a hit is pinned to its rank. The engine spreads the rest, also over ranks that kvindex lacks.
        if route and route.cached_tokens + route.claimed_tokens:
            rank = route.dp_rank - await self.first_rank(pod, route)
            headers.append((b"X-data-parallel-rank", b"%d" % rank))
        url = httpx.URL(urls[pod] + request.url.path, query=request.scope["query_string"] or None)
        return engines.build_request(request.method, url, content=self.content, headers=headers)

    async def first_rank(self, pod: str, route: Pick) -> int:
        """Events give a rank's number among all servers, but a server counts its own ranks from 0."""
        known = [row.dp_rank for row in route.pods if row.pod == pod]
        if min(known) and pod not in first_ranks:
            with suppress(ValueError, TypeError, httpx.HTTPError):
                url, key = f"{urls[pod]}/kv_event_sources", self.headers_like(("authorization",))
                reply = await engines.get(url, headers=key, timeout=options.timeout)
                first_ranks[pod] = min(map(int, reply.raise_for_status().json()))
        return min(first_ranks.get(pod, min(known) if len(known) > 1 else 0), *known)

    async def relay(self, answer: httpx.Response, pod: str, route: Pick | None, send: Send) -> None:
        """Pass the answer on as it comes, and perhaps report on it afterwards."""
        if route and not (random.random() < options.feedback and is_fair(self.api, self.fields, route)):
            route = None
        kept, seeks_id = bytearray(), self.api == "responses"
        headers = [pair for pair in answer.headers.raw if pair[0].lower() not in OWN_HEADERS]
        headers.append((b"x-routed-to", pod.encode()))
        try:
            async with aclosing(answer):
                await send({"type": "http.response.start", "status": answer.status_code, "headers": headers})
                async for chunk in answer.aiter_bytes():
                    if route or seeks_id:
                        kept += chunk
                    if seeks_id and (found := re.search(rb'"id":\s*"([^"]+)"', kept)):
                        homes[found[1].decode()], seeks_id = pod, False
                        if len(homes) > MAX_HOMES:
                            del homes[next(iter(homes))]
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            if route:  # A client may hang up as soon as it has the last event.
                in_background(report(self.api, route, bytes(kept)))


async def serve(request: Request) -> Response:
    return Forwarding(request, await request.body())


@contextmanager
def counted(pod: str) -> Iterator[None]:
    running[pod] += 1
    try:
        yield
    finally:
        running[pod] -= 1


def in_background(work: Coroutine[None, None, None]) -> None:
    background.add(task := asyncio.create_task(work))
    task.add_done_callback(background.discard)


async def end_claim(picking: "asyncio.Task[Pick | None]") -> None:
    """A shared store keeps a claim while a replica restarts, so an end that fails is sent again."""
    if route := await picking:
        for pause in (0, 0.25, 1, 4, 16):
            await asyncio.sleep(pause)
            try:
                return await kvindex.release(route.claim_id, timeout=10)
            except KvindexError as error:
                if isinstance(error, RefusedError) and error.status < 500:
                    break
    return None


def read_object(text: bytes) -> Json:
    """Empty if the text is no JSON object. What is wrong with a request is for the engine to say."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def is_fair(api: str | None, fields: Json, route: Pick) -> bool:
    """Whether the engine's usage will count just what kvindex has predicted."""
    prompt, tools = fields.get("input" if api == "embeddings" else "prompt"), fields.get("tools")
    # Of a batch, vLLM gives the cached tokens of only one prompt.
    if isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int):
        return False
    # Choices reuse each other's blocks, and an engine that runs a tool itself then runs a second prompt.
    if fields.get("n") not in (None, 1) or fields.get("use_beam_search"):
        return False
    if isinstance(tools, list) and any(
        isinstance(t, dict) and t.get("type") not in CLIENT_TOOLS for t in tools
    ):
        return False
    is_doubted = any(warning.code in REQUEST_WARNINGS for warning in route.warnings)
    rows = [row for row in route.pods if row.pod == route.pod]
    if route.cached_tokens + route.claimed_tokens:
        rows = [row for row in rows if row.dp_rank == route.dp_rank]
    return all(
        (row.cached_tokens, row.claimed_tokens) == (route.cached_tokens, route.claimed_tokens)
        and (row.exact or not (is_doubted or row.state == "unknown"))
        for row in rows
    )


def usage_in(answer: bytes) -> Json:
    """A stream may give its usage in several events, of which the later ones count."""
    events = [line[5:] for line in answer.splitlines() if line.startswith(b"data:") and b'"usage"' in line]
    usage: Json = {}
    for event in map(read_object, events or [answer]):
        given = (event.get("response") or event.get("message") or event).get("usage") or {}
        usage |= {name: value for name, value in given.items() if value is not None}
    return usage


def counts_in(api: str | None, usage: Json) -> tuple[int, int]:
    """The prompt's tokens and the cached ones. Raises LookupError if the engine does not tell."""
    if api == "messages":  # Its `input_tokens` are only those that were neither read nor cached now.
        cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + cached + usage.get("cache_creation_input_tokens", 0), cached
    if api == "responses":
        details = usage["input_tokens_details"]
        # SGLang also says 0 if it was not told to count. The list is vLLM's, which always counts.
        if not details["cached_tokens"] and "cached_tokens_per_turn" not in details:
            raise LookupError
        return usage["input_tokens"], details["cached_tokens"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


async def report(api: str | None, route: Pick, answer: bytes) -> None:
    with suppress(LookupError, TypeError, AttributeError, KvindexError):
        prompt_tokens, cached_tokens = counts_in(api, usage_in(answer))
        feedback = {
            "pod": route.pod,
            "predicted_prompt_tokens": route.prompt_tokens,
            "predicted_cached_tokens": route.cached_tokens,
            "predicted_claimed_tokens": route.claimed_tokens,
            "prompt_tokens": prompt_tokens,
            "cached_tokens": cached_tokens,
        }
        await kvindex.feedback(feedback)


for path in (*APIS, "/v1/messages/count_tokens"):
    app.post(path)(serve)
app.get("/v1/models")(serve)
uvicorn.run(app, host="127.0.0.1", port=options.port, access_log=False)
