"""What the scorer needs to know of one stream's cache. The ledger learns it from the events.

A shared store holds these records as they stand, so a field may only be added, last and with a default.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from kvindex.indexer.index.doubts import Doubt
from kvindex.indexer.keys import Scheme


class Group(NamedTuple):
    """An attention group's blocks on the GPU."""

    number: int
    slot: int
    block_size: int
    lookback: int | None
    """How many tokens before a hit's end must be cached. None for all of them."""

    @property
    def is_window(self) -> bool:
        """Whether it needs the last few blocks, as opposed to all of them or Mamba's one."""
        return self.lookback is not None and self.lookback > self.block_size


class Offload(NamedTuple):
    """A group's copies on another tier, which the engine loads a chunk at a time."""

    number: int
    slot: int
    chunk_size: int
    tier: str
    known_rule: bool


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
    """Why a hit may be too long. A miss is certain."""
    replayed_tokens: int = 0
    """The engine drops a hit that is no longer than this."""
    has_drafter: bool = False
    """Whether a window group may be a drafter's, which needs fewer blocks than the model's own."""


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

    @cached_property
    def slots(self) -> int:
        """The set of all the stream's holders."""
        slots = sum(1 << holder.slot for holders in (self.groups, self.offloads) for holder in holders)
        return slots if self.implied is None else slots | 1 << self.implied

    def reusable(self, tokens: int, prompt_tokens: int) -> int:
        """Return the hit that a prompt's first `tokens` can give: whole blocks, and never its tail."""
        return min(tokens, prompt_tokens - self.uncacheable_tail) // self.alignment * self.alignment

    def with_slots(self, slots: Mapping[int, int]) -> "Layout":
        """The same layout in a store that numbers its holders otherwise."""
        groups = tuple(group._replace(slot=slots[group.slot]) for group in self.groups)
        offloads = tuple(offload._replace(slot=slots[offload.slot]) for offload in self.offloads)
        implied = None if self.implied is None else slots[self.implied]
        return replace(self, groups=groups, offloads=offloads, implied=implied)
