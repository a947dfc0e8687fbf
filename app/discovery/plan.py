"""Chooses a pod's sources: each value from its annotation, else from the engine, else from the flags."""

from typing import NamedTuple

from kvindex.app.discovery.inquiry import EngineReport, Ports
from kvindex.app.discovery.pods import EnginePod
from kvindex.app.discovery.settings import MAX_PORT, DiscoverySettings
from kvindex.indexer.ingest.sources import Connect


class SourcePlan(NamedTuple):
    """The sources to follow for one pod, and what is wrong with its set-up."""

    sources: list[Connect]
    complaints: list[str]


def needs_report(pod: EnginePod) -> bool:
    given = pod.annotations
    return None in (given.events_port, given.replay_port, given.ranks, given.model)


def make_plan(pod: EnginePod, report: EngineReport, settings: DiscoverySettings) -> SourcePlan:
    given = pod.annotations
    model = given.model or report.model or settings.model
    plan = SourcePlan([], [*given.complaints, *(() if given.events_port else report.complaints)])
    for rank in _ranks(given.ranks, report, settings):
        assumed = _ports(rank, report, settings)
        events = _add(given.events_port, rank) or assumed.events
        replay = _add(given.replay_port, rank) or assumed.replay
        if max(events or 0, replay or 0) > MAX_PORT:
            plan.complaints.append(f"ranks from {rank} on are not followed: their ports pass {MAX_PORT}")
            break
        if events:
            replay_endpoint = f"tcp://{pod.host}:{replay}" if replay else None
            plan.sources.append(Connect(f"tcp://{pod.host}:{events}", replay_endpoint, pod.name, model))
    return plan


def _ranks(num_annotated: int | None, report: EngineReport, settings: DiscoverySettings) -> list[int]:
    """Return a pod's ranks. Where data-parallel ranks span several pods, its first is not 0."""
    if num_annotated:
        first = min(report.ranks, default=0)
        return list(range(first, first + num_annotated))
    return list(report.ranks or range(settings.ranks))


def _ports(rank: int, report: EngineReport, settings: DiscoverySettings) -> Ports:
    if rank in report.ranks:
        return report.ranks[rank]
    first = min(report.ranks, default=0)
    base = report.ranks.get(first, Ports(settings.events_port, settings.replay_port))
    return Ports(_add(base.events, rank - first), _add(base.replay, rank - first))


def _add(port: int | None, rank: int) -> int | None:
    return None if port is None else port + rank
