"""Callers in processes of their own, so that a trial's other work does not slow them."""

import asyncio
import multiprocessing
import random
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Event
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec
import uvloop

from bench.overload.engines import MODEL, SYSTEM_PROMPT
from tests.support.closing import Closing

_T = TypeVar("_T")
_signals: dict[str, Event] = {}


class Elsewhere(Closing, Generic[_T]):
    """Work in another process. It is passed a function that tells whether to go on, and then `arguments`."""

    def __init__(self, work: Callable[..., _T], *arguments: object) -> None:
        """Returns once the work has first asked whether to go on."""
        context = multiprocessing.get_context("spawn")
        started, self._stop = context.Event(), context.Event()
        self._pool = ProcessPoolExecutor(1, context, _keep_signals, (started, self._stop))
        self._result = self._pool.submit(work, _goes_on, *arguments)
        while not (started.wait(0.1) or self._result.done()):
            pass

    def finish(self) -> _T:
        self._stop.set()
        return self._result.result()

    def close(self) -> None:
        self._stop.set()
        self._pool.shutdown()


def _keep_signals(started: Event, stop: Event) -> None:
    _signals.update(started=started, stop=stop)


def _goes_on() -> bool:
    _signals["started"].set()
    return not _signals["stop"].is_set()


class Caller:
    """One keep-alive connection, light enough not to be the bottleneck."""

    def __init__(self, host: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._host, self._reader, self._writer = host, reader, writer

    @classmethod
    async def to(cls, url: str) -> "Caller":
        address = urlsplit(url)
        return cls(address.netloc, *await asyncio.open_connection(address.hostname, address.port))

    async def ask(self, line: str, body: bytes = b"") -> tuple[int, bytes]:
        """Send a request such as `GET /healthz`, and return the reply's status and body."""
        head = f"{line} HTTP/1.1\r\nHost: {self._host}\r\nContent-Type: application/json\r\n"
        self._writer.write(b"%bContent-Length: %d\r\n\r\n%b" % (head.encode(), len(body), body))
        reply = await self._reader.readuntil(b"\r\n\r\n")
        length = int(reply.partition(b"content-length:")[2].partition(b"\r")[0])
        return int(reply[9:12]), await self._reader.readexactly(length)

    def close(self) -> None:
        self._writer.close()


class Calls(NamedTuple):
    """What busy callers saw."""

    outcomes: Counter[str]
    """`served`, or an error's code."""
    seconds: dict[str, list[float]]
    """How long each call took, by outcome."""
    duration: float
    num_doubted: int
    """The served calls in whose reply some row was not exact."""

    def describe(self, outcome: str) -> str:
        times = sorted(self.seconds.get(outcome, ()))
        if not times:
            return "none"
        median, slow = (1000 * times[int(share * len(times))] for share in (0.5, 0.99))
        return f"{len(times) / self.duration:,.0f} a second, median {median:.1f} ms, 99% within {slow:.0f} ms"


def route_without_pause(goes_on: Callable[[], bool], url: str, num_callers: int) -> Calls:
    """Route new prompts on that many connections. A caller that is refused tries again at once."""
    seconds: dict[str, list[float]] = {}
    rng, start = random.Random(1), msgspec.json.encode({"model": MODEL, "token_ids": SYSTEM_PROMPT})[:-2]
    rest, num_doubted = b",7" * 768, 0

    async def call(caller: Caller) -> None:
        nonlocal num_doubted
        while goes_on():
            sent = time.monotonic()
            status, reply = await caller.ask(
                "POST /v1/route", b"%b,%d%b]}" % (start, rng.randrange(10**5), rest)
            )
            outcome = "served" if status == 200 else msgspec.json.decode(reply)["error"]["code"]
            seconds.setdefault(outcome, []).append(time.monotonic() - sent)
            num_doubted += b'"exact":false' in reply
        caller.close()

    async def call_all() -> float:
        callers = [await Caller.to(url) for _ in range(num_callers)]
        started = time.monotonic()
        await asyncio.gather(*map(call, callers))
        return time.monotonic() - started

    duration = uvloop.run(call_all())
    outcomes = Counter({outcome: len(times) for outcome, times in seconds.items()})
    return Calls(outcomes, seconds, duration, num_doubted)


class Sighting(NamedTuple):
    """One answer for one pod. The times are `time.monotonic`'s, which all processes share."""

    asked: float
    answered: float
    cached_tokens: int
    is_exact: bool


def watch_pod(goes_on: Callable[[], bool], url: str, pod: str, prompt: list[int]) -> list[Sighting]:
    """Score one prompt on one pod, fifty times a second. A refused request is sent again at once."""
    body = msgspec.json.encode({"model": MODEL, "token_ids": prompt, "pods": [pod]})

    async def watch() -> list[Sighting]:
        caller, sightings = await Caller.to(url), []
        while goes_on():
            asked = time.monotonic()
            status, reply = await caller.ask("POST /v1/score", body)
            if status == 200:
                row: dict[str, Any] = msgspec.json.decode(reply)["pods"][0]
                sightings.append(Sighting(asked, time.monotonic(), row["cached_tokens"], row["exact"]))
                await asyncio.sleep(0.02)
        caller.close()
        return sightings

    return uvloop.run(watch())
