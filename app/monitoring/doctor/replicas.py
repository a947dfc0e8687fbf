"""The doctor's check that the replicas of a shared store have the same settings."""

from collections.abc import Iterator, Sequence

from kvindex.app.monitoring.doctor.finding import Finding, Severity
from kvindex.app.replicas import Difference
from kvindex.indexer.scoring.names import listed


def replica_findings(differences: Sequence[Difference]) -> Iterator[Finding]:
    for setting, by_value in differences:
        values = "; ".join(f"{value} on {listed(names)}" for value, names in by_value.items())
        harm, cure = (
            "An answer depends on which of them gives it.",
            "Give them the same value, and restart them.",
        )
        if setting.is_for_index:
            harm = "The model's scores are not exact."
            cure = (
                "Give every ingest replica the value that fits the engines, and restart those that change. "
            )
            cure += "A scorer needs none, but must not have another."
        elif setting.is_for_text:
            harm = "The model's scores by text are not exact."
        message = f"Replicas differ in {setting}: {values}. {harm}"
        yield Finding("replicas_differ", Severity.WARNING, message, cure).about(
            {name for names in by_value.values() for name in names}
        )
