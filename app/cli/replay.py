"""`kvindex replay`: rebuilds an index from captures, and checks, serves or stores it."""

import argparse
import asyncio
import math
import os
import sys
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from pathlib import Path

import msgspec
import uvloop

from kvindex.app.cli.config import KEY_SETTINGS, add_setting_flags, gather_settings
from kvindex.app.cli.terminal import ProgressBar, describe_tiers, print_table, printable, warn
from kvindex.app.files import OwnedFile, writing
from kvindex.app.settings import MEMORY, Settings
from kvindex.app.tools.captures.activity import Period
from kvindex.app.tools.captures.replay import CheckedQuery, PodSummary, Replay
from kvindex.app.tools.captures.report import (
    HEADINGS,
    ChangeReport,
    clock,
    render_page,
    report_change,
    table_rows,
)
from kvindex.app.tools.captures.timeline import OpenCapture, Timeline
from kvindex.errors import CaptureError, KvindexError, QueryError, SettingError, TokenizationError
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.settings import MODEL_SETTING_NAMES
from kvindex.tokenization.settings import TextSettings

_STATE = ("pod", "rank", "model", "state", "last seq", "blocks", "gaps", "orphans", "rejected")
_CHURN = ("pod", "rank", "messages", "stored", "removed", "clears", "restarts", "duplicated")
_TERMINAL_PERIODS = 20
_SETTINGS = (
    *("alias", "lora", "model_setting", "tier_weight", "max_blocks", "max_streams", "store_prefix"),
    *("host", "port", "grpc_port", *KEY_SETTINGS, "tls_cert", "tls_key", "log_level", "log_format"),
    *("tokenizer", "tokenizer_socket", "tokenizer_url", "max_body_bytes", "max_prompt_tokens"),
)
_TEXT_SETTINGS = ("add_bos_token", "add_eos_token", "max_model_len")
"""Not `chat_template`, which as a setting names a file: a capture must not make us read one."""


class ReplayReport(msgspec.Struct, omit_defaults=True):
    """The outcome of a replay, as `--json` prints it."""

    pods: list[PodSummary]
    stray_messages: int
    timeline: list[Period]
    changes: list[ChangeReport]
    warnings: list[str] = []
    queries: int | None = None
    exact: int | None = None
    mismatches: list[CheckedQuery] | None = None
    shared_tiers: list[PodSummary] = []

    @property
    def streams(self) -> list[PodSummary]:
        return [*self.pods, *self.shared_tiers]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", type=Path, help="captures of one fleet, or folders of them")
    add("--check", action="store_true", help="compare each recorded query with the engine's answer")
    add("--until", metavar="T", help="stop after this moment: seconds as in `t`, or 2026-01-31T12:00:00Z")
    add("--json", action="store_true", help="print one JSON object")
    add("--report", metavar="FILE", type=Path, help="draw the timeline and the changes as one HTML page")
    add("--serve", action="store_true", help="then answer HTTP from that state, until Ctrl-C")
    add(
        "--store",
        metavar="URL",
        default=MEMORY,
        help="then write that state to this Redis or Valkey, under a prefix that no replica writes to",
    )
    add(
        "--force",
        action="store_true",
        help="replace the --report file; with --store, replace pods of the same names in a used prefix",
    )
    add_setting_flags(parser, only=_SETTINGS)


def run(flags: argparse.Namespace) -> int:
    progress = ProgressBar("replaying")
    timeline = Timeline(flags.files, progress.open_counted)
    settings, until = _settings(flags, timeline), _moment(flags.until, timeline.started)
    replay = Replay(timeline, settings.for_index())
    is_stored = settings.store != MEMORY
    if flags.serve or is_stored:  # Only these need the server and the Redis client, which are slow to import.
        from kvindex.app.cli.serve import run_server
        from kvindex.app.tools.captures.recorded import RecordedState, fill, make_room
    if flags.serve:
        settings.check()
        settings.for_tokenizers()
    if is_stored:  # A refusal should not cost a long replay.
        uvloop.run(make_room(settings, set(), may_replace=flags.force))
    with ExitStack() as exits:
        page = exits.enter_context(closing(_claim_page(flags, timeline))) if flags.report else None
        with progress:
            report = _replay(replay, until, flags.check)
        report.warnings += _anonymity_warnings(timeline, is_asked=flags.serve or is_stored)
        if not any(capture.meta.anonymized for capture in timeline.captures):
            _add_texts(report, replay, settings)
        if page:
            _write_page(page, timeline, report)
    if is_stored:
        uvloop.run(make_room(settings, {pod.pod for pod in report.streams}, may_replace=flags.force))
        if not flags.serve:
            uvloop.run(fill(settings, RecordedState(replay)))
    for warning in report.warnings:
        warn(warning)
    if flags.json:
        print(msgspec.json.encode(report).decode())
    else:
        _print_report(report, replay.activity.periods(_TERMINAL_PERIODS))
    if flags.serve:
        sys.stdout.flush()
        run_server(settings, recorded=RecordedState(replay))
    return int(report.exact != report.queries)


def _settings(flags: argparse.Namespace, timeline: Timeline) -> Settings:
    """Combine the captures' settings with the user's, which win.

    Only the flag names a store, so that a service's own variables cannot send a replay into its index.
    """
    given = gather_settings(flags, os.environ, _SETTINGS)
    timeline.model_settings()  # Its errors name the file.
    recorded = [
        f"{capture.meta.model}:{name}={value}"
        for capture in timeline.captures
        for name, value in _recorded_settings(capture, flags.serve).items()
        if value is not None and "=" not in (capture.meta.model or "=")
    ]
    return given.model_copy(update={"store": flags.store, "model_setting": (*recorded, *given.model_setting)})


def _recorded_settings(capture: OpenCapture, reads_text: bool) -> dict[str, object]:
    text = capture.settings(_TEXT_SETTINGS if reads_text else ())
    try:
        msgspec.convert(text, TextSettings, strict=False)
    except msgspec.ValidationError as error:
        raise CaptureError(f"{capture.path}: a setting in the meta line is wrong: {error}") from None
    return capture.settings(MODEL_SETTING_NAMES) | text


def _moment(text: str | None, started: float | None) -> float:
    if text is None:
        return math.inf
    with suppress(ValueError):
        if not math.isnan(seconds := float(text)):
            return seconds
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise SettingError(
            f"--until {text!r} is neither seconds nor a time like 2026-01-31T12:00:00Z"
        ) from None
    if moment.tzinfo is None:
        raise SettingError(f"--until {text!r} needs a time zone, such as Z or +01:00")
    if started is None:
        raise SettingError("--until must be seconds, since not every capture says when it started")
    return moment.timestamp() - started


def _replay(replay: Replay, until: float, check: bool) -> ReplayReport:
    queries = exact = 0
    mismatches = []
    for comparison in replay.run(until, compare=check):
        queries += 1
        exact += comparison.predicted_tokens == comparison.engine_tokens
        if comparison.cause:
            mismatches.append(comparison)
    changes = [report_change(change, replay.timeline) for change in replay.detector.changes]
    report = ReplayReport([], replay.index.stray.total(), replay.activity.periods(), changes)
    for summary in replay.summaries():
        (report.shared_tiers if shared_tier_of(summary.pod) else report.pods).append(summary)
    report.warnings = [f"{cut}; all before that is replayed" for cut in replay.timeline.cuts]
    if (omitted := replay.timeline.omitted).messages or omitted.picks:
        report.warnings.append(
            f"the recording left out {omitted.messages} messages and {omitted.picks} picks"
        )
    if check:
        if not queries:
            where = "" if until == math.inf else " before --until"
            raise KvindexError(f"there is nothing to check: the capture has no query lines{where}")
        report.queries, report.exact, report.mismatches = queries, exact, mismatches
    return report


def _claim_page(flags: argparse.Namespace, timeline: Timeline) -> OwnedFile:
    """Take the page's file before the replay, which may be long."""
    with writing(flags.report, SettingError):
        page = OwnedFile(flags.report, force=flags.force)
        if any(page.would_destroy(capture.path) for capture in timeline.captures):
            page.close()
            raise SettingError(f"--report {flags.report} would overwrite a capture")
    return page


def _write_page(page: OwnedFile, timeline: Timeline, report: ReplayReport) -> None:
    names = [printable(capture.path.name) for capture in timeline.captures]
    start = timeline.date_of(report.timeline[0].t) if report.timeline else None
    text = render_page(names, start, report.timeline, report.changes, report.warnings)
    with writing(page.path, SettingError):
        page.open(is_private=any(change.text_after is not None for change in report.changes))
        page.write(text.encode(errors="replace"))
        page.commit()


def _add_texts(report: ReplayReport, replay: Replay, settings: Settings) -> None:
    """Give each change of prefix the text round its token, if its model was given a tokenizer."""
    pairs = zip(report.changes, replay.detector.changes, strict=True)
    if not (wanted := [(shown, change.around) for shown, change in pairs if change.around]):
        return
    from kvindex.tokenization.router import Tokenizers  # It is slow to import.

    async def decode() -> None:
        tokenizers = Tokenizers(settings.for_tokenizers())
        try:
            for change, around in wanted:
                if change.model in tokenizers.named_models or settings.tokenizer_socket:
                    try:
                        texts = [
                            await tokenizers.decode(change.model, array("I", ids)) if ids else ""
                            for ids in around
                        ]
                        change.text_before, change.text_after = texts
                    except (TokenizationError, QueryError) as error:
                        report.warnings.append(f"the text at which prompts part is left out: {error}")
        finally:
            await tokenizers.close()

    asyncio.run(decode())


def _anonymity_warnings(timeline: Timeline, *, is_asked: bool) -> Iterator[str]:
    anonymized = {
        each.meta.recording or each: each.path for each in timeline.captures if each.meta.anonymized
    }
    for path in anonymized.values():
        if timeline.num_recordings > 1:
            yield f"{path} was anonymized on its own, so its prompts match those of no other file"
        if is_asked:
            yield f"{path} is anonymized, so only its own token ids can match, and no text or real ids"


def _print_report(report: ReplayReport, periods: list[Period]) -> None:
    print_table(_STATE, map(_state_row, report.streams))
    print()
    print_table(_CHURN, map(_churn_row, report.streams))
    for pod in report.streams:
        rejects = [f"rejected: {describe_tiers(pod.rejected_by_reason)}"] if pod.rejected else []
        if notes := [*pod.doubts, *rejects]:
            print(printable(f"pod {pod.pod} rank {pod.dp_rank}: {'; '.join(notes)}"))
    if report.stray_messages:
        print(f"{report.stray_messages} messages belonged to no stream")
    print()
    print_table(HEADINGS, table_rows(periods))
    print("\nChanges" if report.changes else "\nNo changes were found.")
    for change in report.changes:
        when = f"{clock(change.t)} ({change.time})" if change.time else clock(change.t)
        print(printable(f"{when} {change.kind}: {change.message}"))
        if change.text_after is not None:
            print(printable(f"    {change.text_before!r} | {change.text_after!r}"))
    for miss in report.mismatches or ():
        print(printable(_describe(miss)))
    if report.queries is not None:
        if unshown := report.queries - (report.exact or 0) - len(report.mismatches or ()):
            print(f"and {unshown} more mismatches")
        print(f"{report.exact} of {report.queries} exact")


def _state_row(p: PodSummary) -> tuple[object, ...]:
    blocks = describe_tiers(p.blocks)
    return p.pod, p.dp_rank, p.model, p.state, p.last_seq, blocks, p.gaps, p.orphans, p.rejected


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
