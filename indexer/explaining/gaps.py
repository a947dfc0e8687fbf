"""Matches that end at a block which the pod does not have."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat

from kvindex.indexer.buffers import Keys, Tokens, no_keys
from kvindex.indexer.explaining.rules import MatchEnd
from kvindex.indexer.explaining.types import Cause
from kvindex.indexer.index.layout import KeyStyle, Layout
from kvindex.indexer.index.ledger.evictions import MAX_ROOTS, EvictionHistory, Root
from kvindex.indexer.index.pods import StreamInfo
from kvindex.indexer.index.status import State
from kvindex.indexer.keys import root_key, step_keys
from kvindex.indexer.scoring.lookup import Runs, marks_for
from kvindex.indexer.scoring.types import Query

MAX_TOKENS_HASHED = 8 * 2**20
"""In the search for another salt or adapter, so that it delays no score for long."""


@dataclass
class Gap:
    """The first block of a prompt that a pod lacks."""

    stream: StreamInfo
    layout: Layout
    start: int
    end: int
    """The tokens at which the missing block starts and ends."""
    has_later_blocks: bool
    evictions: EvictionHistory | None
    """None if another replica applies the stream's events."""
    key: int = 0
    found_under: Root | None = None


def probe(
    gaps: Sequence[Gap], style: KeyStyle, query: Query, tokens: Tokens, reveals_salts: bool
) -> Generator[list[Keys], list[Runs], None]:
    """Give each gap its key, and look for that block under other adapters and, if allowed, other salts."""
    scheme, model, salt = style.scheme, query.target.model or "", query.salt
    marks, furthest = marks_for(query, style), max(gap.end for gap in gaps)

    def keys_under(root: int) -> Keys:
        trail, keys = step_keys(tokens, 0, furthest, root, scheme, marks), no_keys()
        keys.extend(trail[gap.end // scheme.step - 1] for gap in gaps)
        return keys

    own = root_key(scheme, model, query.target.adapter, salt)
    for gap, key in zip(gaps, keys_under(own), strict=True):
        gap.key = key
    adapters = dict.fromkeys(
        [query.target.adapter, None, *(name for gap in gaps for name in gap.stream.adapters)]
    )
    roots = {
        root_key(scheme, model, adapter, each): Root(adapter, bool(each))
        for adapter in islice(adapters, MAX_ROOTS)
        for each in ((salt, None) if reveals_salts else (salt,))
    }
    for gap in gaps if reveals_salts else ():
        roots |= (
            dict(reversed(gap.evictions.roots.items()))
            if gap.evictions and len(roots) < 4 * MAX_ROOTS
            else {}
        )
    del roots[own]
    tried = list(roots)[: MAX_TOKENS_HASHED // (furthest + 16 * len(gaps))]
    answers = (yield [keys_under(root) for root in tried]) if tried else []
    for root, runs in zip(tried, answers, strict=True):
        for gap, holders in zip(gaps, _each_keys_holders(runs), strict=True):
            if holders & gap.layout.slots and not gap.found_under:
                gap.found_under = roots[root]


def _each_keys_holders(runs: Runs) -> Iterable[int]:
    return chain.from_iterable(repeat(holders, count) for count, holders in runs)


def why_missing(gap: Gap, query: Query) -> MatchEnd:
    """Tell why a block is missing. What is known for certain comes first."""
    block, evictions = f"tokens {gap.start} to {gap.end - 1}", gap.evictions
    is_partial = gap.stream.state is State.PARTIAL
    if evictions and evictions.was_evicted(gap.key):
        return MatchEnd(Cause.EVICTED, f"The pod had {block}, and has evicted them")
    if gap.has_later_blocks and not is_partial:
        return MatchEnd(
            Cause.EVICTED, f"The pod has evicted {block}, although it has later blocks of this prompt"
        )
    if other := gap.found_under:
        if other.adapter != query.target.adapter:
            owner = "the base model" if other.adapter is None else f"the adapter {other.adapter!r}"
            return MatchEnd(Cause.OTHER_ADAPTER, f"The pod has {block} only for {owner}")
        salt = "no" if not other.is_salted else "another" if query.salt else "a"
        return MatchEnd(Cause.OTHER_SALT, f"The pod has {block} only for requests with {salt} cache_salt")
    if is_partial:
        return MatchEnd(
            Cause.LOST_HISTORY,
            f"The pod may have {block} unknown to kvindex: {'; '.join(map(str, gap.stream.doubts))}",
        )
    if query.salt and not gap.layout.style.shows_salt:
        return MatchEnd(
            Cause.NOT_HELD, "The engine does not publish cache salts, so no salted request is matched"
        )
    if evictions is None:
        message = f"The pod never had {block}, or has evicted them. Only the replica that writes it can tell"
        return MatchEnd(Cause.NOT_HELD, message)
    if evictions.has_forgotten:
        when = "in a cache reset, or longer ago than kvindex remembers"
        return MatchEnd(Cause.NEVER_SEEN, f"The pod never had {block} after this prefix, or lost them {when}")
    return MatchEnd(
        Cause.NEVER_SEEN, f"The pod has not had {block} after this prefix since its cache was empty"
    )
