"""The words in which an answer admits what it does not know."""

from collections.abc import Mapping, Sequence

from indexer.events.types import Reason
from indexer.fleet import Fleet
from indexer.layout import Layout
from indexer.pool import Pool
from indexer.scoring.names import listed
from indexer.scoring.types import Caveat, Query

CACHE_BYPASSED = Caveat(
    "cache_bypassed",
    "the engine reads no cache for a request with prompt_logprobs, or with echo and logprobs",
)


def request_doubts(layout: Layout, query: Query) -> tuple[str, ...]:
    """What this request depends on that this stream's events leave out."""
    style = layout.style
    doubts = [query.doubt] if query.doubt else []
    if query.salt and not style.shows_salt:
        doubts.append("the engine does not publish cache salts")
    if query.media and not style.shows_media:
        doubts.append("the engine does not publish media items")
    if any(item.offset < style.bare_media_block for item in query.media):
        doubts.append("the engine publishes a media item in the first block just as it does a salt")
    if query.target.adapter and layout.numbers_adapters:
        doubts.append("the engine does not publish adapter names")
    return tuple(doubts)


def about_pods(code: str, pods_by_cause: Mapping[str, set[str]]) -> list[Caveat]:
    return [Caveat(code, f"{cause} ({listed(pods)})") for cause, pods in pods_by_cause.items()]


def no_such_model(fleet: Fleet, name: str | None) -> Caveat:
    if fleet.by_model:
        message = f"no pod has announced the model {name!r}; the fleet serves {listed(fleet.by_model)}"
        return Caveat("unknown_model", message + _ignored(fleet))
    message = "no KV event has arrived yet; an engine sends its first when it serves a request"
    return Caveat("no_events", message + _ignored(fleet))


def no_such_pods(fleet: Fleet, pool: Pool, model: str | None, names: Sequence[str]) -> Caveat:
    message = f"no single pod that serves {model!r} goes by {listed(names)}; there are {listed(pool.by_pod)}"
    return Caveat("unknown_pod", message + _ignored(fleet))


def no_such_adapter(adapter: str, model: str) -> Caveat:
    return Caveat("unknown_adapter", f"no pod has announced a block of the adapter {adapter!r} for {model!r}")


def streams_refused(fleet: Fleet) -> Caveat:
    return Caveat("approximate", f"pods past the limit of {fleet.settings.max_streams} streams are left out")


def _ignored(fleet: Fleet) -> str:
    count = fleet.stray[Reason.TOPIC]
    return f". Messages ignored because their topic is not kv@POD@MODEL: {count}" if count else ""
