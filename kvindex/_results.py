"""What the clients return, beside rankings, and how a reply is read into it."""

from collections.abc import Sequence
from enum import Enum
from functools import cache
from typing import Any, TypeVar, get_args, get_origin

import msgspec

from kvindex.indexer.scoring.types import Caveat, MediaItem, Ranking

_T = TypeVar("_T")


class Pick(Ranking, kw_only=True):
    """A ranking, and the pod that was picked and claimed, with its figures from before the claim."""

    pod: str
    dp_rank: int
    cached_tokens: int
    claimed_tokens: int
    claim_id: str


class Claim(msgspec.Struct):
    """The rank that was claimed, how many tokens the claim covers, and for how many seconds."""

    pod: str
    dp_rank: int
    claimed_tokens: int
    expires_in: float
    claim_id: str


class Feedback(msgspec.Struct):
    """How a prediction compares with the engine's count."""

    verdict: str


class Tokenized(msgspec.Struct, omit_defaults=True):
    """The ids that a score would use. For a batch they are a list of lists, and `count` is their sum."""

    token_ids: list[Any]
    count: int
    mm_items: Sequence[MediaItem] = ()
    warnings: list[Caveat] = msgspec.field(default_factory=list)


def decode(content: bytes, kind: type[_T]) -> _T:
    """Read a reply. A later release's fields are passed over, and its states and causes stay strings.

    Raises ValueError, TypeError or RecursionError if it is no such reply.
    """
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.ValidationError:
        result: _T = _with_any_codes(msgspec.json.decode(content), kind)
        return result


_fields_of = cache(msgspec.structs.fields)


def _with_any_codes(value: object, kind: Any) -> Any:
    if isinstance(value, list) and get_origin(kind) is list:
        return [_with_any_codes(item, get_args(kind)[0]) for item in value]
    if isinstance(value, dict) and isinstance(kind, msgspec.StructMeta):
        given = [field for field in _fields_of(kind) if field.name in value]
        return kind(**{field.name: _with_any_codes(value[field.name], field.type) for field in given})
    if isinstance(kind, type(Enum)) and value not in list[object](kind):
        kind = str
    return msgspec.convert(value, kind)
