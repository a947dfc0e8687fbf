"""What a store that many pods read adds to each pod's own hit."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from math import gcd, lcm
from typing import NamedTuple, TypeAlias

from kvindex.indexer.buffers import Keys, Tokens
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.hosts import host_of
from kvindex.indexer.index.directory import shared_keys
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import KeyStyle, Layout
from kvindex.indexer.index.pods import KeyGroup, StreamInfo
from kvindex.indexer.scoring.lookup import EVERY_HOLDER, Runs, Windows, find_spans
from kvindex.indexer.scoring.prefix_rules import LOWEST_TIER
from kvindex.indexer.scoring.spans import Spans, end_of_span_at, union
from kvindex.indexer.scoring.types import Query, Rule

Worth: TypeAlias = tuple[float, int, dict[str, int], tuple[Doubt, ...]]
"""A hit's score, tokens, tiers and doubts."""

NOTHING: Worth = 0.0, 0, {}, ()


class _Held(NamedTuple):
    """What one shared tier has of a prompt, for the pods of one key style and block size."""

    tier: str
    spans: Spans
    chunk_size: int
    doubts: tuple[Doubt, ...]
    """Why it may have more or less than that."""
    node: str | None
    """The one node whose pods can read it, if there is one."""


class SharedHits:
    """Lengthens the pods' hits of one request by the model's shared tiers.

    Pods whose own hits are alike share the work.
    """

    def __init__(self, query: Query, tokens: Tokens, weights: Mapping[str, float]) -> None:
        self._query = query
        self._tokens = tokens
        self._weights = weights

    def add(
        self,
        tiers: Sequence[StreamInfo],
        readers: Iterable[tuple[Layout, Sequence[StreamInfo]]],
        hits: dict[StreamInfo, Worth],
        chunk_size: int | None,
        windows: Windows | None,
    ) -> Generator[list[Keys], list[Runs], None]:
        """Add to `hits`. `readers` are the pods, in sets that read a store alike. It yields as lookups do."""
        for layout, streams in readers:
            spans = yield from self._look_up(tiers, layout.style, layout.alignment, windows)
            held = [_held_by(tier, spans, layout.alignment, chunk_size) for tier in tiers]
            held = [each for each in held if each.spans or each.doubts]
            held.sort(key=lambda each: -self._weights[each.tier])
            nodes = {each.node for each in held if each.node}
            made: dict[tuple[int, str | None], tuple[Worth, Worth]] = {}
            for stream in streams if held else ():
                own = hits.get(stream, NOTHING)
                node = _node_of(stream.pod, nodes) if nodes else None
                if (memo := made.get((own[1], node))) is None or memo[0] != own:
                    memo = made[own[1], node] = own, self._lengthen(own, layout, held, node)
                if memo[1] is not NOTHING:
                    hits[stream] = memo[1]

    def _look_up(
        self, tiers: Sequence[StreamInfo], style: KeyStyle, size: int, windows: Windows | None
    ) -> Generator[list[Keys], list[Runs], dict[int, Spans]]:
        slots, query = sum(tier.layout.slots for tier in tiers if tier.layout), self._query
        group = KeyGroup(style, {size: slots}, size, unbounded=slots)
        steps = find_spans([group], query.target.model or "", query, self._tokens, EVERY_HOLDER, windows)
        try:
            asked = next(steps)
            while True:
                asked = steps.send((yield [shared_keys(keys, size) for keys in asked]))
        except StopIteration as end:
            spans: dict[int, Spans] = end.value
            return spans

    def _lengthen(self, own: Worth, layout: Layout, held: list[_Held], node: str | None) -> Worth:
        """Follow whole chunks from the one in which the pod's own hit ends, as vLLM's offloading does."""
        score, start, tiers, doubts = own
        num_tokens, is_plain = len(self._tokens), self._query.rule is not Rule.ENGINE
        readable = [each for each in held if each.node in (None, node)]
        end, tiers = start, dict(tiers)
        while reaches := [
            (each, further)
            for each in readable
            if (further := end_of_span_at(each.spans, end)) - end >= (1 if is_plain else each.chunk_size)
        ]:
            best, further = reaches[0]
            name = LOWEST_TIER if self._query.rule is Rule.TIER_BY_TIER else best.tier
            tiers[name] = tiers.get(name, 0) + further - end
            score += self._weights[name] * (further - end) / num_tokens
            doubts += (Doubt(DoubtKind.SHARED_READER, repr(best.tier)), *best.doubts)
            end = further
        for each in held:
            if layout.reusable(num_tokens, num_tokens) > end:
                doubts += each.doubts
                if each not in readable and not node and end_of_span_at(each.spans, end) > end:
                    doubts += (Doubt(DoubtKind.SHARED_READER, repr(each.tier)),)
        return own if doubts == own[3] else (score, end, tiers, tuple(dict.fromkeys(doubts)))


def _held_by(stream: StreamInfo, spans: Mapping[int, Spans], size: int, chunk_size: int | None) -> _Held:
    """Find a tier's chunks. It announces only the last block of each, so their ends show their size."""
    tier, groups = shared_tier_of(stream.pod) or "", stream.layout.groups if stream.layout else ()
    blocks = union(spans.get(group.slot, []) for group in groups)
    starts, ends = blocks[::2], blocks[1::2]
    chunk = lcm(chunk_size, size) if chunk_size else gcd(*ends, *(start + size for start in starts)) or size
    if chunk > size:
        stretches = zip(starts, ends, strict=True)
        blocks = union([start // chunk * chunk, end // chunk * chunk] for start, end in stretches)
    doubts = tuple(Doubt(DoubtKind.SHARED_TIER, f"{tier!r}, {doubt}") for doubt in stream.doubts)
    return _Held(tier, blocks, chunk, doubts, tier[5:] if tier.startswith("node:") else None)


def _node_of(pod: str, nodes: set[str]) -> str | None:
    """Return the node that a pod is known to be on, which takes a pod that goes by its node's name."""
    host = (host_of(pod) or pod).lower()
    return host if host in nodes else None
