"""Chooses the sockets to follow for a pod, from its engine's report, its annotations and the flags."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from kvindex.app.discovery.inquiry import EngineReport, Sockets
from kvindex.app.discovery.pods import EnginePod
from kvindex.app.discovery.settings import MAX_PORT, DiscoverySettings
from kvindex.indexer.hosts import ip_of
from kvindex.indexer.ingest.sources import Connect

_FIRST_FREE_PORT = 32_768
"""The system chooses ports from here on."""
_TCP = re.compile(r"tcp://(?P<host>[^/@\s]+):(?P<port>[1-9][0-9]{0,4})")
_NO_PUBLISHER = "it reports no event publisher"


class SourcePlan(NamedTuple):
    """The sources to follow for one pod, and why any are missing."""

    sources: list[Connect]
    gaps: list[str]


class _Ports(NamedTuple):
    """One rank's ports. Each is None if the rank does not listen at the pod's IP."""

    events: int | None
    replay: int | None


def model_of(pod: EnginePod, report: EngineReport, settings: DiscoverySettings | None) -> str | None:
    """Return the pod's model. None leaves it to the topic."""
    return pod.annotations.model or next(iter(report.served.names), settings.model if settings else None)


def make_plan(pod: EnginePod, report: EngineReport, settings: DiscoverySettings | None) -> SourcePlan:
    """Choose a pod's sources. An `--engine` has no `settings`, and nothing is assumed of it."""
    model = model_of(pod, report, settings)
    plan = SourcePlan([], [_NO_PUBLISHER] if report.ranks == {} and not pod.annotations.events_port else [])
    if settings:
        _plan_in_cluster(plan, pod, report.ranks or {}, settings, model)
        return plan
    for rank, sockets in sorted((report.ranks or {}).items()):
        if events := _reachable(sockets.endpoint, pod.host, is_replay=False):
            replay = _reachable(sockets.replay_endpoint or "", pod.host, is_replay=True)
            plan.sources.append(Connect(events, replay, pod.name, model, rank, group=pod.group))
        else:
            plan.gaps.append(_out_of_reach(rank, sockets))
    return plan


def _reachable(endpoint: str, host: str, *, is_replay: bool) -> str | None:
    """Return what to dial for a socket of the engine at that host, or None if it does not listen to us.

    vLLM reports `tcp://*:0` as the IP of the rank's node and the port that it got. To any other named
    host it connects, though it always binds its replay socket.

    >>> endpoints = "tcp://*:5558", "tcp://10.0.0.1:40123", "tcp://kvindex:5557", "ipc:///tmp/kv"
    >>> [_reachable(endpoint, "vllm-0", is_replay=False) for endpoint in endpoints]
    ['tcp://vllm-0:5558', 'tcp://10.0.0.1:40123', None, None]
    """
    if endpoint.startswith("ipc://"):
        return endpoint if _is_local(host) else None
    if port := _own_port(endpoint, host, is_replay=is_replay):
        return f"tcp://{host}:{port}"
    address = _TCP.fullmatch(endpoint)
    if not address or not (ip := ip_of(address["host"])) or ip.is_link_local or ip.is_unspecified:
        return None
    if ip.is_loopback:
        return endpoint if _is_local(host) else None
    return endpoint if is_replay or int(address["port"]) >= _FIRST_FREE_PORT else None


def _own_port(endpoint: str, host: str, *, is_replay: bool) -> int | None:
    """Return the endpoint's port, if it is at that host. The engine has added the rank already."""
    if not (address := _TCP.fullmatch(endpoint)) or int(address["port"]) > MAX_PORT:
        return None
    # vLLM connects to 0.0.0.0 to publish.
    is_wildcard = address["host"] in ("*", "[::]", "::") or (is_replay and address["host"] == "0.0.0.0")
    is_own = (ip_of(address["host"]) or address["host"]) == (ip_of(host) or host)
    return int(address["port"]) if is_wildcard or is_own else None


def _is_local(host: str) -> bool:
    ip = ip_of(host)
    return ip.is_loopback or ip.is_unspecified if ip else host == "localhost"


def _out_of_reach(rank: int, sockets: Sockets) -> str:
    return f"rank {rank} publishes to {sockets.endpoint[:80]!r}, where kvindex cannot subscribe"


def _plan_in_cluster(
    plan: SourcePlan,
    pod: EnginePod,
    told: Mapping[int, Sockets],
    settings: DiscoverySettings,
    model: str | None,
) -> None:
    """Take each value from its annotation, else from the engine, else from the flags."""
    if pod.has_rank_port and not told:  # The flags speak of the pod's first rank.
        return
    given, host = pod.annotations, pod.host
    ports = {
        rank: _Ports(
            _own_port(sockets.endpoint, host, is_replay=False),
            _own_port(sockets.replay_endpoint or "", host, is_replay=True),
        )
        for rank, sockets in sorted(told.items())
    }
    # Where data-parallel ranks span several pods, a pod's first is not 0.
    first = min(ports, default=0)
    base = ports.get(first, _Ports(settings.events_port, settings.replay_port))
    for rank in range(first, first + given.ranks) if given.ranks else ports or range(settings.ranks):
        assumed = ports.get(rank, _Ports(_add(base.events, rank - first), _add(base.replay, rank - first)))
        events = _add(given.events_port, rank) or assumed.events
        replay = _add(given.replay_port, rank) or assumed.replay
        if max(events or 0, replay or 0) > MAX_PORT:
            plan.gaps.append(f"ranks from {rank} on are not followed: their ports pass {MAX_PORT}")
            break
        if events:
            replay_endpoint = f"tcp://{host}:{replay}" if replay else None
            endpoint = f"tcp://{host}:{events}"
            plan.sources.append(Connect(endpoint, replay_endpoint, pod.name, model, rank, group=pod.group))
        elif rank in told:
            plan.gaps.append(_out_of_reach(rank, told[rank]))


def _add(port: int | None, rank: int) -> int | None:
    return None if port is None else port + rank
