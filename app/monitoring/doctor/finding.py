"""What the doctor reports."""

from collections.abc import Collection
from enum import StrEnum, auto

import msgspec

DEFAULT_SINCE_SECONDS = 300.0
MOST_NAMED = 8


class Severity(StrEnum):
    """How bad a fault is. An `error` makes scores 0 or fail; a `warning` may mislead."""

    ERROR = auto()
    WARNING = auto()


class Finding(msgspec.Struct, frozen=True):
    """One fault, however many pods have it."""

    code: str
    severity: Severity
    message: str
    cure: str
    names: tuple[str, ...] = ()
    """The first few of the pods, models or endpoints that it concerns."""
    count: int = 0
    """How many there are in all."""

    def about(self, names: Collection[str]) -> "Finding":
        return msgspec.structs.replace(self, names=tuple(sorted(names)[:MOST_NAMED]), count=len(names))


class Diagnosis(msgspec.Struct):
    """All the findings, with errors first."""

    healthy: bool
    findings: list[Finding]
