"""Finding which stretches of a prompt each holder has."""

from typing import TypeAlias

from indexer.buffers import Tokens
from indexer.keys import Mark, media_mark, root_key, step_keys
from indexer.layout import KeyStyle
from indexer.pool import Cohort
from indexer.scoring.types import Query
from indexer.store import MemoryStore

Spans: TypeAlias = list[int]
"""Token positions in pairs: [0, 32, 64, 80] holds tokens 0-31 and 64-79."""

FIRST_WINDOW_STEPS = 128
WINDOW_GROWTH = 8


def find_spans(
    store: MemoryStore, cohort: Cohort, model: str, query: Query, tokens: Tokens, wanted: int
) -> dict[int, Spans]:
    """The spans of each holder in `wanted` that has any, by slot.

    The prompt is hashed and looked up in growing windows, until no hit can go further. So a miss is cheap.
    """
    style = cohort.style
    scheme = style.scheme
    marks = _marks(query, style) if query.media and style.shows_media else ()
    seed = root_key(scheme, model, query.target.adapter, query.salt if style.shows_salt else None)
    end = (len(tokens) - scheme.lookahead) // scheme.step * scheme.step
    spans: dict[int, Spans] = {}
    open_holders = dict.fromkeys(cohort.holders_by_size, 0)
    start, window = 0, -(-FIRST_WINDOW_STEPS * scheme.step // cohort.common_size) * cohort.common_size
    while start < end:
        stop = min(start + window, end)
        keys = step_keys(tokens, start, stop, seed, scheme, marks)
        may_go_on = cohort.unbounded & wanted
        for size, holders in cohort.holders_by_size.items():
            stride = size // scheme.step
            position, before = start, open_holders[size]
            holders &= wanted
            for count, now in store.runs(keys if stride == 1 else keys[stride - 1 :: stride]):
                now &= holders
                _add_edges(spans, before ^ now, position)
                position, before = position + count * size, now
            open_holders[size] = before
            may_go_on |= before & cohort.unbroken
        start, seed, window = stop, keys[-1], window * WINDOW_GROWTH
        if not may_go_on:
            break
    for size, holders in open_holders.items():
        _add_edges(spans, holders, start - start % size)
    return spans


def _add_edges(spans: dict[int, Spans], holders: int, position: int) -> None:
    while holders:
        slot = holders.bit_length() - 1
        holders ^= 1 << slot
        if slot in spans:
            spans[slot].append(position)
        else:
            spans[slot] = [position]


def _marks(query: Query, style: KeyStyle) -> list[Mark]:
    size = style.bare_media_block
    marks = set()
    for item in query.media:
        start, end = item.offset, item.offset + item.length
        positions = range(start - start % size, end, size) if size else [start]
        marks |= {media_mark(position, item.id, query.target.adapter) for position in positions}
    return sorted(marks)
