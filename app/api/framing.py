"""From a connection's bytes to whole requests."""

from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from kvindex.app.api.errors import error_body
from kvindex.app.api.exchange import Reply, Request
from kvindex.app.api.parsing import ChunkedBody, MalformedError, check_start, read_head

MAX_HEAD_BYTES = 65_536

Refusal: TypeAlias = Callable[[Request, int], Reply | None]
"""Asked with the body's size before it is read, and again as a body of unknown size grows."""

CONTINUE = Reply(100, b"")

_LARGE_PIECE_BYTES = 4096
_MALFORMED = Reply(400, error_body("bad_request", "this is not an HTTP/1.1 request"))
_LONG_HEAD = Reply(431, error_body("too_large", f"the URL and headers take more than {MAX_HEAD_BYTES} bytes"))


class RequestReader:
    """A refused request's body is read and dropped, so that its client gets to hear the refusal."""

    def __init__(self, refusal: Refusal) -> None:
        self.ready: deque[tuple[Request, Reply | None]] = deque()
        """In order. Each is whole and has yet to be answered, or has its reply already."""
        self.has_ended = False
        """No more will be read, so the connection can close once `ready` is answered."""
        self._refusal = refusal
        self._unfinished_head = b""
        self._request: Request | None = None
        self._chunked: ChunkedBody | None = None
        self._pieces: list[bytes | bytearray | memoryview] = []
        self._missing = 0
        self._is_refused = False

    def feed(self, data: bytes) -> None:
        if self._unfinished_head:
            data, self._unfinished_head = self._unfinished_head + data, b""
        at, size = 0, len(data)
        try:
            while at < size and not self.has_ended:
                if self._request:
                    at = self._go_on(self._request, data, at)
                elif (end := data.find(b"\r\n\r\n", at, at + MAX_HEAD_BYTES)) > at:
                    at = self._begin(data[at : end + 4], data, end + 4)
                elif end == at:  # Blank lines may come before a request.
                    at += 4
                else:
                    self._keep_head(data[at:])
                    return
        except MalformedError:
            self._end_with(_MALFORMED)

    def finish(self) -> bool:
        """Begin no further request. Returns whether there are any to come that have begun."""
        last = self._request or (self.ready[-1][0] if self.ready else None)
        self.has_ended |= self._request is None or self._is_refused
        if last:
            last.is_last = True
        return last is not None

    def close(self) -> None:
        self.ready.clear()
        self._pieces.clear()

    def _keep_head(self, start: bytes) -> None:
        if len(start) >= MAX_HEAD_BYTES:
            self._end_with(_LONG_HEAD)
        else:
            check_start(start)
            self._unfinished_head = start

    def _begin(self, head: bytes, data: bytes, at: int) -> int:
        """Its body starts at `data[at]`. Returns where to read on."""
        request, size = read_head(head)
        refusal = self._refusal(request, size or 0)
        if size is not None and not refusal and (end := at + size) <= len(data):
            request.body, self.has_ended = data[at:end], request.is_last
            self.ready.append((request, None))
            return end
        self._request, self._missing = request, size or 0
        if size is None:
            self._chunked = ChunkedBody(self._add_piece)
        if refusal:
            self._refuse(request, refusal)
        elif b"expect" in request.headers and not request.is_old:
            self.ready.append((request, CONTINUE))
        return self._go_on(request, data, at)

    def _go_on(self, request: Request, data: bytes, at: int) -> int:
        """Take what belongs to the body. Returns where that ends."""
        pieces, end = self._pieces, len(data)
        if chunked := self._chunked:
            chunked.feed(data[at:])
            if not self._is_refused and (refusal := self._refusal(request, chunked.size)):
                self._refuse(request, refusal)
            request.is_last |= chunked.is_overrun
            is_whole = chunked.is_whole
        else:
            end = min(end, at + self._missing)
            (self._add_piece if pieces else pieces.append)(memoryview(data)[at:end])
            self._missing -= end - at
            is_whole = not self._missing
        if is_whole and not self._is_refused:
            request.body = b"".join(pieces)
            self.ready.append((request, None))
        if is_whole or self._is_refused:
            pieces.clear()
        if is_whole:
            self._request = self._chunked = None
            self._is_refused = False
            self.has_ended |= request.is_last
        return end

    def _add_piece(self, piece: bytes | memoryview) -> None:
        """Small ones are joined at once, since an object for each would take many times their size."""
        pieces = self._pieces
        if len(piece) >= _LARGE_PIECE_BYTES:
            pieces.append(piece)
        elif pieces and isinstance(pieces[-1], bytearray):
            pieces[-1] += piece
        else:
            pieces.append(bytearray(piece))

    def _refuse(self, request: Request, refusal: Reply) -> None:
        if b"expect" in request.headers:  # Its body may never come.
            request.is_last = self.has_ended = True
        self._is_refused = True
        self.ready.append((request, refusal))

    def _end_with(self, reply: Reply) -> None:
        self.has_ended = True
        if not self._is_refused:
            self.ready.append((Request(b"", is_last=True), reply))
