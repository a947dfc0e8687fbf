"""`kvindex doctor`: prints a running service's findings about itself."""

import argparse
import math
import shutil
import sys
import textwrap

import msgspec

from kvindex.app.cli.client import add_service_flags, open_client
from kvindex.app.cli.terminal import printable
from kvindex.app.monitoring.doctor.finding import DEFAULT_SINCE_SECONDS, Diagnosis, Finding
from kvindex.errors import KvindexError

_WIDEST = 110


class _CheckedPod(msgspec.Struct):
    """One row of the overview's pods."""

    pod: str
    model: str


class _CheckedReplica(msgspec.Struct):
    """One of the overview's replicas."""

    name: str
    role: str
    version: str | None


class _Checkup(Diagnosis):
    """The part of the service's overview that the doctor shows."""

    pods: list[_CheckedPod] | None
    replicas: tuple[_CheckedReplica, ...] = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_service_flags(parser, "read")
    parser.add_argument(
        "--since",
        type=float,
        default=DEFAULT_SINCE_SECONDS,
        metavar="SECONDS",
        help="take older faults as cured, unless their harm lasts (default: %(default)g)",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(flags: argparse.Namespace) -> int:
    if not 0 <= flags.since < math.inf:
        raise KvindexError("--since needs a number of seconds, 0 or more")
    try:
        with open_client(flags) as client:
            overview = msgspec.convert(client.overview(since=flags.since), _Checkup)
    except msgspec.ValidationError as error:
        raise KvindexError(f"the service answered, but not as kvindex does: {error}") from None
    if flags.json:
        replicas = {"replicas": overview.replicas} if overview.replicas else {}
        print(
            msgspec.json.encode(
                {"healthy": overview.healthy, "findings": overview.findings, **replicas}
            ).decode()
        )
    else:
        for finding in overview.findings:
            _print_finding(finding)
        for replica in overview.replicas:
            release = replica.version or "an older release"
            print(printable(f"replica {replica.name}: role {replica.role}, {release}"))
        print(_summary(overview))
    return 0 if overview.healthy else 1


def _print_finding(finding: Finding) -> None:
    print(printable(f"{finding.severity}: {finding.code}"))
    _print_part("what", finding.message)
    if finding.names:
        more = finding.count - len(finding.names)
        _print_part("who", ", ".join(finding.names) + (f" and {more} more" if more else ""))
    _print_part("cure", finding.cure)
    print()


def _print_part(label: str, text: str) -> None:
    """Print a labelled text. So that it can be copied, no word is broken, and a pipe gets one line."""
    width = min(shutil.get_terminal_size().columns, _WIDEST) if sys.stdout.isatty() else sys.maxsize
    lines = textwrap.wrap(printable(text), max(20, width - 8), break_long_words=False, break_on_hyphens=False)
    print(f"  {label:6}" + "\n        ".join(lines))


def _summary(overview: _Checkup) -> str:
    verdict = _counted(len(overview.findings), "finding") if overview.findings else "healthy"
    if overview.pods is None:
        return f"{verdict}; the pods could not be checked"
    pods, models = {row.pod for row in overview.pods}, {row.model for row in overview.pods}
    return f"{verdict}: checked {_counted(len(pods), 'pod')} and {_counted(len(models), 'model')}"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
