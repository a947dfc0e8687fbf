"""The ASGI application. It answers the routes on a request's path itself, since FastAPI costs too much."""

from starlette.types import Receive, Scope, Send

from app.access import OPEN_PATHS, Access, UnauthorizedError
from app.http.errors import TooLargeError
from app.http.exchange import BOM, Reply, Request, WrongMethodError, refuse_as_kvindex
from app.http.posts import post_routes
from app.http.routes import build_routes
from app.peers.routes import peer_routes
from app.service import Service
from app.stages import Stages


class _ClientLeftError(Exception):
    pass


class Application:
    def __init__(self, service: Service, access: Access) -> None:
        self._routes = post_routes(service) | peer_routes(service, access)
        self._others = build_routes(service, access)
        self._service = service
        self._access = access
        self._max_body_bytes = service.settings.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        route = self._routes.get(path)
        if self._access.has_key and path not in OPEN_PATHS:
            try:
                self._access.check_key(scope["headers"])
            except UnauthorizedError as error:
                self._service.metrics.unauthorized.inc()
                refuse = route.refuse if route else refuse_as_kvindex
                await _send(send, refuse(error), (b"www-authenticate", b"Bearer"))
                return
        if route is None:
            await self._others(scope, receive, send)
            return
        if scope["method"] not in route.methods:
            refusal = route.refuse(WrongMethodError(f"{path} takes {route.methods[0]}"))
            await _send(send, refusal, (b"allow", ",".join(route.methods).encode()))
            return
        stages = Stages()
        try:
            answer = await route.answer(await self._read(scope, receive), stages)
            reply = Reply(200, answer) if isinstance(answer, bytes) else answer
        except _ClientLeftError:
            return
        except Exception as error:
            reply = route.refuse(error)
        await _send(send, reply)
        stages.end("reply")
        if route.is_timed:
            self._service.note_request(path, reply.status, scope["headers"], stages)

    async def _read(self, scope: Scope, receive: Receive) -> Request:
        content_type, origin = b"", None
        for name, value in scope["headers"]:
            if name == b"content-length":
                self._check_size(int(value))
            elif name == b"content-type":
                content_type = value
            elif name == b"origin":
                origin = value.decode("latin-1")
        pieces, size = [], 0
        while True:
            message = await receive()
            if message["type"] != "http.request":
                raise _ClientLeftError
            pieces.append(message["body"])
            size += len(pieces[-1])
            self._check_size(size)
            if not message["more_body"]:
                body = b"".join(pieces).removeprefix(BOM)
                return Request(body, content_type, origin, scope["query_string"])

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise TooLargeError(f"body: more than {self._max_body_bytes} bytes (--max-body-bytes)")


async def _send(send: Send, reply: Reply, *more_headers: tuple[bytes, bytes]) -> None:
    headers = [(b"content-length", b"%d" % len(reply.body)), *reply.headers, *more_headers]
    if reply.body:
        headers.append((b"content-type", reply.content_type))
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    await send({"type": "http.response.body", "body": reply.body})
