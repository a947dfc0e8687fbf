"""The writing of a request's body: as JSON, or with its token ids packed."""

import json
import struct
import sys
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

PACKED = "application/vnd.kvindex.packed"
"""The media type of a body whose ids are binary."""

_PROMPT_FIELDS = "token_ids", "prompt", "messages", "input", "previous_response_id", "conversation"
_API_OF_IDS = {"prompt": "completions", "input": "embeddings"}


class Packed(NamedTuple):
    """A packed body, the field that had its ids, and the kind of request that this field made it."""

    content: bytes
    field: str
    api: str | None


def _as_plain(value: Any) -> object:
    if hasattr(value, "tolist"):  # An array, or one of numpy's numbers.
        return value.tolist()
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    if isinstance(value, Mapping | range):
        return list(value) if isinstance(value, range) else dict(value)
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}")


# msgspec's encoder would turn NaN into null and bytes into text, and the service would then accept them.
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_as_plain).encode


def as_json(body: object) -> bytes:
    """Write a body on one line. Raises TypeError, ValueError or RecursionError."""
    return _encode(body).encode(errors="backslashreplace")


def pack(body: Mapping[str, Any], api: str | None) -> Packed | None:
    """Pack a body whose one prompt is sound token ids. Any other is for the service to judge, as JSON.

    >>> pack({"model": "m", "prompt": [65]}, None)
    Packed(content=b'{"model":"m"}\\nA\\x00\\x00\\x00', field='prompt', api='completions')
    """
    given = [name for name in _PROMPT_FIELDS if body.get(name) is not None]
    if len(given) != 1:
        return None
    (field,) = given
    if field != "token_ids":
        if field not in _API_OF_IDS or api not in (None, _API_OF_IDS[field]):
            return None
        api = _API_OF_IDS[field]
    if not (ids := _pack_ids(body[field])):
        return None
    rest = {name: value for name, value in body.items() if name != field}
    return Packed(b"%b\n%b" % (as_json(rest), ids), field, api)


def _pack_ids(ids: Any) -> bytes | None:
    if isinstance(ids, array) and ids.typecode == "I" and sys.byteorder == "little":
        return ids.tobytes()
    if (numpy := sys.modules.get("numpy")) and type(ids) is numpy.ndarray:
        is_sound = ids.ndim == 1 and ids.dtype.kind in "iu" and ids.size and ids.min() >= 0
        return ids.astype("<u4").tobytes() if is_sound and int(ids.max()) < 2**32 else None
    try:
        listed = ids if isinstance(ids, list | tuple) else _as_plain(ids)
        checked = msgspec.convert(listed, list[int])  # `struct` would take True for 1.
        return struct.Struct(f"<{len(checked)}I").pack(*checked)
    except (TypeError, ValueError, struct.error):
        return None
