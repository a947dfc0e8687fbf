"""The reading of request bodies, within their limits."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError

from kvindex.errors import FieldError, NotJsonError, QueryError, TooLargeError

BOM = b"\xef\xbb\xbf"
LONG_BODY_BYTES = 2 * 2**20
"""Parsing a longer body would hold up the event loop for milliseconds, so a thread does it."""

_Model = TypeVar("_Model", bound=BaseModel)


async def read_body(request: Request, max_bytes: int, flag: str = "") -> bytes:
    """Return the body without any BOM. One that is declared too large is refused before it is read.

    Raises TooLargeError, or OverloadedError if the connection finds no room for it in the budget.
    """
    body, size = BytesIO(), int(request.headers.get("content-length", "").lstrip("0") or 0)
    if size <= max_bytes:
        async for chunk in request.stream():
            body.write(chunk)
            if (size := body.tell()) > max_bytes:
                break
    if size > max_bytes:
        raise body_too_large(max_bytes, flag)
    return body.getvalue().removeprefix(BOM)


def body_too_large(max_bytes: int, flag: str) -> TooLargeError:
    return TooLargeError(f"body: more than {max_bytes} bytes" + (flag and f" ({flag})"))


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
