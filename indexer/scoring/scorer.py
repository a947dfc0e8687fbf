"""Ranking the pods for one request."""

from collections import defaultdict
from collections.abc import Sequence

from indexer.buffers import Tokens
from indexer.errors import QueryError
from indexer.events.types import Reason
from indexer.fleet import Fleet
from indexer.pool import Pool
from indexer.scoring import caveats
from indexer.scoring.hit_rule import find_hit
from indexer.scoring.lookup import Spans, find_spans
from indexer.scoring.names import find_candidates
from indexer.scoring.types import MediaItem, PodScore, Query, Ranking
from indexer.settings import DEFAULT_TIER_WEIGHTS, OTHER_TIER_WEIGHT
from indexer.stream import Stream

_EVERY_HOLDER = -1


class _TierWeights(dict[str, float]):
    def __missing__(self, tier: str) -> float:
        return OTHER_TIER_WEIGHT


class Scorer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        given = {tier.lower(): weight for tier, weight in fleet.settings.tier_weights.items()}
        self._weights = _TierWeights(DEFAULT_TIER_WEIGHTS | given)

    def rank(self, query: Query) -> Ranking:
        """Changes nothing."""
        fleet, target, tokens = self._fleet, query.target, query.tokens
        ranking = Ranking(target.name, None if tokens is None else len(tokens), [], [])
        if query.media and tokens is not None:
            _check_media(query.media, len(tokens))
        pool = fleet.by_model.get(target.model or "")
        if target.model is None or pool is None or tokens is None:
            ranking.warnings.append(caveats.no_such_model(fleet, target.name))
            unknown: Sequence[str] = list(dict.fromkeys(query.pods or ()))
        else:
            unknown = self._score_pool(pool, target.model, query, tokens, ranking)
        ranking.pods += [PodScore(name, 0, 0.0, 0, {}, "unknown", False) for name in unknown]
        ranking.pods.sort(key=lambda row: (-row.score, row.pod, row.dp_rank))
        if query.limit is not None:
            del ranking.pods[query.limit :]
        if Reason.LIMIT in fleet.stray:
            ranking.warnings.append(caveats.streams_refused(fleet))
        return ranking

    def _score_pool(
        self, pool: Pool, model: str, query: Query, tokens: Tokens, ranking: Ranking
    ) -> list[str]:
        """Add the known pods' rows and warnings to `ranking`. Returns the candidates that are not known."""
        unknown: list[str] = []
        if query.pods is None:
            candidates, wanted = [(stream.pod, stream) for stream in pool.streams], _EVERY_HOLDER
        else:
            candidates, unknown = find_candidates(pool, query.pods)
            wanted = 0
            for _, stream in candidates:
                wanted |= stream.ledger.layout.slots if stream.ledger.layout else 0

        spans: dict[int, Spans] = {}
        if query.bypasses_cache:
            ranking.warnings.append(caveats.CACHE_BYPASSED)
        else:
            for cohort in pool.cohorts:
                spans |= find_spans(self._fleet.store, cohort, model, query, tokens, wanted)
        self._add_rows(candidates, spans, query, len(tokens), ranking)

        if unknown:
            ranking.warnings.append(caveats.no_such_pods(self._fleet, pool, model, unknown))
        adapter = query.target.adapter
        if adapter and not spans and not any(adapter in stream.adapters for stream in pool.streams):
            ranking.warnings.append(caveats.no_such_adapter(adapter, model))
        return unknown

    def _add_rows(
        self,
        candidates: list[tuple[str, Stream]],
        spans: dict[int, Spans],
        query: Query,
        num_tokens: int,
        ranking: Ranking,
    ) -> None:
        weights = self._weights
        is_plain = not (query.salt or query.media or query.target.adapter or query.doubt)
        pods_by_doubt: defaultdict[str, set[str]] = defaultdict(set)
        pods_by_drift: defaultdict[str, set[str]] = defaultdict(set)
        for name, stream in candidates:
            layout, doubts = stream.ledger.layout, stream.doubts
            cached, score = 0, 0.0
            tiers: dict[str, int] = {}
            if layout and not is_plain:
                doubts += caveats.request_doubts(layout, query)
            if layout and spans and stream.connected:
                cached, tiers, tier_doubts = find_hit(layout, spans, num_tokens, weights)
                doubts += tier_doubts
                for tier, count in tiers.items():
                    score += weights[tier] * count
            for doubt in doubts:
                pods_by_doubt[doubt].add(name)
            if stream.drift:
                pods_by_drift[stream.drift].add(name)
            if cached or query.pods is not None:
                score = score / num_tokens if cached else 0.0
                ranking.pods.append(
                    PodScore(
                        name, stream.rank, score, cached, tiers, stream.state, not (doubts or stream.drift)
                    )
                )
        ranking.warnings += caveats.about_pods("approximate", pods_by_doubt)
        ranking.warnings += caveats.about_pods("tokenizer_drift", pods_by_drift)


def _check_media(media: Sequence[MediaItem], num_tokens: int) -> None:
    end = 0
    for item in sorted(media, key=lambda item: item.offset):
        if item.offset < end or item.length < 1:
            raise QueryError(f"mm_items: the item at offset {item.offset} is empty or overlaps another")
        end = item.offset + item.length
    if end > num_tokens:
        raise QueryError(f"mm_items: an item ends at token {end}, but the prompt has {num_tokens} tokens")
