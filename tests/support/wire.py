"""Events as engines write them. Blocks are 4 tokens long unless a test says otherwise."""

from collections.abc import Sequence
from typing import Any

from kvindex.app.tools.engine import WireEvent
from kvindex.indexer.buffers import EngineHashes
from kvindex.indexer.events.types import Batch, Event, Removed

B = 4
PROMPT = list(range(100, 100 + 4 * B + 1))
"""Four blocks, and the token that the engine always computes."""
HASHES = [11, 12, 13, 14]

_ARRAY_FIELDS = {
    "BlockStored": [
        *("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium", "lora_name"),
        *("extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window"),
    ],
    "BlockRemoved": ["block_hashes", "medium", "group_idx"],
    "AllBlocksCleared": [],
}
CLEARED = {"type": "AllBlocksCleared"}


def stored(
    hashes: Sequence[Any] = HASHES,
    tokens: Sequence[int] | None = None,
    parent: object = None,
    size: int = B,
    **fields: Any,
) -> WireEvent:
    return {
        "type": "BlockStored",
        "block_hashes": list(hashes),
        "parent_block_hash": parent,
        "token_ids": PROMPT[: len(hashes) * size] if tokens is None else tokens,
        "block_size": size,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        **fields,
    }


def blocks(start: int, stop: int, **fields: Any) -> WireEvent:
    """A store of blocks `start` to `stop` of PROMPT."""
    return stored(
        HASHES[start:stop], PROMPT[start * B : stop * B], HASHES[start - 1] if start else None, **fields
    )


def tokenless(*hashes: object, medium: str = "CPU", **fields: Any) -> WireEvent:
    return stored(hashes, [], size=0, medium=medium, **fields)


def removed(*hashes: object, medium: str = "GPU", **fields: Any) -> WireEvent:
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": medium, **fields}


def as_array(event: dict[str, Any], fields: int | None = None) -> list[Any]:
    """The encoding of vLLM up to 0.23. Older versions have only the first few `fields`."""
    return [event["type"], *(event.get(name) for name in _ARRAY_FIELDS[event["type"]][:fields])]


def as_sglang(event: WireEvent) -> WireEvent:
    return {name: value for name, value in event.items() if name != "lora_name" or value}


def with_removals_joined(batch: object) -> object:
    """A decoded batch in which removals in a row from one holder are one event, however many were before."""
    if not isinstance(batch, Batch):
        return batch
    events: list[Event] = []
    for event in batch.events:
        last = events[-1] if events else None
        if (
            type(last) is Removed
            and type(event) is Removed
            and (last.medium, last.group) == (event.medium, event.group)
        ):
            events[-1] = Removed(last.medium, last.group, EngineHashes(last.hashes + event.hashes))
        else:
            events.append(event)
    return Batch(batch.timestamp, batch.rank, events, batch.rejections)
