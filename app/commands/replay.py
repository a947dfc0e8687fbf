"""`kvindex replay`."""

import argparse
from pathlib import Path

import msgspec

from app.terminal import describe_tiers, print_table, printable
from indexer.errors import KvindexError
from indexer.offline.replay import Comparison, Replay
from indexer.status import PodStatus

MAX_SHOWN = 100


class _Report(msgspec.Struct, omit_defaults=True):
    pods: list[PodStatus]
    stray_messages: int
    queries: int | None = None
    exact: int | None = None
    mismatches: list[Comparison] | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", metavar="FILE", nargs="+", type=Path, help="captures of one fleet, plain or gzip"
    )
    parser.add_argument(
        "--check", action="store_true", help="compare each recorded query with the engine's answer"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(flags: argparse.Namespace) -> int:
    replay = Replay(flags.files)
    queries = exact = 0
    mismatches: list[Comparison] = []
    for comparison in replay.run():
        queries += 1
        if comparison.predicted_tokens == comparison.engine_tokens:
            exact += 1
        elif len(mismatches) < MAX_SHOWN:
            mismatches.append(comparison)
    report = _Report(replay.fleet.statuses(), replay.fleet.stray.total())
    if flags.check:
        if not queries:
            raise KvindexError("there is nothing to check: the capture has no query lines")
        report.queries, report.exact, report.mismatches = queries, exact, mismatches
    if flags.json:
        print(msgspec.json.encode(report).decode())
    else:
        _print(report)
    return 1 if flags.check and exact < queries else 0


def _print(report: _Report) -> None:
    rows = [
        (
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
        for p in report.pods
    ]
    print_table(("pod", "rank", "model", "state", "last seq", "blocks", "gaps", "orphans", "rejected"), rows)
    if report.stray_messages:
        print(f"{report.stray_messages} messages belonged to no stream")
    for miss in report.mismatches or ():
        causes = "".join(f"; {warning.message}" for warning in miss.warnings)
        numbers = f"predicted {miss.predicted_tokens}, engine {miss.engine_tokens}"
        print(printable(f"{miss.file}, line {miss.line}, pod {miss.pod}: {numbers}{causes}"))
    if report.queries is not None:
        print(f"{report.exact} of {report.queries} exact")
