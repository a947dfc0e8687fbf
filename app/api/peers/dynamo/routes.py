"""Dynamo's routes, and what to use in place of those that kvindex does not have."""

import asyncio
from functools import partial

import msgspec

from kvindex.app.api.access import Access
from kvindex.app.api.body import LONG_BODY_BYTES
from kvindex.app.api.exchange import Reply, Request, Route
from kvindex.app.api.peers.dynamo.bodies import RegisterBody, UnregisterBody, read_body, read_query
from kvindex.app.api.peers.dynamo.errors import UnsupportedError, refuse
from kvindex.app.api.peers.dynamo.overlap import Overlaps, query_reply
from kvindex.app.api.peers.dynamo.registry import Registry
from kvindex.app.api.peers.dynamo.workers import list_workers
from kvindex.app.api.peers.replies import warned_reply
from kvindex.app.monitoring.stages import Stages
from kvindex.app.runtime import Runtime

_GET, _POST = ("GET", "HEAD"), ("POST",)
_OK = b'{"status":"ok"}'
_FOR_PEERS = "start a replica with --snapshot-peer, or share one --store"

UNSUPPORTED = {
    "/query_by_hash": (_POST, "send token_ids to /query, since block keys cannot be made from those hashes"),
    "/dump": (_GET, "GET /v1/snapshot exports the index, and GET /v1/pods counts its blocks"),
    "/peers": (_GET, _FOR_PEERS),
    "/register_peer": (_POST, _FOR_PEERS),
    "/deregister_peer": (_POST, _FOR_PEERS),
    "/reopen_logs": (_POST, "logs go to standard error, so there is no file to reopen"),
}


class _Answers:
    def __init__(self, service: Runtime, access: Access) -> None:
        self._settings = service.settings
        self._access = access
        self._registry = Registry(service)
        self._overlaps = Overlaps(service, self._registry)

    async def query(self, request: Request, stages: Stages) -> Reply:
        if len(request.body) < LONG_BODY_BYTES:
            body, tokens = read_query(request, self._settings)
        else:
            body, tokens = await asyncio.to_thread(read_query, request, self._settings)
        stages.end("parse")
        ranking = await self._overlaps.rank(body, tokens)
        stages.end("lookup")
        return warned_reply(query_reply(ranking.pods), ranking.warnings)

    async def register(self, request: Request, stages: Stages) -> Reply:
        self._access.check_privilege(request.headers)
        self._registry.register(read_body(request, RegisterBody))
        return Reply(201, _OK)

    async def unregister(self, request: Request, stages: Stages) -> bytes:
        self._access.check_privilege(request.headers)
        await self._registry.unregister(read_body(request, UnregisterBody))
        return _OK

    async def workers(self, request: Request, stages: Stages) -> bytes:
        return msgspec.json.encode(list_workers(await self._registry.everyones(), request.query_string))


async def _health(request: Request, stages: Stages) -> bytes:
    return b""


async def _unsupported(path: str, advice: str, request: Request, stages: Stages) -> bytes:
    raise UnsupportedError(f"{path} is not supported by kvindex: {advice}")


def dynamo_routes(service: Runtime, access: Access) -> dict[str, Route]:
    answers, aside = _Answers(service, access), partial(Route, refuse=refuse, is_timed=False)
    return {
        "/query": Route(answers.query, refuse),
        "/register": aside(answers.register),
        "/unregister": aside(answers.unregister),
        "/workers": aside(answers.workers, methods=_GET),
        "/health": aside(_health, methods=_GET),
        **{
            path: aside(partial(_unsupported, path, advice), methods=methods)
            for path, (methods, advice) in UNSUPPORTED.items()
        },
    }
