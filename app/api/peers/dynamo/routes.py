"""Dynamo's routes, its two forms of error, and what to use in place of the routes that kvindex lacks."""

from functools import partial

import msgspec
from fastapi import Request, Response

from kvindex import errors
from kvindex.app.api.access import Access
from kvindex.app.api.app import HttpApi
from kvindex.app.api.openapi import describe_errors, named_by_path
from kvindex.app.api.peers.dynamo.bodies import (
    QueryBody,
    RegisterBody,
    UnregisterBody,
    parse_query,
    read_model,
)
from kvindex.app.api.peers.dynamo.overlap import Overlaps, QueryReply, query_reply
from kvindex.app.api.peers.dynamo.registry import Registry, WorkerInfo
from kvindex.app.api.peers.replies import WARNED, warned_reply
from kvindex.app.api.replies import TEXT, Failure, Reply, json_response
from kvindex.app.api.route_group import RouteGroup
from kvindex.app.api.state_routes import privileged
from kvindex.app.monitoring.stages import Stages
from kvindex.app.settings import Settings
from kvindex.indexer.buffers import Tokens

_FOR_PEERS = "start a replica with --snapshot-peer, or share one --store"
_UNSUPPORTED = (
    ("POST", "/query_by_hash", "send token_ids to /query, since block keys cannot be made from those hashes"),
    ("GET", "/dump", "GET /v1/snapshot exports the index, and GET /v1/pods counts its blocks"),
    ("GET", "/peers", _FOR_PEERS),
    ("POST", "/register_peer", _FOR_PEERS),
    ("POST", "/deregister_peer", _FOR_PEERS),
    ("POST", "/reopen_logs", "logs go to standard error, so there is no file to reopen"),
)
_UNREADABLE: dict[type[Exception], int] = {
    errors.NotJsonError: 400,
    errors.TooLargeError: 413,
    errors.MediaTypeError: 415,
    errors.FieldError: 422,
}
"""The statuses of a body that cannot be read, which Dynamo refuses in plain text."""
_BODY_ERRORS: dict[int | str, str] = {
    400: "Plain text: not JSON",
    413: "Plain text: too large",
    415: "Plain text: Content-Type is not application/json",
    422: "Plain text: a field is missing or of the wrong type",
}


def add_dynamo_routes(
    api: HttpApi, access: Access, registry: Registry, overlaps: Overlaps, settings: Settings
) -> None:
    group = api.add_group(
        _refuse,
        tags=["Dynamo"],
        generate_unique_id_function=named_by_path("dynamo"),
        responses=describe_errors({"default": "An error"}),
    )
    missing = describe_errors(_BODY_ERRORS | {404: "No such workers"})
    conflicting = describe_errors(_BODY_ERRORS | {409: "It contradicts an earlier registration"})
    checks = privileged(access)
    parse = partial(parse_query, settings)

    @group.hot_route(
        "/query",
        "The tokens that each worker holds",
        parse,
        QueryBody,
        QueryReply,
        responses=WARNED | missing,
    )
    async def query(body: tuple[QueryBody, Tokens], stages: Stages) -> Reply:
        ranking = await overlaps.rank(*body, stages)
        return warned_reply(query_reply(ranking.pods), ranking.warnings)

    @group.route(
        "POST",
        "/register",
        "Follow a worker's rank",
        RegisterBody,
        dependencies=checks,
        status_code=201,
        responses=conflicting,
    )
    async def register(request: Request) -> dict[str, str]:
        await registry.register(await read_model(request, RegisterBody, settings))
        return {"status": "ok"}

    @group.route(
        "POST",
        "/unregister",
        "Forget a worker, or one rank",
        UnregisterBody,
        dependencies=checks,
        responses=missing,
    )
    async def unregister(request: Request) -> dict[str, str]:
        await registry.unregister(await read_model(request, UnregisterBody, settings))
        return {"status": "ok"}

    @group.route("GET", "/workers", "The registered workers", reply=list[WorkerInfo])
    async def workers(model_name: str | None = None, routing_group: str | None = None) -> Response:
        return json_response(await registry.list_workers(model_name, routing_group))

    @group.route("GET", "/health", "The process answers", response_class=Response)
    async def health() -> Response:
        return Response()

    for method, path, advice in _UNSUPPORTED:
        _add_unsupported(group, method, path, advice)


def _add_unsupported(group: RouteGroup, method: str, path: str, advice: str) -> None:
    @group.route(method, path, "Not supported", status_code=501, response_description=advice)
    async def unsupported() -> None:
        raise errors.UnsupportedError(f"{path} is not supported by kvindex: {advice}")


def _refuse(error: Exception) -> Reply:
    """Answer an error in plain text if the body cannot be read, and otherwise as `{"error": "…"}`."""
    if isinstance(error, errors.WrongMethodError):
        return Reply(405, b"", None)
    status, _, message = failure = Failure.of(error)
    if type(error) in _UNREADABLE:
        return Reply(_UNREADABLE[type(error)], message.encode(), TEXT)
    # To Dynamo's clients, a 404 means that there are no workers. So the wrong role must not give one.
    status = 421 if isinstance(error, errors.WrongRoleError) else status
    return Reply(status, msgspec.json.encode({"error": message}), headers=failure.headers)
