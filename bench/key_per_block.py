"""The yardstick for the shared store: a Redis key for each block, which is how llm-d lays out its index.

A block is a hash with a field for each holder, and each engine hash a sorted set that names its block.
Each event and each lookup is one pipeline of plain commands.
"""

from itertools import takewhile

import redis

from bench.workloads import MODEL, Message
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.events.decode import decode_batch
from kvindex.indexer.events.types import Batch, Stored
from kvindex.indexer.keys import Scheme, root_key, step_keys

_SCHEME = Scheme(16, 0)
_ROOT = root_key(_SCHEME, MODEL, None, None)


class KeyPerBlock:
    """It decodes and hashes with kvindex's compiled core, so that only the layout differs."""

    def __init__(self, client: redis.Redis) -> None:
        self._client = client

    def apply(self, message: Message) -> None:
        batch = decode_batch(message.payload)
        for event in batch.events if isinstance(batch, Batch) else ():
            if isinstance(event, Stored):
                self._store(message.pod, event)

    def cached_tokens(self, tokens: Tokens) -> dict[str, int]:
        pipeline = self._client.pipeline(transaction=False)
        for key in step_keys(tokens, 0, (len(tokens) - 1) // 16 * 16, _ROOT, _SCHEME, ()):
            pipeline.hkeys(b"%d" % key)
        blocks = list(takewhile(bool, pipeline.execute()))
        depths: dict[bytes, int] = {}
        holders = set(blocks[0]) if blocks else set()
        for depth, fields in enumerate(blocks):
            depths |= dict.fromkeys(ended := holders.difference(fields), depth)
            holders -= ended
        depths |= dict.fromkeys(holders, len(blocks))
        return {field.decode().removesuffix("@gpu"): 16 * depth for field, depth in depths.items()}

    def _store(self, pod: str, event: Stored) -> None:
        seed = _ROOT
        if event.parent is not None:
            (parent,) = self._client.execute_command("ZRANGE", b"engine:%d" % event.parent, 0, -1)  # type: ignore[no-untyped-call]
            seed = int(parent)
        pipeline, holder = self._client.pipeline(transaction=False), f"{pod}@gpu"
        keys = step_keys(event.tokens, 0, len(event.tokens), seed, _SCHEME, ())
        for engine_hash, key in zip(event.hashes, keys, strict=True):
            pipeline.zadd(b"engine:%d" % engine_hash, {b"%d" % key: 0})
            pipeline.hset(b"%d" % key, holder, b"")
        pipeline.execute()
