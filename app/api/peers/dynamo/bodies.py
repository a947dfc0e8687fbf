"""Reading Dynamo's request bodies, with its status for each fault."""

import re
import secrets
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw

from kvindex.app.api.body import too_many_tokens
from kvindex.app.api.errors import TooLargeError
from kvindex.app.api.exchange import Request
from kvindex.app.api.peers.dynamo.errors import FormError
from kvindex.app.api.peers.dynamo.names import DEFAULT_GROUP
from kvindex.app.settings import Settings
from kvindex.indexer import core
from kvindex.indexer.buffers import Tokens
from kvindex.tokenization.request import describe_decode_error

MAX_QUERY_BYTES = 8 * 2**20
MAX_OTHER_BYTES = 2 * 2**20

_T = TypeVar("_T")
_U32 = Annotated[int, Meta(ge=0, lt=2**32)]

_JSON_TYPE = re.compile(rb"application/([\w.+-]+\+)?json\s*(;|$)", re.IGNORECASE)
_IDS_START = re.compile(rb'"token_ids"\s*:\s*(?=\[)')
_STAND_IN = b'"%s"' % secrets.token_hex(16).encode()


class _OfInstance(msgspec.Struct):
    instance_id: Annotated[int, Meta(ge=0)]
    model_name: str

    def __post_init__(self) -> None:
        if self.instance_id >= 2**64:
            raise ValueError("instance_id must be below 2^64")


class RegisterBody(_OfInstance):
    endpoint: Annotated[str, Meta(description="The engine's PUB address.")]
    block_size: _U32
    routing_group: str = DEFAULT_GROUP
    dp_rank: _U32 | None = None
    replay_endpoint: Annotated[str | None, Meta(description="The engine's ROUTER address.")] = None


class UnregisterBody(_OfInstance):
    """As in Dynamo, `dp_rank` counts only beside `routing_group`. Otherwise all the instance's ranks go."""

    routing_group: str | None = None
    dp_rank: _U32 | None = None


class QueryBody(msgspec.Struct, gc=False):
    token_ids: Raw
    model_name: str
    routing_group: str = DEFAULT_GROUP
    lora_name: str | None = None
    cache_salt: str | None = None


def read_body(request: Request, kind: type[_T]) -> _T:
    _check(request, MAX_OTHER_BYTES)
    return _decode(request.body, kind)


def read_query(request: Request, settings: Settings) -> tuple[QueryBody, Tokens]:
    _check(request, MAX_QUERY_BYTES)
    if in_place := _read_ids_in_place(request.body, settings):
        return in_place
    fields = _decode(request.body, QueryBody)
    try:
        return fields, core.parse_json_ids(bytes(fields.token_ids), 0, settings.max_prompt_tokens)[0]
    except OverflowError:
        raise too_many_tokens("token_ids", settings) from None
    except ValueError:
        raise FormError(422, "token_ids: must be an array of integers in [0, 2^32)") from None


def _read_ids_in_place(body: bytes, settings: Settings) -> tuple[QueryBody, Tokens] | None:
    """As a score's are read: the core takes what looks like the ids, and the decoder the rest."""
    if not (match := _IDS_START.search(body)):
        return None
    try:
        tokens, end = core.parse_json_ids(body, match.end(), settings.max_prompt_tokens)
        fields = _decode(body[: match.end()] + _STAND_IN + body[end:], QueryBody)
    except (ValueError, OverflowError, FormError):
        return None
    return (fields, tokens) if fields.token_ids == Raw(_STAND_IN) else None


def _check(request: Request, max_bytes: int) -> None:
    if not _JSON_TYPE.match(request.content_type):
        raise FormError(415, "Content-Type: must be application/json")
    if len(request.body) > max_bytes:
        raise TooLargeError(f"body: more than {max_bytes} bytes")


def _decode(body: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise FormError(422, describe_decode_error(error)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise FormError(400, describe_decode_error(error)) from None
