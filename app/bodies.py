"""The bodies that hold a prompt, and their parser, which makes no Python object for each token."""

import re
import secrets
import sys
from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Raw

from kvindex.app.engine_fields import NULL, EngineFields, Name
from kvindex.app.settings import Settings
from kvindex.errors import FieldError, NotJsonError, QueryError, TooLargeError
from kvindex.indexer import core
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.events.topics import MAX_NAME_LENGTH
from kvindex.indexer.routing.claims import MAX_HOLD_SECONDS
from kvindex.indexer.routing.picker import Amount, Load
from kvindex.indexer.scoring.types import MediaItem
from kvindex.tokenization.backend import Api
from kvindex.tokenization.request import describe_decode_error

MAX_VALUES = 1_000_000
"""The most strings, arrays and objects. A decoder makes all before it checks any, and holds the GIL."""
MAX_CANDIDATES = 65_536
MAX_MEDIA_ITEMS = 16_384
MAX_PROMPTS = 2048
"""In one batch. That is the limit of OpenAI's own embeddings route."""

PodName = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
_Group = Annotated[PodName, Meta(description="Only the pods of this group are candidates.")]
IDS_SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 2**32 - 1}}
RawIds = Annotated[Raw, Meta(extra_json_schema=IDS_SCHEMA)]
"""Token ids as JSON text, which msgspec passes over."""
RawIdsOrNull = Annotated[Raw, Meta(extra_json_schema={"anyOf": [IDS_SCHEMA, {"type": "null"}]})]


class ScoreBody(EngineFields, gc=False):
    """A prompt to score: one of token_ids, prompt, messages and input. A body for an engine will do."""

    model: Annotated[Name | None, Meta(description="A served name, an alias or an adapter's name.")] = None
    token_ids: RawIdsOrNull = msgspec.field(default_factory=NULL.copy)
    prompt: Raw = msgspec.field(default_factory=NULL.copy)
    messages: Raw = msgspec.field(default_factory=NULL.copy)
    input: Raw = msgspec.field(default_factory=NULL.copy)
    previous_response_id: Any = None
    conversation: Raw = msgspec.field(default_factory=NULL.copy)
    lora: Name | None = None
    mm_items: Annotated[list[MediaItem], Meta(max_length=MAX_MEDIA_ITEMS)] | None = None
    pods: Annotated[list[PodName], Meta(max_length=MAX_CANDIDATES, description="Each gets a row.")] | None = (
        None
    )
    routing_group: _Group | None = None
    limit: Annotated[int, Meta(ge=0, description="At most this many rows.")] | None = None
    return_token_ids: bool | None = None

    @property
    def prompt_field(self) -> str:
        return next(
            (name for name in ("token_ids", "prompt", "messages") if getattr(self, name) != NULL), "input"
        )

    def is_framed(self, api: Api) -> bool:
        """Tell whether the tokenizer puts its special tokens round the prompt, if that is text."""
        if self.add_special_tokens is not None:
            return self.add_special_tokens
        return api in (Api.COMPLETIONS, Api.EMBEDDINGS) and self.messages == NULL


_HOLD = "The caller will end this claim. It counts as a running request until then, or for this long at most."
_HoldSeconds = Annotated[float, Meta(gt=0, le=MAX_HOLD_SECONDS, description=_HOLD)]


class ClaimBody(ScoreBody, kw_only=True):
    """A score's body, and the pod to which that request has been sent."""

    pod: PodName
    dp_rank: Annotated[int, Meta(ge=0)] | None = None
    hold_seconds: _HoldSeconds | None = None


class RouteBody(ScoreBody):
    """A score's body, and the pods' loads as far as they are known. A bare number is `requests`."""

    loads: Annotated[dict[PodName, Amount | Load], Meta(max_length=MAX_CANDIDATES)] | None = None
    hold_seconds: _HoldSeconds | None = None


Body = TypeVar("Body", bound=ScoreBody)
_T = TypeVar("_T")


class ParsedBody(msgspec.Struct, Generic[Body], gc=False):
    """A body that has been read. Its fields may be shared with other requests, so nothing may change them."""

    fields: Body
    tokens: "Tokens | None"
    """None if the prompt is text."""
    json: bytes = b""
    """The whole body if the prompt is text, for the tokenizer to read."""
    api: Api | None = None
    """The kind of request, if the caller has named it or its ids tell."""
    rest: "Sequence[Tokens]" = ()
    """The further prompts of a batch of ids."""


_IDS_START = re.compile(rb'"(token_ids|prompt)"\s*:\s*(?=\[\s*\d)')
_BATCH_START = re.compile(rb"\[\s*(?=\[)")
_BATCH_GOES_ON = re.compile(rb"\s*,\s*")
_TEXT_START = re.compile(rb'"|\[\s*"')
_NUMBER_START = re.compile(rb"(\[\s*)+[-\d]")
_SEARCHED_BYTES = 65_536
_REMEMBERED_BYTES = 16_384
_STAND_IN = b'"%s"' % secrets.token_hex(16).encode()
_RAW_STAND_IN = Raw(_STAND_IN)


def parse_body(body: bytes, kind: type[Body], settings: Settings, api: Api | None = None) -> ParsedBody[Body]:
    """Read a JSON body. Raises QueryError or TooLargeError."""
    found = parse_ids_in_place(body, settings.max_prompt_tokens, _decode, kind, settings.max_nesting)
    if found and (api is None or api is Api.COMPLETIONS or found[0].token_ids != NULL):
        return ParsedBody(*found, b"", api)
    fields = _decode(body, kind, settings.max_nesting)
    name = fields.prompt_field
    text = memoryview(getattr(fields, name))
    if name == "token_ids":
        return ParsedBody(fields, parse_ids(name, bytes(text), settings), b"", api)
    if name == "prompt" and api in (None, Api.COMPLETIONS) and not _TEXT_START.match(text):
        api = Api.COMPLETIONS
    elif name == "input" and api in (None, Api.EMBEDDINGS) and _NUMBER_START.match(text):
        api = Api.EMBEDDINGS
    else:
        return ParsedBody(fields, None, body, api)
    first, *rest = _parse_batch(name, bytes(text), settings)
    if not (first and all(rest)):
        raise FieldError(f"{name}: a prompt has no tokens")
    return ParsedBody(fields, first, b"", api, rest)


def parse_packed_body(
    body: bytes, kind: type[Body], settings: Settings, api: Api | None = None
) -> ParsedBody[Body]:
    """Read a JSON object on one line, and then the ids as little-endian 32-bit integers."""
    start = body.find(b"\n") + 1
    if not start:
        raise QueryError("body: a packed body is a JSON object, a line feed, and then the ids")
    decode = _decode if start > _REMEMBERED_BYTES else _decode_usual
    fields: Body = decode(body[:start], kind, settings.max_nesting, 0)
    count, odd_bytes = divmod(len(body) - start, 4)
    if odd_bytes:
        raise QueryError(f"body: packed ids take 4 bytes each, but {len(body) - start} follow the first line")
    if count > settings.max_prompt_tokens:
        raise too_many_tokens("body", settings)
    tokens = array("I")
    tokens.frombytes(memoryview(body)[start:])
    if sys.byteorder == "big":
        tokens.byteswap()
    return ParsedBody(fields, tokens, b"", api)


def parse_ids_in_place(
    body: bytes, max_tokens: int, decode: Callable[..., _T], *options: Hashable
) -> tuple[_T, Tokens] | None:
    """Read a body's ids where they lie, and its other fields with `decode(rest, *options)`.

    Finding the end of a long array costs a JSON decoder more than reading it costs the core. So the core
    reads what looks like the ids, and the decoder gets the rest with a stand-in in their place. The guess
    was right only if the stand-in turns up in `token_ids` or `prompt`. Otherwise this returns None.
    """
    match = _IDS_START.search(body, 0, _SEARCHED_BYTES)
    if not match:
        return None
    try:
        tokens, end = core.parse_json_ids(body, start := match.end(), max_tokens)
    except (ValueError, OverflowError):
        return None
    rest = body[:start] + _STAND_IN + body[end:]
    fields = (_decode_rest if len(rest) > _REMEMBERED_BYTES else _decode_usual_rest)(rest, decode, options)
    return None if fields is None else (fields, tokens)


def _decode_rest(rest: bytes, decode: Callable[..., Any], options: tuple[Hashable, ...]) -> Any:
    try:
        fields = decode(rest, *options)
    except QueryError:
        return None
    return fields if _RAW_STAND_IN in (fields.token_ids, getattr(fields, "prompt", None)) else None


_decode_usual_rest = lru_cache(64)(_decode_rest)
"""The same, remembered. A scheduler's bodies seldom differ in more than their ids."""


def check_json_size(body: bytes, max_nesting: int) -> None:
    depth, values = core.measure_json(body)
    if values > MAX_VALUES:
        raise TooLargeError(f"body: more than {MAX_VALUES} strings, arrays and objects")
    if depth > max_nesting:
        raise TooLargeError(f"body: nested more than {max_nesting} levels deep (--max-nesting)")


def decode_json(body: bytes, kind: type[_T], max_nesting: int | None = None) -> _T:
    """Decode a body. Without `max_nesting` it is not measured first, so the caller must limit its size."""
    if max_nesting is not None:
        check_json_size(body, max_nesting)
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise FieldError(describe_decode_error(error)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise NotJsonError(describe_decode_error(error)) from None


def _decode(body: bytes, kind: type[Body], max_nesting: int, num_prompts: int = 1) -> Body:
    fields = decode_json(body, kind, max_nesting)
    count = (fields.token_ids != NULL) + (fields.prompt != NULL) + (fields.messages != NULL)
    is_continued = fields.previous_response_id is not None or fields.conversation != NULL
    if (count or fields.input != NULL or is_continued) != num_prompts:
        rule = "needs exactly one" if num_prompts else "beside packed ids, takes none"
        raise QueryError(f"body: {rule} of token_ids, prompt, messages and input")
    return fields


_decode_usual: Callable[..., Any] = lru_cache(64)(_decode)
"""The same, remembered, for the line before packed ids."""


def parse_ids(name: str, text: bytes, settings: Settings) -> Tokens:
    """Read the JSON text of the field `name` as token ids."""
    return _parse_ids_at(name, text, 0, settings.max_prompt_tokens, settings)[0]


def _parse_batch(name: str, text: bytes, settings: Settings) -> list[Tokens]:
    """Read token ids, or an array of arrays of them. The limit on tokens is for all together."""
    if not (gap := _BATCH_START.match(text)):
        return [parse_ids(name, text, settings)]
    prompts: list[Tokens] = []
    room = settings.max_prompt_tokens
    while gap:
        if len(prompts) == MAX_PROMPTS:
            raise too_many_prompts(name)
        tokens, end = _parse_ids_at(name, text, gap.end(), room, settings)
        prompts.append(tokens)
        room -= len(tokens)
        gap = _BATCH_GOES_ON.match(text, end)
    return prompts


def _parse_ids_at(name: str, text: bytes, start: int, room: int, settings: Settings) -> tuple[Tokens, int]:
    try:
        return core.parse_json_ids(text, start, room)
    except OverflowError:
        raise too_many_tokens(name, settings) from None
    except ValueError:
        form = "text or an array" if name in ("prompt", "input") else "an array"
        raise FieldError(f"{name}: must be {form} of integers in [0, 2^32)") from None


def too_many_prompts(name: str) -> TooLargeError:
    return TooLargeError(f"{name}: a batch of more than {MAX_PROMPTS} prompts")


def too_many_tokens(name: str, settings: Settings) -> TooLargeError:
    return TooLargeError(f"{name}: more than {settings.max_prompt_tokens} tokens (--max-prompt-tokens)")
