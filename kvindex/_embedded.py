"""The service in its caller's own process and event loop."""

import asyncio
import logging
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from kvindex._calls import DEFAULT_TIMEOUT, AsyncCalls, Call, as_default_seconds
from kvindex.app.api.direct import DirectRoutes
from kvindex.app.cli.config import read_keywords
from kvindex.app.runtime import Runtime
from kvindex.app.settings import Settings
from kvindex.errors import DeadlineError, KvindexError, SettingError, UnreachableError

logger = logging.getLogger("kvindex")

PARTING_SECONDS = 1.0
"""How long the calls that have begun may go on, once the service is to stop."""

_T = TypeVar("_T")
_OF_A_LISTENER = (
    *("host", "port", "grpc_port", "allowed_host", "tls_cert", "tls_key"),
    *("api_key", "read_key", "score_key", "drain_seconds", "max_buffered_bytes"),
)
_NOT_OURS = {
    **dict.fromkeys(_OF_A_LISTENER, "it serves no HTTP and no gRPC"),
    **dict.fromkeys(("log_level", "log_format"), "your program sets up the logger named kvindex"),
}


class Embedded(AsyncCalls):
    """The whole service without HTTP, which runs on your event loop inside `async with`.

    The keywords are the settings of `kvindex serve`, such as `engine` and `zmq_bind`. The methods, their
    results and errors, and `timeout` are those of AsyncClient.
    """

    def __init__(self, *, timeout: float | None = DEFAULT_TIMEOUT, **settings: object) -> None:
        for name, value in settings.items():
            is_for_peer = name == "api_key" and settings.get("snapshot_peer")
            if name in _NOT_OURS and value is not None and not is_for_peer:
                raise SettingError(f"Embedded takes no {name}, since {_NOT_OURS[name]}")
        with _naming_keywords():
            self._settings = read_keywords(settings)
            for check in (Settings.check, Settings.sources, Settings.for_index, Settings.for_tokenizers):
                check(self._settings)
        self.event_endpoints: list[str] = []
        """The bound endpoints that engines can publish to, once it has been entered."""
        self._timeout = as_default_seconds(timeout)
        self._routes: DirectRoutes | None = None
        self._task: asyncio.Task[None] | None = None
        self._stop = asyncio.Event()
        self._failure: KvindexError | None = None
        self._deadlines: set[asyncio.Timeout] = set()
        """Of the calls that have begun."""

    async def __aenter__(self) -> Self:
        """Start it. Raises KvindexError if a setting, a socket, the store or the snapshot cannot be used."""
        if self._task:
            raise KvindexError("this Embedded is running already")
        started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stop, self._failure = asyncio.Event(), None
        # In a task of its own, a failure cancels nothing of the caller's, and any task may leave it.
        self._task = task = asyncio.create_task(self._run(started), name="kvindex")
        try:
            await asyncio.wait([started, task], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            task.cancel()
            await self.aclose()
            raise
        if not started.done():
            await self.aclose()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Stop it. Raises KvindexError if it had failed, or if its last snapshot cannot be saved."""
        if task := self._task:
            self._routes = None
            self._stop.set()
            await asyncio.wait([task])
            self._task = None
            if self._failure:
                raise self._failure

    close = aclose

    async def _run(self, started: asyncio.Future[None]) -> None:
        try:
            with _naming_keywords():
                async with Runtime(self._settings, serves=False) as runtime:
                    self._routes, self.event_endpoints = runtime.direct_routes(), runtime.event_endpoints
                    started.set_result(None)
                    try:
                        await self._stop.wait()
                    finally:
                        await self._end_calls()
        except Exception as error:
            self._failure = _as_ours(error)
            if started.done():
                logger.error("the embedded service has stopped: %s", self._failure)

    async def _end_calls(self) -> None:
        """See the calls out. They run in their callers' tasks, and would wait for parts that are gone."""
        self._routes = None
        latest = asyncio.get_running_loop().time() + PARTING_SECONDS
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(min(deadline.when() or latest, latest))
        while self._deadlines:
            await asyncio.sleep(0.005)

    async def _send(self, call: Call[_T]) -> _T:
        if not (self._routes and self._task):
            raise self._unreachable()
        if asyncio.get_running_loop() is not self._task.get_loop():
            raise UnreachableError("an Embedded can be asked only on the event loop that entered it")
        try:
            async with asyncio.timeout(seconds := call.seconds(self._timeout)) as deadline:
                self._deadlines.add(deadline)
                try:
                    reply = await self._routes.ask(
                        call.method, call.path, call.query, call.headers, call.content
                    )
                finally:
                    self._deadlines.remove(deadline)
        except TimeoutError:
            if not self._routes:
                raise self._unreachable() from None
            raise DeadlineError(f"the embedded service did not answer in {seconds:g} s") from None
        return call.read(reply.status, reply.body, dict(reply.headers).get("retry-after"))

    def _unreachable(self) -> UnreachableError:
        cause = self._failure or "it runs only inside `async with`"
        return UnreachableError(f"the embedded service is not running: {cause}")


@contextmanager
def _naming_keywords() -> Iterator[None]:
    """Spell the flags in a complaint about settings as the caller wrote them."""

    def respell(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        return name if name in Settings.model_fields else flag[0]

    try:
        yield
    except SettingError as error:
        raise SettingError(re.sub(r"(?<![\w/-])--([a-z][a-z0-9-]*)", respell, str(error))) from None


def _as_ours(error: Any) -> KvindexError:
    """Describe what ended the service. An unexpected error's own text is left out: it may quote a prompt."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, KvindexError):
        return error
    name, trace = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logger.error("the embedded service failed with %s\n%s", name, trace)
    cause = error.strerror if isinstance(error, OSError) and error.strerror else name
    return UnreachableError(f"kvindex failed with {cause}; its log has the trace")
