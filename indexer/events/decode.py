"""From a msgpack payload to events: vLLM's arrays (to 0.23) and maps (since 0.24), and SGLang's maps."""

from array import array
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Raw, UnsetType
from xxhash import xxh64_intdigest

from indexer import core
from indexer.buffers import Tokens
from indexer.events.extra_keys import BlockExtras, Extras, read_extras
from indexer.events.types import GPU, Cleared, Event, Form, Reason, Rejection, Removed, Stored

MAX_LOOKAHEAD = 64
MAX_RANK = 65_535

_Label = Annotated[str, Meta(max_length=64)]
_Name = Annotated[str, Meta(max_length=1024)]
_Group = Annotated[int, Meta(ge=0, le=65_535)]
_BlockSize = Annotated[int, Meta(ge=0, le=2**20)]
_Lookahead = Annotated[list[Annotated[int, Meta(ge=0, lt=2**32)]], Meta(max_length=MAX_LOOKAHEAD)]
_Window = Annotated[int, Meta(ge=1)]


class Batch(msgspec.Struct, gc=False):
    """Its events stay raw, so that a bad one costs only itself."""

    timestamp: float
    rank: int
    events: list[Raw]
    lifted: dict[int, tuple[Tokens, bool]]


class _BatchArray(msgspec.Struct, array_like=True, gc=False):
    timestamp: float
    events: list[Raw]
    rank: Annotated[int, Meta(ge=0, le=MAX_RANK)] | None = None


class _StoredArray(msgspec.Struct, tag="BlockStored", array_like=True, gc=False):
    block_hashes: Raw
    parent_block_hash: int | bytes | None
    token_ids: Raw
    block_size: _BlockSize | None
    lora_id: int | None = None
    medium: _Label | None = None
    lora_name: _Name | UnsetType | None = UNSET
    extra_keys: list[BlockExtras] | UnsetType | None = UNSET
    group_idx: _Group | None = None
    kv_cache_spec_kind: _Label | None = None
    kv_cache_spec_sliding_window: _Window | None = None


class _StoredMap(_StoredArray, tag="BlockStored", array_like=False):
    lookahead_token_ids: list[_Lookahead] | None = None
    cache_salt: str | None = None


class _RemovedArray(msgspec.Struct, tag="BlockRemoved", array_like=True, gc=False):
    block_hashes: Raw
    medium: _Label | None = None
    group_idx: _Group | None = None


class _RemovedMap(_RemovedArray, tag="BlockRemoved", array_like=False):
    pass


class _ClearedArray(msgspec.Struct, tag="AllBlocksCleared", array_like=True, gc=False):
    pass


class _ClearedMap(_ClearedArray, tag="AllBlocksCleared", array_like=False):
    pass


class _TypeArray(msgspec.Struct, array_like=True):
    type: str


class _TypeMap(_TypeArray, array_like=False):
    pass


_BATCH = msgspec.msgpack.Decoder(_BatchArray)
_MAP_EVENT = msgspec.msgpack.Decoder(_StoredMap | _RemovedMap | _ClearedMap)
_ARRAY_EVENT = msgspec.msgpack.Decoder(_StoredArray | _RemovedArray | _ClearedArray)
_MAP_TAGS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_KNOWN_TYPES = ("BlockStored", "BlockRemoved", "AllBlocksCleared")
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError, MemoryError)
_NIL = Raw(b"\xc0")
_NO_EXTRAS = Extras(None, [], False)


def decode_batch(payload: bytes) -> Batch | Rejection:
    try:
        rest, lifted = core.lift_token_ids(payload)
        wire = _BATCH.decode(rest)
        return Batch(wire.timestamp, wire.rank or 0, wire.events, lifted)
    except _UNREADABLE as error:
        return Rejection(Reason.PAYLOAD, f"not a msgpack event batch: {error}")


def decode_events(batch: Batch) -> tuple[list[Event], list[Rejection]]:
    events: list[Event] = []
    rejections: list[Rejection] = []
    for number, raw in enumerate(batch.events):
        is_map = memoryview(raw)[0] in _MAP_TAGS
        try:
            wire = (_MAP_EVENT if is_map else _ARRAY_EVENT).decode(raw)
            if isinstance(wire, _StoredArray):
                events.append(_stored(wire, *_token_ids(wire.token_ids, batch.lifted.get(number))))
            elif isinstance(wire, _RemovedArray):
                hashes = core.parse_msgpack_hashes(wire.block_hashes)
                events.append(Removed((wire.medium or GPU).upper(), wire.group_idx or 0, hashes))
            else:
                events.append(Cleared())
        except _UNREADABLE as error:
            rejections.append(_rejection(raw, is_map, error))
    return events, rejections


def _rejection(raw: Raw, is_map: bool, error: Exception) -> Rejection:
    try:
        name = msgspec.msgpack.decode(raw, type=_TypeMap if is_map else _TypeArray).type
    except _UNREADABLE:
        return Rejection(Reason.EVENT, "an event with no type")
    if name in _KNOWN_TYPES:
        return Rejection(Reason.EVENT, f"a malformed {name}: {error}")
    return Rejection(Reason.EVENT_TYPE, f"the unknown event type {name[:64]!r}")


def _token_ids(raw: Raw, lifted: tuple[Tokens, bool] | None) -> tuple[Tokens, bool]:
    return (lifted or (array("I"), False)) if raw == _NIL else core.parse_msgpack_ids(raw)


def _stored(wire: _StoredArray, tokens: Tokens, pairs: bool) -> Stored:
    hashes = core.parse_msgpack_hashes(wire.block_hashes)
    medium = (wire.medium or GPU).upper()
    block_size = wire.block_size or 0
    dense = _is_dense(wire, medium, len(hashes), len(tokens) - pairs)
    adapter = wire.lora_name or None
    parent = wire.parent_block_hash
    if parent is not None:
        parent = parent % 2**64 if isinstance(parent, int) else xxh64_intdigest(parent)

    salt, marks, bare_media = _NO_EXTRAS
    if dense and wire.extra_keys and any(wire.extra_keys):
        if len(wire.extra_keys) != len(hashes):
            raise ValueError("extra_keys must have one entry for each hash")
        salt, marks, bare_media = read_extras(wire.extra_keys, block_size, adapter, at_root=parent is None)

    lookahead = int(pairs)
    shows_salt = shows_media = wire.extra_keys is not UNSET
    if isinstance(wire, _StoredMap):
        # vLLM's maps hold `lora_name` even when it is nil. SGLang's leave it out, and never show media.
        shows_salt, shows_media = True, shows_media or wire.lora_name is None
        salt = salt or wire.cache_salt
        if dense and wire.lookahead_token_ids and not pairs:
            lookahead = _append_lookahead(tokens, wire.lookahead_token_ids, len(hashes))

    form = Form(
        medium,
        wire.group_idx or 0,
        block_size,
        wire.kv_cache_spec_kind,
        wire.kv_cache_spec_sliding_window,
        bool(tokens),
        lookahead,
        pairs,
        shows_salt,
        shows_media,
        bare_media,
    )
    return Stored(form, hashes, parent, tokens, dense, adapter or wire.lora_id or None, salt, marks)


def _is_dense(wire: _StoredArray, medium: str, num_hashes: int, num_tokens: int) -> bool:
    """Only an offload tier may leave out the tokens, and only a window or Mamba group some hashes."""
    if not num_tokens:
        if num_hashes and medium == GPU:
            raise ValueError("a GPU store has no token_ids")
        return False
    block_size = wire.block_size
    if block_size and num_hashes * block_size == num_tokens:
        return True
    kind = wire.kv_cache_spec_kind
    may_skip = kind != "full_attention" if kind else wire.group_idx is not None
    if not block_size or num_tokens % block_size or num_hashes * block_size > num_tokens or not may_skip:
        raise ValueError(f"{num_tokens} tokens do not make {num_hashes} blocks of {block_size}")
    return False


def _append_lookahead(tokens: Tokens, per_block: list[list[int]], num_hashes: int) -> int:
    """Each block's lookahead is the start of the next block, so only the last one's is news."""
    if len(per_block) != num_hashes or len(per_block[0]) != len(per_block[-1]):
        raise ValueError("lookahead_token_ids must have one list of one length for each hash")
    tokens.extend(per_block[-1])
    return len(per_block[-1])
