"""All the checks, run together."""

import time
from typing import NamedTuple

from app.doctor.agreement import agreement_findings
from app.doctor.callers import hit_findings, name_findings
from app.doctor.finding import Finding
from app.doctor.sources import source_findings
from app.doctor.streams import stream_findings
from app.doctor.tokenizers import TokenizerCheck
from app.service import Service
from indexer.errors import StoreError
from indexer.status import StreamReport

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
    def __init__(self, service: Service) -> None:
        self._service = service
        self._tokenizers = TokenizerCheck(service)

    async def examine(self, since_seconds: float) -> Examination:
        """A fault that is older than that, and has left no harm, is taken as cured."""
        service, moment = self._service, time.monotonic() - since_seconds
        findings = await self._tokenizers.findings(moment)
        reports = None
        try:
            reports = await service.keeper.reports()
            await service.keeper.check()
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
