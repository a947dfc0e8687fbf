"""The restarting of background work, so that no task dies in silence."""

import asyncio
import logging
import time
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable

logger = logging.getLogger("kvindex")

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 30.0

restarts: Counter[str] = Counter()
"""How often each kind of task has failed in this process."""


async def keep_running(name: str, work: Callable[[], Awaitable[object]]) -> None:
    """Run work until it returns. After a failure it is begun again, after a pause that grows."""
    pause = FIRST_PAUSE_SECONDS
    restarts[name] += 0
    while True:
        started = time.monotonic()
        try:
            await work()
        except Exception as error:
            note_failure(name, error)
        else:
            return
        pause = FIRST_PAUSE_SECONDS if time.monotonic() - started > 2 * LONGEST_PAUSE_SECONDS else pause
        await asyncio.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)


def note_failure(name: str, error: BaseException) -> None:
    """Count and log a failure. Only the system's own errors are quoted, since others may hold a prompt."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    restarts[name] += 1
    cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
    trace = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    logger.error("the task %r failed, and is restarted: %s\n%s", name, cause, trace)
