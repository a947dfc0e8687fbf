"""The lookup of block keys in the shards, which map them to holder sets. See `shard.lua`."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, groupby, pairwise

import numpy as np

from kvindex.indexer.backends.redis.client import Command, Reply
from kvindex.indexer.backends.redis.schema import SHARD_SHIFT, SHARDS, KeyNames, shards_digest
from kvindex.indexer.buffers import Keys, no_keys
from kvindex.indexer.scoring.lookup import Runs

_HMGET = b"*%d\r\n$5\r\nHMGET\r\n$%d\r\n%s\r\n%s$2\r\nid\r\n"
_FIELD = np.dtype([("size", "S4"), ("key", "<u8"), ("end", "S2")])


class Lookup:
    """One HMGET for each shard, which also reads the shard's identity, so that a lost one is no miss."""

    def __init__(self, names: KeyNames, asked: Sequence[Keys]) -> None:
        self._lengths = [len(keys) for keys in asked]
        keys = np.frombuffer(sum(asked, no_keys()), np.uint64)
        shards = (keys >> np.uint64(SHARD_SHIFT)).astype(np.uint8)
        self._order = shards.argsort(kind="stable")
        fields = np.empty(len(keys), _FIELD)
        fields["size"], fields["key"], fields["end"] = b"$8\r\n", keys[self._order], b"\r\n"
        packed = fields.tobytes()
        ends = np.bincount(shards, minlength=SHARDS).cumsum().tolist()
        self.calls = []
        for name, (start, stop) in zip(names.shards, pairwise([0, *ends]), strict=True):
            own = packed[start * _FIELD.itemsize : stop * _FIELD.itemsize]
            self.calls.append(Command(name, _HMGET % (3 + stop - start, len(name), name, own)))

    def read(self, replies: Sequence[Reply]) -> tuple[int, list[Runs]]:
        """Return the shards' digest, and the runs of each array of keys. Uses up the replies."""
        digest = shards_digest([reply.pop() for reply in replies])
        values = np.empty(len(self._order), object)
        values[self._order] = np.fromiter(chain.from_iterable(replies), object, len(values))
        answers, start = [], 0
        for length in self._lengths:
            pieces = groupby(values[start : start + length].tolist())
            answers.append([(len(list(piece)), _holders(value)) for value, piece in pieces])
            start += length
        return digest, answers


@lru_cache(maxsize=4096)
def _holders(value: bytes | None) -> int:
    return sum(bits << 16 * group for group, bits in struct.iter_unpack("<HH", value or b""))
