"""What the scorer needs to know of one stream's cache. The ledger learns it from the events.

A shared store holds these records as they stand, so a field may only be added, last and with a default.
A reader refuses a tuple that is longer than its own, so what is new of a group or an offload goes beside it.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.keys import Scheme

PAST_ANY_PROMPT = 2**40
"""Stands for any greater number of tokens, which a shared store could not hold."""


class Group(NamedTuple):
    """An attention group's blocks on the GPU."""

    number: int
    slot: int
    block_size: int
    lookback: int | None
    """How many tokens before a hit's end must be cached. None for all of them."""


class Offload(NamedTuple):
    """A group's copies on another tier, which the engine loads a chunk at a time."""

    number: int
    slot: int
    chunk_size: int
    tier: str
    known_rule: bool
    """Whether vLLM's own offloading settles it. It counts only in a layout with no `tier_rules`."""


class Attention(StrEnum):
    """Which blocks before a hit's end a group needs."""

    FULL = auto()
    WINDOW = auto()
    MAMBA = auto()
    CHUNKED = auto()


@dataclass(frozen=True)
class Reach:
    """A group's kind of attention, and its window or chunk in tokens, or 0 if that is not known."""

    attention: Attention
    tokens: int = 0


class Loading(StrEnum):
    """The ways in which engines lengthen a GPU hit from another tier."""

    CHUNKS = auto()
    """vLLM's offloading: whole chunks, if they add at least one."""
    BLOCKS = auto()
    """The GPU's own rule, from where the GPU's hit ends."""
    PAGES = auto()
    """SGLang's host pool: as `BLOCKS`, but it may not bother with a few tokens."""
    LMCACHE = auto()
    BEHIND = auto()
    """A tier that is read through the CPU's, or in no known way."""


@dataclass(frozen=True)
class TierRule:
    """How an offload is loaded, and its doubts by where they could change an answer."""

    loading: Loading
    if_used: tuple[Doubt, ...] = ()
    """Where the hit would be shorter without it."""
    if_held: tuple[Doubt, ...] = ()
    """Where it has any of the prompt past the GPU's hit."""
    if_short: tuple[Doubt, ...] = ()
    """Where a tier that had the whole prompt would give a longer hit."""
    is_pooled: bool = False
    """Whether the model's other pods with such a tier can read its blocks."""


class Source(NamedTuple):
    """An offload with its rule."""

    offload: Offload
    rule: TierRule


class KeyStyle(NamedTuple):
    """All that decides which keys a prompt has on a stream."""

    scheme: Scheme
    shows_salt: bool
    shows_media: bool
    bare_media_block: int
    """The block size, if media is marked on every block it overlaps and not where it starts. Else 0."""

    @property
    def is_sglangs(self) -> bool:
        """Whether its stores are spelt as SGLang's, which show salts but never media."""
        return self.shows_salt and not self.shows_media


class Unseen(NamedTuple):
    """What is known to bear on a stream's hits, although its events do not show it."""

    doubts: tuple[Doubt, ...]
    """Why a hit may be too long."""
    replayed_tokens: int = 0
    """The engine drops a hit that is no longer than this."""
    has_drafter: bool = False
    """Whether a window group may be a drafter's, which needs fewer blocks than the model's own."""
    has_storage: bool = False
    """Whether the engine can load from a tier that it does not publish, so that no miss is certain."""


@dataclass(frozen=True)
class Layout:
    """The attention groups, tiers and rules of one stream's cache."""

    style: KeyStyle
    groups: tuple[Group, ...]
    offloads: tuple[Offload, ...]
    alignment: int
    """A GPU hit is a multiple of this."""
    uncacheable_tail: int
    """How many of a prompt's last tokens are never a GPU hit."""
    drops_last_block: bool
    numbers_adapters: bool
    """Some adapter's blocks came with no adapter name."""
    doubts: tuple[Doubt, ...]
    """Why events cannot settle any request on this stream."""
    implied: int | None = None
    """The slot of blocks that stand for the whole prefix that they end."""
    unseen: Unseen | None = None
    reaches: tuple[Reach, ...] = ()
    """One for each group, unless the layout was stored before these were."""
    tier_rules: tuple[TierRule, ...] = ()
    """Likewise, one for each offload."""

    @cached_property
    def attention(self) -> list[tuple[Group, Reach]]:
        """Each group with its reach, full attention first."""
        reaches = self.reaches or [
            Reach(Attention.FULL if group.lookback is None else Attention.WINDOW, group.lookback or 0)
            for group in self.groups
        ]
        return sorted(zip(self.groups, reaches, strict=True), key=lambda pair: pair[0].lookback is not None)

    @cached_property
    def windows(self) -> list[Group]:
        return [group for group, reach in self.attention if reach.attention is Attention.WINDOW]

    @cached_property
    def connectors(self) -> dict[Loading, list[Source]]:
        """The offloads that are looked up together, by their way of loading."""
        rules = self.tier_rules or [
            TierRule(Loading.CHUNKS)
            if offload.known_rule
            else TierRule(Loading.BEHIND, (Doubt(DoubtKind.UNKNOWN_TIER_RULE, repr(offload.tier)),))
            for offload in self.offloads
        ]
        connectors: dict[Loading, list[Source]] = {}
        for source in map(Source, self.offloads, rules):
            connectors.setdefault(source.rule.loading, []).append(source)
        if behind := connectors.pop(Loading.BEHIND, None):
            front = next(
                (way for way in (Loading.CHUNKS, Loading.PAGES) if way in connectors), Loading.BLOCKS
            )
            connectors.setdefault(front, []).extend(behind)
        return connectors

    @cached_property
    def lacks_attention_chunk(self) -> bool:
        return Reach(Attention.CHUNKED) in self.reaches

    @cached_property
    def judges_misses(self) -> bool:
        """Whether a prompt of which it holds no block can still have a hit or a doubt."""
        is_chunked = {reach.attention for reach in self.reaches} == {Attention.CHUNKED}
        has_storage = self.unseen is not None and self.unseen.has_storage
        return is_chunked or has_storage or any(rule.if_short for rule in self.tier_rules)

    @cached_property
    def has_lmcache(self) -> bool:
        return any(rule.loading is Loading.LMCACHE for rule in self.tier_rules)

    @cached_property
    def is_lmcache_blind(self) -> bool:
        """Whether its LMCache is known to hold chunks that their tokens alone do not identify."""
        rules = [rule for rule in self.tier_rules if rule.loading is Loading.LMCACHE]
        return any(doubt.kind is DoubtKind.TIER_BLIND for rule in rules for doubt in rule.if_used)

    @cached_property
    def with_blind_lmcache(self) -> "Layout":
        """The same layout, with the doubts that it would have after a salted store of its own."""
        if not self.has_lmcache:
            return self
        rules = []
        for offload, rule in zip(self.offloads, self.tier_rules, strict=True):
            blind = (Doubt(DoubtKind.TIER_BLIND, repr(offload.tier)),) * (rule.loading is Loading.LMCACHE)
            rules.append(replace(rule, if_used=rule.if_used + blind, if_short=rule.if_short + blind))
        return replace(self, tier_rules=tuple(rules))

    @cached_property
    def slot_list(self) -> list[int]:
        """The slots of the groups, then of the offloads, and then of implied blocks."""
        slots = [holder.slot for holders in (self.groups, self.offloads) for holder in holders]
        return slots if self.implied is None else [*slots, self.implied]

    @cached_property
    def slots(self) -> int:
        """The set of all the stream's holders."""
        return sum(1 << slot for slot in self.slot_list)

    @cached_property
    def rules(self) -> str:
        """A text that layouts share if they differ only in their slots. It is quick to hash and compare."""
        return sys.intern(repr(self.with_slots(dict.fromkeys(self.slot_list, 0))))

    def reusable(self, tokens: int, prompt_tokens: int) -> int:
        """Return the hit that a prompt's first `tokens` can give: whole blocks, and never its tail."""
        return min(tokens, prompt_tokens - self.uncacheable_tail) // self.alignment * self.alignment

    def with_slots(self, slots: Mapping[int, int]) -> "Layout":
        """The same layout in a store that numbers its holders otherwise."""
        groups = tuple(group._replace(slot=slots[group.slot]) for group in self.groups)
        offloads = tuple(offload._replace(slot=slots[offload.slot]) for offload in self.offloads)
        implied = None if self.implied is None else slots[self.implied]
        return replace(self, groups=groups, offloads=offloads, implied=implied)
