"""What a stream's events have shown of one tier, and the rule that follows from it."""

from typing import Annotated

import msgspec

from kvindex.indexer.events.types import LMCACHE, SGLANG_HOST, Publisher
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import Loading, TierRule

CLEARED = "cleared "
"""Put before a medium, it names the holder of the copies that the tier had when the cache was last reset."""
ENOUGH_CHUNKS = 6
"""So many chunk ends, all a multiple of one number of blocks apart, settle the chunk."""

_LOADING = {
    Publisher.OFFLOADING: Loading.CHUNKS,
    Publisher.SGLANG_HOST: Loading.PAGES,
    **dict.fromkeys([Publisher.SIMPLE_OFFLOADING, Publisher.UMBP, Publisher.MOONCAKE], Loading.BLOCKS),
    **dict.fromkeys(LMCACHE, Loading.LMCACHE),
}
_MAY_KEEP_SILENT = (
    *(Publisher.LMCACHE_IN_PROCESS, Publisher.MOONCAKE),
    *(Publisher.OFFLOADING_STORAGE, Publisher.UNKNOWN),
)


def tier_of(medium: str) -> str:
    return medium.removeprefix(CLEARED).replace(SGLANG_HOST, "cpu").lower()


class TierSpec(msgspec.Struct, array_like=True):
    """What is known of one medium. It is saved as it stands, so a field may only be added at the end."""

    publisher: Publisher | None = None
    has_removed: bool = False
    is_incomplete: bool = False
    """Some event of it was skipped, or some block was forgotten that it may still hold."""
    blocks_per_chunk: Annotated[int, msgspec.Meta(ge=0, le=2**11)] = 0
    """What divides the places of all the chunks' ends that were seen, or 0."""
    chunks_seen: int = 0

    @classmethod
    def presumed(cls, medium: str) -> "TierSpec":
        """Return the spec of a tier that was saved before tiers had one."""
        return cls(Publisher.OFFLOADING if medium == "CPU" else Publisher.UNKNOWN, True, False, 1)

    @property
    def loading(self) -> Loading:
        return _LOADING.get(self.publisher or Publisher.UNKNOWN, Loading.BEHIND)

    @property
    def keeps_silent(self) -> bool:
        """Whether it evicts without a word, for all we know."""
        return not self.has_removed and self.publisher in _MAY_KEEP_SILENT

    @property
    def inferred_blocks(self) -> int:
        """The blocks in a chunk, or 0 while there is too little to go by."""
        is_settled = self.blocks_per_chunk == 1 or self.chunks_seen >= ENOUGH_CHUNKS
        return self.blocks_per_chunk if is_settled else 0

    def learn(self, publisher: Publisher) -> None:
        """Note a store's publisher. Two on one medium cannot be told apart in their removals."""
        self.publisher = publisher if self.publisher in (None, publisher) else Publisher.UNKNOWN

    def rule(
        self, medium: str, *, used: list[DoubtKind], held: list[DoubtKind], short: list[DoubtKind]
    ) -> TierRule:
        """Make the rule, with the tier's own doubts and those that the rest of the cache casts on it."""
        used = used + [DoubtKind.UNKNOWN_TIER_RULE] * (self.loading is Loading.BEHIND)
        used += [DoubtKind.TIER_KEEPS_SILENT] * self.keeps_silent
        used += [DoubtKind.TIER_CLEARED] * medium.startswith(CLEARED)
        used += [DoubtKind.TIER_INCOMPLETE] * self.is_incomplete
        short = short + [DoubtKind.TIER_INCOMPLETE] * self.is_incomplete
        name = repr(tier_of(medium))
        if_used, if_held, if_short = (
            tuple(Doubt(kind, name) for kind in dict.fromkeys(kinds)) for kinds in (used, held, short)
        )
        return TierRule(self.loading, if_used, if_held, if_short, self.publisher is Publisher.MOONCAKE)
