"""The hit on a stream whose events leave something out, as far as that is known."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping

from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.layout import Layout, Unseen
from kvindex.indexer.scoring.hit_rule import Hit, find_hit
from kvindex.indexer.scoring.spans import Spans

_DRAFTER = Doubt(DoubtKind.DRAFTER_WINDOW)
_STORAGE = Doubt(DoubtKind.HIDDEN_STORAGE)
_LOADED_WINDOW = Doubt(DoubtKind.UNKNOWN_HYBRID_RULE, "bounded replay and offloading")


def find_hit_with(
    unseen: Unseen,
    layout: Layout,
    spans: MutableMapping[int, Spans],
    num_tokens: int,
    weights: Mapping[str, float],
) -> Hit:
    """Find what the engine would reuse, with a doubt only where what is unseen could change it."""
    tokens, tiers, doubts = find_hit(layout, spans, num_tokens, weights)
    if 0 < tokens <= unseen.replayed_tokens:
        if tiers.keys() == {"gpu"}:
            tokens, tiers = 0, {}
        else:
            doubts += (_LOADED_WINDOW,)
    if unseen.has_drafter:
        whole = {group.slot: [0, num_tokens] for group in layout.windows}
        if find_hit(layout, ChainMap(whole, spans), num_tokens, weights)[0] > tokens:
            doubts += (_DRAFTER,)
    if unseen.has_storage and tokens < layout.reusable(num_tokens, num_tokens):
        doubts += (_STORAGE,)
    return tokens, tiers, doubts + unseen.doubts if tokens else doubts
