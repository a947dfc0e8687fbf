"""The doctor's checks of what keeps events from arriving, or from being kept."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from kvindex.app.engines import Engines
from kvindex.app.monitoring.doctor.finding import Finding, Severity
from kvindex.app.monitoring.doctor.recency import FaultClock
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.status import StreamReport
from kvindex.indexer.scoring.names import listed

if TYPE_CHECKING:
    from kvindex.app.discovery.watch import PodWatch

_NEARLY_FULL = 0.9
_ANY_HOST = re.compile(r"^tcp://(\*|0\.0\.0\.0|\[::\]):")
_LOOPBACK = re.compile(r"tcp://(127\.|\[::1\]|\[::ffff:127\.|localhost:)")

_NO_WRITER = Finding(
    "no_writer",
    Severity.ERROR,
    "No ingest replica is writing to the store.",
    "Start one with --role ingest, on the same --store and --store-prefix.",
)
_NEVER_CONNECTED = Finding(
    "never_connected",
    Severity.ERROR,
    "kvindex follows engines that it cannot connect to.",
    'Check the host and port, that the engine binds ("endpoint": "tcp://*:5557" in its '
    "--kv-events-config), and that no firewall or network policy is in the way.",
)
_STRAYS = {
    RejectReason.TOPIC: Finding(
        "wrong_topic",
        Severity.ERROR,
        "Messages are ignored, because their topic is not kv@POD@MODEL.",
        'Set "topic": "kv@POD@MODEL" in the engine\'s --kv-events-config, with the served model\'s name. '
        "Or use --connect ENDPOINT,pod=POD,model=MODEL, which takes any topic.",
    ),
    RejectReason.FRAMES: Finding(
        "stray_messages",
        Severity.WARNING,
        "Messages are ignored, because they are not an engine's: a topic, a number and a batch.",
        "Find what else publishes to the --zmq-bind port.",
    ),
    RejectReason.LIMIT: Finding(
        "too_many_streams", Severity.ERROR, "Pods past --max-streams are left out.", "Raise --max-streams."
    ),
}


class SourceCheck:
    """Looks for stray messages, engines that cannot be reached, failing discovery and a full index."""

    def __init__(
        self,
        backend: IndexBackend,
        engines: Engines,
        faults: FaultClock,
        discovery: "PodWatch | None",
        selector: str | None,
        bound: Sequence[str],
    ) -> None:
        """`bound` has the endpoints that engines can publish to."""
        self._backend = backend
        self._engines = engines
        self._faults = faults
        self._discovery = discovery
        self._selector = selector
        self._bound = bound

    def findings(self, reports: Sequence[StreamReport], moment: float) -> list[Finding]:
        findings = [finding for reason, finding in _STRAYS.items() if self._faults.has_grown(reason, moment)]
        heard = {report.endpoint for report in reports}
        if silent := [
            source.endpoint for source in self._engines.unconnected if source.endpoint not in heard
        ]:
            findings.append(_NEVER_CONNECTED.about(silent))
        findings += self._of_discovery()
        if not findings and not any(map(_has_spoken, reports)):
            findings.append(self._without_streams())
        return [*findings, *self._of_room()]

    def _without_streams(self) -> Finding:
        view = self._backend.view
        if not view.has_writer:
            return _NO_WRITER
        if view.stray[RejectReason.TOPIC]:
            return _STRAYS[RejectReason.TOPIC]
        cure = " ".join(_ways_in(self._bound, {source.endpoint for source in self._engines.followed}))
        return Finding("no_events", Severity.ERROR, "No KV event has arrived, so every score is 0.", cure)

    def _of_discovery(self) -> Iterator[Finding]:
        watch = self._discovery
        if watch and watch.fault:
            yield Finding(
                "discovery_failing",
                Severity.ERROR,
                f"Kubernetes is not watched, so new pods are missed: {watch.fault}",
                "Check the API server's address, and that the service account may list and watch pods.",
            )
        elif watch and watch.is_synced and not watch.num_pods:
            yield Finding(
                "no_pods_selected",
                Severity.ERROR,
                f"No pod matches the selector {self._selector!r}.",
                "Check --k8s-selector and --k8s-namespace against the engines' labels.",
            )

    def _of_room(self) -> Iterator[Finding]:
        table = self._backend.index.table
        if table.entries >= _NEARLY_FULL * table.max_entries:
            yield Finding(
                "nearly_full",
                Severity.WARNING,
                f"The index holds {table.entries:,} of at most {table.max_entries:,} entries.",
                "Raise --max-blocks, and the memory with it. At the limit, stores are rejected.",
            )


def _ways_in(bound: Sequence[str], dialled: Collection[str]) -> Iterator[str]:
    """Say in sentences how events can reach this replica.

    >>> next(_ways_in(["tcp://0.0.0.0:5557"], ()))[:91]
    'kvindex listens at tcp://0.0.0.0:5557. To publish to it, put "endpoint": "tcp://HOST:5557" '
    """
    if bound:
        address = _ANY_HOST.sub("tcp://HOST:", bound[0])
        host = ", where HOST is kvindex's address as the engine sees it" if address != bound[0] else ""
        yield (
            f'kvindex listens at {listed(bound)}. To publish to it, put "endpoint": "{address}" and '
            f'"topic": "kv@POD@MODEL" in the engine\'s --kv-events-config{host}.'
        )
        if _LOOPBACK.match(address):
            yield "Only this machine can reach that address, and --zmq-bind changes it."
    if dialled:
        yield f"kvindex dials {listed(dialled)}, where an engine must bind with a * in its endpoint."
    elif bound:
        yield "An engine with a * in its endpoint waits to be dialled, so it needs --engine or --connect."
    else:
        yield "This replica follows no engine yet. If it only scores, ask an ingest replica instead."
    yield (
        'Check that vLLM has "enable_kv_cache_events": true, and send an engine a prompt longer than a '
        "block, since it publishes nothing before."
    )


def _has_spoken(report: StreamReport) -> bool:
    """Whether a stream is a pod's, and has sent anything."""
    return not shared_tier_of(report.status.pod) and bool(report.messages or report.rejected)
