"""Replaces what a capture tells of its prompts, so that every match and every answer stays."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from msgspec.structs import asdict, replace

from kvindex.app.captures.cached_hashes import CachedHashes
from kvindex.app.captures.capture import DroppedLine, MessageLine, QueryLine, TimedLine
from kvindex.app.captures.prefixes import Prefixes, Run, chain, root_of
from kvindex.app.captures.secret import PrefixState, Secret, TokenIds
from kvindex.indexer.buffers import EngineHashes, Keys
from kvindex.indexer.events.decode import decode_batch, decode_in_full, unwrap_event
from kvindex.indexer.events.topics import read_topic
from kvindex.indexer.events.types import Batch, Cleared, Event, Rejection, RejectReason, Removed, Stored

SPARE_PREFIXES = 2**18
"""So many more than are needed may gather before any is forgotten."""

_NOT_MSGPACK = b"\xc1"
_UINT32_ITEM = np.dtype([("tag", "u1"), ("value", ">u4")])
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
        self._cached = CachedHashes()
        self._num_kept = 0
        """How many prefixes were left when some were last forgotten."""
        self._adapters: set[object] = set()

    def study(self, records: Iterable[TimedLine]) -> None:
        """Read ahead through all that is to be rewritten."""
        for record in records:
            if isinstance(record, MessageLine) and isinstance(batch := _batch_of(record), Batch):
                stores = [event for event in batch.events if isinstance(event, Stored)]
                self._prefixes.study(pod := _pod_of(record), stores)
                self._note(pod, batch.rank, record.seq, batch.events)
                self._adapters.update(store.adapter for store in stores)
            elif isinstance(record, DroppedLine):
                self._cached.drop(record.pod, record.dp_rank)
        self._prefixes.end_study()
        self._cached = CachedHashes()

    def rewrite(self, record: TimedLine) -> TimedLine:
        if isinstance(record, MessageLine):
            return replace(record, payload=self._payload(record))
        if isinstance(record, DroppedLine):
            self._cached.drop(record.pod, record.dp_rank)
        return self._query(record) if isinstance(record, QueryLine) else record

    def _note(self, pod: str, rank: int, seq: int, events: Iterable[Event | Rejection]) -> None:
        """Follow what is cached, and now and then forget the rest, so that memory follows the live blocks."""
        self._cached.note(pod, rank, seq, events)
        if len(self._prefixes) > self._num_kept + max(self._num_kept // 2, SPARE_PREFIXES):
            self._prefixes.keep_only(self._cached.worth_keeping())
            self._num_kept = len(self._prefixes)

    def _payload(self, line: MessageLine) -> bytes:
        """Write a batch anew from what the index reads of it. Any field that is not named here is left out.

        What was unreadable stays so, for the same reason, and nothing of it is kept.
        """
        payload, pod, places, secret = line.payload, _pod_of(line), list[int](), self._secret
        if not isinstance(batch := _batch_of(line, places), Batch):
            return _NOT_MSGPACK + secret.digest(b"payload", payload)
        wire = _WIRE.decode(payload)
        raws = wire.events
        if not batch.rejections and len(batch.events) < len(raws):
            raws = [raws[place] for place in places]
        raws, events = _joined(raws, map(_read_alone, raws) if batch.rejections else batch.events)
        by_store = self._prefixes.runs_by_store(pod, [e for e in events if isinstance(e, Stored)])
        self._note(pod, batch.rank, line.seq, events)
        ids, new_hashes = secret.stand_ins(_links(by_store), _hashes(events))
        runs, hashes, written = iter(by_store), iter(new_hashes), []
        for raw, event in zip(raws, events, strict=True):
            if isinstance(event, Stored):
                own, ids = ids[: len(event.tokens)], ids[len(event.tokens) :]
                written.append(_stored(raw, event, next(runs), own, hashes, secret))
            else:
                written.append(_other(event, hashes))
        return msgspec.msgpack.encode([wire.timestamp, written, wire.rank])

    def _query(self, query: QueryLine) -> QueryLine:
        secret, request = self._secret, query.request
        adapter = request.lora or (request.model if request.model in self._adapters else None)
        root = secret.root(request.cache_salt)
        media = [replace(item, id=secret.label(item.id, adapter, root)) for item in request.mm_items or ()]
        salt = request.cache_salt and secret.label(request.cache_salt, adapter, root)
        tokens = secret.stand_ins(chain(root, array("I", query.token_ids)).links, _hashes(()))[0]
        return replace(
            query,
            token_ids=tokens.tolist(),
            request=replace(request, cache_salt=salt, mm_items=media or None),
        )


def _batch_of(message: MessageLine, places: list[int] | None = None) -> Batch | Rejection:
    return decode_batch(message.payload, message.default_rank or 0, places)


def _pod_of(message: MessageLine) -> str:
    origin = read_topic(message.topic, message.pod, message.model)
    return origin.pod if origin else ""


def _read_alone(raw: Raw) -> Event | Rejection:
    batch = decode_in_full(msgspec.msgpack.encode([0.0, [raw]]))
    if not isinstance(batch, Batch):
        return batch
    return batch.events[0] if batch.events else batch.rejections[0]


def _joined(
    raws: list[Raw], events: Iterable[Event | Rejection]
) -> tuple[list[Raw], list[Event | Rejection]]:
    """Make one event of consecutive removals from one place. vLLM sends one for each block."""
    kept_raws, kept, last = [], list[Event | Rejection](), None
    for raw, event in zip(raws, events, strict=True):
        if type(event) is not Removed:
            last = None
        elif last is not None and event.medium == last.medium and event.group == last.group:
            last.hashes.extend(event.hashes)
            continue
        else:
            last = event
        kept_raws.append(raw)
        kept.append(event)
    return kept_raws, kept


def _links(by_store: list[list[Run]]) -> Keys:
    return array("Q", b"".join([run.links for runs in by_store for run in runs]))


def _hashes(events: Iterable[Event | Rejection]) -> EngineHashes:
    """List the events' hashes, with each store's parent after its own."""
    hashes = EngineHashes(array("Q"))
    for event in events:
        if isinstance(event, Removed):
            hashes.extend(event.hashes)
        elif isinstance(event, Stored):
            hashes.extend(event.hashes)
            hashes.append(event.parent or 0)
    return hashes


def _other(event: Removed | Cleared | Rejection, hashes: Iterator[int]) -> dict[str, object]:
    if isinstance(event, Removed):
        return {
            "type": "BlockRemoved",
            "block_hashes": [*islice(hashes, len(event.hashes))],
            "medium": event.medium,
            "group_idx": event.group,
        }
    if isinstance(event, Cleared):
        return {"type": "AllBlocksCleared"}
    if event.reason is RejectReason.TIER:
        return {"type": "BlockStored", "medium": event.medium, "ownership": None if event.medium else "other"}
    return {"type": "Unknown" if event.reason is RejectReason.EVENT_TYPE else "BlockStored"}


def _stored(
    raw: Raw, event: Stored, runs: list[Run], ids: TokenIds, hashes: Iterator[int], secret: Secret
) -> object:
    """Anonymize a store. It keeps its encoding and its fields, which show what the engine publishes."""
    wire = _FIELDS.decode(unwrap_event(raw))
    pairs = zip(_STORED_ORDER, wire, strict=False) if isinstance(wire, list) else asdict(wire).items()
    given = {name: value for name, value in pairs if len(value)}
    adapter = event.adapter if isinstance(event.adapter, str) else None
    fields: dict[str, object] = {name: value for name, value in given.items() if name in _KEPT}
    *fields["block_hashes"], parent = islice(hashes, len(event.hashes) + 1)
    fields["parent_block_hash"] = None if event.parent is None else parent
    fields |= _token_fields(event, ids)
    if "extra_keys" in given:
        blocks = msgspec.msgpack.decode(given["extra_keys"]) if event.dense else None
        if blocks and any(blocks):
            size = event.form.block_size
            roots = [root_of(run.start) for run in runs for _ in range(len(run.links) // size)]
            blocks = [each and _extras(each, adapter, secret, roots[n]) for n, each in enumerate(blocks)]
        fields["extra_keys"] = blocks
    if "cache_salt" in given and (salt := msgspec.msgpack.decode(given["cache_salt"])):
        fields["cache_salt"] = secret.label(salt, adapter, secret.root(salt))
    return [fields[name] for name in given] if isinstance(wire, list) else fields


def _token_fields(event: Stored, ids: TokenIds) -> dict[str, object]:
    size, lookahead = event.form.block_size, event.form.lookahead
    if event.form.pairs:
        return {"token_ids": list(pairwise(ids.tolist()))}
    if not lookahead:
        return {"token_ids": _packed(ids)}
    ends = range(size, size * len(event.hashes) + 1, size)
    return {
        "token_ids": _packed(ids[:-lookahead]),
        "lookahead_token_ids": [ids[end : end + lookahead].tolist() for end in ends],
    }


def _packed(ids: TokenIds) -> Raw:
    """Write ids as a msgpack array, without making a Python object of each."""
    items = np.empty(len(ids), _UINT32_ITEM)
    items["tag"], items["value"] = 0xCE, ids
    return Raw(b"\xdd" + len(ids).to_bytes(4) + items.tobytes())


def _extras(elements: list[Any], adapter: str | None, secret: Secret, root: PrefixState) -> list[object]:
    written: list[object] = [adapter] if elements[0] == adapter else []
    for element in elements[len(written) :]:
        if isinstance(element, str):
            written.append(secret.label(element, adapter, root))
        elif isinstance(element, bytes):
            written.append(secret.digest(b"embedding", root.to_bytes(16) + element))
        else:
            written.append([secret.label(element[0], adapter, root), element[1]])
    return written
