"""What each pod holds at the end of a replay, and what it went through."""

from collections.abc import Mapping
from typing import Any

import msgspec

from kvindex.app.tools.captures.intake import Churn
from kvindex.indexer.index.ledger.records import IMPLIED
from kvindex.indexer.index.ledger.tables import Holder
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.index.status import PodStatus
from kvindex.indexer.index.stream import Stream, StreamName

_KEYS_A_LOOKUP = 65_536


class PodSummary(PodStatus, frozen=True, kw_only=True):
    messages: int
    stored_blocks: int
    removed_blocks: int
    clears: int
    rejected_by_reason: dict[str, int]
    duplicated_blocks: int
    """Those of `blocks` that another pod or rank holds too."""


def summarize(index: LocalIndex, churn: Mapping[StreamName, Churn]) -> list[PodSummary]:
    streams = index.streams()
    everyone = sum(map(_slots, streams))
    summaries = []
    for stream in streams:
        status: dict[str, Any] = msgspec.structs.asdict(stream.status())
        own = churn.get((stream.pod, stream.rank), Churn())
        others = everyone - _slots(stream)
        summaries.append(
            PodSummary(
                **status,
                messages=stream.history.messages,
                stored_blocks=own.stored,
                removed_blocks=own.removed,
                clears=own.clears,
                rejected_by_reason=dict(stream.history.rejected),
                duplicated_blocks=sum(_num_shared(index, holder, others) for holder in _holders(stream)),
            )
        )
    return summaries


def _holders(stream: Stream) -> list[Holder]:
    return [holder for holder in stream.ledger.tables.holders.values() if holder.place != IMPLIED]


def _slots(stream: Stream) -> int:
    return sum(1 << holder.slot for holder in _holders(stream))


def _num_shared(index: LocalIndex, holder: Holder, others: int) -> int:
    """An orphan's key is 0, which nobody holds."""
    keys = holder.blocks.dump()[1]
    return sum(
        length
        for start in range(0, len(keys) if others else 0, _KEYS_A_LOOKUP)
        for length, holders in index.table.runs(keys[start : start + _KEYS_A_LOOKUP])
        if holders & others
    )
