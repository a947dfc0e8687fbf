"""What `kvindex replay` prints."""

import msgspec

from kvindex.app.cli.terminal import describe_tiers, print_table, printable
from kvindex.app.tools.captures.replay import CheckedQuery
from kvindex.app.tools.captures.summary import PodSummary

_STATE = ("pod", "rank", "model", "state", "last seq", "blocks", "gaps", "orphans", "rejected")
_CHURN = ("pod", "rank", "messages", "stored", "removed", "clears", "restarts", "duplicated")


class ReplayReport(msgspec.Struct, omit_defaults=True):
    """The outcome of a replay, as `--json` prints it."""

    pods: list[PodSummary]
    stray_messages: int
    warnings: list[str] = []
    queries: int | None = None
    exact: int | None = None
    mismatches: list[CheckedQuery] | None = None


def print_report(report: ReplayReport) -> None:
    print_table(_STATE, map(_state_row, report.pods))
    print()
    print_table(_CHURN, map(_churn_row, report.pods))
    for pod in report.pods:
        rejects = [f"rejected: {describe_tiers(pod.rejected_by_reason)}"] if pod.rejected else []
        if notes := [*pod.doubts, *rejects]:
            print(printable(f"pod {pod.pod} rank {pod.dp_rank}: {'; '.join(notes)}"))
    if report.stray_messages:
        print(f"{report.stray_messages} messages belonged to no stream")
    for miss in report.mismatches or ():
        print(printable(_describe(miss)))
    if report.queries is not None:
        if unshown := report.queries - (report.exact or 0) - len(report.mismatches or ()):
            print(f"and {unshown} more mismatches")
        print(f"{report.exact} of {report.queries} exact")


def _state_row(p: PodSummary) -> tuple[object, ...]:
    return (
        p.pod,
        p.dp_rank,
        p.model,
        p.state,
        p.last_seq,
        describe_tiers(p.blocks),
        p.gaps,
        p.orphans,
        p.rejected,
    )


def _churn_row(p: PodSummary) -> tuple[object, ...]:
    duplicated = f"{p.duplicated_blocks} ({p.duplicated_blocks / max(1, sum(p.blocks.values())):.0%})"
    return p.pod, p.dp_rank, p.messages, p.stored_blocks, p.removed_blocks, p.clears, p.restarts, duplicated


def _describe(miss: CheckedQuery) -> str:
    causes = [warning.message for warning in miss.warnings]
    if miss.cause:
        ending = miss.cause.code and f"our match ends with {miss.cause.code}: {miss.cause.message}"
        causes += filter(None, (ending, miss.cause.hint))
    numbers = f"predicted {miss.predicted_tokens}, engine {miss.engine_tokens}"
    return "; ".join([f"{miss.file}, line {miss.line}, pod {miss.pod}: {numbers}", *causes])
