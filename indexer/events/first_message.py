"""The first message of llm-d's inference simulator, which has the number 1 where engines have 0."""

import msgspec
from msgspec import UNSET, Raw, UnsetType

_WIDE_ID = 0xCE
"""The simulator gives every token id 32 bits. Engines' encoders give a small one fewer."""


class _Batch(msgspec.Struct, array_like=True):
    timestamp: float
    events: list[Raw]


class _StoredArray(msgspec.Struct, array_like=True):
    type: str
    block_hashes: Raw
    parent_block_hash: int | None


class _StoredMap(msgspec.Struct):
    parent_block_hash: None
    token_ids: Raw
    lora_id: int | UnsetType | None = UNSET


def is_simulators_first(payload: bytes) -> bool:
    """Tell whether a batch begins with a prompt's first block, spelt as only the simulator spells it."""
    try:
        event = msgspec.msgpack.decode(payload, type=_Batch).events[0]
        if memoryview(event)[0] & 0xF0 == 0x90:
            return msgspec.msgpack.decode(event, type=_StoredArray).parent_block_hash == 0
        store = msgspec.msgpack.decode(event, type=_StoredMap)
    except (msgspec.DecodeError, ValueError, TypeError, IndexError, RecursionError):
        return False
    ids = bytes(store.token_ids)
    ids = ids[{0xDC: 3, 0xDD: 5}.get(ids[0], 1) :]
    are_wide = set(ids[::5]) == {_WIDE_ID}
    return are_wide and (store.lora_id is UNSET or bytes([_WIDE_ID, 0, 0]) in ids)
