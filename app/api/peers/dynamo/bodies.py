"""Dynamo's request bodies, and their limits."""

import re
from typing import Annotated, TypeVar

import msgspec
from fastapi import Request
from pydantic import BaseModel, Field

from kvindex.app.api.peers.dynamo.names import DEFAULT_GROUP
from kvindex.app.api.reading import parse_model, read_body
from kvindex.app.api.route_group import Headers
from kvindex.app.bodies import RawIds, decode_json, parse_ids, parse_ids_in_place
from kvindex.app.settings import Settings
from kvindex.errors import MediaTypeError, TooLargeError
from kvindex.indexer.buffers import Tokens

MAX_QUERY_BYTES = 8 * 2**20
MAX_OTHER_BYTES = 2 * 2**20

_Model = TypeVar("_Model", bound=BaseModel)
_U32 = Annotated[int, Field(ge=0, lt=2**32)]
_U64 = Annotated[int, Field(ge=0, lt=2**64)]
_JSON_TYPE = re.compile(rb"application/([\w.+-]+\+)?json\s*(;|$)", re.IGNORECASE)


class RegisterBody(BaseModel):
    """One rank of a worker, to follow."""

    instance_id: _U64
    model_name: str
    endpoint: str = Field(description="The engine's PUB address.")
    block_size: _U32
    routing_group: str = DEFAULT_GROUP
    dp_rank: _U32 | None = None
    replay_endpoint: str | None = Field(None, description="The engine's ROUTER address.")


class UnregisterBody(BaseModel):
    """A worker to forget. As in Dynamo, all its ranks go unless `routing_group` and `dp_rank` are given."""

    instance_id: _U64
    model_name: str
    routing_group: str | None = None
    dp_rank: _U32 | None = None


class QueryBody(msgspec.Struct, gc=False):
    """A prompt to match against the workers of one routing group."""

    token_ids: RawIds
    model_name: str
    routing_group: str = DEFAULT_GROUP
    lora_name: str | None = None
    cache_salt: str | None = None


async def read_model(request: Request, model: type[_Model], settings: Settings) -> _Model:
    _check_media_type(dict(request.headers.raw))
    return parse_model(await read_body(request, min(MAX_OTHER_BYTES, settings.max_body_bytes)), model)


def parse_query(settings: Settings, body: bytes, headers: Headers) -> tuple[QueryBody, Tokens]:
    _check_media_type(headers)
    if len(body) > MAX_QUERY_BYTES:
        raise TooLargeError(f"body: more than {MAX_QUERY_BYTES} bytes")
    if found := parse_ids_in_place(body, settings.max_prompt_tokens, decode_json, QueryBody):
        return found
    fields = decode_json(body, QueryBody)
    return fields, parse_ids("token_ids", bytes(fields.token_ids), settings)


def _check_media_type(headers: Headers) -> None:
    if not _JSON_TYPE.match(headers.get(b"content-type", b"")):
        raise MediaTypeError("Content-Type: must be application/json")
