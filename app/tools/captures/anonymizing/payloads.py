"""Writes a batch anew from what the index reads of it. Any field that is not named here is left out."""

from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from msgspec.structs import asdict

from kvindex.app.tools.captures.anonymizing.prefixes import Prefixes
from kvindex.app.tools.captures.anonymizing.secret import PrefixState, Secret, root_of, stand_ins
from kvindex.indexer.events.decode import decode_in_full
from kvindex.indexer.events.types import Batch, Cleared, Event, Rejection, RejectReason, Removed, Stored

_NOT_MSGPACK = b"\xc1"
_STORED_ORDER = (
    *("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
    *("lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"),
)
_KEPT = frozenset(_STORED_ORDER) - {"block_hashes", "parent_block_hash", "token_ids", "extra_keys"}


class _Wire(msgspec.Struct, array_like=True):
    """A batch whose events are not yet decoded."""

    timestamp: float
    events: list[Raw]
    rank: int | None = None


class _Read(NamedTuple):
    """One event, as it came and as the index reads it."""

    raw: Raw
    event: Event | Rejection


_WIRE = msgspec.msgpack.Decoder(_Wire)
_StoredMap = msgspec.defstruct("_StoredMap", [(name, Raw, Raw()) for name in (*_STORED_ORDER, "cache_salt")])
"""Unlike a dict, it skips a key that is not text, as the index does."""
_FIELDS: msgspec.msgpack.Decoder[msgspec.Struct | list[Raw]] = msgspec.msgpack.Decoder(_StoredMap | list[Raw])


def rewrite_payload(payload: bytes, pod: str, secret: Secret, prefixes: Prefixes) -> bytes:
    """Anonymize a batch. What was unreadable stays so, for the same reason, and nothing of it is kept."""
    batch = decode_in_full(payload)
    if not isinstance(batch, Batch):
        return _NOT_MSGPACK + secret.digest(b"payload", payload)
    wire = _WIRE.decode(payload)
    events = map(_read_alone, wire.events) if batch.rejections else batch.events
    read = list(map(_Read, wire.events, events))
    by_store = iter(prefixes.states_by_store(pod, [event for _, event in read if isinstance(event, Stored)]))
    written = [
        _stored(raw, event, next(by_store), secret) if isinstance(event, Stored) else _other(event, secret)
        for raw, event in read
    ]
    return msgspec.msgpack.encode([wire.timestamp, written, wire.rank])


def _read_alone(raw: Raw) -> Event | Rejection:
    batch = decode_in_full(msgspec.msgpack.encode([0.0, [raw]]))
    if not isinstance(batch, Batch):
        return batch
    return batch.events[0] if batch.events else batch.rejections[0]


def _other(event: Removed | Cleared | Rejection, secret: Secret) -> dict[str, object]:
    if isinstance(event, Removed):
        hashes = [secret.engine_hash(each) for each in event.hashes]
        return {
            "type": "BlockRemoved",
            "block_hashes": hashes,
            "medium": event.medium,
            "group_idx": event.group,
        }
    if isinstance(event, Cleared):
        return {"type": "AllBlocksCleared"}
    return {"type": "Unknown" if event.reason is RejectReason.EVENT_TYPE else "BlockStored"}


def _stored(raw: Raw, event: Stored, states: list[PrefixState], secret: Secret) -> object:
    """Anonymize a store. It keeps its encoding and its fields, which show what the engine publishes."""
    wire = _FIELDS.decode(raw)
    pairs = zip(_STORED_ORDER, wire, strict=False) if isinstance(wire, list) else asdict(wire).items()
    given = {name: value for name, value in pairs if len(value)}
    adapter = event.adapter if isinstance(event.adapter, str) else None
    fields: dict[str, object] = {name: value for name, value in given.items() if name in _KEPT}
    fields["block_hashes"] = [secret.engine_hash(each) for each in event.hashes]
    fields["parent_block_hash"] = None if event.parent is None else secret.engine_hash(event.parent)
    fields |= _token_fields(event, stand_ins(states))
    if "extra_keys" in given:
        blocks = msgspec.msgpack.decode(given["extra_keys"]) if event.dense else None
        starts = states[:: event.form.block_size or 1]
        fields["extra_keys"] = blocks and [
            each and _extras(each, adapter, secret, root_of(starts[number]))
            for number, each in enumerate(blocks)
        ]
    if "cache_salt" in given and (salt := msgspec.msgpack.decode(given["cache_salt"])):
        fields["cache_salt"] = secret.label(salt, adapter, secret.root(salt))
    return [fields[name] for name in given] if isinstance(wire, list) else fields


def _token_fields(event: Stored, ids: list[int]) -> dict[str, object]:
    size, lookahead = event.form.block_size, event.form.lookahead
    if event.form.pairs:
        return {"token_ids": list(pairwise(ids))}
    if not lookahead:
        return {"token_ids": ids}
    ends = range(size, size * len(event.hashes) + 1, size)
    return {
        "token_ids": ids[:-lookahead],
        "lookahead_token_ids": [ids[end : end + lookahead] for end in ends],
    }


def _extras(elements: list[Any], adapter: str | None, secret: Secret, root: PrefixState) -> list[object]:
    written: list[object] = [adapter] if elements[0] == adapter else []
    for element in elements[len(written) :]:
        if isinstance(element, str):
            written.append(secret.label(element, adapter, root))
        elif isinstance(element, bytes):
            written.append(secret.digest(b"embedding", root + element))
        else:
            written.append([secret.label(element[0], adapter, root), element[1]])
    return written
