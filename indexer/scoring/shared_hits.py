"""What a store that many pods read adds to each pod's own hit."""

from collections.abc import Generator, Mapping, Sequence
from math import gcd, lcm
from typing import NamedTuple, TypeAlias

from kvindex.indexer.buffers import Keys, Tokens
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.hosts import host_of
from kvindex.indexer.index.directory import shared_keys
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import KeyStyle, Layout
from kvindex.indexer.index.ledger.tier_spec import ENOUGH_CHUNKS
from kvindex.indexer.index.pods import KeyGroup, PodTable, StreamInfo
from kvindex.indexer.scoring.lookup import Runs, Windows, find_edges, spans_of
from kvindex.indexer.scoring.prefix_rules import LOWEST_TIER
from kvindex.indexer.scoring.spans import Spans, end_of_span_at, union
from kvindex.indexer.scoring.types import Query, Rule

Worth: TypeAlias = tuple[float, int, dict[str, int], tuple[Doubt, ...]]
"""A hit's score, tokens, tiers and doubts."""

NOTHING: Worth = 0.0, 0, {}, ()

_OF_NODE = "node:"


class _Held(NamedTuple):
    """What one shared tier has of a prompt, for the pods of one key style and block size."""

    tier: str
    spans: Spans
    chunk_size: int
    is_chunk_guessed: bool
    """Whether the chunk may be smaller, since too few of the prompt's blocks show it."""
    doubts: tuple[Doubt, ...]
    """Why it may have more or less than that."""
    has_only_orphans: bool
    """Whether its one doubt is of hashes that no pod has named."""
    node: str | None
    """The one node whose pods can read it, if there is one."""


class SharedHits:
    """Lengthens the pods' hits of one request by the model's shared tiers.

    Pods with the same rules and the same hit gain alike, unless a tier is one node's.
    """

    def __init__(self, query: Query, tokens: Tokens, weights: Mapping[str, float]) -> None:
        self._query = query
        self._tokens = tokens
        self._weights = weights

    def add(
        self,
        tiers: Sequence[StreamInfo],
        table: PodTable,
        hits: dict[StreamInfo, Worth],
        chunk_size: int | None,
        windows: Windows | None,
    ) -> Generator[list[Keys], list[Runs], None]:
        """Add to `hits`. It yields as lookups do."""
        if not table.readers:  # No pod has shown a block, so a prompt's keys are not known.
            doubts = tuple(unproven_reader(shared_tier_of(tier.pod) or "") for tier in tiers)
            hits.update({stream: with_doubts(own, doubts) for stream, own in hits.items()})
        for layout, streams in table.readers:
            spans = yield from self._look_up(tiers, layout.style, layout.alignment, windows)
            held = [_held_by(tier, spans, layout.alignment, chunk_size) for tier in tiers]
            nodes = {each.node for each in held if each.node}
            held = [each for each in held if each.spans or each.doubts]
            held.sort(key=lambda each: -self._weights[each.tier])
            made: dict[tuple[int, str | None], tuple[Worth, Worth]] = {}
            for stream in filter(streams.__contains__, hits) if held else ():
                own = hits[stream]
                node = _node_of(stream.pod, nodes) if nodes else None
                if (memo := made.get((own[1], node))) is None or memo[0] != own:
                    memo = made[own[1], node] = own, self._lengthen(own, layout, held, node)
                hits[stream] = memo[1]

    def _look_up(
        self, tiers: Sequence[StreamInfo], style: KeyStyle, size: int, windows: Windows | None
    ) -> Generator[list[Keys], list[Runs], dict[int, Spans]]:
        slots, query = sum(tier.layout.slots for tier in tiers if tier.layout), self._query
        group = KeyGroup(style, {size: slots}, size, unbounded=slots)
        steps = find_edges([group], query, self._tokens, windows)
        try:
            asked = next(steps)
            while True:
                asked = steps.send((yield [shared_keys(keys, size) for keys in asked]))
        except StopIteration as end:
            return spans_of(end.value)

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
            doubts += (unproven_reader(best.tier), *best.doubts)
            end = further
        for each in readable if node else held:
            doubts += self._could_add(each, layout, end, each in readable)
        return own if doubts == own[3] else (score, end, tiers, tuple(dict.fromkeys(doubts)))

    def _could_add(self, held: _Held, layout: Layout, end: int, is_readable: bool) -> tuple[Doubt, ...]:
        """Say why a tier could take a hit further than `end`."""
        num_tokens = len(self._tokens)
        doubts: tuple[Doubt, ...] = ()
        # A store also gives the block of a prompt's last token. A GPU that has it has named its hash.
        most = layout.reusable(num_tokens, num_tokens)
        if not held.has_only_orphans:
            most = max(most, num_tokens - num_tokens % layout.alignment)
        if most > end:
            doubts += held.doubts
        if left := max(0, end_of_span_at(held.spans, end) - end):
            if not is_readable:
                doubts += (unproven_reader(held.tier),)
            elif held.is_chunk_guessed and held.chunk_size % left == 0:
                doubts += (Doubt(DoubtKind.UNKNOWN_TIER_CHUNK, repr(held.tier)),)
        return doubts


def has_node_tier(tiers: Sequence[StreamInfo]) -> bool:
    return any((shared_tier_of(tier.pod) or "").startswith(_OF_NODE) for tier in tiers)


def unproven_reader(tier: str) -> Doubt:
    """Return the doubt of a pod that may or may not read a shared tier."""
    return Doubt(DoubtKind.SHARED_READER, repr(tier))


def with_doubts(worth: Worth, doubts: tuple[Doubt, ...]) -> Worth:
    return *worth[:3], worth[3] + doubts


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
    is_guessed = not chunk_size and chunk > size and len(ends) < ENOUGH_CHUNKS
    has_only_orphans = all(doubt.kind is DoubtKind.ORPHANS for doubt in stream.doubts)
    node = tier.removeprefix(_OF_NODE) if tier.startswith(_OF_NODE) else None
    return _Held(tier, blocks, chunk, is_guessed, doubts, has_only_orphans, node)


def _node_of(pod: str, nodes: set[str]) -> str | None:
    """Return the node that a pod is known to be on, which takes a pod that goes by its node's name."""
    host = (host_of(pod) or pod).lower()
    return host if host in nodes else None
