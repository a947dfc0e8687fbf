"""Claims: promises that a pod has been sent a request, and is about to hold its prompt."""

import re
import secrets
from collections.abc import Iterator

import msgspec

from kvindex.indexer import core
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.keys import Scheme, media_mark, root_key, step_keys
from kvindex.indexer.scoring.lookup import Hashed, marks_for
from kvindex.indexer.scoring.types import Query

STEP = 16
"""Tokens in each key of a claim."""
KEY_BYTES = 8
LEAST_BYTES = 512
"""What even the shortest prompt counts for against the limit."""
MAX_HOLD_SECONDS = 3600
CLAIM_ID = re.compile(r"[\w-]{22}", re.ASCII)

_SCHEME = Scheme(STEP, 0)
_ANY_BLOCK_SIZE = 256
"""A multiple of the usual block sizes."""


class ClaimedPrompt(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One prompt of a claimed request."""

    prefix_keys: bytes
    prefill_tokens: int
    """What it leaves the pod to compute."""
    last_key: int = 0
    """The block key whose arrival in the index ends its prefill, or 0 if it has none."""
    most_seconds: float = 0
    """If that key may never arrive, how long the prefill is taken to last without it. Else 0."""


class Claim(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A request that has been sent to a pod. A shared store holds these, so fields may only be added last."""

    id: str
    model: str
    pod: str
    rank: int
    prompts: tuple[ClaimedPrompt, ...]
    is_new_to_pod: bool = False
    """Whether no rank had all of it. Then any rank's blocks end the prefill, as engines may pick the rank."""

    @property
    def size(self) -> int:
        size = 0
        for prompt in self.prompts:
            size += max(len(prompt.prefix_keys), LEAST_BYTES)
        return size

    @property
    def num_tokens(self) -> int:
        return sum(len(prompt.prefix_keys) for prompt in self.prompts) // KEY_BYTES * STEP


def claim_ids() -> Iterator[str]:
    """Yield new ids. Drawing many at once saves a system call for each."""
    while True:
        yield from CLAIM_ID.findall(secrets.token_urlsafe(1024))


def prefix_keys_of(query: Query, hashed: Hashed | None = None) -> bytes:
    """Return the prompt's chained keys, end to end. Two such agree for as long as their prompts do.

    `hashed` is from the lookup of the same query, which has often made them already.
    """
    tokens, target = query.tokens, query.target
    if tokens is None or query.bypasses_cache:
        return b""
    root = root_key(_SCHEME, target.model or "", target.adapter, query.salt)
    if query.media:
        marks = sorted(media_mark(item.offset, item.id, target.adapter) for item in query.media)
        return step_keys(tokens, 0, len(tokens) // STEP * STEP, root, _SCHEME, marks).tobytes()
    pieces = hashed.get(root, ()) if hashed else ()
    count = sum(map(len, pieces))
    seed = pieces[-1][-1] if pieces else root
    return b"".join(
        [*pieces, core.chain_keys(tokens, count * STEP, len(tokens) // STEP - count, seed, STEP, 0)]
    )


def last_key_of(query: Query, prefix_keys: bytes, layout: Layout | None) -> int:
    """Return the key of the last block that a pod of this layout stores for the prompt, or 0."""
    tokens, target = query.tokens, query.target
    if tokens is None:
        return 0
    if layout is None:
        scheme, end = _SCHEME, len(tokens) // _ANY_BLOCK_SIZE * _ANY_BLOCK_SIZE or len(tokens) // STEP * STEP
    else:
        scheme = layout.style.scheme
        end = layout.reusable(len(tokens) - scheme.lookahead, len(tokens))
    if end <= 0:
        return 0
    if prefix_keys and scheme == _SCHEME and not query.media:
        return memoryview(prefix_keys).cast("Q")[end // STEP - 1]
    seed = root_key(scheme, target.model or "", target.adapter, query.salt)
    return step_keys(tokens, 0, end, seed, scheme, marks_for(query, layout.style) if layout else ())[-1]


def may_go_unseen(query: Query, layout: Layout | None) -> bool:
    """Tell whether a pod of this layout may store the prompt's blocks under other keys than ours."""
    if layout is None:
        return True
    return bool(
        (query.salt and not layout.style.shows_salt) or (query.target.adapter and layout.numbers_adapters)
    )
