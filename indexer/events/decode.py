"""The decoder of event batches: vLLM's arrays (to 0.23) and maps (since 0.24), and others' like them."""

from array import array
from typing import Annotated, TypeVar

import msgspec
from msgspec import UNSET, Meta, Raw, UnsetType
from xxhash import xxh64_intdigest

from kvindex.indexer import core
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.events.extra_keys import BlockExtras, Extras, read_extras
from kvindex.indexer.events.publishers import ForeignEventError, medium_of, publisher_of
from kvindex.indexer.events.templates import Templates, learn_template
from kvindex.indexer.events.types import (
    GPU,
    LMCACHE,
    Batch,
    Cleared,
    Event,
    Form,
    Publisher,
    Rejection,
    RejectReason,
    Removed,
    Stored,
)

MAX_EVENTS = 131_072
MAX_REJECTIONS = 1000
MAX_PER_BLOCK_BYTES = 4 * 2**20
"""Of a store's `extra_keys` or `lookahead_token_ids`, each byte of which can become a Python object."""
MAX_LOOKAHEAD = 64
MAX_RANK = 65_535
MAX_GROUP = 65_535
MAX_BLOCK_SIZE = 2**20
MAX_LABEL_LENGTH = 64
MAX_ADAPTER_LENGTH = 1024

_NIL, _ABSENT = Raw(b"\xc0"), Raw(b"")

_T = TypeVar("_T")
_Label = Annotated[str, Meta(max_length=MAX_LABEL_LENGTH)]
_Name = Annotated[str, Meta(max_length=MAX_ADAPTER_LENGTH)]
_Group = Annotated[int, Meta(ge=0, le=MAX_GROUP)]
_BlockSize = Annotated[int, Meta(ge=0, le=MAX_BLOCK_SIZE)]
_Lookahead = Annotated[list[Annotated[int, Meta(ge=0, lt=2**32)]], Meta(max_length=MAX_LOOKAHEAD)]
_Window = Annotated[int, Meta(ge=1)]


class _BatchHead(msgspec.Struct, array_like=True, gc=False):
    timestamp: float
    events: Raw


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
    extra_keys: Raw = _ABSENT
    group_idx: _Group | None = None
    kv_cache_spec_kind: _Label | None = None
    kv_cache_spec_sliding_window: _Window | None = None


class _StoredMap(_StoredArray, tag="BlockStored", array_like=False):
    lookahead_token_ids: Raw = _ABSENT
    cache_salt: str | None = None
    locality: _Label | None = None
    ownership: _Label | None = None


class _RemovedArray(msgspec.Struct, tag="BlockRemoved", array_like=True, gc=False):
    block_hashes: Raw
    medium: _Label | None = None
    group_idx: _Group | None = None


class _RemovedMap(_RemovedArray, tag="BlockRemoved", array_like=False):
    locality: _Label | None = None
    ownership: _Label | None = None


class _ClearedArray(msgspec.Struct, tag="AllBlocksCleared", array_like=True, gc=False):
    pass


class _ClearedMap(_ClearedArray, tag="AllBlocksCleared", array_like=False):
    pass


class _TypeArray(msgspec.Struct, array_like=True):
    type: str


class _TypeMap(_TypeArray, array_like=False):
    pass


class _StoredTierArray(msgspec.Struct, tag="BlockStored", array_like=True):
    block_hashes: Raw
    parent_block_hash: Raw
    token_ids: Raw
    block_size: Raw
    lora_id: Raw
    medium: _Label | None


class _RemovedTierArray(msgspec.Struct, tag="BlockRemoved", array_like=True):
    block_hashes: Raw
    medium: _Label | None


class _TierMap(msgspec.Struct):
    medium: _Label | None = None
    locality: _Label | None = None
    ownership: _Label | None = None


_BATCH = msgspec.msgpack.Decoder(_BatchArray)
_MAP_EVENT = msgspec.msgpack.Decoder(_StoredMap | _RemovedMap | _ClearedMap)
_ARRAY_EVENT = msgspec.msgpack.Decoder(_StoredArray | _RemovedArray | _ClearedArray)
_TIER_MAP = msgspec.msgpack.Decoder(_TierMap)
_TIER_ARRAY = msgspec.msgpack.Decoder(_StoredTierArray | _RemovedTierArray)
_EXTRA_KEYS = msgspec.msgpack.Decoder(list[BlockExtras])
_LOOKAHEADS = msgspec.msgpack.Decoder(list[_Lookahead])
_MAP_TAGS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_BIN_HEAD_BYTES = {0xC4: 2, 0xC5: 3, 0xC6: 5}
_KNOWN_TYPES = ("BlockStored", "BlockRemoved", "AllBlocksCleared")
_UNREADABLE = (msgspec.DecodeError, ValueError, TypeError, RecursionError, MemoryError)
"""Older msgspec raises TypeError for a map whose key is a map."""
_NO_EXTRAS = Extras(None, (), False)
_TEMPLATES: Templates = {}


def decode_batch(payload: bytes, default_rank: int = 0, places: list[int] | None = None) -> Batch | Rejection:
    """Decode a batch. Removals in a row that differ only in their hashes may come as one event.

    If any do, `places` has been given each event's place in the payload.
    """
    batch = core.read_batch(
        payload, default_rank, MAX_EVENTS, _TEMPLATES, _decode_and_learn, Batch, Stored, Removed, places
    )
    return decode_in_full(payload, default_rank) if batch is None or batch.rank > MAX_RANK else batch


def _decode_and_learn(text: bytes, key: bytes | None) -> Event | None:
    events, rejections = _decode_events([Raw(text)])
    if events and key:
        learn_template(_TEMPLATES, key, events[0])
    return None if rejections else events[0]


def decode_in_full(payload: bytes, default_rank: int = 0) -> Batch | Rejection:
    try:
        if len(payload) > MAX_EVENTS and (count := _count_events(payload)) > MAX_EVENTS:
            return Rejection(RejectReason.LIMIT, f"a batch of {count} events; the limit is {MAX_EVENTS}")
        wire = _BATCH.decode(payload)
    except _UNREADABLE as error:
        return Rejection(RejectReason.PAYLOAD, f"not a msgpack event batch: {error}")
    return Batch(
        wire.timestamp, default_rank if wire.rank is None else wire.rank, *_decode_events(wire.events)
    )


def _count_events(payload: bytes) -> int:
    """Count a batch's events without making an object for each. Only a 32-bit length can be too long."""
    head = memoryview(msgspec.msgpack.decode(payload, type=_BatchHead).events)[:5]
    return int.from_bytes(head[1:], "big") if head[0] == 0xDD else 0


def _decode_events(raws: list[Raw]) -> tuple[list[Event], list[Rejection]]:
    """Decode events one at a time, so that a bad one costs only itself."""
    events: list[Event] = []
    rejections: list[Rejection] = []
    for raw in map(unwrap_event, raws):
        is_map = memoryview(raw)[0] in _MAP_TAGS
        try:
            wire = (_MAP_EVENT if is_map else _ARRAY_EVENT).decode(raw)
            if isinstance(wire, _StoredArray):
                events.append(_stored(wire, *_token_ids(wire.token_ids)))
            elif isinstance(wire, _RemovedArray):
                hashes = core.parse_msgpack_hashes(wire.block_hashes)
                events.append(Removed(_medium(wire), wire.group_idx or 0, hashes))
            else:
                events.append(Cleared())
        except _UNREADABLE as error:
            rejections.append(_rejection(raw, is_map, error))
            if len(rejections) >= MAX_REJECTIONS:
                rejections.append(
                    Rejection(RejectReason.LIMIT, f"the rest of a batch with {MAX_REJECTIONS} bad events")
                )
                break
    return events, rejections


def unwrap_event(raw: Raw) -> Raw:
    """Take an event out of its `bin`. llm-d's storage packs each one before it packs the batch."""
    head = _BIN_HEAD_BYTES.get(memoryview(raw)[0])
    return Raw(memoryview(raw)[head:]) if head and len(raw) > head else raw


def _medium(wire: _StoredArray | _RemovedArray | _TierMap | _StoredTierArray | _RemovedTierArray) -> str:
    return medium_of(wire.medium, getattr(wire, "locality", None), getattr(wire, "ownership", None))


def _rejection(raw: Raw, is_map: bool, error: Exception) -> Rejection:
    try:
        name = msgspec.msgpack.decode(raw, type=_TypeMap if is_map else _TypeArray).type
    except _UNREADABLE:
        return Rejection(RejectReason.EVENT, "an event with no type")
    if name not in _KNOWN_TYPES:
        return Rejection(RejectReason.EVENT_TYPE, f"the unknown event type {name[:64]!r}")
    try:
        medium = _medium((_TIER_MAP if is_map else _TIER_ARRAY).decode(raw))
    except ForeignEventError as foreign:
        return Rejection(RejectReason.TIER, str(foreign))
    except _UNREADABLE:
        medium = GPU
    if medium == GPU:
        return Rejection(RejectReason.EVENT, f"a malformed {name}: {error}")
    return Rejection(RejectReason.TIER, f"a malformed {name} of the medium {medium!r}: {error}", medium)


def _token_ids(raw: Raw) -> tuple[Tokens, bool]:
    return (array("I"), False) if raw == _NIL else core.parse_msgpack_ids(raw)


def _stored(wire: _StoredArray, tokens: Tokens, pairs: bool) -> Stored:
    hashes = core.parse_msgpack_hashes(wire.block_hashes)
    medium = _medium(wire)
    block_size = wire.block_size or 0
    publisher = Publisher.ENGINE if medium == GPU else _publisher(wire, medium, bool(tokens))
    if publisher in LMCACHE and len(hashes) == 1 and len(tokens) == block_size + 1 and not pairs:
        tokens.pop()  # It cuts a chunk's ids one too late.
    dense = _is_dense(wire, medium, len(hashes), len(tokens) - pairs)
    adapter = wire.lora_name or None
    parent = wire.parent_block_hash
    if parent is not None:
        parent = parent % 2**64 if isinstance(parent, int) else xxh64_intdigest(parent)

    salt, marks, bare_media = _NO_EXTRAS
    if dense and any(extra_keys := _per_block(wire.extra_keys, _EXTRA_KEYS)):
        if len(extra_keys) != len(hashes):
            raise ValueError("extra_keys must have one entry for each hash")
        salt, marks, bare_media = read_extras(extra_keys, block_size, adapter, at_root=not parent)

    lookahead = int(pairs)
    shows_salt = shows_media = wire.extra_keys != _ABSENT
    if isinstance(wire, _StoredMap):
        # vLLM's maps hold `lora_name` even when it is nil. SGLang's leave it out, and never show media.
        shows_salt, shows_media = True, shows_media or wire.lora_name is None
        if wire.cache_salt and not salt:
            salt = wire.cache_salt
        if dense and not pairs and any(per_block := _per_block(wire.lookahead_token_ids, _LOOKAHEADS)):
            lookahead = _append_lookahead(tokens, per_block, len(hashes))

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
        publisher,
    )
    return Stored(form, hashes, parent, tokens, dense, adapter or wire.lora_id or None, salt, marks)


def _publisher(wire: _StoredArray, medium: str, has_tokens: bool) -> Publisher:
    return publisher_of(
        medium,
        wire.medium,
        has_tokens=has_tokens,
        has_group=wire.group_idx is not None,
        has_kind=wire.kv_cache_spec_kind is not None,
        is_local=isinstance(wire, _StoredMap) and bool(wire.locality),
    )


def _per_block(raw: Raw, decoder: msgspec.msgpack.Decoder[list[_T]]) -> list[_T]:
    if len(raw) > MAX_PER_BLOCK_BYTES:
        raise ValueError(f"extra_keys or lookahead_token_ids takes more than {MAX_PER_BLOCK_BYTES} bytes")
    return [] if raw in (_ABSENT, _NIL) else decoder.decode(raw)


def _is_dense(wire: _StoredArray, medium: str, num_hashes: int, num_tokens: int) -> bool:
    """Tell whether a store has a hash for every block of its tokens.

    Only an offload tier may leave out the tokens, and only a window or Mamba group some hashes.
    """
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
    """Append the last block's lookahead. That of any other is the start of the next block."""
    if len(per_block) != num_hashes or len(per_block[0]) != len(per_block[-1]):
        raise ValueError("lookahead_token_ids must have one list of one length for each hash")
    tokens.extend(per_block[-1])
    return len(per_block[-1])
