"""Claims: short-lived promises that a pod is about to hold a prompt."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.keys import Scheme, media_mark, root_key, step_keys
from kvindex.indexer.scoring.types import Query

STEP = 16
"""Tokens in each key of a claim."""
KEY_BYTES = 8
LEAST_BYTES = 512
"""What even the shortest claim counts for against the limit."""

_SCHEME = Scheme(STEP, 0)


def prefix_keys_of(query: Query) -> bytes:
    """The prompt's chained keys, end to end. Two such agree for as long as their prompts do."""
    tokens, target = query.tokens, query.target
    if tokens is None or query.bypasses_cache:
        return b""
    marks = sorted(media_mark(item.offset, item.id, target.adapter) for item in query.media)
    seed = root_key(_SCHEME, target.model or "", target.adapter, query.salt)
    return step_keys(tokens, 0, len(tokens) // STEP * STEP, seed, _SCHEME, marks).tobytes()


class Claim(NamedTuple):
    """A promise that a pod is about to hold a prompt.

    A shared store holds these as they stand, so a field may only be added, last and with a default.
    """

    pod: str
    rank: int
    prefix_keys: bytes
    prefill_tokens: int
    """What the request leaves the pod to compute."""

    @property
    def size(self) -> int:
        return max(len(self.prefix_keys), LEAST_BYTES)


class Claimed:
    """One stream's live claims."""

    def __init__(self) -> None:
        self.prefixes: list[bytes] = []
        """Sorted, so that the longest match of any prompt is with one of its two neighbours."""
        self.prefill_tokens = 0

    def reach(self, prefix_keys: bytes, past: int) -> int:
        """How many of a prompt's tokens some claim shares, if that is more than `past`. Otherwise `past`."""
        place = bisect_left(self.prefixes, prefix_keys)
        known = past // STEP
        for other in self.prefixes[max(place - 1, 0) : place + 1]:
            most = min(len(prefix_keys), len(other)) // KEY_BYTES
            if known < most and _key(prefix_keys, known) == _key(other, known):
                known = bisect_left(range(most), True, known, key=_differs(prefix_keys, other))
        return max(past, known * STEP)


def _key(prefix_keys: bytes, number: int) -> bytes:
    return prefix_keys[number * KEY_BYTES : (number + 1) * KEY_BYTES]


def _differs(prefix_keys: bytes, other: bytes) -> Callable[[int], bool]:
    return lambda number: _key(prefix_keys, number) != _key(other, number)


class ClaimBook:
    """The live claims. They are kept apart from the index, so that none can add or remove a real block."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.by_stream: dict[StreamName, Claimed] = {}
        self.dropped = 0
        """Claims that were ended early to make room."""
        self._by_end: list[tuple[float, int, Claim]] = []
        self._serials = count()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._by_end)

    def add(self, claim: Claim, now: float, seconds: float) -> None:
        self.expire(now)
        name = claim.pod, claim.rank
        claimed = self.by_stream.get(name) or self.by_stream.setdefault(name, Claimed())
        # Replicas that race each take a new prefix for unclaimed, yet the pod computes it only once.
        if shared := claimed.reach(claim.prefix_keys, 0):
            rest = len(claim.prefix_keys) // KEY_BYTES * STEP - shared + STEP - 1
            claim = claim._replace(prefill_tokens=min(claim.prefill_tokens, rest))
        insort(claimed.prefixes, claim.prefix_keys)
        claimed.prefill_tokens += claim.prefill_tokens
        self._bytes += claim.size
        heapq.heappush(self._by_end, (now + seconds, next(self._serials), claim))
        while self._bytes > self.max_bytes:
            self._end_first()
            self.dropped += 1

    def expire(self, now: float) -> None:
        while self._by_end and self._by_end[0][0] <= now:
            self._end_first()

    def _end_first(self) -> None:
        _, _, claim = heapq.heappop(self._by_end)
        claimed = self.by_stream[claim.pod, claim.rank]
        del claimed.prefixes[bisect_left(claimed.prefixes, claim.prefix_keys)]
        claimed.prefill_tokens -= claim.prefill_tokens
        self._bytes -= claim.size
        if not claimed.prefixes:
            del self.by_stream[claim.pod, claim.rank]
