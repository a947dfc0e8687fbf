"""What each pod holds at the end of a replay, and what it went through."""

from collections.abc import Mapping
from typing import Any

import msgspec

from indexer.fleet import Fleet, StreamName
from indexer.ledger.holdings import Holder
from indexer.ledger.records import IMPLIED
from indexer.offline.intake import Churn
from indexer.status import PodStatus
from indexer.stream import Stream

_KEYS_A_LOOKUP = 65_536


class PodSummary(PodStatus, frozen=True, kw_only=True):
    messages: int
    stored_blocks: int
    removed_blocks: int
    clears: int
    rejected_by_reason: dict[str, int]
    duplicated_blocks: int
    """Those of `blocks` that another pod or rank holds too."""


def summarize(fleet: Fleet, churn: Mapping[StreamName, Churn]) -> list[PodSummary]:
    streams = fleet.streams()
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
                duplicated_blocks=sum(_num_shared(fleet, holder, others) for holder in _holders(stream)),
            )
        )
    return summaries


def _holders(stream: Stream) -> list[Holder]:
    return [holder for holder in stream.ledger.holdings.holders.values() if holder.place != IMPLIED]


def _slots(stream: Stream) -> int:
    return sum(1 << holder.slot for holder in _holders(stream))


def _num_shared(fleet: Fleet, holder: Holder, others: int) -> int:
    """An orphan's key is 0, which nobody holds."""
    keys = holder.blocks.dump()[1]
    return sum(
        length
        for start in range(0, len(keys) if others else 0, _KEYS_A_LOOKUP)
        for length, holders in fleet.store.runs(keys[start : start + _KEYS_A_LOOKUP])
        if holders & others
    )
