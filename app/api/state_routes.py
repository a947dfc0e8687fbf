"""The routes that change or export state: following and forgetting engines, and the snapshot."""

from fastapi import Depends, Request, Response, params
from fastapi.responses import StreamingResponse
from pydantic import AliasChoices, BaseModel, Field

from kvindex.app.api.access import Access
from kvindex.app.api.reading import parse_model, read_body
from kvindex.app.api.route_group import RouteGroup
from kvindex.app.engines import Engines
from kvindex.app.monitoring.readiness import Readiness
from kvindex.app.settings import MEMORY, Settings
from kvindex.app.snapshots import Snapshots
from kvindex.errors import NotFoundError, QueryError, SettingError, WrongRoleError
from kvindex.indexer.ingest.sources import Connect

MAX_ENGINE_BODY_BYTES = 65_536
_BYTES = "application/octet-stream"


class EngineBody(BaseModel):
    """An engine to follow, as `--connect` gives it."""

    endpoint: str
    replay: str | None = None
    pod: str | None = None
    model: str | None = None
    rank: int = 0
    group: str | None = Field(None, validation_alias=AliasChoices("group", "routing_group"))


def privileged(access: Access) -> list[params.Depends]:
    """Return the dependencies of a route that changes or exports state."""

    async def check_privilege(request: Request) -> None:
        access.check_privilege(dict(request.headers.raw))

    return [Depends(check_privilege)]


def add_state_routes(
    group: RouteGroup,
    access: Access,
    engines: Engines,
    snapshots: Snapshots,
    readiness: Readiness,
    settings: Settings,
) -> None:
    checks = privileged(access)

    @group.route("POST", "/v1/pods", "Follow an engine", EngineBody, dependencies=checks)
    async def follow_pod(request: Request) -> EngineBody:
        body = await read_body(request, MAX_ENGINE_BODY_BYTES)
        if settings.role == "score":
            raise WrongRoleError("this replica has --role score; tell those with --role ingest")
        engine = parse_model(body, EngineBody)
        await engines.heed_deletions()
        try:
            engines.add_by_hand(Connect(**engine.model_dump()))
        except (SettingError, ValueError) as error:
            raise QueryError(f"body: {error}") from None
        return engine

    @group.route("DELETE", "/v1/pods/{pod:path}", "Forget a pod, with all its ranks", dependencies=checks)
    async def forget_pod(pod: str) -> dict[str, str]:
        if not await engines.delete(pod):
            raise NotFoundError(f"no pod is named {pod!r:.600}")
        return {"pod": pod}

    @group.route(
        "GET",
        "/v1/snapshot",
        "The memory index, for a new replica",
        dependencies=checks,
        response_class=Response,
        responses={200: {"content": {_BYTES: {"schema": {"type": "string", "format": "binary"}}}}},
    )
    async def snapshot() -> Response:
        if settings.store != MEMORY:
            raise NotFoundError("a shared store needs no snapshot: a new replica finds the index there")
        await readiness.check_index()
        return StreamingResponse(snapshots.chunks(), media_type=_BYTES)
