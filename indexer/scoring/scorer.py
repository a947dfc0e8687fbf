"""The scorer, which ranks the pods for one request."""

from collections.abc import Generator, Sequence
from operator import attrgetter

from kvindex.errors import QueryError
from kvindex.indexer.buffers import Keys, Tokens
from kvindex.indexer.index.doubts import Doubt
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.pods import DenseGroup, PodTable, StreamInfo
from kvindex.indexer.index.status import State
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.scoring import caveats
from kvindex.indexer.scoring.candidates import Candidates, candidates_of
from kvindex.indexer.scoring.hit_rule import find_hit
from kvindex.indexer.scoring.lookup import (
    Runs,
    Windows,
    find_prefixes,
    find_spans,
    run_in_memory,
)
from kvindex.indexer.scoring.pooled_hits import add_pool_doubts, share_spans
from kvindex.indexer.scoring.prefix_rules import prefix_on_any_tier, prefix_tier_by_tier
from kvindex.indexer.scoring.shared_hits import NOTHING, SharedHits, Worth
from kvindex.indexer.scoring.spans import Spans
from kvindex.indexer.scoring.types import MediaItem, PodScore, Query, Ranking, Rule
from kvindex.indexer.scoring.unseen import find_hit_with
from kvindex.indexer.settings import DEFAULT_TIER_WEIGHTS, OTHER_TIER_WEIGHT, IndexSettings

_NAME, _SCORE = attrgetter("pod", "dp_rank"), attrgetter("score")
_RULES = {Rule.ENGINE: find_hit, Rule.ANY_TIER: prefix_on_any_tier, Rule.TIER_BY_TIER: prefix_tier_by_tier}


class _TierWeights(dict[str, float]):
    """The weight of each tier, known or not."""

    def __missing__(self, tier: str) -> float:
        return OTHER_TIER_WEIGHT


class BriefRanking(Ranking):
    """The ranking of a dense fleet, with the holders of each length of prefix in place of the rows."""

    candidates: Candidates
    prefixes: list[tuple[int, int]]
    weight: float
    """That of the GPU."""


class Scorer:
    """Ranks pods by the cached prefix of a prompt. It changes nothing."""

    def __init__(self, settings: IndexSettings) -> None:
        given = {tier.lower(): weight for tier, weight in settings.tier_weights.items()}
        self._weights = _TierWeights(DEFAULT_TIER_WEIGHTS | given)

    def rank(self, index: LocalIndex, query: Query) -> Ranking:
        """Rank from the block table in this process."""
        return run_in_memory(self.steps(index, query), index.table)

    def steps(
        self, view: IndexView, query: Query, windows: Windows | None = None
    ) -> Generator[list[Keys], list[Runs], Ranking]:
        """Rank from any store. This yields keys, and must be sent their runs."""
        target, tokens = query.target, query.tokens
        ranking = Ranking(target.name, None if tokens is None else len(tokens), [], [])
        if query.media and tokens is not None:
            _check_media(query.media, len(tokens))
        table = view.by_model.get(target.model or "")
        if target.model is None or table is None or tokens is None:
            ranking.warnings.append(caveats.no_such_model(view, target.name))
            if not view.has_writer:
                ranking.warnings.append(caveats.NO_WRITER)
            ranking.warnings += map(caveats.about_doubt, query.doubts)
            unknown = list(dict.fromkeys(query.pods or ()))
        else:
            ranking, unknown = yield from self._rank_table(view, table, query, tokens, ranking, windows)
        if query.group is not None:
            ranking.warnings += caveats.about_group(table or PodTable(), target.name, query.group, unknown)
            unknown = []  # Nothing shows that they are in the group.
        if query.pods is not None:
            ranking.pods += [PodScore(name, 0, 0.0, 0, {}, State.UNKNOWN, False) for name in unknown]
            ranking.pods.sort(key=_NAME)
        ranking.pods.sort(key=_SCORE, reverse=True)
        if view.leaves_out_streams:
            ranking.warnings.append(caveats.streams_refused(view))
        return ranking

    def _rank_table(
        self,
        view: IndexView,
        table: PodTable,
        query: Query,
        tokens: Tokens,
        ranking: Ranking,
        windows: Windows | None,
    ) -> Generator[list[Keys], list[Runs], tuple[Ranking, list[str]]]:
        """Add the known candidates to the ranking. Also returns the names that mean none."""
        model, chosen = query.target.model or "", candidates_of(table, query)
        shared = None if query.skips_shared else view.shared_tiers.get(model)
        hits: dict[StreamInfo, Worth] = {}
        has_hit = False
        if query.bypasses_cache:
            ranking.warnings.append(caveats.CACHE_BYPASSED)
        elif dense := table.dense:
            prefixes = yield from find_prefixes(dense, model, query, tokens, chosen.holders, windows)
            # A store may have changed the streams' doubts during the lookup, or the streams themselves.
            is_brief = query.skips_rows and not shared and table.dense is dense
            if is_brief and not (now := candidates_of(table, query)).may_doubt(query):
                chosen, weight = now, self._weights["gpu"]
                ranking = BriefRanking(ranking.model, len(tokens), [], now.warnings[:], now, prefixes, weight)
                has_hit = any(length and holders for length, holders in prefixes)
            else:
                hits = self._dense_hits(dense, prefixes, len(tokens))
        else:
            hits = yield from self._any_hits(table, chosen.named, chosen.holders, query, tokens, windows)
        if shared and not query.bypasses_cache:
            chunk_size = view.settings.of_model(model).offload_chunk_tokens
            yield from SharedHits(query, tokens, self._weights).add(shared, table, hits, chunk_size, windows)
        if not isinstance(ranking, BriefRanking):
            _add_rows(chosen, hits, query, ranking)
        if chosen.unknown and query.group is None:
            ranking.warnings += map(caveats.about_doubt, () if chosen.named else query.doubts)
            ranking.warnings.append(caveats.no_such_pods(view, table, model, chosen.unknown))
        if (adapter := query.target.adapter) and not (has_hit or _knows_adapter(table, hits, adapter)):
            ranking.warnings.append(caveats.no_such_adapter(adapter, model))
        return ranking, chosen.unknown

    def _dense_hits(
        self, dense: DenseGroup, prefixes: list[tuple[int, int]], num_tokens: int
    ) -> dict[StreamInfo, Worth]:
        hits: dict[StreamInfo, Worth] = {}
        for length, holders in prefixes:
            if length:
                worth = self._weights["gpu"] * length / num_tokens, length, {"gpu": length}, ()
                if holders == dense.holders:
                    return dict.fromkeys(dense.by_slot.values(), worth)
                while holders:
                    slot = holders.bit_length() - 1
                    holders ^= 1 << slot
                    hits[dense.by_slot[slot]] = worth
        return hits

    def _any_hits(
        self,
        table: PodTable,
        candidates: list[tuple[str, StreamInfo]],
        wanted: int,
        query: Query,
        tokens: Tokens,
        windows: Windows | None,
    ) -> Generator[list[Keys], list[Runs], dict[StreamInfo, Worth]]:
        """Find the hits of pods of any layout."""
        model = query.target.model or ""
        pools = () if query.skips_shared else table.pools
        for pool in pools:
            wanted |= pool.holders
        spans = yield from find_spans(table.key_groups, model, query, tokens, wanted, windows)
        share_spans(pools, spans)
        has_extras = bool(query.salt or query.media or query.target.adapter)
        is_blind = bool(table.lmcaches) and (has_extras or any(table.lmcaches))
        is_judged = spans or (tokens and (table.judges_misses or is_blind))
        hits = self._hits(candidates, spans, query, len(tokens), is_blind) if is_judged else {}
        for pool in pools:
            add_pool_doubts(pool, candidates, spans, hits, len(tokens))
        return hits

    def _hits(
        self,
        candidates: list[tuple[str, StreamInfo]],
        spans: dict[int, Spans],
        query: Query,
        num_tokens: int,
        is_lmcache_blind: bool,
    ) -> dict[StreamInfo, Worth]:
        """Apply the rule once for all pods that have the same rules and hold the same stretches."""
        hits: dict[StreamInfo, Worth] = {}
        known: dict[tuple[object, ...], Worth] = {}
        held = {slot: tuple(edges) for slot, edges in spans.items()}.get
        for _, stream in candidates:
            if layout := stream.layout:
                if (worth := known.get(case := (layout.rules, *map(held, layout.slot_list)))) is None:
                    layout = layout.with_blind_lmcache if is_lmcache_blind else layout
                    worth = known[case] = self._worth(layout, spans, query.rule, num_tokens)
                hits[stream] = worth
        return hits

    def _worth(self, layout: Layout, spans: dict[int, Spans], rule: Rule, num_tokens: int) -> Worth:
        weights = self._weights
        if layout.unseen and rule is Rule.ENGINE:
            cached, tiers, doubts = find_hit_with(layout.unseen, layout, spans, num_tokens, weights)
        else:
            cached, tiers, doubts = _RULES[rule](layout, spans, num_tokens, weights)
        score = 0.0
        for tier, count in tiers.items():
            score += weights[tier] * count
        return score / num_tokens, cached, tiers, doubts


def _add_rows(candidates: Candidates, hits: dict[StreamInfo, Worth], query: Query, ranking: Ranking) -> None:
    is_plain = not candidates.may_doubt(query)
    wants_all, rows = query.pods is not None, ranking.pods
    doubted: list[tuple[str, tuple[Doubt, ...]]] = []
    live = State.LIVE
    for name, stream in candidates.named:
        own = stream.doubts  # Every state but `live` has a doubt.
        state = stream.state if own else live
        score, cached, tiers, doubts = NOTHING if own and state is State.DOWN else hits.get(stream, NOTHING)
        if not is_plain:
            doubts = caveats.request_doubts(stream, query, cached) + doubts
        if own or doubts:
            doubted.append((name, own + doubts))
        if cached or (doubts if query.skips_zeros else wants_all):
            rows.append(PodScore(name, stream.rank, score, cached, tiers.copy(), state, not (own or doubts)))
    if doubted:
        ranking.warnings += caveats.about_doubts(doubted)


def _knows_adapter(table: PodTable, hits: dict[StreamInfo, Worth], adapter: str) -> bool:
    has_hit = any(cached for _, cached, _, _ in hits.values())
    return has_hit or any(adapter in stream.adapters for stream in table.streams)


def _check_media(media: Sequence[MediaItem], num_tokens: int) -> None:
    end = 0
    for item in sorted(media, key=lambda item: item.offset):
        if item.offset < end or item.length < 1:
            raise QueryError(f"mm_items: the item at offset {item.offset} is empty or overlaps another")
        end = item.offset + item.length
    if end > num_tokens:
        raise QueryError(f"mm_items: an item ends at token {end}, but the prompt has {num_tokens} tokens")
