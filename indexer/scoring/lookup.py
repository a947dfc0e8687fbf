"""The lookup, which finds the stretches of a prompt that each holder has."""

from collections.abc import Generator
from contextlib import suppress
from typing import NamedTuple, TypeAlias, TypeVar

from kvindex.indexer.buffers import Keys, Tokens
from kvindex.indexer.index.layout import KeyStyle
from kvindex.indexer.index.pods import DenseGroup, KeyGroup
from kvindex.indexer.index.table import BlockTable
from kvindex.indexer.keys import Mark, media_mark, root_key, step_keys
from kvindex.indexer.scoring.spans import Spans
from kvindex.indexer.scoring.types import Query, Rule

Runs: TypeAlias = list[tuple[int, int]]
"""(number of keys, holders) for each stretch of keys with the same holders."""

_T = TypeVar("_T")

EVERY_HOLDER = -1
FIRST_WINDOW_STEPS = 128
WINDOW_GROWTH = 8


class Windows(NamedTuple):
    """How much of a prompt to ask for at a time, of a store for which each question is a round trip."""

    first_blocks: int
    most_steps: int


def run_in_memory(steps: Generator[list[Keys], list[Runs], _T], store: BlockTable) -> _T:
    """Answer each question of a lookup, and return its result."""
    try:
        asked = next(steps)
        while True:
            asked = steps.send(list(map(store.runs, asked)))
    except StopIteration as end:
        result: _T = end.value
        return result


def find_spans(
    key_groups: list[KeyGroup], model: str, query: Query, tokens: Tokens, wanted: int, windows: Windows | None
) -> Generator[list[Keys], list[Runs], dict[int, Spans]]:
    """The spans of each holder in `wanted` that has any, by slot. Yields keys, and is sent their runs.

    The prompt is hashed and looked up in growing windows, until no hit can go further. So a miss is cheap.
    """
    spans: dict[int, Spans] = {}
    searches = [_search(key_group, model, query, tokens, wanted, windows, spans) for key_group in key_groups]
    if len(searches) == 1:
        yield from searches[0]
        return spans
    asking = {search: keys for search in searches if (keys := next(search, None))}
    while asking:
        answers = iter((yield [keys for several in asking.values() for keys in several]))
        asked, asking = asking, {}
        for search, several in asked.items():
            with suppress(StopIteration):
                asking[search] = search.send([next(answers) for _ in several])
    return spans


def find_prefixes(
    dense: DenseGroup, model: str, query: Query, tokens: Tokens, wanted: int, windows: Windows | None
) -> Generator[list[Keys], list[Runs], list[tuple[int, int]]]:
    """Find each length of prefix in a dense group, with its holders. It yields as `find_spans` does."""
    style, size = dense.layout.style, dense.layout.alignment
    scheme, stride = style.scheme, size // style.scheme.step
    marks = marks_for(query, style) if query.media else ()
    seed = root_key(scheme, model, query.target.adapter, query.salt)
    tail = dense.layout.uncacheable_tail if query.rule is Rule.ENGINE else 0
    end = (len(tokens) - max(scheme.lookahead, tail)) // size * size
    window, widest = _first_and_widest(windows, scheme.step, size, end)
    prefixes, going_on, position = [], dense.holders & wanted, 0
    while going_on and position < end:
        window = min(window, widest)
        keys = step_keys(tokens, position, min(position + window + -window % size, end), seed, scheme, marks)
        (runs,) = yield [keys if stride == 1 else keys[stride - 1 :: stride]]
        for count, holders in runs:
            if ended := going_on & ~holders:
                prefixes.append((position, ended))
                going_on ^= ended
            position += count * size
        seed, window = keys[-1], window * WINDOW_GROWTH
    prefixes.append((position, going_on))
    return prefixes


def _first_and_widest(windows: Windows | None, step: int, block_size: int, end: int) -> tuple[int, int]:
    """Return the first window and the widest, in tokens."""
    if windows:
        return windows.first_blocks * block_size, windows.most_steps * step
    return FIRST_WINDOW_STEPS * step, end


def _search(
    key_group: KeyGroup,
    model: str,
    query: Query,
    tokens: Tokens,
    wanted: int,
    windows: Windows | None,
    spans: dict[int, Spans],
) -> Generator[list[Keys], list[Runs], None]:
    style = key_group.style
    scheme = style.scheme
    marks = marks_for(query, style) if query.media else ()
    seed = root_key(scheme, model, query.target.adapter, query.salt)
    end = (len(tokens) - scheme.lookahead) // scheme.step * scheme.step
    open_holders = dict.fromkeys(key_group.holders_by_size, 0)
    start = 0
    window, widest = _first_and_widest(windows, scheme.step, max(key_group.holders_by_size, default=1), end)
    while start < end:
        window = min(window, widest)
        stop = min(start + window + -window % key_group.common_size, end)
        keys = step_keys(tokens, start, stop, seed, scheme, marks)
        strides = [size // scheme.step for size in open_holders]
        answers = yield [keys if stride == 1 else keys[stride - 1 :: stride] for stride in strides]
        may_go_on = key_group.unbounded & wanted
        for (size, holders), runs in zip(key_group.holders_by_size.items(), answers, strict=True):
            position, before = start, open_holders[size]
            holders &= wanted
            for count, now in runs:
                now &= holders
                _add_edges(spans, before ^ now, position)
                position, before = position + count * size, now
            open_holders[size] = before
            may_go_on |= before & key_group.unbroken
        start, seed, window = stop, keys[-1], window * WINDOW_GROWTH
        if not may_go_on:
            break
    for size, holders in open_holders.items():
        _add_edges(spans, holders, start - start % size)


def _add_edges(spans: dict[int, Spans], holders: int, position: int) -> None:
    while holders:
        slot = holders.bit_length() - 1
        holders ^= 1 << slot
        if slot in spans:
            spans[slot].append(position)
        else:
            spans[slot] = [position]


def marks_for(query: Query, style: KeyStyle) -> list[Mark]:
    size = style.bare_media_block
    marks = set()
    for item in query.media if style.shows_media else ():
        start, end = item.offset, item.offset + item.length
        positions = range(start - start % size, end, size) if size else [start]
        marks |= {media_mark(position, item.id, query.target.adapter) for position in positions}
    return sorted(marks)
