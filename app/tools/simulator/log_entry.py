"""Finds a request, its time and its reply's length in one entry of a log, however a gateway wraps them."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeAlias

import msgspec
from msgspec import Raw

from kvindex.app.bodies import decode_json
from kvindex.app.tools.simulator.arrivals import Time, unix_unit
from kvindex.errors import FieldError, NotJsonError, QueryError
from kvindex.tokenization.backend import Api

_Fields: TypeAlias = dict[str, Raw]

_NULL = Raw(b"null")
_MAX_COUNT = 2**40
_MAX_DEPTH = 4
_MAX_LAST_CHUNKS = 4
"""A streamed reply has its usage in one of its last chunks."""
_PROMPTS = ("token_ids", "prompt", "messages", "input", "previous_response_id")
_REQUESTS = ("body", "request", "request_body", "requestBody", "req", "payload", "proxy_server_request")
_REPLIES = ("usage", "response", "response_body", "responseBody", "res", "body", "meta_info")
_LENGTHS = ("completion_tokens", "output_tokens", "completionTokens", "outputTokens")
_OTHER_TIMES = ("@timestamp", "start_time", "startTime", "time", "ts", "created_at", "created")
"""These may be durations too, so only a date or a Unix time counts."""
_WHOLE_NUMBERS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "truncate_prompt_tokens", "n")
_ROUTES = {
    "chat/completions": Api.CHAT,
    "completions": Api.COMPLETIONS,
    "responses": Api.RESPONSES,
    "messages": Api.MESSAGES,
    "embeddings": Api.EMBEDDINGS,
}
"""By the end of the path. The first that fits counts."""


class LogEntry:
    """One entry. Whatever reads a field raises QueryError if that cannot be used."""

    def __init__(self, text: bytes, max_nesting: int) -> None:
        if not text.lstrip().startswith(b"{"):
            raise NotJsonError("it is not a JSON object")
        self._max_nesting = max_nesting
        self._top = decode_json(text, _Fields, max_nesting)
        self._wrappers = self._down_to_prompt(self._top, _MAX_DEPTH)
        """From the entry itself down to the request's body. It is empty if there is no prompt."""
        self._layers = self._wrappers or [self._top]

    def count(self, name: str) -> int | None:
        value = _value(self._top, name)
        return None if value is None else _count(name, value)

    def hash_ids(self) -> list[int | str] | None:
        ids = _value(self._top, "hash_ids")
        if ids is None:
            return None
        if not isinstance(ids, list) or not {*map(type, ids)} <= {int, float, str}:
            raise FieldError("hash_ids: must be an array of numbers or strings")
        return [each if type(each) is int else _plain_id(each) for each in ids]

    def body(self) -> bytes | None:
        """Return the request as the service takes it, with `20.0` and `"20"` written as 20."""
        if not self._wrappers:
            return None
        given = self._wrappers[-1]
        plain: dict[str, Any] = {
            name: _whole(_value(given, name)) for name in _WHOLE_NUMBERS if name in given
        }
        for name in ("token_ids", "prompt"):
            start = bytes(memoryview(given.get(name, _NULL))[:64])
            is_text = b'"' in start
            if start.startswith(b"[") and (name == "token_ids" if is_text else b"." in start):
                plain[name] = list(map(_whole, _value(given, name)))
        return msgspec.json.encode(given | plain)

    def api(self) -> Api | None:
        """Return the kind of request, if the entry names an engine's route."""
        for given in self._values("url", "path", "route", "endpoint"):
            if isinstance(given, str):
                path = "/" + given.partition("?")[0].rstrip("/")
                if api := next((api for end, api in _ROUTES.items() if path.endswith(f"/{end}")), None):
                    return api
        return None

    def model(self) -> str | None:
        """Return a model that is named beside the body."""
        return next((name for name in self._values("model") if isinstance(name, str)), None)

    def time(self) -> Time | None:
        for given in self._values("timestamp"):
            if (time := _time(given)) is None:
                raise FieldError("timestamp: must be a number from 0 up, or an ISO 8601 date")
            return time
        times = map(_time, self._values(*_OTHER_TIMES))
        return next((t for t in times if isinstance(t, datetime) or (t and unix_unit(t))), None)

    def has_failed(self) -> bool:
        """Tell whether its HTTP status says that the request was not served."""
        reply = self._opened(self._top.get("response")) or {}
        statuses = (_whole(_value(each, n)) for each in (self._top, reply) for n in ("status", "status_code"))
        return any(isinstance(status, int) and 400 <= status < 600 for status in statuses)

    def usage(self) -> int | None:
        """Return the number of output tokens that the reply reported."""
        found = (self._length_in(layer, _MAX_DEPTH) for layer in self._layers)
        return next((length for length in found if length is not None), None)

    def _values(self, *names: str) -> Iterator[Any]:
        values = (_value(layer, name) for layer in self._layers for name in names if name in layer)
        return (value for value in values if value is not None)

    def _down_to_prompt(self, fields: _Fields, depth: int) -> list[_Fields]:
        for name in _REQUESTS if depth else ():
            if (inner := self._opened(fields.get(name))) and (way := self._down_to_prompt(inner, depth - 1)):
                return [fields, *way]
        if any(name in fields for name in _PROMPTS):
            return [fields]
        for name in _REQUESTS:  # Gateways cut long bodies short.
            if isinstance(text := _value(fields, name), str) and text.lstrip().startswith("{"):
                decode_json(text.encode(), _Fields, self._max_nesting)
        return []

    def _length_in(self, fields: _Fields, depth: int) -> int | None:
        for name in _LENGTHS:
            if (value := _value(fields, name)) is not None:
                return _count(name, value)
        for name in _REPLIES if depth else ():
            for inner in self._reply_parts(fields[name]) if name in fields else ():
                if (length := self._length_in(inner, depth - 1)) is not None:
                    return length
        return None

    def _reply_parts(self, raw: Raw) -> list[_Fields]:
        """Return a whole reply, or the last chunks of a streamed one, latest first."""
        if (whole := self._opened(raw)) is not None:
            return [whole]
        chunks: list[Raw] = []
        with suppress(QueryError):
            given: Any = decode_json(bytes(raw), str | list[Raw])  # type: ignore[arg-type]
            if isinstance(given, str):
                given = [
                    Raw(line[5:].strip()) for line in given.encode().splitlines() if line[:5] == b"data:"
                ]
            chunks = given[: -_MAX_LAST_CHUNKS - 1 : -1]
        return list(filter(None, map(self._opened, chunks)))

    def _opened(self, raw: Raw | None) -> _Fields | None:
        """Return the fields of an object, or of one that is written as JSON in a string."""
        if raw is None:
            return None
        try:
            text = bytes(raw)
            text = decode_json(text, str).encode() if text.startswith(b'"') else text
            return decode_json(text, _Fields, self._max_nesting)
        except QueryError:
            return None


def _value(fields: _Fields, name: str) -> Any:
    return decode_json(bytes(fields[name]), object) if name in fields else None


def _whole(value: Any) -> Any:
    """Return a whole number as an int however it is written, and anything else as it is.

    >>> [_whole(value) for value in (20.0, "20", " 20.0", "2e1", 20.5, "x", None)]
    [20, 20, 20, 20, 20.5, 'x', None]
    """
    if isinstance(value, str | float):
        with suppress(ValueError):
            if (number := float(value)).is_integer() and abs(number) <= 2**53:
                return int(number)
    return value


def _count(name: str, value: Any) -> int:
    if type(count := _whole(value)) is not int or not 0 <= count <= _MAX_COUNT:
        raise FieldError(f"{name}: must be a whole number from 0 to 2^40")
    return count


def _plain_id(value: float | str) -> int | str:
    """Return an id in one spelling. Text such as `1e5` may be a hex digest, and stays."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else str(value)
    with suppress(ValueError):
        if str(number := int(value)) == value:
            return number
    return value


def _time(value: Any) -> Time | None:
    if type(value) in (int, float, str):
        with suppress(ValueError, OverflowError):
            return number if 0 <= (number := float(value)) <= 1e19 else None
        with suppress(ValueError):
            date = datetime.fromisoformat(str(value).strip().upper().removesuffix(" UTC"))
            return date.replace(tzinfo=date.tzinfo or UTC)
    return None
