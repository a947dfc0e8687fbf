"""The declaration of routes to FastAPI, together with what it needs to describe them."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from fastapi import APIRouter, Request, Response
from starlette.background import BackgroundTask

from kvindex.app.api.openapi import Schemas
from kvindex.app.api.reading import read_body
from kvindex.app.api.replies import Reply
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.app.monitoring.stages import Stages
from kvindex.errors import TooLargeError

Headers: TypeAlias = Mapping[bytes, bytes]
"""A request's headers, by lower-case name."""
Answer: TypeAlias = Callable[[bytes, Headers, Stages], Awaitable[Reply]]
"""Answers a request from its body. It may be started outside a task, as `kvindex.app.queries` describes."""
ErrorForm: TypeAlias = Callable[[Exception], Reply]
"""Answers an error in the way of one API."""


@dataclass(frozen=True, slots=True)
class HotRoute:
    """A POST route that callers ask for each of their own requests. It is timed, and parses its own body."""

    path: str
    answer: Answer
    refuse: ErrorForm
    max_body_bytes: int
    metrics: RequestMetrics

    async def reply_to(self, body: bytes, headers: Headers, stages: Stages) -> Reply:
        try:
            return await self.answer(body, headers, stages)
        except Exception as error:
            return self.refuse(error)

    async def endpoint(self, request: Request) -> Response:
        headers = dict(request.headers.raw)
        try:
            body = await read_body(request, self.max_body_bytes, "--max-body-bytes")
        except TooLargeError as error:
            stages, reply = Stages(), self.refuse(error)
        else:
            reply = await self.reply_to(body, headers, stages := Stages())

        async def count() -> None:
            self.metrics.count_request(self.path, reply.status, headers, stages)

        response = reply.as_response()
        response.background = BackgroundTask(count)
        return response


class RouteGroup:
    """The routes of one API, which share a form for their errors."""

    def __init__(
        self, refuse: ErrorForm, schemas: Schemas, metrics: RequestMetrics, max_body_bytes: int, **shared: Any
    ) -> None:
        """`shared` has the options of FastAPI's router, such as `tags` and the errors' `responses`."""
        self.refuse = refuse
        self.router = APIRouter(**shared)
        self.paths: set[str] = set()
        self.hot_routes: list[HotRoute] = []
        self._schemas = schemas
        self._metrics = metrics
        self._max_body_bytes = max_body_bytes

    def route(
        self, method: str, path: str, summary: str, body: Any = None, reply: Any = None, **options: Any
    ) -> Callable[[Callable[..., Awaitable[object]]], object]:
        """Return a decorator that declares a route. `body` and `reply` are types that FastAPI cannot see."""
        self.paths.add(path)
        extra = self._schemas.operation(body, reply)
        return self.router.api_route(path, methods=[method], summary=summary, openapi_extra=extra, **options)

    def hot_route(
        self, path: str, summary: str, body: Any, reply: Any, **options: Any
    ) -> Callable[[Answer], None]:
        """Return a decorator that declares a hot route."""

        def declare(answer: Answer) -> None:
            route = HotRoute(path, answer, self.refuse, self._max_body_bytes, self._metrics)
            self.hot_routes.append(route)
            self.route("POST", path, summary, body, reply, name=answer.__name__, **options)(route.endpoint)

        return declare
