"""Claims and picks for rankings. The service and the simulator both route through this."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kvindex.errors import NoPodError, UnknownPodError
from kvindex.indexer.index.pods import PodTable
from kvindex.indexer.index.status import State
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.routing.claims import Claim, ClaimBook, prefix_keys_of
from kvindex.indexer.routing.credit import Candidate, credit
from kvindex.indexer.routing.picker import Load, RouteSettings, pick, prefill_tokens
from kvindex.indexer.scoring.names import listed, match_names
from kvindex.indexer.scoring.types import Caveat, PodScore, Query, Ranking, Share, WarningCode

_NO_PODS = PodTable()


class Choice(NamedTuple):
    """The row that was picked, and the claims that were made for it, one for each prompt."""

    row: PodScore
    """As it stood before them."""
    claims: list[Claim]


class Router:
    """Adds claims to rankings, and picks. No method pauses, so a burst's requests see each other.

    A ranking that is the sum of several comes with its `shares`, and must show the claims already.
    """

    def __init__(self, book: ClaimBook, settings: RouteSettings) -> None:
        self.book = book
        self.settings = settings

    def show_claims(self, view: IndexView, query: Query, ranking: Ranking, now: float) -> None:
        self.book.expire(now)
        if self.book.by_stream:
            self._credit(view, query, prefix_keys_of(query), ranking, now)

    def claim(
        self,
        view: IndexView,
        query: Query,
        ranking: Ranking,
        rank: int | None,
        now: float,
        shares: Sequence[Share] = (),
    ) -> Choice:
        """Claim the query's one pod: the given rank, or else its best. Raises UnknownPodError."""
        prefix_keys = prefix_keys_of(query)
        for candidate in self._credit(view, query, b"" if shares else prefix_keys, ranking, now):
            if candidate.row.state is not State.UNKNOWN and rank in (None, candidate.row.dp_rank):
                return self._take(candidate, prefix_keys, ranking, now, shares)
        if ranking.pods[0].state is not State.UNKNOWN:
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
    ) -> Choice:
        """Pick and claim one of the query's pods. Raises NoPodError if there are none."""
        if not ranking.pods:
            causes = [warning.message for warning in ranking.warnings]
            raise NoPodError(". ".join(["there is no pod to pick, and `pods` names none", *causes]))
        prefix_keys = prefix_keys_of(query)
        candidates = self._credit(view, query, b"" if shares else prefix_keys, ranking, now)
        meant = match_names(loads, {row.pod for row in ranking.pods})
        if unused := loads.keys() - meant.keys():
            message = f"loads: ignored for {listed(unused)}, since no single candidate goes by that name"
            ranking.warnings.append(Caveat(WarningCode.UNKNOWN_POD, message))
        loads = {pod: loads[name] for name, pod in meant.items()}
        best = pick(candidates, ranking.prompt_tokens or 0, prefix_keys, loads, self.book, self.settings)
        return self._take(best, prefix_keys, ranking, now, shares)

    def _credit(
        self, view: IndexView, query: Query, prefix_keys: bytes, ranking: Ranking, now: float
    ) -> list[Candidate]:
        self.book.expire(now)
        table = view.by_model.get(query.target.model or "", _NO_PODS)
        candidates = credit(self.book, table, query, prefix_keys, ranking.pods)
        ranking.pods = [candidate.row for candidate in candidates]
        return candidates

    def _take(
        self, candidate: Candidate, prefix_keys: bytes, ranking: Ranking, now: float, shares: Sequence[Share]
    ) -> Choice:
        prefill = prefill_tokens(candidate.row, ranking.prompt_tokens or 0)
        claims = [Claim(*candidate.name, prefix_keys, round(prefill))]
        if shares:
            queries = next((share for share in shares if candidate.row.pod in share.pods), shares[0]).queries
            per_token = prefill / (sum(len(each.tokens or ()) for each in queries) or 1)
            claims = [
                Claim(*candidate.name, prefix_keys_of(each), round(per_token * len(each.tokens or ())))
                for each in queries
            ]
        for claim in claims:
            self.book.add(claim, now, self.settings.claim_seconds)
        return Choice(candidate.row, claims)
