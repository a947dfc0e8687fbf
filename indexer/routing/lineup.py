"""The candidates that may be picked, as columns, so that a pick takes no Python step for each."""

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvindex.indexer import core
from kvindex.indexer.buffers import Column, Figures
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.pods import StreamInfo
from kvindex.indexer.index.status import State
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.routing.credit import is_down, promising, reusable
from kvindex.indexer.routing.loads import LoadTable
from kvindex.indexer.routing.picker import Load, Prompt, Standings
from kvindex.indexer.scoring.candidates import Candidates
from kvindex.indexer.scoring.shared_hits import Worth
from kvindex.indexer.scoring.types import PodScore

_UNWRITTEN = Doubt(DoubtKind.UNWRITTEN)
_NO_SEAT = 2**32
_NO_ROW = PodScore("", 0, 0.0, 0, {}, State.UNKNOWN, False)


class Entry(NamedTuple):
    """A candidate."""

    spelt: StreamName
    """Its name as the caller gave it."""
    stream: StreamInfo | None
    """None for a pod that only the caller knows."""
    seat: int = _NO_SEAT
    """The place of its hit among those of `Candidates.named`, if it can have one."""

    @property
    def name(self) -> StreamName:
        return (self.stream.pod, self.stream.rank) if self.stream else self.spelt


class Lineup:
    """The candidates that may be picked. It holds until a stream's doubts, or the rows of load, change."""

    def __init__(self, candidates: Candidates, loads: LoadTable, *, takes_unknown: bool) -> None:
        entries = [
            Entry((name, stream.rank), stream, seat) for seat, (name, stream) in enumerate(candidates.named)
        ]
        entries += [Entry((name, 0), None) for name in candidates.unknown if takes_unknown]
        self.pods = {entry.spelt[0] for entry in entries}
        """The names of all the candidates, even those that may not be picked."""
        self.entries = _usable(entries)
        self._loads = loads
        self._rows = loads.rows_of([entry.name for entry in self.entries])
        self.generation = loads.generation
        streams = [entry.stream for entry in self.entries]
        self._capacities = array("d", [(each and each.capacity_tokens) or np.inf for each in streams])
        self._seats = array("Q", [entry.seat for entry in self.entries])

    def standings_by_rows(self, rows: Mapping[StreamName, PodScore], num_tokens: int) -> Standings:
        """Begin a pick, from a ranking that shows the claims."""
        own = [rows.get(entry.spelt, _NO_ROW) for entry in self.entries]
        cached = array("d", [row.cached_tokens for row in own])
        saved = np.array([row.score * num_tokens + row.claimed_tokens for row in own], float)
        return self._standings(cached, _at_most(saved, num_tokens), core.bounds(cached)[1])

    def standings_by_labels(
        self, labels: Column, worths: Sequence[Worth], prompt: Prompt
    ) -> tuple[Standings, NDArray[np.float64] | None]:
        """Begin a pick, from the hits that a `BriefRanking` has. Also returns any claimed tokens."""
        labels, num_tokens = core.take(labels, self._seats), prompt.num_tokens
        cached, saved = array("d"), array("d")
        for score, tokens, _, _ in worths:
            cached.append(tokens)
            saved.append(score * num_tokens if score < 1 else num_tokens)
        cached, saved = core.take(cached, labels), core.take(saved, labels)
        least, most = core.bounds(cached)
        if not (promises := promising(prompt.matches, least)):
            return self._standings(cached, saved, most), None
        samples, kinds = self._kinds
        ends = 0, *(end for _, end in promises)
        reaches = np.array([[reusable(end, stream, num_tokens) for end in ends] for stream in samples])
        longest = np.zeros(len(self._loads.requests), np.intp)
        for number, (stretch, _) in enumerate(promises, 1):
            longest[np.fromiter(stretch.promised, np.intp, len(stretch.promised))] = number
        claimed = np.maximum(reaches[kinds, longest[self._rows]] - np.asarray(cached), 0)
        return self._standings(cached, _at_most(claimed + saved, num_tokens), most), claimed

    def add_reports(self, standings: Standings, reported: Mapping[str, Load]) -> None:
        """Count the loads that the caller has given. A pod's ranks share its load evenly."""
        for pod, load in reported.items():
            for place in (places := self._places.get(pod, ())):
                # A burst outruns any report, so claims count even where there is one.
                standings.requests[place] = max(standings.requests[place], load.requests / len(places))
                if load.prefill_tokens is not None:
                    standings.queued_tokens[place] = load.prefill_tokens / len(places)

    def most_cached_on(self, pod: str, standings: Standings) -> float:
        return max(map(standings.cached_tokens.__getitem__, self._places[pod]))

    def _standings(self, cached: Figures, saved: Figures, most_cached: float) -> Standings:
        loads, rows = self._loads, self._rows
        requests, queued = core.take(loads.requests, rows), core.take(loads.prefill_tokens, rows)
        most_passed_over = loads.begin_pick(rows)
        return Standings(
            rows, cached, saved, requests, queued, self._capacities, most_cached, most_passed_over
        )

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, entry in enumerate(self.entries):
            places[entry.spelt[0]].append(place)
        return places

    @cached_property
    def _kinds(self) -> tuple[list[StreamInfo | None], NDArray[np.intp]]:
        """One stream of each kind, by what a claim is worth on it, and each candidate's kind by number."""
        found: dict[object, tuple[int, StreamInfo | None]] = {}
        numbers = []
        for _, stream, _ in self.entries:
            kind = is_down(stream), stream and stream.layout and stream.layout.rules
            numbers.append(found.setdefault(kind, (len(found), stream))[0])
        return [stream for _, stream in found.values()], np.array(numbers, np.intp)


def _at_most(figures: NDArray[np.float64], most: float) -> Figures:
    return array("d", np.minimum(figures, most).tobytes())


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
