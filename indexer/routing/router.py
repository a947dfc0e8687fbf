"""Claims and picks for rankings. The service and the simulator both route through this."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from kvindex.errors import NoPodError, UnknownPodError
from kvindex.indexer.index.pods import PodTable
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.routing.book import ClaimBook
from kvindex.indexer.routing.claims import Claim, ClaimedPrompt, last_key_of, new_claim_id, prefix_keys_of
from kvindex.indexer.routing.credit import Candidate, credit, promises
from kvindex.indexer.routing.picker import (
    Load,
    Prompt,
    RouteSettings,
    pick,
    prefill_tokens,
    standings_of,
    usable,
)
from kvindex.indexer.scoring.names import listed, match_names
from kvindex.indexer.scoring.types import Caveat, PodScore, Query, Ranking, Share, WarningCode

_NO_PODS = PodTable()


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

    def show_claims(self, view: IndexView, query: Query, ranking: Ranking, now: float) -> None:
        self.book.expire(now)
        if self.book.prefilling:
            prompt = self._prompt(query, ranking, now, ())
            if prompt.matches and prompt.matches[0].stretch.promised:
                self._credit(view, query, prompt, ranking)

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
        candidates = self._credit(view, query, prompt, ranking)
        for candidate in candidates:
            if candidate.stream and rank in (None, candidate.row.dp_rank):
                return self._take(view, candidate, query, prompt, now, shares, hold_seconds)
        if candidates and candidates[0].stream:
            raise UnknownPodError(f"dp_rank: no event has come from rank {rank} of {ranking.pods[0].pod!r}")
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
        if not ranking.pods:
            causes = [warning.message for warning in ranking.warnings]
            where = ", and `pods` names none" if query.group is None else f" in the group {query.group!r}"
            raise NoPodError(". ".join([f"there is no pod to pick{where}", *causes]))
        prompt = self._prompt(query, ranking, now, shares)
        candidates = usable(self._credit(view, query, prompt, ranking))
        if not candidates:
            names = listed({row.pod for row in ranking.pods})
            raise NoPodError(f"there is no pod to pick, since all are down or not ready: {names}")
        meant = match_names(loads, {row.pod for row in ranking.pods})
        if unused := loads.keys() - meant.keys():
            message = f"loads: ignored for {listed(unused)}, since no single candidate goes by that name"
            ranking.warnings.append(Caveat(WarningCode.UNKNOWN_POD, message))
        reported = {pod: loads[name] for name, pod in meant.items()}
        standings = standings_of(candidates, prompt.num_tokens, reported, self.book.loads)
        best = candidates[pick(standings, prompt, self.book.loads, self.settings)]
        return self._take(view, best, query, prompt, now, shares, hold_seconds)

    def _prompt(self, query: Query, ranking: Ranking, now: float, shares: Sequence[Share]) -> Prompt:
        self.book.expire(now)
        keys = prefix_keys_of(query)
        return Prompt(ranking.prompt_tokens or 0, keys, () if shares else self.book.match(keys))

    def _credit(self, view: IndexView, query: Query, prompt: Prompt, ranking: Ranking) -> list[Candidate]:
        promised = promises(prompt.matches, self.book.loads)
        candidates = credit(promised, _table(view, query).of_group(query.group), query, ranking.pods)
        ranking.pods = [candidate.row for candidate in candidates]
        return candidates

    def _take(
        self,
        view: IndexView,
        candidate: Candidate,
        query: Query,
        prompt: Prompt,
        now: float,
        shares: Sequence[Share],
        hold_seconds: float | None,
    ) -> Choice:
        keyed = [(query, prompt.prefix_keys)]
        if shares:
            share = next((share for share in shares if candidate.row.pod in share.pods), shares[0])
            keyed = [(each, prefix_keys_of(each)) for each in share.queries]
        num_tokens = sum(len(each.tokens or ()) for each, _ in keyed)
        per_token = prefill_tokens(candidate.row, prompt.num_tokens) / (num_tokens or 1)
        # A pod that has stored nothing yet is taken to be like the others.
        streams = chain([candidate.stream], _table(view, query).streams)
        layout = next((each.layout for each in streams if each and each.layout and each.layout.groups), None)
        prompts = tuple(
            ClaimedPrompt(keys, round(per_token * len(each.tokens or ())), last_key_of(each, keys, layout))
            for each, keys in keyed
        )
        claim = Claim(new_claim_id(), query.target.model or "", *candidate.name, prompts)
        seconds = hold_seconds or self.settings.claim_seconds
        self.book.add(claim, now, seconds)
        return Choice(candidate.row, claim, seconds)


def _table(view: IndexView, query: Query) -> PodTable:
    return view.by_model.get(query.target.model or "", _NO_PODS)
