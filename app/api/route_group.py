"""The declaration of routes to FastAPI, together with what it needs to describe them."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

from fastapi import APIRouter, Request, Response

from kvindex.app.api.openapi import Schemas
from kvindex.app.api.reading import LONG_BODY_BYTES, read_body
from kvindex.app.api.replies import ABANDONED, Failure, Reply
from kvindex.app.loop_share import LoopShare, enter_task
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.app.monitoring.stages import Stages
from kvindex.errors import FieldError, OverloadedError, TooLargeError
from kvindex.tokenization.backend import Api

_Parsed = TypeVar("_Parsed")

Headers: TypeAlias = Mapping[bytes, bytes]
"""A request's headers, by lower-case name."""
Parser: TypeAlias = Callable[[bytes, Headers], _Parsed]
Answer: TypeAlias = Callable[[_Parsed, Stages], Awaitable[Reply]]
"""Answers a parsed request. It may be started outside a task, as `kvindex.app.queries` describes."""
ErrorForm: TypeAlias = Callable[[Exception], Reply]
"""Answers an error in the way of one API."""

_API_PARAMETER = {
    "name": "api",
    "in": "query",
    "description": "The engine's route that the body is meant for. Without it, the fields tell.",
    "schema": {"type": "string", "enum": list(map(str, Api))},
}


@dataclass(frozen=True, slots=True)
class HotRoute:
    """A route that callers ask for each of their own requests. It is timed, and has its own parser.

    A DELETE has the last part of its path for a body. It ends some load, so it is never refused for load.
    """

    path: str
    parse: Parser[Any]
    answer: Answer[Any]
    refuse: ErrorForm
    max_body_bytes: int
    metrics: RequestMetrics
    share: LoopShare
    by_api: Mapping[str, "HotRoute"] = field(default_factory=dict)
    """The same route for each value of `?api=`, if it takes that."""
    method: str = "POST"

    async def serve(self, body: bytes, headers: Headers, send: Callable[[Reply], None]) -> None:
        """Parse a request, answer it, send the reply and count it. Both lanes come here."""
        stages = Stages()
        try:
            if not self.share.has_turn() and self.method == "POST":
                await self.share.wait()
            if len(body) < LONG_BODY_BYTES:
                parsed = self.parse(body, headers)
            else:
                await enter_task()
                parsed = await asyncio.to_thread(self.parse, body, headers)
                await self.share.resume()
            stages.end("parse")
            reply = await self.share.metered(self.answer(parsed, stages))
        except Exception as error:
            reply = self.refuse(error)
        except asyncio.CancelledError:
            self.metrics.count_request(self.method, self.path, ABANDONED, headers, stages)
            raise
        send(reply)
        self.metrics.count_request(self.method, self.path, reply.status, headers, stages)

    def count_refusal(self, status: int, headers: Headers) -> None:
        """Count a request that was refused before it could be served."""
        self.metrics.count_request(self.method, self.path, status, headers, Stages())

    def for_api(self, api: str | None) -> "HotRoute":
        """Return the route for a value of `?api=`. Raises FieldError."""
        if api is None or not self.by_api:
            return self
        if api not in self.by_api:
            raise FieldError(f"api: {api!r:.40} is not one of {', '.join(self.by_api)}")
        return self.by_api[api]

    async def endpoint(self, request: Request) -> Response:
        headers, replies = dict(request.headers.raw), list[Reply]()
        try:
            body = await read_body(request, self.max_body_bytes, "--max-body-bytes")
            for last_part in request.path_params.values():
                body = last_part.encode()
            route = self.for_api(request.query_params.get("api"))
        except (TooLargeError, OverloadedError, FieldError) as error:
            self.count_refusal(Failure.of(error).status, headers)
            raise
        await route.serve(body, headers, replies.append)
        return replies[0].as_response()


class RouteGroup:
    """The routes of one API, which share a form for their errors."""

    def __init__(
        self,
        refuse: ErrorForm,
        schemas: Schemas,
        metrics: RequestMetrics,
        share: LoopShare,
        max_body_bytes: int,
        **shared: Any,
    ) -> None:
        """`shared` has the options of FastAPI's router, such as `tags` and the errors' `responses`."""
        self.refuse = refuse
        self.router = APIRouter(**shared)
        self.paths: set[str] = set()
        self.hot_routes: dict[bytes, HotRoute] = {}
        """By the URLs that callers usually give."""
        self._schemas = schemas
        self._metrics = metrics
        self._share = share
        self._max_body_bytes = max_body_bytes

    def route(
        self, method: str, path: str, summary: str, body: Any = None, reply: Any = None, **options: Any
    ) -> Callable[[Callable[..., Awaitable[object]]], object]:
        """Return a decorator that declares a route. `body` and `reply` are types that FastAPI cannot see."""
        self.paths.add(path)
        extra = self._schemas.operation(body, reply) | options.pop("openapi_extra", {})
        return self.router.api_route(path, methods=[method], summary=summary, openapi_extra=extra, **options)

    def hot_route(
        self,
        path: str,
        summary: str,
        parse: Parser[_Parsed],
        body: Any,
        reply: Any,
        parse_as: Callable[[Api], Parser[_Parsed]] | None = None,
        **options: Any,
    ) -> Callable[[Answer[_Parsed]], None]:
        """Return a decorator that declares a hot route. With `parse_as` it takes `?api=`."""

        def declare(answer: Answer[_Parsed]) -> None:
            route = HotRoute(
                path, parse, answer, self.refuse, self._max_body_bytes, self._metrics, self._share
            )
            if parse_as:
                route = replace(route, by_api={api: replace(route, parse=parse_as(api)) for api in Api})
                options["openapi_extra"] = {"parameters": [_API_PARAMETER]}
            self.hot_routes[path.encode()] = route
            self.hot_routes |= {f"{path}?api={api}".encode(): each for api, each in route.by_api.items()}
            self.route("POST", path, summary, body, reply, name=answer.__name__, **options)(route.endpoint)

        return declare

    def hot_deletion(self, folder: str, name: str, summary: str, reply: Any) -> Callable[[Answer[str]], None]:
        """Return a decorator that declares a hot DELETE of the things in a folder, which go by `name`."""

        def declare(answer: Answer[str]) -> None:
            path, limits = f"{folder}{{{name}}}", (self._max_body_bytes, self._metrics, self._share)
            route = HotRoute(
                path, lambda part, _: part.decode(), answer, self.refuse, *limits, method="DELETE"
            )
            self.hot_routes[folder.encode()] = route
            extra = {
                "parameters": [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}}]
            }
            self.route("DELETE", path, summary, None, reply, name=answer.__name__, openapi_extra=extra)(
                route.endpoint
            )

        return declare
