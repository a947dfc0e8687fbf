"""Having an ASGI application answer a request that has been read in full."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace
from starlette.types import ASGIApp, Message

from kvindex.app.api.connection import Connection
from kvindex.app.api.exchange import Reply, Request


async def answer_by_asgi(application: ASGIApp, request: Request, connection: Connection) -> None:
    head, size = Reply(500, b""), 0
    send_chunk: Callable[[bytes], Awaitable[None]] | None = None
    is_received = is_sent = False

    async def receive() -> Message:
        nonlocal is_received
        if is_received:
            await connection.lost.wait()
            return {"type": "http.disconnect"}
        is_received = True
        return {"type": "http.request", "body": request.body}

    async def send(message: Message) -> None:
        nonlocal head, size, send_chunk, is_sent
        if message["type"] == "http.response.start":
            head, size = _head(message), int(dict(message["headers"]).get(b"content-length", 0))
            return
        body, is_end = message.get("body", b""), not message.get("more_body")
        if is_end and not send_chunk:
            connection.send(request, replace(head, body=bytes(size) if request.method == "HEAD" else body))
        else:
            send_chunk = send_chunk or connection.start_stream(request, head)
            for chunk in [body] * bool(body) + [b""] * is_end:
                await send_chunk(chunk)
        is_sent = is_end

    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "scheme": "https" if connection.transport.get_extra_info("sslcontext") else "http",
        "method": request.method,
        "root_path": "",
        "path": request.path,
        "query_string": request.query_string,
        "headers": list(request.headers.items()),
    }
    try:
        await application(scope, receive, send)
    except Exception:
        # Starlette raises an error again after it has logged and answered it.
        if not (is_sent or connection.transport.is_closing()):
            raise


def _head(start: Message) -> Reply:
    headers = dict(start["headers"])
    headers.pop(b"content-length", None)
    return Reply(start["status"], b"", headers.pop(b"content-type", b"text/plain"), tuple(headers.items()))
