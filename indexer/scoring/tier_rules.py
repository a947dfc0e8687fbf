"""The rules by which each publisher's tier lengthens a GPU hit, and where its doubts count."""

from collections.abc import Mapping, Sequence
from math import lcm
from typing import NamedTuple

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import Attention, Group, Layout, Loading, Reach, Source
from kvindex.indexer.scoring.gpu_rule import Holding, longest_hit
from kvindex.indexer.scoring.spans import Spans, end_of_span_at, union

LEAST_SGLANG_LOAD = 10
"""SGLang computes fewer tokens than this again, unless other state has to be loaded with them."""

_FULL = Reach(Attention.FULL)


class Loaded(NamedTuple):
    """Where a hit ends with the tiers' help."""

    end: int
    doubts: tuple[Doubt, ...]


def lengthen(layout: Layout, spans: Mapping[int, Spans], on_gpu: int, num_tokens: int) -> Loaded:
    """Find how far the stream's other tiers take a GPU hit."""
    ends: dict[int, Source] = {}
    doubts: list[Doubt] = []
    for loading, sources in layout.connectors.items():
        lookup = _Lookup(layout, loading, sources, on_gpu, num_tokens)
        end = lookup.end(spans)
        doubts += lookup.doubts(spans, end)
        if end > on_gpu:
            ends[end] = sources[0]
    # The engine takes the first connector that has anything, and no event gives their order.
    if len(ends) > 1:
        doubts += map(_unknown_rule, ends.values())
    return Loaded(max(ends, default=on_gpu), tuple(dict.fromkeys(doubts)))


def _unknown_rule(source: Source) -> Doubt:
    return Doubt(DoubtKind.UNKNOWN_TIER_RULE, repr(source.offload.tier))


class _Lookup(NamedTuple):
    """One connector's lookup of one prompt."""

    layout: Layout
    loading: Loading
    sources: Sequence[Source]
    on_gpu: int
    num_tokens: int

    def end(self, spans: Mapping[int, Spans]) -> int:
        on_gpu = self.on_gpu
        for offload, _ in self.sources:
            if (held := spans.get(offload.slot)) and held[-1] > on_gpu:
                break
        else:
            return on_gpu
        if self.loading is Loading.LMCACHE:
            end = self._lmcache_end(spans, on_gpu)
        elif self.loading is Loading.CHUNKS:
            end = self._chunks_end(self._holdings(spans))
        else:
            end = self._blocks_end(self._holdings(spans))
        if self.layout.drops_last_block:
            end -= self.sources[0].offload.chunk_size
        return max(end, on_gpu)

    def doubts(self, spans: Mapping[int, Spans], end: int) -> list[Doubt]:
        doubts: list[Doubt] = []
        unsure: dict[int, tuple[Doubt, ...]] = {}
        for offload, rule in self.sources:
            if (held := spans.get(offload.slot)) and held[-1] > self.on_gpu:
                doubts += rule.if_held
                if rule.if_used:
                    unsure[offload.slot] = rule.if_used
            if rule.if_short:
                doubts += self._if_short(rule.if_short, end)
        if end == self.on_gpu:
            return doubts
        if unsure:
            sure = {o.slot: spans.get(o.slot, []) for o, _ in self.sources if o.slot not in unsure}
            if self.end(sure) != end:
                doubts += [doubt for several in unsure.values() for doubt in several]
        is_small = self.loading is Loading.PAGES and end - self.on_gpu < LEAST_SGLANG_LOAD
        # Some versions of LMCache skip the chunks that the GPU has, and others need them too.
        if is_small or (self.loading is Loading.LMCACHE and self._lmcache_end(spans, 0) < end):
            doubts.append(_unknown_rule(self.sources[0]))
        return doubts

    def _if_short(self, doubts: Sequence[Doubt], end: int) -> Sequence[Doubt]:
        everything = {
            offload.slot: [0, self.num_tokens - self.num_tokens % offload.chunk_size]
            for offload, _ in self.sources
        }
        numbers = {offload.number for offload, _ in self.sources}
        is_whole = end >= self.layout.reusable(self.num_tokens, self.num_tokens)
        if self.loading is not Loading.LMCACHE:
            if not is_whole and any(group.number not in numbers for group in self.layout.groups):
                return doubts
            if is_whole:  # The GPU has shown the place of every hash that it holds.
                doubts = [doubt for doubt in doubts if doubt.kind is not DoubtKind.TIER_UNPLACED]
        return doubts if doubts and self.end(everything) > end else ()

    def _holdings(self, spans: Mapping[int, Spans]) -> list[Holding]:
        """Say what the tiers have of each group. A group's block size is then that of its chunks."""
        first = self.sources[0].offload
        holdings = []
        for group, reach in self.layout.attention or [
            (Group(first.number, 0, first.chunk_size, None), _FULL)
        ]:
            own = [offload for offload, _ in self.sources if offload.number == group.number]
            held = [spans.get(offload.slot, []) for offload in own]
            if own and own[0].chunk_size != group.block_size:
                group = group._replace(block_size=own[0].chunk_size)
            holdings.append((group, reach, held[0] if len(held) == 1 else union(held)))
        return holdings

    def _lmcache_end(self, spans: Mapping[int, Spans], start: int) -> int:
        """Follow whole chunks, however little they add. A whole prompt gives one token back."""
        held = union(spans.get(offload.slot, []) for offload, _ in self.sources)
        return min(end_of_span_at(held, start), self.num_tokens - 1)

    def _blocks_end(self, holdings: list[Holding]) -> int:
        alignment = lcm(self.layout.alignment, *(group.block_size for group, _, _ in holdings))
        after_gpu = [(group, reach, union([[0, self.on_gpu], held])) for group, reach, held in holdings]
        return longest_hit(after_gpu, self.num_tokens - self.layout.uncacheable_tail, alignment, False)

    def _chunks_end(self, holdings: list[Holding]) -> int:
        """Let each group shorten the hit in turn. Every group must gain a whole chunk, or nothing is loaded.

        With full attention alone, vLLM reports a whole prompt as cached, although it computes the last token
        again. With a window it stops one token short, inside a chunk.
        """
        on_gpu, end = self.on_gpu, self.num_tokens
        if holdings[-1][0].lookback is not None:
            end -= 1
            for group, reach, _ in holdings:
                if reach.attention is Attention.MAMBA:
                    end -= end % group.block_size
        while True:
            before = end
            for group, reach, held in holdings:
                size = group.block_size
                if group.lookback is None:
                    end = min(end, end_of_span_at(held, on_gpu))
                else:
                    end = min(end, self.num_tokens - self.num_tokens % size)
                    end = _window_end(held, reach, size, on_gpu - on_gpu % size, end)
                if end - on_gpu < size:
                    return on_gpu
            if end == before or len(holdings) == 1:
                return end


def _window_end(held: Spans, reach: Reach, size: int, start: int, limit: int) -> int:
    """Find the last place up to `limit` with a window's chunks before it, or with all those from `start`."""
    window = size if reach.attention is Attention.MAMBA else reach.tokens or limit
    for i in range(len(held) - 2, -1, -2):
        first, last = held[i], min(held[i + 1], limit + -limit % size)
        # A window that ends inside a chunk starts that much earlier.
        overhang = max(0, last - limit - 1) if reach.attention is Attention.WINDOW else 0
        if last > max(first, start) and (first <= start or last - first >= window + overhang):
            return min(last, limit)
    return start
