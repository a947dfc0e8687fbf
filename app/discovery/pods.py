"""What the Kubernetes API says of the pods that may run an engine, and which pod is at each address."""

import re
from collections.abc import Iterable, Mapping
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any, NamedTuple

from kvindex.app.discovery.settings import MAX_PORT, MAX_RANKS
from kvindex.indexer.events.topics import MAX_NAME_LENGTH, is_name

if TYPE_CHECKING:
    from lightkube.resources.core_v1 import Pod

PREFIX = "kvindex/"
GROUP_LABEL = f"{PREFIX}group"
_MAXIMA = {"http-port": MAX_PORT, "events-port": MAX_PORT, "replay-port": MAX_PORT, "ranks": MAX_RANKS}


class Annotations(NamedTuple):
    """What a pod's `kvindex/*` annotations say about its engine."""

    http_port: int | None = None
    events_port: int | None = None
    replay_port: int | None = None
    ranks: int | None = None
    model: str | None = None
    complaints: tuple[str, ...] = ()


def _read_annotations(annotations: Mapping[str, str]) -> Annotations:
    """Read our annotations. A bad one is left out, so that the engine or the flags decide.

    >>> read = _read_annotations({"kvindex/ranks": "2", "kvindex/events-port": "zmq"})
    >>> read.ranks, read.events_port, read.complaints
    (2, None, ("the annotation kvindex/events-port='zmq' is ignored: it is not a number from 1 to 65535",))
    """
    values: dict[str, Any] = {}
    complaints = []
    for key, text in annotations.items():
        if key.startswith(PREFIX):
            name = key.removeprefix(PREFIX)
            try:
                values[name.replace("-", "_")] = _read_value(name, text.strip())
            except ValueError as error:
                complaints.append(f"the annotation {key}={text[:80]!r} is ignored: {error}")
    return Annotations(**values, complaints=tuple(complaints))


def _read_value(name: str, text: str) -> int | str:
    if name == "model":
        if not is_name(text):
            raise ValueError(f"it needs 1 to {MAX_NAME_LENGTH} printable characters")
        return text
    if name == "group":
        raise ValueError("a group is given by the label of that name")
    if name not in _MAXIMA:
        raise ValueError(f"there are only {', '.join(_MAXIMA)} and model")
    if not re.fullmatch("[0-9]{1,5}", text) or not 1 <= int(text) <= _MAXIMA[name]:
        raise ValueError(f"it is not a number from 1 to {_MAXIMA[name]}")
    return int(text)


class EnginePod(NamedTuple):
    """A pod that has an address and may run an engine."""

    uid: str
    title: str
    """Its name in Kubernetes."""
    host: str
    """Its IP as a URL spells it."""
    http_port: int
    is_ready: bool
    num_restarts: int
    created: float
    annotations: Annotations
    group: str | None = None
    """Its routing group."""
    num_declared_ports: int = 1
    """The HTTP port, and those in a row after it that its containers declare."""
    has_rank_port: bool = False
    """Whether it stands for only one of its pod's ports, and the rank that is served there."""

    @property
    def name(self) -> str:
        return f"{self.host}:{self.http_port}"

    def at_port(self, offset: int) -> "EnginePod":
        """Return what stands for the server that many ports after the HTTP port."""
        annotations = self.annotations._replace(ranks=None, complaints=())
        return self._replace(http_port=self.http_port + offset, annotations=annotations, has_rank_port=True)


def given_pod(name: str, group: str | None = None) -> EnginePod:
    """Make the pod of an `--engine`. Only its sockets tell whether it is up."""
    host, _, port = name.rpartition(":")
    return EnginePod(name, "", host, int(port), True, 0, 0, Annotations(), group)


def read_pod(pod: "Pod", http_port: int) -> EnginePod | None:
    """Read the API's pod. Return None if it has no address yet, or will never serve again."""
    meta, status = pod.metadata, pod.status
    if not meta or not status or meta.deletionTimestamp or status.phase in ("Succeeded", "Failed"):
        return None
    try:
        ip = ip_address(status.podIP or "")
    except ValueError:
        return None
    annotations = _read_annotations(meta.annotations or {})
    http_port = annotations.http_port or http_port
    return EnginePod(
        uid=meta.uid or "",
        title=meta.name or "",
        host=f"[{ip}]" if ip.version == 6 else str(ip),
        http_port=http_port,
        is_ready=any((each.type, each.status) == ("Ready", "True") for each in status.conditions or ()),
        num_restarts=sum(container.restartCount for container in status.containerStatuses or ()),
        created=meta.creationTimestamp.timestamp() if meta.creationTimestamp else 0,
        annotations=annotations,
        group=(meta.labels or {}).get(GROUP_LABEL) or None,
        num_declared_ports=_count_declared_ports(pod, http_port),
    )


def _count_declared_ports(pod: "Pod", first: int) -> int:
    # llm-d's routing sidecar, which has the ports of a decoding pod, is an init container.
    containers = [*pod.spec.containers, *(pod.spec.initContainers or ())] if pod.spec else []
    ports = {port.containerPort for each in containers for port in each.ports or () if port.protocol == "TCP"}
    return next((count for count in range(1, MAX_RANKS) if first + count not in ports), MAX_RANKS)


class Addresses:
    """Knows which pod is at each address.

    An IP can pass to a new pod before the API deletes the old one, so the last to arrive is its occupant.
    """

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._pods_at: dict[str, dict[str, EnginePod]] = {}
        """Name → uid → pod, in the order in which they took the address."""

    def __len__(self) -> int:
        return len(self._pods_at)

    def occupant(self, name: str) -> EnginePod | None:
        return next(reversed(self._pods_at.get(name, {}).values()), None)

    def put(self, pod: EnginePod) -> set[str]:
        """Add or update a pod. Return the names that this may have changed, as `remove` and `replace` do."""
        left = self.remove(pod.uid) if self._names.get(pod.uid) != pod.name else set()
        self._names[pod.uid] = pod.name
        self._pods_at.setdefault(pod.name, {})[pod.uid] = pod
        return left | {pod.name}

    def remove(self, uid: str) -> set[str]:
        name = self._names.pop(uid, None)
        if name is None:
            return set()
        del self._pods_at[name][uid]
        if not self._pods_at[name]:
            del self._pods_at[name]
        return {name}

    def replace(self, pods: Iterable[EnginePod]) -> set[str]:
        """Start again from a list. The last to arrive is taken to be a ready pod, or else the youngest."""
        listed = {pod.uid: pod for pod in sorted(pods, key=lambda pod: (pod.is_ready, pod.created))}
        removed = [self.remove(uid) for uid in self._names.keys() - listed.keys()]
        return set[str]().union(*removed, *map(self.put, listed.values()))
