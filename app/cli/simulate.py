"""`kvindex simulate`: compares routing policies on a request trace."""

import argparse
import asyncio
import os
import shutil
import sys
import textwrap
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec

from kvindex.app.cli.config import add_flags, add_setting_flags, gather_settings, read_flags
from kvindex.app.cli.terminal import print_table, printable, warn
from kvindex.app.files import OwnedFile, writing
from kvindex.app.tools.simulator import report
from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.catalog import POLICIES, USUAL_POLICIES
from kvindex.app.tools.simulator.chats import WORKLOADS, Chats
from kvindex.app.tools.simulator.comparison import Comparison, compare
from kvindex.app.tools.simulator.peers import PEERS
from kvindex.app.tools.simulator.trace import TraceOptions, read_trace
from kvindex.errors import SettingError
from kvindex.indexer.scoring.names import listed

_SETTINGS = (
    "route_affinity",
    "route_request_tokens",
    "route_max_imbalance",
    "route_memory_weight",
    "claim_seconds",
    "tokenizer",
    "alias",
    "lora",
    "model_setting",
    "max_prompt_tokens",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "traces",
        nargs="*",
        metavar="TRACE",
        type=Path,
        help="JSON Lines or a JSON array: Mooncake's format, or a log of OpenAI and Anthropic requests",
    )
    parser.add_argument(
        "--workload", metavar="NAME", help=f"built-in chats in place of a trace: {', '.join(WORKLOADS)}"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the workload (default: 0)")
    parser.add_argument(
        "--policy",
        action="append",
        metavar="NAME[,NAME]",
        help=f"all, peers, or some of {', '.join(POLICIES)} (default: the first {len(USUAL_POLICIES)})",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--report", metavar="FILE.html", type=Path, help="also write a page with plots")
    parser.add_argument(
        "--force", action="store_true", help="replace an old report, once the new one is complete"
    )
    add_flags(parser.add_argument_group("the modelled fleet"), Assumptions)
    add_flags(parser.add_argument_group("the trace"), TraceOptions)
    add_setting_flags(parser, only=_SETTINGS)


def run(flags: argparse.Namespace) -> int:
    settings = gather_settings(flags, os.environ, _SETTINGS)
    chats = _read_workload(flags)
    assumptions, options = _read_fleet(flags, chats), read_flags(flags, TraceOptions)
    policies = _read_policies(flags.policy or USUAL_POLICIES)
    with ExitStack() as exits:
        if flags.report:  # Before the run, which may be long.
            with writing(flags.report, SettingError):
                file = exits.enter_context(closing(OwnedFile(flags.report, force=flags.force)))
                if any(map(file.would_destroy, flags.traces)):
                    raise SettingError(f"--report {flags.report} would overwrite the trace itself")
        if chats:
            trace = chats.trace(flags.seed, assumptions)
        else:
            trace = asyncio.run(read_trace(flags.traces, options, settings, assumptions))
        for warning in trace.warnings:
            warn(warning)
        name = flags.workload or printable(listed([path.name for path in flags.traces]))
        comparison, runs = compare(name, trace, policies, assumptions, settings.for_routing(), _show_progress)
        if flags.report:  # First, since `| head` ends the printing.
            page = report.render_page(comparison, runs).encode()
            with writing(flags.report, SettingError):
                file.open(is_private=False)
                file.write(page)
                file.commit()
    if flags.json:
        notes: dict[str, object] = {"skipped": trace.skipped, "verdict": report.verdict(comparison)}
        notes["notes"] = report.assumption_notes(comparison)
        print(msgspec.json.encode(msgspec.structs.asdict(comparison) | notes, enc_hook=dict).decode())
    else:
        _print(comparison)
    return 0


def _read_workload(flags: argparse.Namespace) -> Chats | None:
    if (flags.workload is None) == (not flags.traces):
        raise SettingError(f"give either a trace or --workload, which is one of {', '.join(WORKLOADS)}")
    if flags.workload not in (None, *WORKLOADS):
        raise SettingError(f"--workload cannot be {flags.workload!r}; there are {', '.join(WORKLOADS)}")
    return WORKLOADS.get(flags.workload)


def _read_fleet(flags: argparse.Namespace, chats: Chats | None) -> Assumptions:
    """Read the assumptions. A workload's own stand in for the defaults."""
    given = read_flags(flags, Assumptions).model_dump(exclude_unset=True)
    assumptions = Assumptions.model_validate({**(chats.fleet if chats else {}), **given})
    assumptions.check()
    return assumptions


def _read_policies(texts: list[str] | tuple[str, ...]) -> list[str]:
    groups = {"all": list(POLICIES), "peers": list(PEERS)}
    names = [name.strip() for text in texts for name in text.split(",")]
    for name in names:
        if name not in groups and name not in POLICIES:
            raise SettingError(f"--policy cannot be {name!r}; there are {', '.join(POLICIES)}, peers and all")
    return list(dict.fromkeys(each for name in names for each in groups.get(name, [name])))


def _show_progress(policy: str) -> None:
    if sys.stderr.isatty():
        print(f"simulating {policy}", file=sys.stderr)


def _print(comparison: Comparison) -> None:
    print(f"{comparison.trace.file}: {report.headline(comparison)}\n")
    print_table(report.HEADINGS, report.table_rows(comparison))
    if verdict := report.verdict(comparison):
        print(f"\n{verdict}")
    policies = [f"{name}: {about}" for name, about in report.policy_notes(comparison).items()]
    width = min(110, max(40, shutil.get_terminal_size().columns))
    for title, notes in (("Policies", policies), ("Assumptions", report.assumption_notes(comparison))):
        print(f"\n{title}")
        for note in notes:
            print(textwrap.fill(note, width, initial_indent="- ", subsequent_indent="  "))
