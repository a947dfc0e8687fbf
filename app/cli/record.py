"""`kvindex record`: writes live events to a capture, or anonymizes captures."""

import argparse
import asyncio
import logging
import math
import os
import sys
import time
from pathlib import Path

import uvloop

from kvindex.app.cli.config import add_setting_flags, gather_settings
from kvindex.app.cli.terminal import ProgressBar, printable, warn
from kvindex.app.process import on_stop_signals, prepare_process
from kvindex.app.settings import Settings
from kvindex.app.tools.captures.anonymized import anonymize_files
from kvindex.app.tools.captures.recorder import Recording, recording
from kvindex.errors import SettingError

logger = logging.getLogger("kvindex")

_SETTINGS = (
    *("engine", "engine_key", "k8s_selector", "k8s_namespace", "k8s_http_port", "k8s_events_port"),
    *("k8s_ranks", "k8s_model"),
    *("zmq_bind", "connect", "replay_port", "forget_seconds", "max_blocks", "max_streams"),
    *("max_frame_bytes", "max_held_bytes", "log_level", "log_format"),
)
_TICK_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", required=True, metavar="FILE", type=Path, help="the capture; gzip if it ends in .gz")
    add("--force", action="store_true", help="replace it, once the new one has ended well, and any old draft")
    add("--seconds", type=float, metavar="S", help="drain and stop after this long (default: at Ctrl-C)")
    add("--anonymize", action="store_true", help="replace token ids, hashes, salts and media ids")
    add(
        "--from",
        dest="captures",
        action="append",
        metavar="FILE",
        type=Path,
        help="with --anonymize: read this capture or folder, and no engine (repeatable)",
    )
    add_setting_flags(parser, only=_SETTINGS)


def run(flags: argparse.Namespace) -> int:
    if flags.captures:
        _anonymize(flags)
        return 0
    if flags.seconds is not None and not flags.seconds > 0:
        raise SettingError("--seconds must be more than 0")
    settings = gather_settings(flags, os.environ, _SETTINGS)
    settings.check()
    prepare_process(settings)
    uvloop.run(_record(settings, flags))
    return 0


def _anonymize(flags: argparse.Namespace) -> None:
    if not flags.anonymize:
        raise SettingError("--from needs --anonymize")
    if flags.zmq_bind or flags.connect or flags.engine or flags.k8s_selector or flags.seconds is not None:
        raise SettingError(
            "--from does not go with --zmq-bind, --connect, --engine, --k8s-selector or --seconds"
        )
    with ProgressBar("anonymizing, in two passes") as progress:
        cuts = anonymize_files(flags.captures, flags.out, flags.force, progress.open_counted)
    for cut in cuts:
        warn(f"{cut}; all before that is copied")


async def _record(settings: Settings, flags: argparse.Namespace) -> None:
    stop, cut = asyncio.Event(), asyncio.Event()
    on_stop_signals(stop.set)
    name = printable(str(flags.out))
    async with recording(
        settings, flags.out, force=flags.force, anonymize=flags.anonymize, is_cut=cut.is_set
    ) as live:
        for endpoint in live.bound:
            logger.info("engines can publish to %s", endpoint)
        logger.info("recording to %s", name)
        await _watch(live, stop, time.monotonic() + (flags.seconds or math.inf))
        on_stop_signals(lambda: (cut if stop.is_set() else stop).set())
        if not live.flushing.done():
            logger.info("draining what the engines have sent; a second signal cuts this short")
    counts = [stream.history.messages for stream in live.recorder.streams()]
    logger.info("wrote %d messages of %d streams to %s", sum(counts), len(counts), name)
    if not live.writer.num_lines:
        logger.warning("no message came; an engine publishes only while it serves requests")


async def _watch(live: Recording, stop: asyncio.Event, deadline: float) -> None:
    while not (stop.is_set() or live.flushing.done() or time.monotonic() >= deadline):
        _show_status(f"recording: {live.writer.num_lines:,} lines")
        await asyncio.sleep(_TICK_SECONDS)
    _show_status("")


def _show_status(text: str) -> None:
    """Write a line and put the cursor back, so that a log line takes its place."""
    if sys.stderr.isatty():
        print(f"\x1b[K{text}\r", end="", file=sys.stderr, flush=True)
