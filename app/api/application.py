"""Which route answers a request, and whether it may. Those off a request's path are FastAPI's."""

from collections.abc import Awaitable

from msgspec.structs import replace

from kvindex.app.api.access import OPEN_PATHS, Access, UnauthorizedError
from kvindex.app.api.asgi import answer_by_asgi
from kvindex.app.api.connection import Connection
from kvindex.app.api.dashboard.page import PAGE_PATH, page
from kvindex.app.api.errors import TooLargeError
from kvindex.app.api.exchange import BOM, Reply, Request, Route, WrongMethodError, refuse_as_kvindex
from kvindex.app.api.peers.routes import peer_routes
from kvindex.app.api.posts import post_routes
from kvindex.app.api.routes import build_routes
from kvindex.app.monitoring.stages import Stages
from kvindex.app.runtime import Runtime

MAX_OTHER_BODY_BYTES = 65_536


def _wants_page(request: Request) -> bool:
    """A browser cannot send the key until the dashboard has asked for it."""
    is_browser = b"text/html" in request.headers.get(b"accept", b"")
    return is_browser and request.method == "GET" and request.path == PAGE_PATH


class Application:
    def __init__(self, service: Runtime, access: Access) -> None:
        self._routes = post_routes(service) | peer_routes(service, access)
        self._others = build_routes(service, access)
        self._service = service
        self._access = access
        self._max_body_bytes = service.settings.max_body_bytes

    def refusal(self, request: Request, size: int) -> Reply | None:
        route = self._routes.get(request.path)
        refuse = route.refuse if route else refuse_as_kvindex
        if request.path not in OPEN_PATHS:
            has_key = self._access.has_key
            try:
                if has_key:
                    self._access.check_key(request.headers.items())
                else:
                    self._access.check_not_a_foreign_page(request.method, request.path, request.headers)
            except UnauthorizedError as error:
                self._service.metrics.unauthorized += 1
                reply = replace(page(), status=401) if has_key and _wants_page(request) else refuse(error)
                return replace(reply, headers=(*reply.headers, (b"www-authenticate", b"Bearer")))
        if route is None:
            is_small = size <= MAX_OTHER_BODY_BYTES
            return (
                None if is_small else refuse(TooLargeError(f"body: more than {MAX_OTHER_BODY_BYTES} bytes"))
            )
        if request.method not in route.methods:
            reply = refuse(WrongMethodError(f"{request.path} takes {route.methods[0]}"))
            return replace(reply, headers=((b"allow", ",".join(route.methods).encode()),))
        if size > self._max_body_bytes:
            reply = refuse(TooLargeError(f"body: more than {self._max_body_bytes} bytes (--max-body-bytes)"))
            stages = Stages()
            stages.end("reply")
            self._service.note_request(request.path, reply.status, request.headers.items(), stages)
            return reply
        return None

    def answer(self, request: Request, connection: Connection) -> Awaitable[None] | None:
        request.body = request.body.removeprefix(BOM)
        route = self._routes.get(request.path)
        if route is None:
            return answer_by_asgi(self._others, request, connection)
        stages = Stages()
        try:
            answer = route.answer(request, stages)
        except Exception as error:
            answer = route.refuse(error)
        if not isinstance(answer, (bytes, Reply)):
            return self._send_later(route, request, answer, stages, connection)
        self._send(route, request, answer, stages, connection)
        return None

    async def _send_later(
        self,
        route: Route,
        request: Request,
        work: Awaitable[bytes | Reply],
        stages: Stages,
        connection: Connection,
    ) -> None:
        try:
            answer = await work
        except Exception as error:
            answer = route.refuse(error)
        self._send(route, request, answer, stages, connection)

    def _send(
        self, route: Route, request: Request, answer: bytes | Reply, stages: Stages, connection: Connection
    ) -> None:
        reply = Reply(200, answer) if isinstance(answer, bytes) else answer
        connection.send(request, reply)
        stages.end("reply")
        if route.is_timed:
            self._service.note_request(request.path, reply.status, request.headers.items(), stages)
