"""The routes, for a caller in this process."""

import asyncio
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from fastapi.routing import APIRoute

from kvindex.app.api.reading import body_too_large
from kvindex.app.api.replies import Reply, json_response
from kvindex.app.api.route_group import Headers, RouteGroup


class DirectRoutes:
    """Answers a group's hot routes and its GETs as HTTP would, but with no connection and no access check."""

    def __init__(self, group: RouteGroup) -> None:
        self._group = group
        routes = [route for route in group.router.routes if isinstance(route, APIRoute)]
        self._getters = {route.path: route.endpoint for route in routes if "GET" in (route.methods or ())}

    async def ask(
        self, method: str, path: str, query: Mapping[str, Any], headers: Headers, body: bytes
    ) -> Reply:
        """Answer a request for a route that exists. The query of a GET must have been checked."""
        try:
            if method == "GET":
                await asyncio.sleep(0)  # A caller that polls must not keep ingest from its turn.
                answer = await self._getters[path](**query)
                return Reply(
                    200, bytes((answer if isinstance(answer, Response) else json_response(answer)).body)
                )
            if method == "DELETE":
                name = path.rpartition("/")[2]
                path, body = path.removesuffix(name), name.encode()
            route, replies = self._group.hot_routes[path.encode()], list[Reply]()
            if len(body) > route.max_body_bytes:
                raise body_too_large(route.max_body_bytes, "--max-body-bytes")
            await route.for_api(query.get("api")).serve(body, headers, replies.append)
            return replies[0]
        except Exception as error:
            return self._group.refuse(error)
