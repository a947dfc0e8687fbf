"""The lookup, which finds the stretches of a prompt that each holder has."""

from collections.abc import Generator
from typing import NamedTuple, TypeAlias, TypeVar

from kvindex.indexer.buffers import Edges, Keys, Tokens
from kvindex.indexer.index.layout import KeyStyle
from kvindex.indexer.index.pods import KeyGroup
from kvindex.indexer.index.table import BlockTable
from kvindex.indexer.keys import Mark, media_mark, root_key, step_keys
from kvindex.indexer.scoring.spans import Spans
from kvindex.indexer.scoring.types import Query

Runs: TypeAlias = list[tuple[int, int]]
"""(number of keys, holders) for each stretch of keys with the same holders."""

Hashed: TypeAlias = dict[tuple[int, int], Keys]
"""The keys that a lookup has made of tokens alone, by their root key and the token at which they start."""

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


def find_edges(
    key_groups: list[KeyGroup],
    query: Query,
    tokens: Tokens,
    wanted: int,
    windows: Windows | None,
    hashed: Hashed | None = None,
) -> Generator[list[Keys], list[Runs], Edges]:
    """Find what the holders in `wanted` have of a prompt. Yields keys, and is sent their runs.

    The prompt is hashed and looked up in growing windows, until no hit can go further. So a miss is cheap.
    """
    if len(key_groups) == 1:
        return _search(key_groups[0], query, tokens, wanted, windows, hashed)
    return _side_by_side([_search(each, query, tokens, wanted, windows, hashed) for each in key_groups])


def spans_of(edges: Edges) -> dict[int, Spans]:
    """Return the spans of each holder that has any, by slot."""
    spans: dict[int, Spans] = {}
    for position, holders in edges:
        while holders:
            slot = holders.bit_length() - 1
            holders ^= 1 << slot
            spans.setdefault(slot, []).append(position)
    return spans


def _side_by_side(
    searches: list[Generator[list[Keys], list[Runs], Edges]],
) -> Generator[list[Keys], list[Runs], Edges]:
    """Run searches so that they ask together."""
    edges: Edges = []
    asking = {search: keys for search in searches if (keys := next(search, None))}
    while asking:
        answers = iter((yield [keys for several in asking.values() for keys in several]))
        asked, asking = asking, {}
        for search, several in asked.items():
            try:
                asking[search] = search.send([next(answers) for _ in several])
            except StopIteration as end:
                edges += end.value
    return edges


def _search(
    key_group: KeyGroup,
    query: Query,
    tokens: Tokens,
    wanted: int,
    windows: Windows | None,
    hashed: Hashed | None,
) -> Generator[list[Keys], list[Runs], Edges]:
    style, by_size, target = key_group.style, key_group.holders_by_size, query.target
    step, lookahead = scheme = style.scheme
    marks = marks_for(query, style) if query.media else ()
    seed = root = root_key(scheme, target.model or "", target.adapter, query.salt)
    end = (len(tokens) - lookahead) // step * step
    window, widest = FIRST_WINDOW_STEPS * step, end
    if windows:
        window, widest = windows.first_blocks * max(by_size, default=1), windows.most_steps * step
    edges: Edges = []
    start = held = 0
    while start < end:
        window = widest if window > widest else window
        stop = start + window + -window % key_group.common_size
        stop = end if stop > end else stop
        keys = step_keys(tokens, start, stop, seed, scheme, marks)
        if hashed is not None and not marks:
            hashed[root, start] = keys
        asked = []
        for size in by_size:
            asked.append(keys if size == step else keys[size // step - 1 :: size // step])
        answers = iter((yield asked))
        for size, holders in by_size.items():
            position, holders = start, holders & wanted
            for count, now in next(answers):
                if changed := (held ^ now) & holders:
                    edges.append((position, changed))
                    held ^= changed
                position += count * size
        start, seed, window = stop, keys[-1], window * WINDOW_GROWTH
        if not (held & key_group.unbroken or wanted & key_group.unbounded):
            break
    for size, holders in by_size.items():
        if holders := holders & held:
            edges.append((start - start % size, holders))
    return edges


def marks_for(query: Query, style: KeyStyle) -> list[Mark]:
    size = style.bare_media_block
    marks = set()
    for item in query.media if style.shows_media else ():
        start, end = item.offset, item.offset + item.length
        positions = range(start - start % size, end, size) if size else [start]
        marks |= {media_mark(position, item.id, query.target.adapter) for position in positions}
    return sorted(marks)
