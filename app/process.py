"""The set-up of the process for a long-running command: its log, limits and signals."""

import asyncio
import gc
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from kvindex.app.allocator import keep_large_buffers
from kvindex.app.monitoring.logs import set_up_logging
from kvindex.app.settings import Settings


def prepare_process(settings: Settings) -> None:
    set_up_logging(settings.log_level, settings.log_format)
    # The event loop waits this long for the GIL, at each step, while a thread renders a long chat.
    sys.setswitchinterval(0.0005)
    keep_large_buffers()
    # A full collection walks every stream, which takes a third of a second for 16,000, and seldom frees much.
    gc.set_threshold(*gc.get_threshold()[:2], 500)
    # Each engine takes a few descriptors, and the usual soft limit is 1,024.
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def on_stop_signals(action: Callable[[], object]) -> None:
    for number in stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, action)


def stop_signals() -> list[signal.Signals]:
    """List the signals that ask for a clean stop. Under `nohup`, SIGHUP stays ignored."""
    return [
        signal.SIGINT,
        signal.SIGTERM,
        *[signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN),
    ]
