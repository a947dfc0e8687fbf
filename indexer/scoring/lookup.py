"""The lookup, which finds the stretches of a prompt that each holder has."""

from collections.abc import Generator
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from kvindex.indexer import core
from kvindex.indexer.buffers import Edges, Keys, Tokens
from kvindex.indexer.core.plain import Search
from kvindex.indexer.index.layout import PAST_ANY_PROMPT, KeyStyle
from kvindex.indexer.index.pods import KeyGroup
from kvindex.indexer.index.table import BlockTable
from kvindex.indexer.keys import Mark, media_mark, root_key, step_keys
from kvindex.indexer.scoring.spans import Spans
from kvindex.indexer.scoring.types import Query

Runs: TypeAlias = list[tuple[int, int]]
"""(number of keys, holders) for each stretch of keys with the same holders."""

Hashed: TypeAlias = dict[int, list[Keys]]
"""The keys that a lookup has made of tokens alone, window by window, by their root key."""

_T = TypeVar("_T")

EVERY_HOLDER = -1
FIRST_WINDOW_STEPS = 128
WINDOW_GROWTH = 8


class Windows(NamedTuple):
    """How much of a prompt to ask for at a time, of a store for which each question is a round trip."""

    first_blocks: int
    most_steps: int


def run_in_memory(steps: Generator[list[Keys], list[Runs], _T], table: BlockTable) -> _T:
    """Answer each question of a lookup, and return its result."""
    try:
        asked = next(steps)
        while True:
            asked = steps.send(list(map(table.runs, asked)))
    except StopIteration as end:
        result: _T = end.value
        return result


class _SideBySide:
    """Searches that ask together."""

    def __init__(self, searches: "list[Search]") -> None:
        self.edges: Edges = []
        self._asking = [(search, 0) for search in searches]

    def go_on(self, answers: list[Runs]) -> list[Keys]:
        before, self._asking, asked, start = self._asking, [], [], 0
        for search, count in before:
            if own := search.go_on(answers[start : start + count]):
                self._asking.append((search, len(own)))
                asked += own
            else:
                self.edges += search.edges
            start += count
        return asked


def begin_search(
    key_groups: list[KeyGroup],
    query: Query,
    tokens: Tokens,
    wanted: int,
    windows: Windows | None,
    hashed: Hashed | None = None,
) -> "Search | _SideBySide":
    """Begin to find what the holders in `wanted` have of a prompt."""
    target, searches = query.target, []
    for group in key_groups:
        scheme, make_keys = group.style.scheme, None
        root = root_key(scheme, target.model or "", target.adapter, query.salt)
        if query.media:
            make_keys = partial(step_keys, tokens, scheme=scheme, marks=marks_for(query, group.style))
        if windows:
            first = windows.first_blocks * max(group.holders_by_size, default=1)
            sizes = first, WINDOW_GROWTH, windows.most_steps * scheme.step
        else:
            sizes = FIRST_WINDOW_STEPS * scheme.step, WINDOW_GROWTH, PAST_ANY_PROMPT
        searches.append(search := core.Search(tokens, root, group, wanted, sizes, make_keys))
        if hashed is not None and not make_keys:
            hashed[root] = search.keys
    return searches[0] if len(searches) == 1 else _SideBySide(searches)


def find_edges(
    key_groups: list[KeyGroup], query: Query, tokens: Tokens, windows: Windows | None
) -> Generator[list[Keys], list[Runs], Edges]:
    """Find what every holder has of a prompt. Yields keys, and is sent their runs."""
    search = begin_search(key_groups, query, tokens, EVERY_HOLDER, windows)
    asked = search.go_on([])
    while asked:
        asked = search.go_on((yield asked))
    return search.edges


def spans_of(edges: Edges) -> dict[int, Spans]:
    """Return the spans of each holder that has any, by slot."""
    spans: dict[int, Spans] = {}
    for position, holders in edges:
        while holders:
            slot = holders.bit_length() - 1
            holders ^= 1 << slot
            spans.setdefault(slot, []).append(position)
    return spans


def marks_for(query: Query, style: KeyStyle) -> list[Mark]:
    size = style.bare_media_block
    marks = set()
    for item in query.media if style.shows_media else ():
        start, end = item.offset, item.offset + item.length
        positions = range(start - start % size, end, size) if size else [start]
        marks |= {media_mark(position, item.id, query.target.adapter) for position in positions}
    return sorted(marks)
