"""The routes that report on the service: pods, models, probes, metrics and the dashboard."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from fastapi import Query, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from kvindex.app.api.access import PAGE_PATHS
from kvindex.app.api.dashboard.overview import Overview, Overviews
from kvindex.app.api.dashboard.page import page
from kvindex.app.api.replies import json_response
from kvindex.app.api.route_group import RouteGroup
from kvindex.app.monitoring.doctor.finding import DEFAULT_SINCE_SECONDS
from kvindex.app.monitoring.index_metrics import IndexMetrics
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.app.monitoring.readiness import Readiness
from kvindex.app.monitoring.stream_metrics import write_stream_metrics
from kvindex.app.queries import QueryService
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.index.status import PodStatus
from kvindex.tokenization.backend import ModelInfo


class PodsReply(msgspec.Struct, omit_defaults=True):
    """One row for each pod and data-parallel rank, and one for each store that a model's pods share."""

    pods: list[PodStatus]
    shared_tiers: list[PodStatus] = []


class _Collected(Collector):
    """Metrics read on the event loop, so that a thread can do the slower work of writing them out."""

    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def add_fleet_routes(group: RouteGroup, backend: IndexBackend, queries: QueryService) -> None:
    @group.route("GET", "/v1/pods", "Every stream's state and blocks", reply=PodsReply)
    async def list_pods() -> Response:
        reply = PodsReply([], [])
        for report in await backend.reports():
            (reply.shared_tiers if shared_tier_of(report.status.pod) else reply.pods).append(report.status)
        return json_response(reply)

    @group.route("GET", "/v1/models/{model:path}", "A model's special tokens and tokenizer", reply=ModelInfo)
    async def describe_model(model: str) -> Response:
        return json_response(await queries.describe(model))


def add_monitoring_routes(
    group: RouteGroup,
    readiness: Readiness,
    requests: RequestMetrics,
    index: IndexMetrics,
    overviews: Overviews,
) -> None:
    @group.route("GET", "/healthz", "The process answers")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @group.route("GET", "/readyz", "The store can answer, and the first catch-up is over")
    async def readyz() -> dict[str, str]:
        await readiness.check()
        return {"status": "ready"}

    @group.route("GET", "/metrics", "Prometheus metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        of_index, reports = await index.collect()
        first = await asyncio.to_thread(generate_latest, _Collected([*requests.collect(), *of_index]))

        async def pieces() -> AsyncIterator[bytes]:
            yield first
            for piece in write_stream_metrics(reports):
                yield piece
                await asyncio.sleep(0)

        return StreamingResponse(pieces(), media_type=CONTENT_TYPE_LATEST)

    @group.route("GET", "/v1/overview", "The doctor's findings, the pods and the totals", reply=Overview)
    async def overview(
        since: Annotated[float, Query(ge=0, allow_inf_nan=False)] = DEFAULT_SINCE_SECONDS,
    ) -> Response:
        return json_response(await overviews.take(since))

    async def show_page(request: Request) -> Response:
        return page(request.scope["path"]).as_response()

    for path in PAGE_PATHS:
        group.route("GET", path, "A page", include_in_schema=False)(show_page)
