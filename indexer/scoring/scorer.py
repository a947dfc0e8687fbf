"""The scorer, which ranks the pods for one request."""

from array import array
from collections.abc import Generator, Iterator, Sequence
from operator import attrgetter, itemgetter

from kvindex.errors import QueryError
from kvindex.indexer import core
from kvindex.indexer.buffers import Column, Edges, Keys, no_keys
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.pods import PodTable
from kvindex.indexer.index.status import State
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.scoring import caveats
from kvindex.indexer.scoring.candidates import Candidates, candidates_of
from kvindex.indexer.scoring.hit_rule import find_hit
from kvindex.indexer.scoring.lookup import Hashed, Runs, Windows, begin_search, run_in_memory
from kvindex.indexer.scoring.pooled_hits import add_pool_doubts, share_edges
from kvindex.indexer.scoring.prefix_rules import prefix_on_any_tier, prefix_tier_by_tier
from kvindex.indexer.scoring.shared_hits import NOTHING, SharedHits, Worth, has_node_tier
from kvindex.indexer.scoring.spans import Spans
from kvindex.indexer.scoring.types import Caveat, MediaItem, PodScore, Query, Ranking, Rule
from kvindex.indexer.scoring.unseen import find_hit_with
from kvindex.indexer.settings import DEFAULT_TIER_WEIGHTS, OTHER_TIER_WEIGHT, IndexSettings

_NAME, _SCORE = attrgetter("pod", "dp_rank"), attrgetter("score")
_DOUBTS = itemgetter(3)
_ENGINE = Rule.ENGINE
_PREFIX_RULES = {Rule.ANY_TIER: prefix_on_any_tier, Rule.TIER_BY_TIER: prefix_tier_by_tier}


class _TierWeights(dict[str, float]):
    """The weight of each tier, known or not."""

    def __missing__(self, tier: str) -> float:
        return OTHER_TIER_WEIGHT


class BriefRanking(Ranking, kw_only=True):
    """A ranking with the hits of its candidates in place of the rows."""

    candidates: Candidates
    labels: Column
    """For each of `candidates.named`, the place of its hit in `worths`."""
    worths: list[Worth]
    hashed: Hashed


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
        if query.media and tokens is not None:
            _check_media(query.media, len(tokens))
        table = view.by_model.get(target.model or "")
        if target.model is None or table is None or tokens is None:
            return _with_nobody(view, table, query)
        memo, chosen = table.selections(), candidates_of(table, query)
        pools = () if query.skips_shared else table.pools
        shared = None if query.skips_shared else view.shared_tiers.get(target.model)
        hashed: Hashed | None = {} if query.skips_rows else None
        if query.bypasses_cache:
            labels, worths = no_keys(len(chosen.named)), [NOTHING]
        else:
            wanted = chosen.holders
            for pool in pools:
                wanted |= pool.holders
            search = begin_search(table.key_groups, query, tokens, wanted, windows, hashed)
            asked = search.go_on([])
            while asked:
                asked = search.go_on((yield asked))
            if is_stale := table.selections() is not memo:  # A store has changed the streams meanwhile.
                chosen, hashed = chosen.afresh(), None
            edges = share_edges(pools, search.edges) if pools else search.edges
            labels, worths = self._hits(table, chosen, edges, query, len(tokens))
            if pools or shared:
                own, one_by_one = labels, is_stale or has_node_tier(shared or ())
                labels, places = _sample(chosen, edges, one_by_one=one_by_one)
                samples = [chosen.named[place][1] for place in places]
                hits = {stream: worths[own[place]] for stream, place in zip(samples, places, strict=True)}
                for pool in pools:
                    add_pool_doubts(pool, table.lossy, edges, hits, len(tokens))
                if shared:
                    chunk_size = view.settings.of_model(target.model).offload_chunk_tokens
                    sharing = SharedHits(query, tokens, self._weights)
                    yield from sharing.add(shared, table, hits, chunk_size, windows)
                    if table.selections() is not memo:
                        chosen, hashed = chosen.afresh(), None
                worths = [NOTHING, *map(hits.__getitem__, samples)]
        return _ranking(view, table, query, chosen, labels, worths, hashed)

    def _hits(
        self, table: PodTable, chosen: Candidates, edges: Edges, query: Query, num_tokens: int
    ) -> tuple[Column, list[Worth]]:
        """Apply the rule once for all pods that have the same rules and hold the same stretches.

        Returns each candidate's label, and each label's hit. The first is `NOTHING`.
        """
        worths, lmcaches = [NOTHING], table.lmcaches
        is_blind = lmcaches and (query.salt or query.media or query.target.adapter or any(lmcaches))
        if not (edges or (num_tokens and (table.judges_misses or is_blind))):
            return no_keys(len(chosen.named)), worths
        labels, cases = core.sort_alike(chosen.forms, edges)
        for place, spans in cases:
            if (layout := chosen.named[place][1].layout) and is_blind:
                layout = layout.with_blind_lmcache
            worths.append(self._worth(layout, spans, query.rule, num_tokens) if layout else NOTHING)
        return labels, worths

    def _worth(self, layout: Layout, spans: dict[int, Spans], rule: Rule, num_tokens: int) -> Worth:
        weights = self._weights
        if rule is not _ENGINE:
            cached, tiers, doubts = _PREFIX_RULES[rule](layout, spans, num_tokens, weights)
        elif layout.unseen:
            cached, tiers, doubts = find_hit_with(layout.unseen, layout, spans, num_tokens, weights)
        else:
            cached, tiers, doubts = find_hit(layout, spans, num_tokens, weights)
        score = 0.0
        for tier, count in tiers.items():
            score += weights[tier] * count
        return score / num_tokens, cached, tiers, doubts


def _sample(chosen: Candidates, edges: Edges, *, one_by_one: bool) -> tuple[Column, Sequence[int]]:
    """Label the candidates that gain alike from a store. Also returns a place for each label from 1 on."""
    if one_by_one:
        return array("Q", range(1, len(chosen.named) + 1)), range(len(chosen.named))
    labels, cases = core.sort_alike(chosen.forms, edges)
    return labels, [place for place, _ in cases]


def _with_nobody(view: IndexView, table: PodTable | None, query: Query) -> Ranking:
    """Rank for a model that no pod serves, or a prompt that has no ids."""
    name, tokens = query.target.name, query.tokens
    ranking = Ranking(name, None if tokens is None else len(tokens), [], [caveats.no_such_model(view, name)])
    if not view.has_writer:
        ranking.warnings.append(caveats.NO_WRITER)
    ranking.warnings += map(caveats.about_doubt, query.doubts)
    return _finish(view, table or PodTable(), query, ranking, list(dict.fromkeys(query.pods or ())))


def _ranking(
    view: IndexView,
    table: PodTable,
    query: Query,
    chosen: Candidates,
    labels: Column,
    worths: list[Worth],
    hashed: Hashed | None,
) -> Ranking:
    """Make the ranking of the candidates' hits. With `hashed` it may be brief."""
    target, num_tokens = query.target, len(query.tokens or ())
    warnings = [caveats.CACHE_BYPASSED] if query.bypasses_cache else []
    is_plain, has_doubted_hit = not chosen.may_doubt(query), any(map(_DOUBTS, worths))
    for place in chosen.down:
        labels[place] = 0
    if is_plain and hashed is not None:
        warnings += _about_doubted_hits(chosen, labels, worths) if has_doubted_hit else chosen.warnings
        ranking: Ranking = BriefRanking(
            target.name,
            num_tokens,
            [],
            warnings,
            candidates=chosen,
            labels=labels,
            worths=worths,
            hashed=hashed,
        )
    elif has_doubted_hit or not is_plain:
        ranking = Ranking(target.name, num_tokens, [], warnings)
        _add_doubted_rows(chosen, map(worths.__getitem__, labels), query, ranking)
    else:
        ranking = Ranking(target.name, num_tokens, [], warnings + chosen.warnings)
        wants_zeros = query.pods is not None and not query.skips_zeros
        if wants_zeros or len(worths) > 1:
            ranking.pods = core.make_rows(PodScore, chosen.heads, labels, worths, wants_zeros)
    if chosen.unknown and query.group is None:
        ranking.warnings += map(caveats.about_doubt, () if chosen.named else query.doubts)
        ranking.warnings.append(caveats.no_such_pods(view, table, target.model, chosen.unknown))
    if target.adapter and not _knows_adapter(table, worths, target.adapter):
        ranking.warnings.append(caveats.no_such_adapter(target.adapter, target.model or ""))
    return _finish(view, table, query, ranking, chosen.unknown)


def _finish(view: IndexView, table: PodTable, query: Query, ranking: Ranking, unknown: list[str]) -> Ranking:
    """Account for the names that mean no stream, and order rows of equal scores by name."""
    if query.group is not None:
        ranking.warnings += caveats.about_group(table, query.target.name, query.group, unknown)
    elif unknown:  # Nothing would show that they are in a group.
        ranking.pods += [PodScore(name, 0, 0.0, 0, {}, State.UNKNOWN, False) for name in unknown]
    if query.pods is not None and ranking.pods:
        ranking.pods.sort(key=_NAME)
        ranking.pods.sort(key=_SCORE, reverse=True)
    if view.leaves_out_streams:
        ranking.warnings.append(caveats.streams_refused(view))
    return ranking


def _about_doubted_hits(chosen: Candidates, labels: Column, worths: list[Worth]) -> list[Caveat]:
    """Return the warnings that the rows would give."""
    names: list[list[str]] = [[] for _ in worths]
    for (name, _), label in zip(chosen.named, labels, strict=True):
        names[label].append(name)
    return caveats.about_doubts([*chosen.doubted, *zip(names, map(_DOUBTS, worths), strict=True)])


def _add_doubted_rows(chosen: Candidates, hits: Iterator[Worth], query: Query, ranking: Ranking) -> None:
    is_plain, wants_all = not chosen.may_doubt(query), query.pods is not None
    doubted: list[caveats.Doubted] = []
    for (name, stream), (score, cached, tiers, doubts) in zip(chosen.named, hits, strict=True):
        if not is_plain:
            doubts = caveats.request_doubts(stream, query, cached) + doubts
        if every := stream.doubts + doubts:
            doubted.append(([name], every))
        if cached or (doubts if query.skips_zeros else wants_all):
            ranking.pods.append(
                PodScore(name, stream.rank, score, cached, tiers.copy(), stream.state, not every)
            )
    ranking.pods.sort(key=_SCORE, reverse=True)
    ranking.warnings += caveats.about_doubts(doubted)


def _knows_adapter(table: PodTable, worths: list[Worth], adapter: str) -> bool:
    has_hit = any(cached for _, cached, _, _ in worths)
    return has_hit or any(adapter in stream.adapters for stream in table.streams)


def _check_media(media: Sequence[MediaItem], num_tokens: int) -> None:
    end = 0
    for item in sorted(media, key=lambda item: item.offset):
        if item.offset < end or item.length < 1:
            raise QueryError(f"mm_items: the item at offset {item.offset} is empty or overlaps another")
        end = item.offset + item.length
    if end > num_tokens:
        raise QueryError(f"mm_items: an item ends at token {end}, but the prompt has {num_tokens} tokens")
