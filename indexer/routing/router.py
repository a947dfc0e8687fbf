"""Claims and picks for rankings. The service and the simulator both route through this."""

from collections.abc import Mapping, Sequence
from itertools import chain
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
    last_key_of,
    may_go_unseen,
    new_claim_id,
    prefix_keys_of,
)
from kvindex.indexer.routing.credit import ROW_NAME, credit, promises
from kvindex.indexer.routing.lineup import Entry, Lineup
from kvindex.indexer.routing.picker import Load, Prompt, RouteSettings, pick, prefill_tokens
from kvindex.indexer.scoring.candidates import Candidates, candidates_of
from kvindex.indexer.scoring.names import listed, match_names
from kvindex.indexer.scoring.scorer import BriefRanking
from kvindex.indexer.scoring.types import Caveat, PodScore, Query, Ranking, Share, WarningCode


class Choice(NamedTuple):
    """The row that was picked, and the claim that was made for it."""

    row: PodScore
    """As it stood before the claim."""
    claim: Claim
    seconds: float
    """How long the claim lasts, unless it is ended."""


class _Picked(NamedTuple):
    """The candidate to claim."""

    entry: Entry
    row: PodScore
    most_cached: float
    """On any rank of its pod."""


class Router:
    """Adds claims to rankings, and picks. No method pauses, so a burst's requests see each other.

    A ranking that is the sum of several comes with its `shares`, and must show the claims already.
    """

    def __init__(self, book: ClaimBook, settings: RouteSettings) -> None:
        self.book = book
        self.settings = settings
        self._lineups: WeakKeyDictionary[Candidates, Lineup] = WeakKeyDictionary()

    def show_claims(self, view: IndexView, query: Query, ranking: Ranking, now: float) -> None:
        self.book.expire(now)
        if self.book.prefilling:
            prompt = self._prompt(query, ranking, now, ())
            if prompt.matches and prompt.matches[0].stretch.promised:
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
                picked = _Picked(Entry(name, stream), row, max(each.cached_tokens for each in ranking.pods))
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
            standings, claimed = lineup.standings_by_prefixes(ranking.prefixes, ranking.weight, prompt)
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
            row = _row(
                best,
                int(standings.cached_tokens[place]),
                0 if claimed is None else int(claimed[place]),
                ranking,
            )
        else:
            row = rows.get(best.spelt) or PodScore(*best.spelt, 0.0, 0, {}, State.UNKNOWN, False)
        picked = _Picked(best, row, lineup.most_cached_on(row.pod, standings))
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
        keys = prefix_keys_of(query)
        return Prompt(ranking.prompt_tokens or 0, keys, () if shares else self.book.match(keys))

    def _credit(self, candidates: Candidates, query: Query, prompt: Prompt, ranking: Ranking) -> None:
        if promised := promises(prompt.matches, self.book.loads):
            ranking.pods = credit(promised, candidates, query, ranking.pods)

    def _take(
        self,
        view: IndexView,
        picked: _Picked,
        query: Query,
        prompt: Prompt,
        now: float,
        shares: Sequence[Share],
        hold_seconds: float | None,
    ) -> Choice:
        (candidate, row, most_cached), keyed = picked, [(query, prompt.prefix_keys)]
        if shares:
            share = next((share for share in shares if row.pod in share.pods), shares[0])
            keyed = [(each, prefix_keys_of(each)) for each in share.queries]
        num_tokens = sum(len(each.tokens or ()) for each, _ in keyed)
        per_token = prefill_tokens(row, prompt.num_tokens) / (num_tokens or 1)
        # A pod that has stored nothing yet is taken to be like the others.
        streams = chain([candidate.stream], _table(view, query).streams)
        layout = next((each.layout for each in streams if each and each.layout and each.layout.groups), None)
        prompts = tuple(self._claimed(each, keys, per_token, layout) for each, keys in keyed)
        is_new = not shares and most_cached < (
            layout.reusable(num_tokens, num_tokens) if layout else num_tokens
        )
        claim = Claim(new_claim_id(), query.target.model or "", *candidate.name, prompts, is_new)
        seconds = hold_seconds or self.settings.claim_seconds
        self.book.add(claim, now, seconds)
        return Choice(row, claim, seconds)

    def _claimed(self, query: Query, keys: bytes, per_token: float, layout: Layout | None) -> ClaimedPrompt:
        last_key = last_key_of(query, keys, layout)
        most_seconds = self.settings.claim_seconds if not last_key or may_go_unseen(query, layout) else 0
        return ClaimedPrompt(keys, round(per_token * len(query.tokens or ())), last_key, most_seconds)


def _row(entry: Entry, cached: int, claimed: int, ranking: BriefRanking) -> PodScore:
    stream, tiers = entry.stream, {"gpu": cached} if cached else {}
    state, is_exact = (stream.state, not stream.doubts) if stream else (State.UNKNOWN, False)
    score = ranking.weight * cached / (ranking.prompt_tokens or 1)
    return PodScore(*entry.spelt, score, cached, tiers, state, is_exact, claimed)


def _table(view: IndexView, query: Query) -> PodTable:
    return view.by_model.get(query.target.model or "") or PodTable()
