"""What a pod's `kvindex/*` annotations say about its engine."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kvindex.app.discovery.settings import MAX_PORT, MAX_RANKS
from kvindex.indexer.events.topics import MAX_NAME_LENGTH, is_name

PREFIX = "kvindex/"
_MAXIMA = {"http-port": MAX_PORT, "events-port": MAX_PORT, "replay-port": MAX_PORT, "ranks": MAX_RANKS}


class Annotations(NamedTuple):
    http_port: int | None = None
    events_port: int | None = None
    replay_port: int | None = None
    ranks: int | None = None
    model: str | None = None
    complaints: tuple[str, ...] = ()


def read_annotations(annotations: Mapping[str, str]) -> Annotations:
    """A bad one is left out, so that the next source decides.

    >>> read = read_annotations({"kvindex/ranks": "2", "kvindex/events-port": "zmq"})
    >>> read.ranks, read.events_port, read.complaints
    (2, None, ("the annotation kvindex/events-port='zmq' is ignored: it is not a number from 1 to 65535",))
    """
    values: dict[str, Any] = {}
    complaints = []
    for key, text in annotations.items():
        if key.startswith(PREFIX):
            name = key.removeprefix(PREFIX)
            try:
                values[name.replace("-", "_")] = _read(name, text.strip())
            except ValueError as error:
                complaints.append(f"the annotation {key}={text[:80]!r} is ignored: {error}")
    return Annotations(**values, complaints=tuple(complaints))


def _read(name: str, text: str) -> int | str:
    if name == "model":
        if not is_name(text):
            raise ValueError(f"it needs 1 to {MAX_NAME_LENGTH} printable characters")
        return text
    if name not in _MAXIMA:
        raise ValueError(f"there are only {', '.join(_MAXIMA)} and model")
    if not re.fullmatch("[0-9]{1,5}", text) or not 1 <= int(text) <= _MAXIMA[name]:
        raise ValueError(f"it is not a number from 1 to {_MAXIMA[name]}")
    return int(text)
