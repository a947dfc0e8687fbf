"""The cache spec of a stream, from which its layout is made."""

from collections.abc import Collection, Mapping
from math import gcd, lcm
from typing import Annotated

import msgspec

from kvindex.indexer.events.decode import MAX_BLOCK_SIZE, MAX_LABEL_LENGTH, MAX_LOOKAHEAD
from kvindex.indexer.events.types import GPU, LMCACHE, Form, Publisher, Stored
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import (
    PAST_ANY_PROMPT,
    Attention,
    Group,
    KeyStyle,
    Layout,
    Loading,
    Offload,
    Reach,
    TierRule,
)
from kvindex.indexer.index.ledger.records import IMPLIED, Place
from kvindex.indexer.index.ledger.tier_spec import CLEARED, TierSpec, tier_of
from kvindex.indexer.keys import MAX_STEP, Scheme
from kvindex.indexer.settings import ModelSettings

_FULL_KINDS = ("full_attention", "mla_attention", "sink_full_attention")
_WINDOW_KINDS = ("sliding_window", "sliding_window_mla")
_CHUNKED_KIND = "chunked_local_attention"


class _GroupSpec(msgspec.Struct, array_like=True):
    """What is known of one attention group."""

    kind: Annotated[str, msgspec.Meta(max_length=MAX_LABEL_LENGTH)] | None = None
    window: Annotated[int, msgspec.Meta(ge=1)] | None = None
    block_size: int = 0
    has_tails: bool = False

    def lookback(self) -> int | None:
        if self.kind == "mamba":
            return self.block_size
        if self.kind in _WINDOW_KINDS and self.window:
            return min(-(-(self.window - 1) // self.block_size) * self.block_size, PAST_ANY_PROMPT)
        return PAST_ANY_PROMPT if self.kind == _CHUNKED_KIND else None

    def reach(self, settings: ModelSettings) -> Reach:
        if self.kind == "mamba":
            return Reach(Attention.MAMBA)
        if self.kind == _CHUNKED_KIND:
            chunk = settings.attention_chunk_tokens or 0
            return Reach(Attention.CHUNKED, 0 if chunk % self.block_size else chunk)
        if self.lookback() is None:
            return Reach(Attention.FULL)
        return Reach(Attention.WINDOW, min(self.window or 0, PAST_ANY_PROMPT))


class CacheSpec(msgspec.Struct, array_like=True):
    """What a stream's stores have shown of its cache. A clear keeps it, as the engine is the same.

    It is saved as it stands, so a field may only be added at the end.
    """

    scheme: Scheme | None = None
    numbers_adapters: bool = False
    has_extras: bool = False
    """Some block had a salt or media."""
    _groups: dict[int, _GroupSpec] = {}
    _chunk_sizes: dict[Place, int] = {}
    _pairs: bool = False
    _shows_salt: bool = False
    _shows_media: bool = False
    _bare_media: bool = False
    has_nil_roots: bool = False
    """Some prompt's first block came with no parent, so a parent of 0 is a hash like any other."""
    has_repeats: bool = False
    """Since the last clear, the GPU has stored a prompt's first block while it held it."""
    has_adapters: bool = False
    _tiers: dict[str, TierSpec] = {}

    def learn(self, form: Form, num_hashes: int, publisher: Publisher) -> None:
        if form.medium == GPU or not self._groups:
            self._pairs |= form.pairs
            self._shows_salt |= form.shows_salt
            self._shows_media |= form.shows_media
            self._bare_media |= form.bare_media
        if form.medium != GPU:
            place = form.medium, form.group
            self.open_tier(place).learn(publisher)
            known = self._chunk_sizes[place]
            if publisher in LMCACHE:  # It may also store the short end of a prompt.
                self._chunk_sizes[place] = max(known, form.block_size)
            else:
                # vLLM describes one chunk an event. Others merge blocks, and load them one by one.
                is_chunk = form.has_tokens and publisher in (
                    Publisher.OFFLOADING,
                    Publisher.OFFLOADING_STORAGE,
                )
                self._chunk_sizes[place] = gcd(known, form.block_size * (num_hashes if is_chunk else 1))
        elif form.has_tokens:
            group = self._groups.setdefault(form.group, _GroupSpec(block_size=form.block_size))
            group.kind, group.window = group.kind or form.kind, group.window or form.window
            group.has_tails |= form.block_size != group.block_size
            group.block_size = max(group.block_size, form.block_size)

    def learn_extras(self, event: Stored) -> bool:
        """Note a store's salt, media and adapter. Returns whether it is the first with one of them."""
        before = self.has_extras, self.has_adapters
        self.has_extras |= bool(event.salt or event.marks)
        self.has_adapters |= bool(event.adapter)
        return before != (self.has_extras, self.has_adapters)

    def open_tier(self, place: Place) -> TierSpec:
        self._chunk_sizes.setdefault(place, 0)
        return self._tiers.setdefault(place[0], TierSpec())

    def tier(self, medium: str) -> TierSpec:
        medium = medium.removeprefix(CLEARED)
        return self._tiers.get(medium) or TierSpec.presumed(medium)

    def chunk_size(self, place: Place) -> int:
        """Return the size that a tier's events give its chunks, or 0."""
        return self._chunk_sizes.get(place, 0)

    @property
    def has_groups(self) -> bool:
        return bool(self._groups)

    @property
    def hashes_more_than_tokens(self) -> bool:
        """Whether a block's tokens and its parent may not be enough to tell which block it is."""
        return self.has_extras or self.has_adapters or bool(self.scheme and self.scheme.lookahead)

    def check(self, places: Collection[Place]) -> None:
        """Raise ValueError unless stores to these places could have taught it this."""
        if self.scheme:
            step, lookahead = self.scheme
            if step < 1 or MAX_STEP % step or not 0 <= lookahead <= MAX_LOOKAHEAD:
                raise ValueError("no engine has such a key scheme")
        for number, group in self._groups.items():
            if (GPU, number) not in places or not 1 <= group.block_size <= MAX_BLOCK_SIZE:
                raise ValueError("an attention group has no holder, or an impossible block size")
        for place, size in self._chunk_sizes.items():
            if place not in places or place[0] in (GPU, IMPLIED[0]) or not 0 <= size < 2**32:
                raise ValueError("an offload tier has no holder, or an impossible chunk size")

    @property
    def block_size(self) -> int | None:
        return max((group.block_size for group in self._groups.values()), default=None)

    def is_full(self, group: int) -> bool:
        """Whether a hit needs all of the group's blocks."""
        return group in self._groups and self._groups[group].lookback() is None

    def layout(
        self, slots: Mapping[Place, int], settings: ModelSettings, flaws: Collection[tuple[Place, DoubtKind]]
    ) -> Layout | None:
        """Make the layout.

        `slots` has each (medium, group) that was learned, and `flaws` what is amiss with the tiers' blocks.
        None until a store has shown the scheme.
        """
        if self.scheme is None:
            return None
        step = self.scheme.step
        groups = tuple(
            Group(number, slots[GPU, number], lcm(group.block_size, step), group.lookback())
            for number, group in self._groups.items()
        )
        places = [place for place in slots if (place[0].removeprefix(CLEARED), place[1]) in self._chunk_sizes]
        rules = tuple(self._rule(place, settings, flaws) for place in places)
        offloads = tuple(
            Offload(
                self._group_served(place),
                slots[place],
                lcm(self._chunk(place, settings) or self.block_size_of(place[1]), step),
                tier_of(place[0]),
                rule == TierRule(Loading.CHUNKS),
            )
            for place, rule in zip(places, rules, strict=True)
        )
        alignment = min(lcm(step, *(group.block_size for group in groups)), PAST_ANY_PROMPT)
        drops_last_block = settings.eagle_drop and not self.scheme.lookahead
        return Layout(
            style=KeyStyle(self.scheme, self._shows_salt, self._shows_media, alignment * self._bare_media),
            groups=groups,
            offloads=offloads,
            alignment=alignment,
            uncacheable_tail=2 if self._pairs else 1,
            drops_last_block=drops_last_block,
            numbers_adapters=self.numbers_adapters,
            doubts=tuple(self._doubts(groups, drops_last_block, settings)),
            implied=slots.get(IMPLIED),
            reaches=tuple(group.reach(settings) for group in self._groups.values()),
            tier_rules=rules,
        )

    def block_size_of(self, number: int) -> int:
        return self._groups[number].block_size if number in self._groups else 1

    def _first_full(self, default: int) -> int:
        return next(filter(self.is_full, self._groups), default)

    def _group_served(self, place: Place) -> int:
        """Return a holder's group. LMCache names none, and a hit needs all its chunks."""
        return self._first_full(place[1]) if self.tier(place[0]).publisher in LMCACHE else place[1]

    def _chunk(self, place: Place, settings: ModelSettings) -> int:
        """Return the tokens in a holder's chunks, or 0 if nothing has shown that."""
        medium, number = place[0].removeprefix(CLEARED), place[1]
        tier, size, announced = (
            self.tier(medium),
            self.block_size_of(number),
            self._chunk_sizes[medium, number],
        )
        if tier.loading is Loading.LMCACHE:
            return announced
        if tier.loading in (Loading.BLOCKS, Loading.PAGES):
            return lcm(announced or 1, size)
        # vLLM gives every group and tier as many blocks a chunk, and only full attention has them all.
        full = self._first_full(number)
        tokens = settings.offload_chunk_tokens or self.chunk_size((medium, full))
        if tokens and (full == number or not tokens % self.block_size_of(full)):
            return tokens * size // self.block_size_of(full)
        if chunk := tokens or announced or tier.inferred_blocks * size:
            return chunk
        is_behind_cpu = (
            tier.publisher is Publisher.OFFLOADING_STORAGE and ("CPU", number) in self._chunk_sizes
        )
        return self._chunk(("CPU", number), settings) if is_behind_cpu else 0

    def _rule(
        self, place: Place, settings: ModelSettings, flaws: Collection[tuple[Place, DoubtKind]]
    ) -> TierRule:
        tier, reaches = self.tier(place[0]), [group.reach(settings) for group in self._groups.values()]
        short = [kind for flawed, kind in flaws if flawed == place]
        if tier.publisher in LMCACHE and self.hashes_more_than_tokens:
            short.append(DoubtKind.TIER_BLIND)
        used = [DoubtKind.TIER_BLIND] * (DoubtKind.TIER_BLIND in short)
        held = [] if self._chunk(place, settings) else [DoubtKind.UNKNOWN_TIER_CHUNK]
        if Reach(Attention.CHUNKED) in reaches:
            held.append(DoubtKind.UNKNOWN_ATTENTION_CHUNK)
        if tier.loading is not Loading.CHUNKS and any(r.attention is not Attention.FULL for r in reaches):
            held.append(DoubtKind.UNKNOWN_TIER_RULE)
        return tier.rule(place[0], used=used, held=held, short=short)

    def _doubts(
        self, groups: tuple[Group, ...], drops_last_block: bool, settings: ModelSettings
    ) -> list[Doubt]:
        doubts = []
        specs = self._groups.values()
        for spec in specs:
            # Engines that name no kinds have only full attention, unless they have several groups.
            is_full = spec.kind in _FULL_KINDS or (spec.kind is None and len(specs) == 1)
            if not is_full and spec.lookback() is None:
                doubts.append(Doubt(DoubtKind.UNKNOWN_ATTENTION, repr(spec.kind or "unknown")))
        unit = gcd(*(spec.block_size for spec in specs))
        is_fine = settings.prefix_match_unit or any(spec.has_tails for spec in specs)
        if any(spec.kind == "mamba" and (is_fine or spec.block_size > unit) for spec in specs):
            doubts.append(Doubt(DoubtKind.HITS_INSIDE_BLOCKS))
        if any(group.lookback is not None for group in groups):
            unsettled = {
                "eagle_drop": drops_last_block,
                "full_reports": settings.full_reports,
            }
            doubts += [Doubt(DoubtKind.UNKNOWN_HYBRID_RULE, name) for name, used in unsettled.items() if used]
        elif drops_last_block and self._chunk_sizes:
            doubts.append(Doubt(DoubtKind.UNKNOWN_EAGLE_RULE))
        return list(dict.fromkeys(doubts))
