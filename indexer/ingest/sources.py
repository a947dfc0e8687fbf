"""Where events come from: the values of `--zmq-bind` and `--connect`."""

import re
from functools import lru_cache
from typing import NamedTuple

from kvindex.errors import SettingError
from kvindex.indexer.events.decode import MAX_RANK
from kvindex.indexer.events.topics import (
    MAX_NAME_LENGTH,
    MAX_REMEMBERED_TOPICS,
    Origin,
    group_of,
    is_name,
    read_topic,
)

UNNAMED_MODEL = "default"

_TCP = re.compile(r"tcp://(?P<host>[^/@\s]+):(?P<port>\d{1,5}|\*)", re.ASCII)


class Bind(NamedTuple):
    """An address at which engines connect to us."""

    endpoint: str


class Connect(NamedTuple):
    """An engine's address. `pod` and `model` override its topic."""

    endpoint: str
    replay: str | None = None
    pod: str | None = None
    model: str | None = None
    rank: int = 0
    """That of its batches which name none."""
    block_size: int | None = None
    """As whoever added it has said. It is only repeated to them: blocks go by their events."""
    group: str | None = None
    """The routing group of its pod."""

    def origin(self, topic: bytes) -> Origin:
        """Name the sender of a message from this engine, for which any topic will do."""
        return _origin_at(self, topic)


@lru_cache(MAX_REMEMBERED_TOPICS)
def _origin_at(source: Connect, topic: bytes) -> Origin:
    text = topic.decode(errors="replace")
    unnamed = Origin(source.pod or source.endpoint.removeprefix("tcp://"), source.model or UNNAMED_MODEL)
    named = read_topic(text, source.pod, source.model) or unnamed
    return named._replace(endpoint=source.endpoint, rank=source.rank, topic=text)


def parse_bind(text: str) -> list[Bind]:
    """Read a `--zmq-bind`. A data-parallel rank adds its number to the port, so N ranks need N ports.

    >>> parse_bind("tcp://127.0.0.1:5557,ranks=2")
    [Bind(endpoint='tcp://127.0.0.1:5557'), Bind(endpoint='tcp://127.0.0.1:5558')]
    """
    endpoint, options = _split(text, ("ranks",))
    ranks = options.get("ranks", "1")
    if ranks == "1":
        return [Bind(endpoint)]
    address = _TCP.fullmatch(endpoint)
    if not address or address["port"] in ("*", "0"):
        raise SettingError(f"{text!r}: ranks needs a tcp:// endpoint with a fixed port")
    first = int(address["port"])
    if not re.fullmatch(r"[1-9][0-9]{0,3}", ranks) or first + int(ranks) > 2**16:
        raise SettingError(f"{text!r}: ranks must be a number from 1 to 9999 that keeps the ports in range")
    return [Bind(f"tcp://{address['host']}:{first + rank}") for rank in range(int(ranks))]


def parse_connect(text: str) -> Connect:
    endpoint, options = _split(text, ("replay", "pod", "model", "rank", "group"))
    rank = options.pop("rank", "0")
    if not re.fullmatch("[0-9]{1,9}", rank):
        raise SettingError(f"{text!r}: rank must be a number from 0 to {MAX_RANK}")
    replay, pod, model, group = map(options.get, ("replay", "pod", "model", "group"))
    return checked(Connect(endpoint, replay, pod, model, int(rank), group=group))


def checked(source: Connect) -> Connect:
    """Return a source whose endpoints can be dialled and whose names can be used, or raise SettingError."""
    for endpoint in (source.endpoint, *([] if source.replay is None else [source.replay])):
        _check_endpoint(endpoint)
        address = _TCP.fullmatch(endpoint)
        if address and (address["host"] == "*" or address["port"] in ("*", "0")):
            raise SettingError(f"{endpoint!r}: give the engine's own host and port, not a wildcard")
    if not all(name is None or is_name(name) for name in (source.pod, source.model, source.group)):
        raise SettingError(f"pod, model and group need 1 to {MAX_NAME_LENGTH} printable characters")
    if source.pod and source.group and (own := group_of(source.pod, source.group)) != source.group:
        raise SettingError(f"the pod's name puts it in the group {own!r}, not in {source.group!r}")
    if not 0 <= source.rank <= MAX_RANK:
        raise SettingError(f"a rank must be between 0 and {MAX_RANK}")
    return source


def _split(text: str, allowed: tuple[str, ...]) -> tuple[str, dict[str, str]]:
    endpoint, *parts = (part.strip() for part in text.split(","))
    _check_endpoint(endpoint)
    options = {}
    for part in parts:
        name, _, value = part.partition("=")
        if name not in allowed:
            raise SettingError(f"{text!r}: {name!r} is not an option; there are {', '.join(allowed)}")
        if not is_name(value):
            raise SettingError(
                f"{text!r}: {name} needs a value of 1 to {MAX_NAME_LENGTH} printable characters"
            )
        options[name] = value
    return endpoint, options


def _check_endpoint(endpoint: str) -> None:
    address = _TCP.fullmatch(endpoint)
    is_tcp = address and (address["port"] == "*" or int(address["port"]) < 2**16)
    if not is_name(endpoint) or not (is_tcp or re.fullmatch("ipc://.+", endpoint)):
        raise SettingError(f"{endpoint!r:.600} is not an endpoint of the form tcp://HOST:PORT or ipc://PATH")
