"""`kvindex serve`: runs the service."""

import argparse
import asyncio
import gc
import logging
import os
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import uvloop

from kvindex.app.cli.config import add_setting_flags, gather_settings
from kvindex.app.process import on_stop_signals, prepare_process, stop_signals
from kvindex.app.runtime import Runtime, StartingState
from kvindex.app.settings import Settings
from kvindex.indexer import core

logger = logging.getLogger("kvindex")

Companion = Callable[[str], Coroutine[Any, Any, None]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_flags(parser)
    parser.epilog = "Each flag is also a variable: --zmq-bind is KVINDEX_ZMQ_BIND."


def run(flags: argparse.Namespace) -> int:
    run_server(gather_settings(flags, os.environ))
    return 0


def run_server(
    settings: Settings, companion: Companion | None = None, recorded: StartingState | None = None
) -> None:
    """Run the service as this process's one job.

    `companion` is given the service's URL and runs beside it. When it ends, so does the service.
    """
    prepare_process(settings)
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)  # A requested stop is no failure.
    with suppress(KeyboardInterrupt, asyncio.CancelledError):
        uvloop.run(_serve(settings, companion, recorded))


async def _serve(settings: Settings, companion: Companion | None, recorded: StartingState | None) -> None:
    # A signal ends the start between two steps, never within one. Later it must not cut short the last save.
    on_stop_signals((asyncio.current_task() or asyncio.Future()).cancel)
    async with Runtime(settings, recorded) as runtime:
        beside = asyncio.create_task(companion(runtime.url) if companion else asyncio.Event().wait())
        stop = asyncio.Event()
        beside.add_done_callback(lambda _: stop.set())
        on_stop_signals(stop.set)
        gc.freeze()  # Full collections would otherwise walk every imported module, and stall a score.
        logger.info("serving on %s with the %s core", runtime.url, core.NAME)
        try:
            await stop.wait()
            logger.info("stopping")
            runtime.drain()
            stop.clear()
            with suppress(TimeoutError):  # A second signal cuts the wait short.
                await asyncio.wait_for(stop.wait(), 0 if beside.done() else settings.drain_seconds)
        finally:
            beside.cancel()
            with suppress(asyncio.CancelledError):
                await beside
