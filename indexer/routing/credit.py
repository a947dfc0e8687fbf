"""The credit for claims, which a ranking shows beside what the pods hold."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

from msgspec.structs import replace

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.pods import StreamInfo
from kvindex.indexer.index.status import State
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.routing.claims import STEP
from kvindex.indexer.routing.loads import LoadTable
from kvindex.indexer.routing.prefix_tree import Match
from kvindex.indexer.scoring.candidates import Candidates
from kvindex.indexer.scoring.caveats import request_doubts
from kvindex.indexer.scoring.types import PodScore, Query

ROW_NAME = attrgetter("pod", "dp_rank")

_RETURNED = Doubt(DoubtKind.RETURNED)
_WORTH = attrgetter("score", "claimed_tokens")


def is_down(stream: StreamInfo | None) -> bool:
    """Whether a pod is down, and no engine that may be its own has connected since."""
    return stream is not None and stream.state is State.DOWN and _RETURNED not in stream.doubts


def promising(matches: Sequence[Match], least_cached: float) -> Sequence[Match]:
    """Return the matches that may earn credit. Most are of a system prompt, which every pod holds."""
    if not matches or matches[-1][1] <= least_cached:
        return ()
    return [(stretch, end) for stretch, end in matches if end > least_cached and stretch.promised]


def promises(matches: Sequence[Match], loads: LoadTable) -> dict[StreamName, int]:
    """Return how much of a prompt each stream has claimed and not yet stored."""
    ends: dict[int, int] = {}
    for stretch, end in matches:
        ends |= dict.fromkeys(stretch.promised, end)
    return dict(zip(map(loads.names.__getitem__, ends), ends.values(), strict=True))


def credit(
    promised: Mapping[StreamName, int], candidates: Candidates, query: Query, rows: list[PodScore]
) -> list[PodScore]:
    """Return the rows with their `claimed_tokens`, best first. A claim alone earns a known pod a row."""
    by_name, is_changed = dict(zip(map(ROW_NAME, rows), rows, strict=True)), False
    for name, end in promised.items():
        for spelt, stream in candidates.spellings.get(name, ()):
            row = by_name.get((spelt, name[1]))
            if row is None and stream:
                is_exact = not (stream.doubts or request_doubts(stream, query, 0))
                row = PodScore(spelt, stream.rank, 0.0, 0, {}, stream.state, is_exact)
            if row is None or end <= row.cached_tokens:
                continue
            if (claimed := reusable(end, stream, len(query.tokens or ())) - row.cached_tokens) > 0:
                by_name[spelt, name[1]], is_changed = replace(row, claimed_tokens=claimed), True
    if not is_changed:
        return rows
    return sorted(sorted(by_name.values(), key=ROW_NAME), key=_WORTH, reverse=True)


def reusable(tokens: int, stream: StreamInfo | None, prompt_tokens: int) -> int:
    """Return what a claim of some tokens is worth: whole blocks, and never the prompt's last token."""
    if is_down(stream):
        return 0
    if stream and stream.layout:
        return stream.layout.reusable(tokens, prompt_tokens)
    return min(tokens, prompt_tokens - 1) // STEP * STEP
