"""Encodes a modelled pod's events as vLLM's msgpack, without a Python object for each token."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from kvindex.app.tools.engine import WireEvent, stored_event
from kvindex.app.tools.simulator.workload import Job
from kvindex.indexer.buffers import EngineHashes, no_keys

_ARRAY_32 = b"\xdd"
_UINT_TAGS = {4: 0xCE, 8: 0xCF}


class StoredRange(NamedTuple):
    """The newly computed blocks of a job's prompt, from `start` up to `stop`."""

    job: Job
    start: int
    stop: int


class Eviction(NamedTuple):
    """Blocks that have left a pod's cache."""

    hashes: EngineHashes


def encode_batch(time: float, changes: Sequence[StoredRange | Eviction], block_size: int) -> bytes:
    events = [_stored(c, block_size) if isinstance(c, StoredRange) else _removed(c) for c in changes]
    return msgspec.msgpack.encode([time, events, 0])


def _stored(blocks: StoredRange, block_size: int) -> WireEvent:
    job, start, stop = blocks
    hashes = no_keys()
    for node in job.path:
        hashes += node.hashes
    return stored_event((), hashes[start - 1] if start else None, (), block_size) | {
        "block_hashes": _packed(hashes[start:stop]),
        "token_ids": _packed(job.request.tokens()[start * block_size : stop * block_size]),
        "extra_keys": None,
        "cache_salt": None if start else job.request.salt,
    }


def _removed(eviction: Eviction) -> WireEvent:
    return {"type": "BlockRemoved", "block_hashes": _packed(eviction.hashes), "medium": "GPU"}


def _packed(numbers: "array[int]") -> msgspec.Raw:
    """Encode numbers as a msgpack array.

    >>> msgspec.msgpack.decode(_packed(array("Q", [1, 2**63])))
    [1, 9223372036854775808]
    """
    width = numbers.itemsize
    items = np.empty(len(numbers), [("tag", "u1"), ("value", f">u{width}")])
    items["tag"], items["value"] = _UINT_TAGS[width], np.frombuffer(numbers, f"u{width}")
    return msgspec.Raw(_ARRAY_32 + len(numbers).to_bytes(4, "big") + items.tobytes())
