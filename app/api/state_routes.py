"""The routes that change or export state: following and forgetting engines, and the snapshot."""

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from kvindex.app.api.access import Access
from kvindex.app.api.errors import NotFoundError, WrongRoleError
from kvindex.app.runtime import Runtime
from kvindex.app.settings import MEMORY
from kvindex.errors import QueryError, SettingError
from kvindex.indexer.ingest.sources import Connect


class EngineBody(msgspec.Struct):
    """As `--connect` gives it."""

    endpoint: str
    replay: str | None = None
    pod: str | None = None
    model: str | None = None


def add_state_routes(api: FastAPI, service: Runtime, access: Access) -> None:
    async def check_privilege(request: Request) -> None:
        access.check_privilege(dict(request.headers.raw))

    privileged = [Depends(check_privilege)]

    @api.post("/v1/pods", summary="Follow an engine", dependencies=privileged)
    async def follow(request: Request) -> Response:
        if service.settings.role == "score":
            raise WrongRoleError("this replica has --role score; tell those with --role ingest")
        try:
            engine = msgspec.json.decode(await request.body(), type=EngineBody)
            service.engines.add_by_hand(Connect(engine.endpoint, engine.replay, engine.pod, engine.model))
        except (msgspec.DecodeError, ValueError, RecursionError, SettingError) as error:
            raise QueryError(f"body: {error}") from None
        return Response(msgspec.json.encode(engine), media_type="application/json")

    @api.delete("/v1/pods/{pod:path}", summary="Forget a pod, with all its ranks", dependencies=privileged)
    async def forget(pod: str) -> dict[str, str]:
        if not await service.engines.forget(pod, everywhere=True):
            raise NotFoundError(f"no pod is named {pod!r:.600}")
        return {"pod": pod}

    @api.get(
        "/v1/snapshot",
        summary="The memory index, for a new replica",
        dependencies=privileged,
        response_class=Response,
    )
    async def snapshot() -> Response:
        if service.settings.store != MEMORY:
            raise NotFoundError("a shared store needs no snapshot: a new replica finds the index there")
        await service.check_ready()
        return StreamingResponse(service.snapshots.chunks(), media_type="application/octet-stream")
