"""What has been learned of an engine beyond its events and its settings, and what follows from it."""

from dataclasses import replace
from functools import lru_cache
from typing import Annotated, TypeAlias

import msgspec

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import Layout, Unseen
from kvindex.indexer.settings import ModelSettings

MAY_DROP = Doubt(DoubtKind.MAY_DROP_LAST_BLOCK)

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**20)]


class Learned(msgspec.Struct, frozen=True, omit_defaults=True):
    """Facts about an engine, each None while nothing is known of it. They are saved by their names."""

    # From the model's config.
    has_mamba: bool | None = None
    has_window: bool | None = None
    attention_chunk_tokens: _Tokens | None = None
    replayed_tokens: _Tokens | None = None
    """The window that vLLM computes again after each hit, where it keeps none in its cache."""
    # From the engine.
    speculates: bool | None = None
    keeps_last_block: bool | None = None
    """Whether it is of a kind and version that never gives up a hit's last block."""
    has_storage: bool | None = None
    """Whether it is an SGLang with a storage backend, for which it publishes nothing."""
    # From requests.
    full_reports: bool | None = None
    extra_keys: bool | None = None
    # From callers' feedback, which outranks the engine's word and the settings.
    drops_last_block: bool | None = None
    sibling_drops: bool | None = None
    """Whether some pod of its model was found to give up the last block."""


Standing: TypeAlias = dict[tuple[str, str | None], Learned]
"""What holds for streams that are yet to start, by model and pod. None stands for every pod."""

NOTHING = Learned()


@lru_cache(256)
def merged(old: Learned, new: Learned) -> Learned:
    """Add facts to those that are known. Where both speak, the new ones hold."""
    facts = {name: value for name, value in msgspec.structs.asdict(new).items() if value is not None}
    return msgspec.structs.replace(old, **facts)


def settings_in_effect(given: ModelSettings, learned: Learned) -> ModelSettings:
    drops = learned.drops_last_block
    return msgspec.structs.replace(
        given,
        eagle_drop=given.eagle_drop and not learned.keeps_last_block if drops is None else drops,
        full_reports=given.full_reports or bool(learned.full_reports),
        attention_chunk_tokens=given.attention_chunk_tokens or learned.attention_chunk_tokens or None,
    )


def with_unseen(layout: Layout, learned: Learned, has_repeats: bool) -> Layout:
    """Add to a layout what its events hide. `has_repeats` is the cache spec's."""
    has_window = bool(layout.windows)
    doubts = []
    if layout.style.is_sglangs:
        if learned.has_mamba or learned.has_window:
            doubts.append(Doubt(DoubtKind.HIDDEN_STATE, "Mamba" if learned.has_mamba else "sliding-window"))
        if learned.extra_keys or has_repeats:  # Its tree holds a prefix twice only under two keys.
            doubts.append(Doubt(DoubtKind.NAMESPACES))
        unseen = Unseen(tuple(doubts), has_storage=bool(learned.has_storage))
    else:
        if learned.full_reports and has_repeats:
            doubts.append(Doubt(DoubtKind.EARLY_REPORTS))
        is_settled = learned.keeps_last_block or learned.drops_last_block is not None
        is_suspect = learned.speculates or learned.sibling_drops
        if is_suspect and not (is_settled or layout.drops_last_block or layout.style.scheme.lookahead):
            doubts.append(MAY_DROP)
        unseen = Unseen(
            tuple(doubts),
            replayed_tokens=0 if has_window else learned.replayed_tokens or 0,
            has_drafter=has_window and bool(learned.speculates or learned.has_window is False),
        )
    return replace(layout, unseen=unseen) if any(unseen) else layout
