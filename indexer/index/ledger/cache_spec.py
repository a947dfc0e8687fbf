"""The cache spec of a stream, from which its layout is made."""

from collections.abc import Collection, Mapping
from math import gcd, lcm
from typing import Annotated

import msgspec

from kvindex.indexer.events.decode import MAX_BLOCK_SIZE, MAX_LABEL_LENGTH, MAX_LOOKAHEAD
from kvindex.indexer.events.types import GPU, SGLANG_HOST, Form
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import Group, KeyStyle, Layout, Offload
from kvindex.indexer.index.ledger.records import IMPLIED, Place
from kvindex.indexer.keys import MAX_STEP, Scheme
from kvindex.indexer.settings import ModelSettings

_FULL_KINDS = ("full_attention", "mla_attention", "sink_full_attention")
_WINDOW_KINDS = ("sliding_window", "sliding_window_mla")
_PAST_ANY_PROMPT = 2**40
"""Stands for any greater number of tokens, which a shared store could not hold."""


def tier_of(medium: str) -> str:
    return "cpu" if medium == SGLANG_HOST else medium.lower()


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
            return min(-(-(self.window - 1) // self.block_size) * self.block_size, _PAST_ANY_PROMPT)
        return None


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

    def learn(self, form: Form, num_hashes: int) -> None:
        self._pairs |= form.pairs
        self._shows_salt |= form.shows_salt
        self._shows_media |= form.shows_media
        self._bare_media |= form.bare_media
        if form.medium != GPU:
            # vLLM describes one chunk an event. SGLang merges pages, and loads them one by one.
            chunk_size = form.block_size * (
                num_hashes if form.has_tokens and form.medium != SGLANG_HOST else 1
            )
            place = form.medium, form.group
            self._chunk_sizes[place] = gcd(self._chunk_sizes.get(place, 0), chunk_size)
        elif form.has_tokens:
            group = self._groups.setdefault(form.group, _GroupSpec(block_size=form.block_size))
            group.kind, group.window = group.kind or form.kind, group.window or form.window
            group.has_tails |= form.block_size != group.block_size
            group.block_size = max(group.block_size, form.block_size)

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

    def layout(self, slots: Mapping[Place, int], settings: ModelSettings) -> Layout | None:
        """Make the layout.

        `slots` has each (medium, group) that was learned. None until a store has shown the scheme.
        """
        if self.scheme is None:
            return None
        step = self.scheme.step
        groups = tuple(
            Group(number, slots[GPU, number], lcm(group.block_size, step), group.lookback())
            for number, group in self._groups.items()
        )
        offloads = tuple(
            Offload(
                number,
                slots[medium, number],
                self._chunk(number, settings.offload_chunk_tokens or size, step),
                tier_of(medium),
                medium == "CPU",
            )
            for (medium, number), size in self._chunk_sizes.items()
        )
        alignment = min(lcm(step, *(group.block_size for group in groups)), _PAST_ANY_PROMPT)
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
        )

    def _chunk(self, number: int, announced: int, step: int) -> int:
        group = self._groups.get(number)
        size = announced or (group.block_size if group else step)
        return lcm(size, step)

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
        has_mamba = any(spec.kind == "mamba" for spec in specs)
        if has_mamba and (settings.prefix_match_unit or any(spec.has_tails for spec in specs)):
            doubts.append(Doubt(DoubtKind.HITS_INSIDE_BLOCKS))
        if any(group.lookback is not None for group in groups):
            unsettled = {
                "offloading": self._chunk_sizes,
                "eagle_drop": drops_last_block,
                "full_reports": settings.full_reports,
            }
            doubts += [Doubt(DoubtKind.UNKNOWN_HYBRID_RULE, name) for name, used in unsettled.items() if used]
        elif drops_last_block and self._chunk_sizes:
            doubts.append(Doubt(DoubtKind.UNKNOWN_EAGLE_RULE))
        return list(dict.fromkeys(doubts))
