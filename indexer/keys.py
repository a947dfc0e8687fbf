"""Block keys: 64-bit names for prefixes, computed from their content. docs/block-keys.md defines them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from xxhash import xxh64_intdigest

from kvindex.indexer import core
from kvindex.indexer.buffers import Keys, Tokens, no_keys

MAX_STEP = 16


class Scheme(NamedTuple):
    """How a stream's keys are chained: tokens in a step, and tokens after it that its key also covers."""

    step: int
    lookahead: int


class Mark(NamedTuple):
    """Content that token ids do not show, such as an image, and the token at which it starts."""

    position: int
    identity: bytes


def _field(tag: bytes, value: bytes) -> bytes:
    return tag + len(value).to_bytes(4, "little") + value


def _utf8(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def root_key(scheme: Scheme, model: str, adapter: str | int | None, salt: str | None) -> int:
    """The key of the empty prefix. An adapter known only by the engine's number matches no name."""
    return (
        _root_key(scheme, model, adapter, salt) if salt else _unsalted_root_key(scheme, model, adapter, None)
    )


def _root_key(scheme: Scheme, model: str, adapter: str | int | None, salt: str | None) -> int:
    text = _field(b"V", b"1/%d/%d" % scheme) + _field(b"M", _utf8(model))
    if isinstance(adapter, int):
        text += _field(b"N", b"%d" % adapter)
    elif adapter:
        text += _field(b"A", _utf8(adapter))
    if salt:
        text += _field(b"S", _utf8(salt))
    return xxh64_intdigest(text)


_unsalted_root_key = lru_cache(1024)(_root_key)
"""A salt is secret and may be of any length, so none is kept."""


def media_mark(position: int, identifier: str, adapter: str | None) -> Mark:
    """The root covers the adapter, so the `adapter:` that some engines put before an id is dropped."""
    if adapter:
        identifier = identifier.removeprefix(f"{adapter}:")
    return Mark(position, _field(b"I", _utf8(identifier)))


def embedding_mark(position: int, digest: bytes) -> Mark:
    """Marks a block of prompt embeddings, which no prompt of token ids may match."""
    return Mark(position, _field(b"E", digest))


def step_keys(
    tokens: Tokens, start: int, stop: int, seed: int, scheme: Scheme, marks: Sequence[Mark]
) -> Keys:
    """The key at the end of each step in `tokens[start:stop]`, given the key at `start`.

    `marks` must be sorted. With steps of 4 and a mark at token 5, the second key and all after it change:

        tokens  0 1 2 3 | 4 5 6 7 | 8 9 10 11
        key           a |   ^   b'|         c'
    """
    step, lookahead = scheme
    if not marks:
        return core.chain_keys(tokens, start, (stop - start) // step, seed, step, lookahead)
    keys = no_keys()
    for step_start, text in _marks_by_step(start, stop, scheme, marks):
        keys += core.chain_keys(tokens, start, (step_start - start) // step + 1, seed, step, lookahead)
        seed = keys[-1] = xxh64_intdigest(text, keys[-1])
        start = step_start + step
    return keys + core.chain_keys(tokens, start, (stop - start) // step, seed, step, lookahead)


def _marks_by_step(start: int, stop: int, scheme: Scheme, marks: Sequence[Mark]) -> list[tuple[int, bytes]]:
    step, lookahead = scheme
    texts: dict[int, list[bytes]] = {}
    for position, identity in marks:
        first = max(start, (position - lookahead) // step * step)
        for step_start in range(first, min(position, stop - step) + 1, step):
            texts.setdefault(step_start, []).append((position - step_start).to_bytes(4, "little") + identity)
    return [(step_start, b"".join(parts)) for step_start, parts in sorted(texts.items())]
