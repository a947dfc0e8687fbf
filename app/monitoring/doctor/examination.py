"""The doctor itself, which runs all the checks together."""

import time
from typing import NamedTuple

from kvindex.app.monitoring.doctor.agreement import agreement_findings, relay_findings
from kvindex.app.monitoring.doctor.callers import hit_findings, name_findings
from kvindex.app.monitoring.doctor.changes import change_findings
from kvindex.app.monitoring.doctor.engines import EngineCheck
from kvindex.app.monitoring.doctor.finding import Finding, Severity
from kvindex.app.monitoring.doctor.recency import FaultClock
from kvindex.app.monitoring.doctor.replicas import replica_findings
from kvindex.app.monitoring.doctor.sources import SourceCheck
from kvindex.app.monitoring.doctor.streams import stream_findings
from kvindex.app.monitoring.doctor.tokenizers import TokenizerCheck
from kvindex.app.monitoring.feedback import FeedbackTally
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.app.monitoring.relay import Relay
from kvindex.app.replicas import Replica, Replicas
from kvindex.errors import StoreError
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.index.doubts import FEEDBACK_KINDS
from kvindex.indexer.index.status import StreamReport

_STORE_CURE = (
    "Check the server at --store, its password and its memory. kvindex reconnects by itself, and an ingest "
    "replica refills a store that has lost its data."
)


class Examination(NamedTuple):
    """The doctor's findings, and the streams' reports that they rest on."""

    findings: list[Finding]
    """Errors first."""
    reports: list[StreamReport] | None
    """None while the store cannot list the streams."""
    replicas: list[Replica]
    """Empty on the memory store, and while a shared one cannot be used."""


class Doctor:
    """Finds the service's faults, each with its cure. A replica that scores nothing has no `tokenizers`."""

    def __init__(
        self,
        backend: IndexBackend,
        faults: FaultClock,
        metrics: RequestMetrics,
        feedback: FeedbackTally,
        relay: Relay | None,
        replicas: Replicas | None,
        sources: SourceCheck,
        tokenizers: TokenizerCheck | None,
        engines: EngineCheck,
    ) -> None:
        self._backend = backend
        self._faults = faults
        self._metrics = metrics
        self._feedback = feedback
        self._relay = relay
        self._replicas = replicas
        self._sources = sources
        self._tokenizers = tokenizers
        self._engines = engines

    async def examine(self, since_seconds: float) -> Examination:
        """Run every check. A fault that is older than `since_seconds`, and has left no harm, is cured."""
        moment = time.monotonic() - since_seconds
        findings = await self._tokenizers.findings(moment) if self._tokenizers else []
        reports, replicas = None, []
        try:
            reports = await self._backend.reports()
            await self._backend.check()
            replicas = await self._replicas.current() if self._replicas else []
        except StoreError as error:
            message = f"The store cannot be used: {error}."
            findings.insert(0, Finding("store_unreachable", Severity.ERROR, message, _STORE_CURE))
        findings = [*self._engines.findings(reports or ()), *findings]
        if reports is not None:
            self._faults.look(reports)
            findings += self._sources.findings(reports, moment)
            findings += name_findings(self._backend.view, self._metrics, moment)
            findings += stream_findings(reports, self._faults, moment)
            contradicted = {r.status.pod for r in reports if any(d.kind in FEEDBACK_KINDS for d in r.doubts)}
            findings += agreement_findings(self._feedback.verdicts_after(moment, contradicted))
            findings += change_findings(reports, since_seconds)
            findings += replica_findings(self._replicas.differences if self._replicas else ())
            findings += relay_findings(self._relay.refusal if self._relay else None)
        findings = findings or list(hit_findings(self._metrics))
        return Examination(
            sorted(findings, key=lambda finding: finding.severity is not Severity.ERROR), reports, replicas
        )
