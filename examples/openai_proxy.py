"""A streaming OpenAI proxy that sends each request where `/v1/route` says.

Usage: python openai_proxy.py [--kvindex URL] [--port N] [--feedback SHARE] POD...
Each POD is an engine's HOST:PORT, spelt as in its event topic. Any key of kvindex's is in KVINDEX_API_KEY.
"""

import argparse
import json
import logging
import os
import random
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any

import httpx
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

parser = argparse.ArgumentParser(description="A streaming OpenAI proxy that routes by kvindex")
parser.add_argument("pods", nargs="+", metavar="POD")
parser.add_argument("--kvindex", default="http://127.0.0.1:8080", metavar="URL")
parser.add_argument("--port", type=int, default=9000)
parser.add_argument("--feedback", type=float, default=0.1, metavar="SHARE", help="of requests to report on")
options = parser.parse_args()

TAIL_BYTES = 16_384
"""An answer's usage comes at its end."""

key = os.environ.get("KVINDEX_API_KEY")
if key is not None and not (key := key.strip()):
    parser.error("KVINDEX_API_KEY is empty")

kvindex = httpx.AsyncClient(
    base_url=options.kvindex,
    headers={"Authorization": f"Bearer {key}"} if key else {},
    timeout=1,
    trust_env=False,
)
engines = httpx.AsyncClient(
    timeout=httpx.Timeout(None, connect=5), limits=httpx.Limits(max_connections=None), trust_env=False
)
running = dict.fromkeys(options.pods, 0)
logger = logging.getLogger("uvicorn.error")
api = FastAPI(openapi_url=None)


@api.post("/v1/completions")
@api.post("/v1/chat/completions")
async def complete(request: Request) -> Response:
    body = await request.body()
    pods = list(options.pods)
    while pods:
        route = await pick(body, pods)
        pod = route["pod"] if route else min(pods, key=running.__getitem__)
        running[pod] += 1
        try:
            answer = await engines.send(forwarded(request, body, pod, route), stream=True)
        except httpx.HTTPError as error:
            running[pod] -= 1
            if not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                return JSONResponse({"error": {"message": f"{pod} did not answer: {error!r}"}}, 502)
            pods.remove(pod)  # It never got the request, so another may.
        else:
            kind = answer.headers.get("content-type")
            return StreamingResponse(
                relay(answer, pod, route), answer.status_code, {"X-Routed-To": pod}, kind
            )
    return JSONResponse({"error": {"message": "no engine can be reached"}}, 502)


def forwarded(request: Request, body: bytes, pod: str, route: dict[str, Any] | None) -> httpx.Request:
    headers = {
        name: request.headers[name] for name in ("authorization", "content-type") if name in request.headers
    }
    # Only a hit is pinned to its rank. The engine spreads the rest, also over ranks that kvindex has not met.
    if route and route["cached_tokens"] + route["claimed_tokens"]:
        headers["X-data-parallel-rank"] = str(route["dp_rank"])
    return engines.build_request("POST", f"http://{pod}{request.url.path}", content=body, headers=headers)


async def pick(body: bytes, pods: list[str]) -> dict[str, Any] | None:
    """None if kvindex cannot say. That never fails a request: the least busy pod gets it."""
    try:
        question = json.loads(body) | {"pods": pods, "loads": {pod: running[pod] for pod in pods}, "limit": 0}
        reply = await kvindex.post("/v1/route", content=json.dumps(question))
        route: dict[str, Any] = reply.raise_for_status().json()
    except (ValueError, TypeError, RecursionError, httpx.HTTPError) as error:
        # Not the error's text, which quotes the URL and so any password in it.
        cause = (
            error.response.status_code if isinstance(error, httpx.HTTPStatusError) else type(error).__name__
        )
        logger.warning("routing by load alone: %s", cause)
        return None
    return route


async def relay(answer: httpx.Response, pod: str, route: dict[str, Any] | None) -> AsyncIterator[bytes]:
    tail = b""
    try:
        async with aclosing(answer):
            async for chunk in answer.aiter_bytes():
                tail = (tail + chunk)[-TAIL_BYTES:]
                yield chunk
    finally:
        running[pod] -= 1
    if route and random.random() < options.feedback:
        await report(route, tail.decode(errors="replace"))


async def report(route: dict[str, Any], tail: str) -> None:
    """Only if the engine gave its `cached_tokens`, which a stream does with `include_usage`."""
    with suppress(ValueError, LookupError, TypeError, httpx.HTTPError):
        usage, _ = json.JSONDecoder().raw_decode(tail.rpartition('"usage":')[2].lstrip())
        feedback = {
            f"predicted_{name}": route[name] for name in ("prompt_tokens", "cached_tokens", "claimed_tokens")
        }
        feedback["prompt_tokens"] = usage["prompt_tokens"]
        feedback["cached_tokens"] = usage["prompt_tokens_details"]["cached_tokens"]
        await kvindex.post("/v1/feedback", json={"pod": route["pod"], **feedback})


uvicorn.run(api, host="127.0.0.1", port=options.port, access_log=False)
