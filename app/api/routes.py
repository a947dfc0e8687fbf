"""The routes that are not on a request's path: pods, models, health, metrics, the dashboard and /docs."""

import asyncio
import math
from contextlib import suppress
from http import HTTPStatus
from importlib.metadata import version

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from starlette.exceptions import HTTPException

from kvindex.app.api.access import Access
from kvindex.app.api.dashboard.overview import Overviews
from kvindex.app.api.dashboard.page import PAGE_PATH, page
from kvindex.app.api.errors import KINDS, error_body, reply_for
from kvindex.app.api.openapi import PodsReply, describe_api
from kvindex.app.api.state_routes import add_state_routes
from kvindex.app.monitoring.doctor.finding import DEFAULT_SINCE_SECONDS
from kvindex.app.monitoring.index_metrics import index_metrics
from kvindex.app.runtime import Runtime
from kvindex.errors import QueryError


class _Collected(Collector):
    """Metrics read on the event loop, so that a thread can do the slower work of writing them out."""

    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def _json(body: bytes, status: int = 200) -> Response:
    return Response(body, status, media_type="application/json")


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise QueryError("since: expected a number of seconds, 0 or more")


def _add_dashboard(api: FastAPI, service: Runtime) -> None:
    overviews = Overviews(service)

    @api.api_route(PAGE_PATH, methods=["GET", "HEAD"], include_in_schema=False)
    async def dashboard() -> Response:
        reply = page()
        headers = {name.decode(): value.decode() for name, value in reply.headers}
        return Response(reply.body, headers=headers, media_type=reply.content_type.decode())

    @api.get("/v1/overview", summary="The doctor's findings, the pods, and totals for the dashboard")
    async def overview(since: str = f"{DEFAULT_SINCE_SECONDS:g}") -> Response:
        return _json(msgspec.json.encode(await overviews.take(_seconds(since))))


def build_routes(service: Runtime, access: Access) -> FastAPI:
    api = FastAPIOffline(title="kvindex", version=version("kvindex"), redoc_url=None)

    @api.get("/v1/pods", summary="Every stream's state and blocks")
    async def pods() -> Response:
        return _json(
            msgspec.json.encode(PodsReply([report.status for report in await service.backend.reports()]))
        )

    @api.get("/v1/models/{model:path}", summary="A model's special tokens, and where it is tokenized")
    async def describe(model: str) -> Response:
        info = await service.tokenizers.describe(service.vetted(service.target(model)))
        return _json(msgspec.json.encode(info))

    @api.get("/healthz", summary="The process answers")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @api.get("/readyz", summary="The store can answer, and the first catch-up is over")
    async def readyz() -> dict[str, str]:
        await service.check_ready()
        return {"status": "ready"}

    @api.get("/metrics", summary="Prometheus metrics", response_class=Response)
    async def metrics() -> Response:
        collected = _Collected([*service.metrics.collect(), *await index_metrics(service)])
        text = await asyncio.to_thread(generate_latest, collected)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @api.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {request.method} {request.url.path:.200}. The routes are listed at /docs"
        response = _json(error_body(HTTPStatus(error.status_code).name.lower(), message), error.status_code)
        response.headers.update(error.headers or {})
        return response

    async def failed(request: Request, error: Exception) -> Response:
        status, body = reply_for(error)
        return _json(body, status)

    # Starlette raises an error again after the catch-all, so the expected kinds are named too.
    for kind in (*KINDS, Exception):
        api.add_exception_handler(kind, failed)
    _add_dashboard(api, service)
    add_state_routes(api, service, access)
    describe_api(api)
    return api
