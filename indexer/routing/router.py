"""Claims and picks for rankings. The service and the simulator both route through this."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from kvindex.errors import NoPodError, UnknownPodError
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.pods import PodTable
from kvindex.indexer.index.status import State
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.routing.book import ClaimBook
from kvindex.indexer.routing.claims import (
    Claim,
    ClaimedPrompt,
    claim_ids,
    last_key_of,
    may_go_unseen,
    prefix_keys_of,
)
from kvindex.indexer.routing.credit import ROW_NAME, credit, promises, promising
from kvindex.indexer.routing.lineup import Entry, Lineup
from kvindex.indexer.routing.picker import Load, Prompt, RouteSettings, pick, prefill_tokens
from kvindex.indexer.scoring.candidates import Candidates, candidates_of
from kvindex.indexer.scoring.names import listed, match_names
from kvindex.indexer.scoring.scorer import BriefRanking
from kvindex.indexer.scoring.types import Caveat, PodScore, Query, Ranking, Share, WarningCode

_CACHED = attrgetter("cached_tokens")


class Choice(NamedTuple):
    """The row that was picked, and the claim that was made for it."""

    row: PodScore
    """As it stood before the claim."""
    claim: Claim
    seconds: float
    """How long the claim lasts, unless it is ended."""


class Router:
    """Adds claims to rankings, and picks. No method pauses, so a burst's requests see each other.

    A ranking that is the sum of several comes with its `shares`, and must show the claims already.
    """

    def __init__(self, book: ClaimBook, settings: RouteSettings) -> None:
        self.book = book
        self.settings = settings
        self._lineups: WeakKeyDictionary[Candidates, Lineup] = WeakKeyDictionary()
        self._ids = claim_ids()

    def show_claims(self, view: IndexView, query: Query, ranking: Ranking, now: float) -> None:
        self.book.expire(now)
        if self.book.prefilling:
            prompt = self._prompt(query, ranking, now, ())
            if prompt.matches and prompt.matches[0][0].promised:
                self._credit(candidates_of(_table(view, query), query), query, prompt, ranking)

    def claim(
        self,
        view: IndexView,
        query: Query,
        ranking: Ranking,
        rank: int | None,
        now: float,
        shares: Sequence[Share] = (),
        hold_seconds: float | None = None,
    ) -> Choice:
        """Claim the query's one pod: the given rank, or else its best. Raises UnknownPodError."""
        prompt = self._prompt(query, ranking, now, shares)
        candidates = candidates_of(_table(view, query), query)
        self._credit(candidates, query, prompt, ranking)
        streams = {(name, stream.rank): stream for name, stream in candidates.named}
        for row in ranking.pods:
            if rank in (None, row.dp_rank) and (stream := streams.get(name := (row.pod, row.dp_rank))):
                picked = Entry(name, stream), row, max(each.cached_tokens for each in ranking.pods)
                return self._take(view, picked, query, prompt, now, shares, hold_seconds)
        if streams:
            raise UnknownPodError(
                f"dp_rank: no event has come from rank {rank} of {candidates.named[0][0]!r}"
            )
        raise UnknownPodError("pod: " + ". ".join(warning.message for warning in ranking.warnings))

    def route(
        self,
        view: IndexView,
        query: Query,
        ranking: Ranking,
        loads: Mapping[str, Load],
        now: float,
        shares: Sequence[Share] = (),
        hold_seconds: float | None = None,
    ) -> Choice:
        """Pick and claim one of the query's pods. Raises NoPodError if there are none."""
        prompt = self._prompt(query, ranking, now, shares)
        if isinstance(ranking, BriefRanking):
            lineup = self._lineup(ranking.candidates, query, ranking)
            standings, claimed = lineup.standings_by_labels(ranking.labels, ranking.worths, prompt)
        else:
            candidates = candidates_of(_table(view, query), query)
            lineup = self._lineup(candidates, query, ranking)
            self._credit(candidates, query, prompt, ranking)
            rows = dict(zip(map(ROW_NAME, ranking.pods), ranking.pods, strict=True))
            standings = lineup.standings_by_rows(rows, prompt.num_tokens)
        if loads:
            meant = match_names(loads, lineup.pods)
            if unused := loads.keys() - meant.keys():
                message = f"loads: ignored for {listed(unused)}, since no single candidate goes by that name"
                ranking.warnings.append(Caveat(WarningCode.UNKNOWN_POD, message))
            lineup.add_reports(standings, {pod: loads[name] for name, pod in meant.items()})
        best = lineup.entries[place := pick(standings, prompt, self.book.loads, self.settings)]
        if isinstance(ranking, BriefRanking):
            row = _row(best, ranking, 0 if claimed is None else int(claimed[place]))
        else:
            row = rows.get(best.spelt) or PodScore(*best.spelt, 0.0, 0, {}, State.UNKNOWN, False)
        picked = best, row, lineup.most_cached_on(row.pod, standings)
        return self._take(view, picked, query, prompt, now, shares, hold_seconds)

    def _lineup(self, candidates: Candidates, query: Query, ranking: Ranking) -> Lineup:
        lineup, loads = self._lineups.get(candidates), self.book.loads
        if lineup is None or lineup.generation != loads.generation:
            self._adopt_claims(candidates, query.target.model or "")
            # Nothing shows that an unknown pod is in a group.
            lineup = self._lineups[candidates] = Lineup(candidates, loads, takes_unknown=query.group is None)
        if not lineup.pods:
            causes = [warning.message for warning in ranking.warnings]
            where = ", and `pods` names none" if query.group is None else f" in the group {query.group!r}"
            raise NoPodError(". ".join([f"there is no pod to pick{where}", *causes]))
        if not lineup.entries:
            raise NoPodError(
                f"there is no pod to pick, since all are down or not ready: {listed(lineup.pods)}"
            )
        return lineup

    def _adopt_claims(self, candidates: Candidates, model: str) -> None:
        """Find the claims of pods that were picked while unknown: as rank 0, and in the caller's spelling."""
        first_ranks: dict[tuple[str, str], int] = {}
        for spelt, stream in candidates.named if self.book.live else ():
            first_ranks[spelt, stream.pod] = min(
                stream.rank, first_ranks.get((spelt, stream.pod), stream.rank)
            )
        for (spelt, pod), rank in first_ranks.items():
            if spelt != pod:
                self.book.move(model, (spelt, 0), (pod, rank))
            if rank:
                self.book.move(model, (pod, 0), (pod, rank))

    def _prompt(self, query: Query, ranking: Ranking, now: float, shares: Sequence[Share]) -> Prompt:
        self.book.expire(now)
        keys = prefix_keys_of(query, ranking.hashed if isinstance(ranking, BriefRanking) else None)
        return Prompt(ranking.prompt_tokens or 0, keys, () if shares else self.book.match(keys))

    def _credit(self, candidates: Candidates, query: Query, prompt: Prompt, ranking: Ranking) -> None:
        has_every_row = prompt.matches and len(ranking.pods) >= len(candidates.named)
        least = min(map(_CACHED, ranking.pods), default=0) if has_every_row else 0
        if promised := promises(promising(prompt.matches, least), self.book.loads):
            ranking.pods = credit(promised, candidates, query, ranking.pods)

    def _take(
        self,
        view: IndexView,
        picked: tuple[Entry, PodScore, float],
        query: Query,
        prompt: Prompt,
        now: float,
        shares: Sequence[Share],
        hold_seconds: float | None,
    ) -> Choice:
        """Claim a candidate. `picked` also has its row, and the most that any rank of its pod has cached."""
        candidate, row, most_cached = picked
        layout = candidate.stream.layout if candidate.stream else None
        # A pod that has stored nothing yet is taken to be like the others.
        if not (layout and layout.groups):
            layouts = (stream.layout for stream in _table(view, query).streams)
            layout = next((each for each in layouts if each and each.groups), None)
        left = prefill_tokens(row, prompt.num_tokens)
        if shares:
            queries = next((share for share in shares if row.pod in share.pods), shares[0]).queries
            per_token = left / (sum(len(each.tokens or ()) for each in queries) or 1)
            prompts = tuple(self._claimed(each, prefix_keys_of(each), per_token, layout) for each in queries)
            is_new = False
        else:
            num_tokens = len(query.tokens or ())
            prompts = (self._claimed(query, prompt.prefix_keys, left / (num_tokens or 1), layout),)
            is_new = most_cached < (layout.reusable(num_tokens, num_tokens) if layout else num_tokens)
        claim = Claim(next(self._ids), query.target.model or "", *candidate.name, prompts, is_new)
        seconds = hold_seconds or self.settings.claim_seconds
        self.book.add(claim, now, seconds, None if shares else prompt.matches)
        return Choice(row, claim, seconds)

    def _claimed(self, query: Query, keys: bytes, per_token: float, layout: Layout | None) -> ClaimedPrompt:
        last_key = last_key_of(query, keys, layout)
        most_seconds = self.settings.claim_seconds if not last_key or may_go_unseen(query, layout) else 0
        return ClaimedPrompt(keys, round(per_token * len(query.tokens or ())), last_key, most_seconds)


def _row(entry: Entry, ranking: BriefRanking, claimed: int) -> PodScore:
    (pod, rank), stream, seat = entry
    score, cached, tiers, doubts = ranking.worths[ranking.labels[seat] if seat < len(ranking.labels) else 0]
    state, is_exact = (stream.state, not (stream.doubts or doubts)) if stream else (State.UNKNOWN, False)
    return PodScore(pod, rank, score, cached, tiers.copy(), state, is_exact, claimed)


def _table(view: IndexView, query: Query) -> PodTable:
    return view.by_model.get(query.target.model or "") or PodTable()
