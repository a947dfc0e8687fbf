"""Replaces what a capture tells of its prompts, so that every match and every answer stays."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import asdict, replace

from kvindex.app.captures.capture import MessageLine, QueryLine, TimedLine
from kvindex.app.captures.prefixes import Prefixes, PrefixState, Secret, chain, root_of, stand_ins
from kvindex.indexer.events.decode import decode_batch, decode_in_full, unwrap_event
from kvindex.indexer.events.topics import read_topic
from kvindex.indexer.events.types import Batch, Cleared, Event, Rejection, RejectReason, Removed, Stored

_NOT_MSGPACK = b"\xc1"
_STORED_ORDER = (
    *("type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
    *("lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"),
)
_MAP_FIELDS = (*_STORED_ORDER, "locality", "ownership")
_KEPT = frozenset(_MAP_FIELDS) - {"block_hashes", "parent_block_hash", "token_ids", "extra_keys"}


class _Wire(msgspec.Struct, array_like=True):
    """A batch whose events are not yet decoded."""

    timestamp: float
    events: list[Raw]
    rank: int | None = None


_WIRE = msgspec.msgpack.Decoder(_Wire)
_StoredMap = msgspec.defstruct("_StoredMap", [(name, Raw, Raw()) for name in (*_MAP_FIELDS, "cache_salt")])
"""Unlike a dict, it skips a key that is not text, as the index does."""
_FIELDS: msgspec.msgpack.Decoder[msgspec.Struct | list[Raw]] = msgspec.msgpack.Decoder(_StoredMap | list[Raw])


class Anonymizer:
    """Replaces a record's token ids, hashes, salts and media ids with stand-ins.

    A token's stand-in depends on the key, on the salt and on every token up to it. So prompts of one salt
    agree exactly as far as they did before, and a word has another id at each place.
    """

    def __init__(self) -> None:
        self._secret = Secret()
        self._prefixes = Prefixes(self._secret)
        self._adapters: set[object] = set()

    def study(self, records: Iterable[TimedLine]) -> None:
        """Read ahead through all that is to be rewritten."""
        for record in records:
            if isinstance(record, MessageLine) and isinstance(batch := decode_batch(record.payload), Batch):
                stores = [event for event in batch.events if isinstance(event, Stored)]
                self._prefixes.study(_pod_of(record), stores)
                self._adapters.update(store.adapter for store in stores)
        self._prefixes.end_study()

    def rewrite(self, record: TimedLine) -> TimedLine:
        if isinstance(record, MessageLine):
            return replace(record, payload=self._payload(record.payload, _pod_of(record)))
        return self._query(record) if isinstance(record, QueryLine) else record

    def _payload(self, payload: bytes, pod: str) -> bytes:
        """Write a batch anew from what the index reads of it. Any field that is not named here is left out.

        What was unreadable stays so, for the same reason, and nothing of it is kept.
        """
        batch, secret = decode_in_full(payload), self._secret
        if not isinstance(batch, Batch):
            return _NOT_MSGPACK + secret.digest(b"payload", payload)
        wire = _WIRE.decode(payload)
        events = list(map(_read_alone, wire.events) if batch.rejections else batch.events)
        by_store = iter(self._prefixes.states_by_store(pod, [e for e in events if isinstance(e, Stored)]))
        written = [
            _stored(raw, event, next(by_store), secret)
            if isinstance(event, Stored)
            else _other(event, secret)
            for raw, event in zip(wire.events, events, strict=True)
        ]
        return msgspec.msgpack.encode([wire.timestamp, written, wire.rank])

    def _query(self, query: QueryLine) -> QueryLine:
        secret, request = self._secret, query.request
        adapter = request.lora or (request.model if request.model in self._adapters else None)
        root = secret.root(request.cache_salt)
        media = [replace(item, id=secret.label(item.id, adapter, root)) for item in request.mm_items or ()]
        salt = request.cache_salt and secret.label(request.cache_salt, adapter, root)
        return replace(
            query,
            token_ids=stand_ins(chain(root, query.token_ids)),
            request=replace(request, cache_salt=salt, mm_items=media or None),
        )


def _pod_of(message: MessageLine) -> str:
    origin = read_topic(message.topic, message.pod, message.model)
    return origin.pod if origin else ""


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
    if event.reason is RejectReason.TIER:
        return {"type": "BlockStored", "medium": event.medium, "ownership": None if event.medium else "other"}
    return {"type": "Unknown" if event.reason is RejectReason.EVENT_TYPE else "BlockStored"}


def _stored(raw: Raw, event: Stored, states: list[PrefixState], secret: Secret) -> object:
    """Anonymize a store. It keeps its encoding and its fields, which show what the engine publishes."""
    wire = _FIELDS.decode(unwrap_event(raw))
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
