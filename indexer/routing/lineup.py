"""The candidates that may be picked, as columns, so that a pick takes no Python step for each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.pods import StreamInfo
from kvindex.indexer.index.status import State
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.routing.claims import STEP
from kvindex.indexer.routing.credit import is_down
from kvindex.indexer.routing.loads import Column, LoadTable
from kvindex.indexer.routing.picker import Figures, Load, Prompt, Standings
from kvindex.indexer.scoring.candidates import Candidates
from kvindex.indexer.scoring.types import PodScore

_UNWRITTEN = Doubt(DoubtKind.UNWRITTEN)
_NO_ROW = PodScore("", 0, 0.0, 0, {}, State.UNKNOWN, False)
_FIGURES = attrgetter("cached_tokens"), attrgetter("score"), attrgetter("claimed_tokens")


class Entry(NamedTuple):
    """A candidate."""

    spelt: StreamName
    """Its name as the caller gave it."""
    stream: StreamInfo | None
    """None for a pod that only the caller knows."""

    @property
    def name(self) -> StreamName:
        return (self.stream.pod, self.stream.rank) if self.stream else self.spelt


class Lineup:
    """The candidates that may be picked. It holds until a stream's doubts, or the rows of load, change."""

    def __init__(self, candidates: Candidates, loads: LoadTable, *, takes_unknown: bool) -> None:
        entries = [Entry((name, stream.rank), stream) for name, stream in candidates.named]
        entries += [Entry((name, 0), None) for name in candidates.unknown if takes_unknown]
        self.pods = {entry.spelt[0] for entry in entries}
        """The names of all the candidates, even those that may not be picked."""
        self.entries = _usable(entries)
        self._loads = loads
        self._rows = loads.rows_of([entry.name for entry in self.entries])
        self.generation = loads.generation
        streams = [entry.stream for entry in self.entries]
        self._capacities = np.array([(each and each.capacity_tokens) or np.inf for each in streams], float)

    def standings_by_rows(self, rows: Mapping[StreamName, PodScore], num_tokens: int) -> Standings:
        """Begin a pick, from a ranking that shows the claims."""
        own = [rows.get(entry.spelt, _NO_ROW) for entry in self.entries]
        cached, scores, claimed = (np.fromiter(map(figure, own), float, len(own)) for figure in _FIGURES)
        return self._standings(cached, np.minimum(scores * num_tokens + claimed, num_tokens))

    def standings_by_prefixes(
        self, prefixes: Sequence[tuple[int, int]], weight: float, prompt: Prompt
    ) -> tuple[Standings, Figures | None]:
        """Begin a pick, from the holders of each length of prefix. Also returns any claimed tokens."""
        slots, every_holder, alignments, tails, is_up = self._layouts
        cached: Figures = np.zeros(len(slots))
        for length, holders in prefixes:
            if length and holders & every_holder == every_holder:
                cached[slots >= 0] = length
            elif length and holders:
                size = max(holders, every_holder).bit_length() // 8 + 1  # The last bit stays 0, for slot -1.
                bits = np.frombuffer(holders.to_bytes(size, "little"), np.uint8)
                cached[np.unpackbits(bits, bitorder="little").view(bool)[slots]] = length
        least = cached[cached.argmin()]
        # Most claims share only a system prompt, which every pod holds already.
        if not (
            promises := [match for match in prompt.matches if match.end > least and match.stretch.promised]
        ):
            return self._standings(cached, weight * cached), None
        promised = np.zeros(len(self._loads.requests), np.int64)
        for stretch, end in promises:
            promised[np.fromiter(stretch.promised, np.int64, len(stretch.promised))] = end
        reach = np.minimum(promised[self._rows], prompt.num_tokens - tails)
        claimed: Figures = np.maximum(-cached + (reach - reach % alignments), 0) * is_up
        return self._standings(cached, weight * cached + claimed), claimed

    def add_reports(self, standings: Standings, reported: Mapping[str, Load]) -> None:
        """Count the loads that the caller has given. A pod's ranks share its load evenly."""
        for pod, load in reported.items():
            for place in (places := self._places.get(pod, ())):
                # A burst outruns any report, so claims count even where there is one.
                standings.requests[place] = max(standings.requests[place], load.requests / len(places))
                if load.prefill_tokens is not None:
                    standings.queued_tokens[place] = load.prefill_tokens / len(places)

    def most_cached_on(self, pod: str, standings: Standings) -> float:
        return float(max(standings.cached_tokens[place] for place in self._places[pod]))

    def _standings(self, cached: Figures, saved: Figures) -> Standings:
        loads, rows = self._loads, self._rows
        loads.begin_pick(rows)
        requests, queued = loads.requests[rows].astype(float), loads.prefill_tokens[rows].astype(float)
        return Standings(rows, cached, saved, requests, queued, self._capacities)

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, entry in enumerate(self.entries):
            places[entry.spelt[0]].append(place)
        return places

    @cached_property
    def _layouts(self) -> tuple[Column, int, Column, Column, Column]:
        """Of a dense fleet: each slot, or -1 for one that has no hits; all slots; and how claims count."""
        columns = []
        for _, stream in self.entries:
            layout = stream and stream.layout
            slot = layout.groups[0].slot if stream and layout and stream.state is not State.DOWN else -1
            rounding = (layout.alignment, layout.uncacheable_tail) if layout else (STEP, 1)
            columns.append((slot, *rounding, not is_down(stream)))
        slots, alignments, tails, is_up = np.array(columns, np.int64).T.copy()
        return slots, sum(1 << slot for slot in set(slots.tolist()) - {-1}), alignments, tails, is_up


def _usable(entries: Sequence[Entry]) -> list[Entry]:
    """Return the candidates that may be picked.

    A pod that is down has no load and would draw every request, so it is picked only if all are down,
    and never if it has stored nothing, as when it is still starting.
    One that no writer follows may be down unseen, so it is picked only if no pod is known to be up.
    """
    up = [each for each in entries if not is_down(each.stream)]
    up = up or [each for each in entries if each.stream and each.stream.layout]
    followed = [each for each in up if not (each.stream and _UNWRITTEN in each.stream.doubts)]
    return followed if any(each.stream for each in followed) else up
