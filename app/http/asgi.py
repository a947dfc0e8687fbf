"""The ASGI application. It answers the POST routes itself, since FastAPI costs more than a score."""

from collections.abc import Awaitable, Callable

from starlette.types import Receive, Scope, Send

from app.access import OPEN_PATHS, Access, UnauthorizedError
from app.http.errors import TooLargeError, error_body, reply_for
from app.http.handlers import Handlers
from app.http.routes import build_routes
from app.service import Service
from app.stages import Stages

_JSON = (b"content-type", b"application/json")
_BOM = b"\xef\xbb\xbf"


class _ClientLeftError(Exception):
    pass


class Application:
    def __init__(self, service: Service, access: Access) -> None:
        handlers = Handlers(service)
        self._posts: dict[str, Callable[[bytes, Stages], Awaitable[bytes]]] = {
            "/v1/score": handlers.score,
            "/v1/tokenize": handlers.tokenize,
            "/v1/detokenize": handlers.detokenize,
        }
        self._others = build_routes(service, access)
        self._service = service
        self._access = access
        self._max_body_bytes = service.settings.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if self._access.has_key and path not in OPEN_PATHS:
            try:
                self._access.check_key(scope["headers"])
            except UnauthorizedError as error:
                self._service.metrics.unauthorized.inc()
                await _reply(send, *reply_for(error), (b"www-authenticate", b"Bearer"))
                return
        handler = self._posts.get(path)
        if handler is None:
            await self._others(scope, receive, send)
            return
        if scope["method"] != "POST":
            await _reply(
                send, 405, error_body("method_not_allowed", f"{path} takes POST"), (b"allow", b"POST")
            )
            return
        stages = Stages()
        try:
            status, reply = 200, await handler(await self._read_body(scope, receive), stages)
        except _ClientLeftError:
            return
        except Exception as error:
            status, reply = reply_for(error)
        await _reply(send, status, reply)
        stages.end("reply")
        self._service.note_request(path, status, scope["headers"], stages)

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        for name, value in scope["headers"]:
            if name == b"content-length":
                self._check_size(int(value))
        pieces, size = [], 0
        while True:
            message = await receive()
            if message["type"] != "http.request":
                raise _ClientLeftError
            pieces.append(message["body"])
            size += len(pieces[-1])
            self._check_size(size)
            if not message["more_body"]:
                return b"".join(pieces).removeprefix(_BOM)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise TooLargeError(f"body: more than {self._max_body_bytes} bytes (--max-body-bytes)")


async def _reply(send: Send, status: int, body: bytes, *more_headers: tuple[bytes, bytes]) -> None:
    headers = [_JSON, (b"content-length", b"%d" % len(body)), *more_headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
