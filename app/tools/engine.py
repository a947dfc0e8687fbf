"""A stand-in for a dense model's vLLM server: its prefix cache and its events, without the model."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

WireEvent: TypeAlias = dict[str, Any]


class EngineReply(NamedTuple):
    """What serving one request reused, and the events that it caused."""

    cached_tokens: int
    events: list[WireEvent]


class SimulatedEngine:
    """Serves one request at a time from a fixed pool of blocks, and evicts the least recently used."""

    def __init__(self, num_blocks: int, block_size: int = 16, seed: bytes = b"") -> None:
        self.block_size = block_size
        self._num_blocks = num_blocks
        self._seed = seed
        self._hash_in: OrderedDict[int, int | None] = OrderedDict.fromkeys(range(num_blocks))
        """Each idle block and the hash it still holds, next to be reused first."""
        self._copies: dict[int, list[int]] = {}

    @property
    def num_hashes(self) -> int:
        """How many different blocks are cached."""
        return len(self._copies)

    def cached_tokens(self, prompt: Sequence[int]) -> int:
        """What a request would reuse now. Changes nothing."""
        hashes = self._hashes(prompt[:-1])
        return self.block_size * next((i for i, h in enumerate(hashes) if h not in self._copies), len(hashes))

    def serve(self, prompt: Sequence[int], output: Sequence[int] = ()) -> EngineReply:
        tokens = [*prompt, *output]
        hashes = self._hashes(tokens)
        if len(hashes) > self._num_blocks:
            raise ValueError(f"a request of {len(hashes)} blocks cannot fit in {self._num_blocks}")
        cached_tokens = self.cached_tokens(prompt)
        hit = cached_tokens // self.block_size
        blocks = [self._copies[h][0] for h in hashes[:hit]]
        for block in blocks:
            del self._hash_in[block]

        events: list[WireEvent] = []
        for block_hash in hashes[hit:]:
            block, evicted = self._hash_in.popitem(last=False)
            if evicted is not None:
                self._copies[evicted].remove(block)
                if not self._copies[evicted]:
                    del self._copies[evicted]
                events.append(removed_event([evicted]))
            self._copies.setdefault(block_hash, []).append(block)
            blocks.append(block)
        if hashes[hit:]:
            new_tokens = tokens[cached_tokens : len(hashes) * self.block_size]
            events.append(
                stored_event(hashes[hit:], hashes[hit - 1] if hit else None, new_tokens, self.block_size)
            )
        # A prompt's end is freed first, so that its start, which others may share, stays longest.
        self._hash_in.update(reversed(list(zip(blocks, hashes, strict=True))))
        return EngineReply(cached_tokens, events)

    def reset(self) -> list[WireEvent]:
        self._hash_in = OrderedDict.fromkeys(range(self._num_blocks))
        self._copies.clear()
        return [{"type": "AllBlocksCleared"}]

    def _hashes(self, tokens: Sequence[int]) -> list[int]:
        digest, hashes = self._seed, []
        for end in range(self.block_size, len(tokens) + 1, self.block_size):
            digest = hashlib.sha256(
                digest + array("I", tokens[end - self.block_size : end]).tobytes()
            ).digest()
            hashes.append(int.from_bytes(digest[-8:], "big"))
        return hashes


def removed_event(hashes: object) -> WireEvent:
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"}


def stored_event(
    hashes: Sequence[int], parent: int | None, tokens: Sequence[int], block_size: int
) -> WireEvent:
    """A store as a current vLLM writes it for a dense model."""
    return {
        "type": "BlockStored",
        "block_hashes": list(hashes),
        "parent_block_hash": parent,
        "token_ids": list(tokens),
        "block_size": block_size,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [None] * len(hashes),
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }
