"""The words in which an answer admits what it does not know."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.doubts import DRIFT_KINDS, FEEDBACK_KINDS, Doubt, DoubtKind
from kvindex.indexer.index.pods import PodTable, StreamInfo
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.scoring.names import listed
from kvindex.indexer.scoring.types import Caveat, Query, WarningCode

Doubted: TypeAlias = tuple[list[str], tuple[Doubt, ...]]
"""Some pods, and the doubts that each of them has."""

CACHE_BYPASSED = Caveat(
    WarningCode.CACHE_BYPASSED,
    "the engine reads no cache when it must give the prompt's log-probabilities (prompt_logprobs or echo)",
)
_CODES = {
    DoubtKind.DOWN: WarningCode.POD_DOWN,
    DoubtKind.RETURNED: WarningCode.POD_DOWN,
    DoubtKind.SILENT: WarningCode.NO_EVENTS,
    DoubtKind.UNWRITTEN: WarningCode.NO_WRITER,
    DoubtKind.UNVERIFIED: WarningCode.TOKENIZER_UNVERIFIED,
    **dict.fromkeys([*DRIFT_KINDS, DoubtKind.OTHER_WAY], WarningCode.TOKENIZER_DRIFT),
    **dict.fromkeys(FEEDBACK_KINDS, WarningCode.FEEDBACK_DISAGREES),
}
NO_WRITER = Caveat(WarningCode.NO_WRITER, "no ingest replica is writing to the store")


def request_doubts(stream: StreamInfo, query: Query, cached_tokens: int) -> tuple[Doubt, ...]:
    """List the doubts that only this request has on this stream, such as what its events leave out."""
    doubts, layout = list(query.doubts), stream.layout
    repeats = layout.reusable(query.repeats, len(query.tokens or ())) if layout else query.repeats
    if cached_tokens < repeats and not query.bypasses_cache:
        doubts.append(Doubt(DoubtKind.SELF_SHARED))
    if not layout:
        return tuple(doubts)
    style = layout.style
    if query.salt and not style.shows_salt:
        doubts.append(Doubt(DoubtKind.NO_SALTS))
    if query.media and not style.shows_media:
        doubts.append(Doubt(DoubtKind.NO_MEDIA))
    if any(item.offset < style.bare_media_block for item in query.media):
        doubts.append(Doubt(DoubtKind.MEDIA_LIKE_SALT))
    if query.target.adapter and layout.numbers_adapters:
        doubts.append(Doubt(DoubtKind.NO_ADAPTER_NAMES))
    return tuple(doubts)


def about_doubts(doubted: Iterable[Doubted]) -> list[Caveat]:
    """Make one warning for each doubt of some pods, with those of drift last."""
    pods: defaultdict[Doubt, list[str]] = defaultdict(list)
    for names, doubts in doubted:
        for doubt in doubts if names else ():
            pods[doubt] += names
    return [
        about_doubt(doubt, f" ({listed(dict.fromkeys(pods[doubt]))})")
        for doubt in sorted(pods, key=lambda doubt: (doubt.kind in DRIFT_KINDS, str(doubt)))
    ]


def about_doubt(doubt: Doubt, whose: str = "") -> Caveat:
    return Caveat(_CODES.get(doubt.kind, WarningCode.APPROXIMATE), f"{doubt}{whose}")


def no_such_model(view: IndexView, name: str | None) -> Caveat:
    if view.by_model:
        message = f"no pod has announced the model {name!r}; the fleet serves {listed(view.by_model)}"
        return Caveat(WarningCode.UNKNOWN_MODEL, message + _ignored(view))
    message = "no KV event has arrived yet; an engine sends its first when it serves a request"
    return Caveat(WarningCode.NO_EVENTS, message + _ignored(view))


def no_such_pods(view: IndexView, table: PodTable, model: str | None, names: Sequence[str]) -> Caveat:
    message = f"no single pod that serves {model!r} goes by {listed(names)}; there are {listed(table.by_pod)}"
    return Caveat(WarningCode.UNKNOWN_POD, message + _ignored(view))


def about_group(table: PodTable, model: str | None, group: str, outsiders: Sequence[str]) -> list[Caveat]:
    """Warn of a routing group that has no pod, or of the named pods that are not in it."""
    if group not in table.by_group:
        known = f"its groups are {listed(table.by_group)}" if table.by_group else "none has a group"
        message = f"no pod that serves {model!r} is in the routing group {group!r}; {known}"
        return [Caveat(WarningCode.UNKNOWN_GROUP, message)]
    if not outsiders:
        return []
    message = (
        f"no single pod of the routing group {group!r} goes by {listed(outsiders)}, so they are left out"
    )
    return [Caveat(WarningCode.UNKNOWN_POD, message)]


def no_such_adapter(adapter: str, model: str) -> Caveat:
    return Caveat(
        WarningCode.UNKNOWN_ADAPTER, f"no pod has announced a block of the adapter {adapter!r} for {model!r}"
    )


def streams_refused(view: IndexView) -> Caveat:
    return Caveat(
        WarningCode.APPROXIMATE, f"pods past the limit of {view.settings.max_streams} streams are left out"
    )


def _ignored(view: IndexView) -> str:
    count = view.stray[RejectReason.TOPIC]
    return f". Messages ignored because their topic is not kv@POD@MODEL: {count}" if count else ""
