"""`kvindex replay`: rebuilds an index from captures, and checks, serves or stores it."""

import argparse
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import msgspec

from kvindex.app.cli.config import add_setting_flags, gather_settings
from kvindex.app.cli.progress import ProgressBar
from kvindex.app.cli.replay_report import ReplayReport, print_report
from kvindex.app.cli.terminal import printable
from kvindex.app.settings import MEMORY, Settings
from kvindex.app.tools.captures.recorded import RecordedState
from kvindex.app.tools.captures.replay import Replay
from kvindex.app.tools.captures.timeline import OpenCapture, Timeline
from kvindex.errors import CaptureError, KvindexError, SettingError
from kvindex.indexer.settings import MODEL_SETTING_NAMES
from kvindex.tokenization.settings import TextSettings

_SETTINGS = (
    *("alias", "lora", "model_setting", "tier_weight", "max_blocks", "max_streams", "store_prefix"),
    *("host", "port", "grpc_port", "api_key", "tls_cert", "tls_key", "log_level", "log_format"),
    *("tokenizer", "tokenizer_socket", "tokenizer_url", "max_body_bytes", "max_prompt_tokens"),
)
_TEXT_SETTINGS = ("add_bos_token", "add_eos_token", "max_model_len")
"""Not `chat_template`, which as a setting names a file: a capture must not make us read one."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", type=Path, help="captures of one fleet, plain or gzip")
    add("--check", action="store_true", help="compare each recorded query with the engine's answer")
    add("--until", metavar="T", help="stop after this moment: seconds as in `t`, or 2026-01-31T12:00:00Z")
    add("--json", action="store_true", help="print one JSON object")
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
        help="with --store: use a prefix that holds pods, and replace those of the same names",
    )
    add_setting_flags(parser, only=_SETTINGS)


def run(flags: argparse.Namespace) -> int:
    progress = ProgressBar("replaying")
    timeline = Timeline(flags.files, progress.show)
    settings, until = _settings(flags, timeline), _moment(flags.until, timeline.started)
    replay = Replay(timeline, settings.for_index())
    if flags.serve:
        settings.check()
        settings.for_tokenizers()
    if settings.store != MEMORY:
        _make_room(settings, set(), flags.force)  # A refusal should not cost a long replay.
    with progress:
        report = _replay(replay, until, flags.check)
    if settings.store != MEMORY:
        _make_room(settings, {pod.pod for pod in report.pods}, flags.force)
        if not flags.serve:
            _fill_store(settings, replay)
    report.warnings += _anonymity_warnings(timeline, is_asked=flags.serve or settings.store != MEMORY)
    for warning in report.warnings:
        print(printable(f"kvindex: warning: {warning}"), file=sys.stderr)
    if flags.json:
        print(msgspec.json.encode(report).decode())
    else:
        print_report(report)
    if flags.serve:
        sys.stdout.flush()
        _serve(settings, replay)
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
    given = capture.meta.settings or {}
    text = {name: given[name] for name in _TEXT_SETTINGS if name in given and reads_text}
    try:
        msgspec.convert(text, TextSettings, strict=False)
    except msgspec.ValidationError as error:
        raise CaptureError(f"{capture.path}: a setting in the meta line is wrong: {error}") from None
    return {name: given[name] for name in MODEL_SETTING_NAMES if name in given} | text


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
    report = ReplayReport(replay.summaries(), replay.index.stray.total())
    report.warnings = [f"{cut}; all before that is replayed" for cut in replay.timeline.cuts]
    if check:
        if not queries:
            where = "" if until == math.inf else " before --until"
            raise KvindexError(f"there is nothing to check: the capture has no query lines{where}")
        report.queries, report.exact, report.mismatches = queries, exact, mismatches
    return report


def _anonymity_warnings(timeline: Timeline, *, is_asked: bool) -> Iterator[str]:
    for path in (capture.path for capture in timeline.captures if capture.meta.anonymized):
        if len(timeline.captures) > 1:
            yield f"{path} was anonymized on its own, so its prompts match those of no other file"
        if is_asked:
            yield f"{path} is anonymized, so only its own token ids can match, and no text or real ids"


# The server and the Redis client are imported only if they are needed.


def _make_room(settings: Settings, pods: set[str], may_replace: bool) -> None:
    import uvloop

    from kvindex.app.tools.captures.store_filling import make_room

    uvloop.run(make_room(settings, pods, may_replace=may_replace))


def _fill_store(settings: Settings, replay: Replay) -> None:
    import uvloop

    from kvindex.app.tools.captures.store_filling import fill

    uvloop.run(fill(settings, RecordedState.of(replay)))


def _serve(settings: Settings, replay: Replay) -> None:
    from kvindex.app.cli.serve import run_server

    run_server(settings, recorded=RecordedState.of(replay))
