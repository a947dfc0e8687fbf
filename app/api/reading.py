"""The reading of request bodies, within their limits."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from kvindex.app.bodies import PACKED, Body, ParsedBody, parse_body, parse_packed_body
from kvindex.app.monitoring.stages import Stages
from kvindex.app.queries import enter_task
from kvindex.app.settings import Settings
from kvindex.errors import FieldError, NotJsonError, QueryError, TooLargeError

BOM = b"\xef\xbb\xbf"
LONG_BODY_BYTES = 2 * 2**20
"""Parsing a longer body would hold up the event loop for milliseconds, so a thread does it."""

_PACKED = PACKED.encode()
_T = TypeVar("_T")
_Model = TypeVar("_Model", bound=BaseModel)


async def read_body(request: Request, max_bytes: int, flag: str = "") -> bytes:
    """Return the body without any BOM. One that is declared too large is refused before it is read."""
    body, size = bytearray(), int(request.headers.get("content-length", "").lstrip("0") or 0)
    if size <= max_bytes:
        async for chunk in request.stream():
            body += chunk
            if (size := len(body)) > max_bytes:
                break
    if size > max_bytes:
        raise TooLargeError(f"body: more than {max_bytes} bytes" + (flag and f" ({flag})"))
    return bytes(body).removeprefix(BOM)


async def parse_prompt(
    body: bytes,
    kind: type[Body],
    settings: Settings,
    stages: Stages,
    headers: Mapping[bytes, bytes] | None = None,
) -> ParsedBody[Body]:
    """Parse a score's body, which is JSON unless the headers say that it is packed."""
    is_packed = headers and headers.get(b"content-type", b"").lower().startswith(_PACKED)
    parse = parse_packed_body if is_packed else parse_body
    if len(body) < LONG_BODY_BYTES:
        parsed = parse(body, kind, settings)
    else:
        parsed = await in_thread(parse, body, kind, settings)
    stages.end("parse")
    return parsed


async def in_thread(parse: Callable[..., _T], *arguments: object) -> _T:
    await enter_task()
    return await asyncio.to_thread(parse, *arguments)


def parse_model(body: bytes, model: type[_Model]) -> _Model:
    """Read a body that holds no token ids, whatever its Content-Type. Raises QueryError."""
    try:
        return model.model_validate_json(body, strict=True)
    except ValidationError as error:
        raise first_fault(error.errors()) from None


def first_fault(faults: Sequence[Mapping[str, Any]]) -> QueryError:
    """Return pydantic's first complaint as our error, which starts with the field."""
    fault = faults[0]
    kind = NotJsonError if fault["type"] == "json_invalid" else FieldError
    return kind(f"{fault['loc'][-1] if fault['loc'] else 'body'}: {fault['msg']}")
