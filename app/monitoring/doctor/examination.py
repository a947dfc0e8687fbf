"""All the checks, run together."""

import time
from typing import NamedTuple

from kvindex.app.monitoring.doctor.agreement import agreement_findings
from kvindex.app.monitoring.doctor.callers import hit_findings, name_findings
from kvindex.app.monitoring.doctor.finding import Finding
from kvindex.app.monitoring.doctor.sources import source_findings
from kvindex.app.monitoring.doctor.streams import stream_findings
from kvindex.app.monitoring.doctor.tokenizers import TokenizerCheck
from kvindex.app.runtime import Runtime
from kvindex.errors import StoreError
from kvindex.indexer.index.status import StreamReport

_STORE_CURE = (
    "Check the server at --store, its password and its memory. kvindex reconnects by itself, and an ingest "
    "replica refills a store that has lost its data."
)


class Examination(NamedTuple):
    findings: list[Finding]
    """Errors first."""
    reports: list[StreamReport] | None
    """None while the store cannot list the streams."""


class Doctor:
    def __init__(self, service: Runtime) -> None:
        self._service = service
        self._tokenizers = TokenizerCheck(service)

    async def examine(self, since_seconds: float) -> Examination:
        """A fault that is older than that, and has left no harm, is taken as cured."""
        service, moment = self._service, time.monotonic() - since_seconds
        findings = await self._tokenizers.findings(moment)
        reports = None
        try:
            reports = await service.backend.reports()
            await service.backend.check()
        except StoreError as error:
            message = f"The store cannot be used: {error}."
            findings.insert(0, Finding("store_unreachable", "error", message, _STORE_CURE))
        if reports is not None:
            service.faults.look(reports)
            findings += source_findings(service, reports, moment)
            findings += name_findings(service, moment)
            findings += stream_findings(reports, service.faults, moment)
            findings += agreement_findings(service.agreement.verdicts_after(moment))
        findings = findings or list(hit_findings(service))
        return Examination(sorted(findings, key=lambda finding: finding.severity != "error"), reports)
