"""The pods that may run an engine, and which of them holds each address."""

from collections.abc import Iterable
from ipaddress import ip_address
from typing import NamedTuple

from lightkube.resources.core_v1 import Pod

from kvindex.app.discovery.annotations import Annotations, read_annotations


class EnginePod(NamedTuple):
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

    @property
    def name(self) -> str:
        return f"{self.host}:{self.http_port}"


def read_pod(pod: Pod, http_port: int) -> EnginePod | None:
    """None if it has no address yet, or will never serve again."""
    meta, status = pod.metadata, pod.status
    if not meta or not status or meta.deletionTimestamp or status.phase in ("Succeeded", "Failed"):
        return None
    try:
        ip = ip_address(status.podIP or "")
    except ValueError:
        return None
    annotations = read_annotations(meta.annotations or {})
    return EnginePod(
        uid=meta.uid or "",
        title=meta.name or "",
        host=f"[{ip}]" if ip.version == 6 else str(ip),
        http_port=annotations.http_port or http_port,
        is_ready=any((each.type, each.status) == ("Ready", "True") for each in status.conditions or ()),
        num_restarts=sum(container.restartCount for container in status.containerStatuses or ()),
        created=meta.creationTimestamp.timestamp() if meta.creationTimestamp else 0,
        annotations=annotations,
    )


class Addresses:
    """An IP can pass to a new pod before the API deletes the old one, so the last to claim it holds it."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._claims: dict[str, dict[str, EnginePod]] = {}
        """Name → uid → pod, in the order of their claims."""

    def __len__(self) -> int:
        return len(self._claims)

    def holder(self, name: str) -> EnginePod | None:
        return next(reversed(self._claims.get(name, {}).values()), None)

    def put(self, pod: EnginePod) -> set[str]:
        """Returns the names that this may have changed, as do `remove` and `replace`."""
        left = self.remove(pod.uid) if self._names.get(pod.uid) != pod.name else set()
        self._names[pod.uid] = pod.name
        self._claims.setdefault(pod.name, {})[pod.uid] = pod
        return left | {pod.name}

    def remove(self, uid: str) -> set[str]:
        name = self._names.pop(uid, None)
        if name is None:
            return set()
        del self._claims[name][uid]
        if not self._claims[name]:
            del self._claims[name]
        return {name}

    def replace(self, pods: Iterable[EnginePod]) -> set[str]:
        """A list does not say who claimed an address last: probably a ready pod, and else the youngest."""
        listed = {pod.uid: pod for pod in sorted(pods, key=lambda pod: (pod.is_ready, pod.created))}
        removed = [self.remove(uid) for uid in self._names.keys() - listed.keys()]
        return set[str]().union(*removed, *map(self.put, listed.values()))
