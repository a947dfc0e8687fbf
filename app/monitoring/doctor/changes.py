"""The doctor's account of recent changes in how the fleet uses its caches. It shows nothing of a prompt."""

import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from kvindex.app.monitoring.doctor.finding import Finding, Severity
from kvindex.indexer.changes.types import ChangeKind, describe_churn, describe_eviction
from kvindex.indexer.index.status import Notice, StreamReport

_NEAR_TOKENS = 32
_CHURN_CURE = (
    "Look there for something that differs between requests, such as a timestamp or an id, and move it to "
    "the prompt's end. To see the text, run kvindex replay with --tokenizer on a capture of that time."
)
_EVICTION_CURE = (
    "Look for new traffic that shares little, such as a batch job. If it is to stay, kvindex simulate "
    "shows what more cache or more pods would buy."
)
_ROOM_CURE = (
    "Look for a change in the engines' memory settings, or in what else uses their GPUs. If it is to stay, "
    "kvindex simulate shows what more cache or more pods would buy."
)


def change_findings(reports: Sequence[StreamReport], since_seconds: float) -> Iterator[Finding]:
    """Name the changes that last, or ended lately. Several replicas may each have found the same one."""
    moment = time.time() - since_seconds
    notices = {(report.status.model, notice) for report in reports for notice in report.notices}
    current = [(model, notice) for model, notice in notices if (notice.ended or moment) >= moment]
    named: list[tuple[str, Notice]] = []
    for model, notice in sorted(current, key=lambda each: (each[1].at_token is None, each[1].began, each[0])):
        if any(model == its_model and _is_alike(notice, other) for its_model, other in named):
            continue
        named.append((model, notice))
        when = f"It began at {datetime.fromtimestamp(notice.began, UTC):%H:%M} UTC"
        when += ", and has ended." if notice.ended else "."
        if notice.kind == ChangeKind.PREFIX_CHURN:
            message = describe_churn(model, notice.at_token, notice.was_token)
            yield Finding("prefix_churn", Severity.WARNING, f"{message} {when}", _CHURN_CURE).about([model])
        elif notice.kind == ChangeKind.EVICTION:
            message = f"{describe_eviction(model, notice.factor, notice.room)} {when}"
            cure = _EVICTION_CURE if notice.room is None else _ROOM_CURE
            yield Finding("eviction_pressure", Severity.WARNING, message, cure).about([model])


def _is_alike(one: Notice, other: Notice) -> bool:
    if one.kind != other.kind or (one.ended is None) != (other.ended is None):
        return False
    return (
        one.at_token is None or other.at_token is None or abs(one.at_token - other.at_token) <= _NEAR_TOKENS
    )
