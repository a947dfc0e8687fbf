"""Request heads and chunked bodies, read by httptools."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from urllib.parse import unquote

import httptools
from msgspec.structs import replace

from kvindex.app.api.exchange import Request

_LENGTH = b"\r\ncontent-length: "
_REMEMBERED_HEAD_BYTES = 2048
_CHECKED_START_BYTES = 256
_MAX_FRAMING_BYTES = 65_536
"""Of chunk extensions or trailers in a row, which the parser would gather without end."""


class MalformedError(Exception):
    """Bytes that are not HTTP/1.x."""


def read_head(head: bytes) -> tuple[Request, int | None]:
    """A request that lacks its body, and that body's size. None is for a chunked one. Raises MalformedError.

    A client's heads seldom differ in more than that size, so the rest is parsed only once.
    """
    start = head.lower().find(_LENGTH) + len(_LENGTH)
    end = head.find(b"\r", start)
    digits = head[start:end]
    if start < len(_LENGTH) or len(head) > _REMEMBERED_HEAD_BYTES or len(digits) > 18 or not digits.isdigit():
        return _parse(head)
    return replace(_parse_sizeless(head[:start], head[end:])), int(digits)


def check_start(start: bytes) -> None:
    """Raises MalformedError if no request can start so."""
    _feed(httptools.HttpRequestParser(object()), start[:_CHECKED_START_BYTES])


class ChunkedBody:
    def __init__(self, on_piece: Callable[[bytes], None]) -> None:
        self.size = 0
        self.is_whole = False
        self.is_overrun = False
        """Another request has begun. The parser does not say where, so that one cannot be answered."""
        self._on_piece = on_piece
        self._framing_bytes = 0
        self._parser = httptools.HttpRequestParser(self)
        self._parser.feed_data(b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n")

    def feed(self, data: bytes) -> None:
        """Raises MalformedError."""
        self._framing_bytes += len(data)
        try:
            _feed(self._parser, data)
        except MalformedError:
            if not self.is_whole:
                raise
            self.is_overrun = True
        if self._framing_bytes > _MAX_FRAMING_BYTES and not self.is_whole:
            raise MalformedError

    def on_body(self, piece: bytes) -> None:
        if not self.is_whole:
            self.size, self._framing_bytes = self.size + len(piece), 0
            self._on_piece(piece)

    def on_message_begin(self) -> None:
        self.is_overrun = self.is_whole

    def on_message_complete(self) -> None:
        self.is_whole = True


class _Head:
    def __init__(self) -> None:
        self.url = b""
        self.headers: dict[bytes, bytes] = {}
        self.request: Request | None = None
        self.parser = httptools.HttpRequestParser(self)

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        is_repeated = name == b"transfer-encoding" and name in self.headers
        self.headers[name] = self.headers[name] + b"," + value if is_repeated else value

    def on_headers_complete(self) -> None:
        parser, (path, _, query) = self.parser, self.url.partition(b"?")
        if not path.startswith(b"/") and b"://" in path:
            path = httptools.parse_url(self.url).path or b"/"
        method, name = parser.get_method().decode(), unquote(path.decode("latin-1"))
        is_old = parser.get_http_version() != "1.1"
        self.request = Request(
            b"", self.headers, method, name, query, is_old or not parser.should_keep_alive(), is_old
        )


@lru_cache(256)
def _parse_sizeless(before: bytes, after: bytes) -> Request:
    return _parse(before + b"0" + after)[0]


def _parse(text: bytes) -> tuple[Request, int | None]:
    head = _Head()
    _feed(head.parser, text)
    coding = head.headers.get(b"transfer-encoding")
    if head.request is None or (coding is not None and coding.strip().lower() != b"chunked"):
        raise MalformedError
    return head.request, None if coding else int(
        head.headers.get(b"content-length", b"").strip().lstrip(b"0") or 0
    )


def _feed(parser: httptools.HttpRequestParser, data: bytes) -> None:
    try:
        with suppress(httptools.HttpParserUpgrade):  # Java's client offers h2c unasked. It is ignored.
            parser.feed_data(data)
    except httptools.HttpParserError:
        raise MalformedError from None
