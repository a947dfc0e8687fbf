"""The words in which an answer admits what it does not know."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.layout import Layout
from kvindex.indexer.index.pods import PodTable
from kvindex.indexer.index.status import DOWN, UNWRITTEN
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.scoring.names import listed
from kvindex.indexer.scoring.types import Caveat, Query

CACHE_BYPASSED = Caveat(
    "cache_bypassed",
    "the engine reads no cache for a request with prompt_logprobs, or with echo and logprobs",
)
_CODES = {DOWN: "pod_down", UNWRITTEN: "no_writer"}
NO_WRITER = Caveat("no_writer", "no ingest replica is writing to the store")


def request_doubts(layout: Layout, query: Query) -> tuple[str, ...]:
    """What this request depends on that this stream's events leave out."""
    style = layout.style
    doubts = [query.doubt] if query.doubt else []
    if query.salt and not style.shows_salt:
        doubts.append("the engine does not publish cache salts, so no salted request is matched")
    if query.media and not style.shows_media:
        doubts.append("the engine does not publish media items")
    if any(item.offset < style.bare_media_block for item in query.media):
        doubts.append("the engine publishes a media item in the first block just as it does a salt")
    if query.target.adapter and layout.numbers_adapters:
        doubts.append("the engine does not publish adapter names")
    return tuple(doubts)


def about_doubts(doubted: Iterable[tuple[str, tuple[str, ...], str | None]]) -> list[Caveat]:
    """For pods' names, each with its doubts and its drift."""
    pods_by_doubt: defaultdict[str, set[str]] = defaultdict(set)
    pods_by_drift: defaultdict[str, set[str]] = defaultdict(set)
    for pod, own_doubts, drift in doubted:
        for doubt in own_doubts:
            pods_by_doubt[doubt].add(pod)
        if drift:
            pods_by_drift[drift].add(pod)
    doubts = [
        Caveat(_CODES.get(doubt, "approximate"), f"{doubt} ({listed(pods)})")
        for doubt, pods in sorted(pods_by_doubt.items())
    ]
    return doubts + [
        Caveat("tokenizer_drift", f"{d} ({listed(pods)})") for d, pods in sorted(pods_by_drift.items())
    ]


def no_such_model(view: IndexView, name: str | None) -> Caveat:
    if view.by_model:
        message = f"no pod has announced the model {name!r}; the fleet serves {listed(view.by_model)}"
        return Caveat("unknown_model", message + _ignored(view))
    message = "no KV event has arrived yet; an engine sends its first when it serves a request"
    return Caveat("no_events", message + _ignored(view))


def no_such_pods(view: IndexView, pool: PodTable, model: str | None, names: Sequence[str]) -> Caveat:
    message = f"no single pod that serves {model!r} goes by {listed(names)}; there are {listed(pool.by_pod)}"
    return Caveat("unknown_pod", message + _ignored(view))


def no_such_adapter(adapter: str, model: str) -> Caveat:
    return Caveat("unknown_adapter", f"no pod has announced a block of the adapter {adapter!r} for {model!r}")


def streams_refused(view: IndexView) -> Caveat:
    return Caveat("approximate", f"pods past the limit of {view.settings.max_streams} streams are left out")


def _ignored(view: IndexView) -> str:
    count = view.stray[RejectReason.TOPIC]
    return f". Messages ignored because their topic is not kv@POD@MODEL: {count}" if count else ""
