"""The ASGI application. It answers the POST routes itself, since FastAPI costs more than a score."""

import time
from collections.abc import Awaitable, Callable

from starlette.types import Receive, Scope, Send

from app.http.errors import TooLargeError, error_body, reply_for
from app.http.handlers import Handlers
from app.http.routes import build_routes
from app.service import Service

_JSON = (b"content-type", b"application/json")
_BOM = b"\xef\xbb\xbf"


class _ClientLeftError(Exception):
    pass


class Application:
    def __init__(self, service: Service) -> None:
        handlers = Handlers(service)
        self._posts: dict[str, Callable[[bytes], Awaitable[bytes]]] = {
            "/v1/score": handlers.score,
            "/v1/tokenize": handlers.tokenize,
            "/v1/detokenize": handlers.detokenize,
        }
        self._others = build_routes(service)
        self._metrics = service.metrics
        self._max_body_bytes = service.settings.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._posts.get(scope["path"])
        if handler is None:
            await self._others(scope, receive, send)
            return
        started = time.perf_counter()
        headers = [_JSON]
        if scope["method"] != "POST":
            status, reply = 405, error_body("method_not_allowed", f"{scope['path']} takes POST")
            headers.append((b"allow", b"POST"))
        else:
            try:
                status, reply = 200, await handler(await self._read_body(scope, receive))
            except _ClientLeftError:
                return
            except Exception as error:
                status, reply = reply_for(error)
        headers.append((b"content-length", b"%d" % len(reply)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": reply})
        self._metrics.count_request(scope["path"], status, time.perf_counter() - started)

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
