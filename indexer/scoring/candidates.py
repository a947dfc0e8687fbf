"""The candidates of a query, which are remembered for as long as their pods stay as they are."""

from array import array
from collections.abc import Sequence
from functools import cached_property

from kvindex.indexer.buffers import Column
from kvindex.indexer.index.pods import PodTable, StreamInfo
from kvindex.indexer.index.status import State
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.scoring import caveats
from kvindex.indexer.scoring.lookup import EVERY_HOLDER
from kvindex.indexer.scoring.names import find_candidates
from kvindex.indexer.scoring.types import Caveat, Query

_MOST_REMEMBERED = 32


class Candidates:
    """The streams that some names mean, each with the name that it goes by. None means a table's all."""

    def __init__(self, members: PodTable, names: Sequence[str] | None) -> None:
        self.named, self.unknown = (
            (members.in_order, []) if names is None else find_candidates(members, names)
        )
        self.holders = 0 if names is not None or members.whole else EVERY_HOLDER
        if not self.holders:
            for _, stream in self.named:
                self.holders |= stream.layout.slots if stream.layout else 0

    def afresh(self) -> "Candidates":
        """Return the same streams, with nothing that was derived from what they were like."""
        fresh = Candidates.__new__(Candidates)
        fresh.named, fresh.unknown, fresh.holders = self.named, self.unknown, self.holders
        return fresh

    @cached_property
    def forms(self) -> Column:
        """Each stream's kind and slots, for `core.sort_alike`. Layouts of a kind differ only in slots."""
        forms = array("Q")
        kinds: dict[object, int] = {}
        for _, stream in self.named:
            rules, slots = (stream.layout.rules, stream.layout.slot_list) if stream.layout else (None, [])
            forms.extend([kinds.setdefault(rules, len(kinds)), len(slots), *slots])
        return forms

    @cached_property
    def heads(self) -> list[tuple[str, int, State, bool]]:
        """What each stream's row says whatever the prompt: name, rank, state, and whether it is exact."""
        return [(name, stream.rank, stream.state, not stream.doubts) for name, stream in self.named]

    @cached_property
    def down(self) -> list[int]:
        """The places of the streams that are down."""
        return [place for place, (_, stream) in enumerate(self.named) if stream.state is State.DOWN]

    @cached_property
    def doubted(self) -> list[caveats.Doubted]:
        """The streams that have doubts of their own."""
        return [([name], stream.doubts) for name, stream in self.named if stream.doubts]

    @cached_property
    def spellings(self) -> dict[StreamName, list[tuple[str, StreamInfo | None]]]:
        """The candidates by their own names. One that is unknown has the name that it was given."""
        spellings: dict[StreamName, list[tuple[str, StreamInfo | None]]] = {}
        for name, stream in self.named:
            spellings.setdefault((stream.pod, stream.rank), []).append((name, stream))
        return spellings | {(name, 0): [(name, None)] for name in self.unknown}

    @cached_property
    def warnings(self) -> list[Caveat]:
        """Those that the streams' own doubts give to every answer."""
        return caveats.about_doubts(self.doubted)

    def may_doubt(self, query: Query) -> bool:
        """Tell whether the request itself is a cause for doubt on any of the streams."""
        if not (query.salt or query.media or query.target.adapter or query.doubts or query.repeats):
            return False
        return bool(query.repeats) or any(caveats.request_doubts(each, query, 0) for each in self._kinds)

    @cached_property
    def _kinds(self) -> list[StreamInfo]:
        """One stream of each kind, by what its events show of a request."""
        layouts = ((stream.layout, stream) for _, stream in self.named)
        return list(
            {each and (each.style, each.numbers_adapters): stream for each, stream in layouts}.values()
        )


def candidates_of(table: PodTable, query: Query) -> Candidates:
    """Return a query's candidates. What they say of the streams holds until the table's memo is replaced."""
    members, names = table if query.group is None else table.of_group(query.group), query.pods
    # A claim's one pod is quickly found, and a list far longer than the fleet would only take up memory.
    if names is not None and not (names is members.pod_names or 1 < len(names) < 2 * len(table.streams) + 64):
        return Candidates(members, names)
    selections = table.selections()
    key = query.group, names and ("all" if names is members.pod_names else tuple(names))
    if (candidates := selections.get(key)) is None:
        if len(selections) == _MOST_REMEMBERED:
            del selections[next(iter(selections))]
        candidates = selections[key] = Candidates(members, names)
    assert isinstance(candidates, Candidates)
    return candidates
