"""`kvindex simulate`: compares routing policies and cache sizes on a request trace."""

import argparse
import asyncio
import math
import os
import re
import shutil
import sys
import textwrap
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path

import msgspec

from kvindex.app.cli.config import add_flags, add_setting_flags, gather_settings, read_flags
from kvindex.app.cli.terminal import print_table, printable, warn
from kvindex.app.files import OwnedFile, writing
from kvindex.app.tools.simulator import report, sizing
from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.catalog import POLICIES, USUAL_POLICIES
from kvindex.app.tools.simulator.chats import WORKLOADS, Chats
from kvindex.app.tools.simulator.peers import PEERS
from kvindex.app.tools.simulator.sweep import MAX_POINTS, SWEPT, Comparison, compare
from kvindex.app.tools.simulator.trace import TraceOptions, read_trace
from kvindex.errors import SettingError
from kvindex.indexer.scoring.names import listed

_USUAL_WORKERS = 4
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
    parser.add_argument(
        "--workers",
        type=int,
        default=min(_USUAL_WORKERS, os.cpu_count() or 1),
        metavar="N",
        help=f"processes for a sweep; each holds the trace (default: one a core, up to {_USUAL_WORKERS})",
    )
    about = (
        f"--pods and the three sizes take lists, such as 0,1e6,4e6. Every combination is run, "
        f"up to {MAX_POINTS}, and the first values stand for today's fleet."
    )
    add_flags(parser.add_argument_group("the modelled fleet", about), Assumptions)
    add_flags(parser.add_argument_group("the trace"), TraceOptions)
    add_setting_flags(parser, only=_SETTINGS)


def run(flags: argparse.Namespace) -> int:
    settings = gather_settings(flags, os.environ, _SETTINGS)
    chats = _read_workload(flags)
    fleets, options = _read_fleets(flags, chats), read_flags(flags, TraceOptions)
    smallest = min(fleets, key=lambda fleet: fleet.cache_tokens)  # So that all fleets get the same requests.
    if flags.workers < 1:
        raise SettingError(f"--workers must be at least 1, not {flags.workers}")
    policies = _read_policies(flags.policy or USUAL_POLICIES)
    with ExitStack() as exits:
        if flags.report:  # Before the run, which may be long.
            with writing(flags.report, SettingError):
                file = exits.enter_context(closing(OwnedFile(flags.report, force=flags.force)))
                if any(map(file.would_destroy, flags.traces)):
                    raise SettingError(f"--report {flags.report} would overwrite the trace itself")
        if chats:
            trace = chats.trace(flags.seed, smallest)
        else:
            trace = asyncio.run(read_trace(flags.traces, options, settings, smallest))
        for warning in trace.warnings:
            warn(warning)
        name = flags.workload or printable(listed([path.name for path in flags.traces]))
        comparison, runs = compare(
            name,
            trace,
            policies,
            fleets,
            settings.for_routing(),
            workers=flags.workers,
            on_progress=_show_progress,
        )
        if flags.report:  # First, since `| head` ends the printing.
            page = report.render_page(comparison, runs).encode()
            with writing(flags.report, SettingError):
                file.open(is_private=False)
                file.write(page)
                file.commit()
    if flags.json:
        notes: dict[str, object] = {"skipped": trace.skipped, "verdict": report.verdict(comparison)}
        notes["advice"] = " ".join(sizing.advice(comparison))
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


def _read_fleets(flags: argparse.Namespace, chats: Chats | None) -> list[Assumptions]:
    """Read a fleet for each combination of the listed values."""
    lists = {name: _read_list(name, text) for name in SWEPT if (text := getattr(flags, name)) is not None}
    if (count := math.prod(map(len, lists.values()))) > MAX_POINTS:
        raise SettingError(f"these lists make {count:,} fleets, and a sweep may have {MAX_POINTS}")
    points = (vars(flags) | dict(zip(lists, values, strict=True)) for values in product(*lists.values()))
    return list(dict.fromkeys(_read_fleet(argparse.Namespace(**point), chats) for point in points))


def _read_list(name: str, text: str) -> list[str]:
    values = [value.strip() for value in text.strip().removesuffix(",").split(",")]
    if any(re.fullmatch(r"0\d\d", value) for value in values[1:]):
        raise SettingError(
            f"--{name.replace('_', '-')} cannot be {text!r}: a comma parts the values of a sweep, so write "
            "a number as 450000 or 4.5e5"
        )
    return list(dict.fromkeys(values))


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


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        print(f"\rsimulated {done} of {total} runs", end="\n" * (done == total), file=sys.stderr, flush=True)


def _print(comparison: Comparison) -> None:
    width = min(110, max(40, shutil.get_terminal_size().columns))
    print(f"{comparison.trace.file}: {report.headline(comparison)}\n")
    if advice := sizing.advice(comparison):
        print(*(textwrap.fill(sentence, width, break_on_hyphens=False) for sentence in advice), sep="\n")
        print("\nRouting policies on the first fleet")
    print_table(report.HEADINGS, report.table_rows(comparison))
    if verdict := report.verdict(comparison):
        print(f"\n{verdict}")
    for table in sizing.tables(comparison):
        print(f"\n{table.title}\n{textwrap.fill(table.about, width)}")
        print_table(table.headings, table.rows)
    policies = [f"{name}: {about}" for name, about in report.policy_notes(comparison).items()]
    for title, notes in (("Policies", policies), ("Assumptions", report.assumption_notes(comparison))):
        print(f"\n{title}")
        for note in notes:
            print(textwrap.fill(note, width, initial_indent="- ", subsequent_indent="  "))
