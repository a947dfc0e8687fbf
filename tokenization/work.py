"""One job on a tokenizer's thread, and the points at which it can be stopped.

A thread cannot be killed. So templates take a step in each turn of a loop, and encoders `check` between
windows. What these raise is no `Exception`, lest it pass for a template's refusal of one profile.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor
from itertools import cycle
from typing import Any, Generic, TypeVar

from kvindex.errors import SlowTemplateError, UnavailableError

TEMPLATE_SECONDS = 5.0
TEMPLATE_SECONDS_A_MIB = 4.0
_STEPS_A_LOOK = 64

_T = TypeVar("_T")


class _Dropped(BaseException):
    """Nobody waits for the job any more."""


class _Overdue(BaseException):
    """The job's templates have used up their time."""


def template_seconds(num_bytes: int) -> float:
    """Return the CPU time that the templates of a request of this size may take."""
    return TEMPLATE_SECONDS + TEMPLATE_SECONDS_A_MIB * num_bytes / 2**20


class Work(Generic[_T]):
    """A job that one thread runs, and that any thread may drop."""

    __slots__ = ("_deadline", "_job", "_seconds")

    def __init__(self, job: Callable[[], _T], seconds: float = TEMPLATE_SECONDS) -> None:
        """`seconds` is the CPU time that its templates may take."""
        self._job: Callable[[], _T] | None = job
        self._seconds = seconds
        self._deadline = 0.0

    def drop(self) -> None:
        """Stop the job at its next check. One that still queues lets go of its request at once."""
        self._job = None

    def run(self) -> _T:
        _current.work = self
        try:
            if job := self._job:
                return job()
        except _Dropped:
            pass
        except _Overdue:
            raise SlowTemplateError(
                f"messages: the chat template ran for over {self._seconds:.3g} s"
            ) from None
        finally:
            _current.work = None
        raise UnavailableError("the caller has gone")


async def run_in(lane: Executor, work: Work[_T]) -> _T:
    """Do the work in a thread. It is dropped if the task that waits for it is cancelled."""
    try:
        return await asyncio.get_running_loop().run_in_executor(lane, work.run)
    finally:
        work.drop()


class _Current(threading.local):
    """The work that this thread is doing."""

    work: "Work[Any] | None" = None


_current = _Current()


def is_dropped() -> bool:
    return (work := _current.work) is not None and work._job is None


def drop_current() -> None:
    if work := _current.work:
        work.drop()


def check() -> None:
    """End this thread's job if it has been dropped."""
    if is_dropped():
        raise _Dropped


class Steps(threading.local):
    """Each thread's count of its templates' steps. A step calls no Python code until a look is due."""

    def __init__(self) -> None:
        self.are_due = cycle([False] * (_STEPS_A_LOOK - 1) + [True])

    def look(self) -> None:
        """End this thread's job if it has been dropped or is overdue."""
        if work := _current.work:
            check()
            now = time.thread_time()
            work._deadline = work._deadline or now + work._seconds
            if now > work._deadline:
                raise _Overdue
