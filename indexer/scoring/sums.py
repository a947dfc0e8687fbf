"""One ranking made of several: the sum over a batch's prompts, and the union over parties of pods."""

from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from kvindex.indexer.index.status import State
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.scoring.types import Caveat, PodScore, Ranking


@dataclass(slots=True)
class _RowSum:
    """One stream's rows so far."""

    prompt_tokens: int
    """Of all the prompts, as its pod reads them."""
    state: State = State.UNKNOWN
    exact: bool = True
    weighted_tokens: float = 0.0
    cached_tokens: int = 0
    claimed_tokens: int = 0
    tiers: Counter[str] = field(default_factory=Counter)

    def add(self, row: PodScore, prompt_tokens: int) -> None:
        self.state = row.state
        self.exact &= row.exact
        self.weighted_tokens += row.score * prompt_tokens
        self.cached_tokens += row.cached_tokens
        self.claimed_tokens += row.claimed_tokens
        if row.tiers:
            self.tiers.update(row.tiers)

    def as_row(self, name: StreamName) -> PodScore:
        score, tiers = self.weighted_tokens / (self.prompt_tokens or 1), dict(self.tiers)
        return PodScore(*name, score, self.cached_tokens, tiers, self.state, self.exact, self.claimed_tokens)


class RankingSum:
    """Adds up rankings. One that lacks a row must mean that its pod surely holds nothing."""

    def __init__(self) -> None:
        self._rows: dict[StreamName, _RowSum] = {}
        self._warnings: dict[Caveat, None] = {}

    def add(self, ranking: Ranking, all_tokens: int) -> None:
        """Add one prompt's ranking. `all_tokens` counts those of the whole batch."""
        rows = self._rows
        for row in ranking.pods:
            name = row.pod, row.dp_rank
            (rows.get(name) or rows.setdefault(name, _RowSum(all_tokens))).add(
                row, ranking.prompt_tokens or 0
            )
        self._warnings |= dict.fromkeys(ranking.warnings)

    def total(self, model: str | None, prompt_tokens: int, *, keeps_zeros: bool) -> Ranking:
        rows = [self._rows[name].as_row(name) for name in sorted(self._rows)]
        rows = [row for row in rows if keeps_zeros or row.cached_tokens or row.claimed_tokens]
        rows.sort(key=attrgetter("score", "claimed_tokens"), reverse=True)
        return Ranking(model, prompt_tokens, rows, list(self._warnings))
