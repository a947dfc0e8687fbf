"""Reading a trace file into requests, in order of arrival."""

import random
from collections.abc import Sequence
from contextlib import aclosing
from datetime import datetime
from itertools import accumulate
from pathlib import Path
from typing import Literal, NamedTuple

from kvindex.app.api.errors import TooLargeError
from kvindex.app.options import Options, option
from kvindex.app.settings import Settings
from kvindex.app.tools.captures.lines import read_lines
from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.records import RecordReader, TraceRecord
from kvindex.app.tools.simulator.request import TraceRequest
from kvindex.errors import KvindexError, QueryError, TokenizationError

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_UNIX_NOW = (1e9, 1e10)
"""In seconds: from 2001 to 2286."""


class TraceError(KvindexError):
    """A trace that cannot be simulated."""


class TraceOptions(Options):
    """What stands in for the facts that a trace leaves out."""

    model: str | None = option(None, "MODEL", "the model of lines that name none")
    output_tokens: int = option(256, "N", "for lines that state no length", ge=1, le=2**40)
    hash_tokens: int = option(512, "N", "tokens for each of hash_ids", ge=1, le=65_536)
    time_unit: Literal["s", "ms", "us", "ns"] | None = option(
        None, "UNIT", "of timestamps: s, ms, us or ns; else ms"
    )
    rate: float = option(4.0, "N", "requests a second, if the trace has no timestamps", ge=0.001, le=1e9)


class Trace(NamedTuple):
    requests: list[TraceRequest]
    assumed_rate: float | None
    """Requests a second, if the file has no timestamps."""


async def read_trace(path: Path, options: TraceOptions, settings: Settings, fleet: Assumptions) -> Trace:
    """Raises KvindexError, which names the file, the line and the cause."""
    records: list[TraceRecord] = []
    async with aclosing(
        RecordReader(settings, options.model, options.output_tokens, options.hash_tokens)
    ) as reader:
        for number, line in read_lines(path):
            try:
                records.append(await reader.read(line))
                _check_time(records[-1], records[0], options)
                _check_fit(records[-1].request, fleet)
            except (KvindexError, TokenizationError, TooLargeError) as error:
                raise TraceError(f"{path}, line {number}: {str(error).removeprefix('body: ')}") from None
    if not records:
        raise TraceError(f"{path} holds no request")
    times = _arrivals(records, options)
    start = min(times)
    requests = [r.request._replace(arrival=time - start) for r, time in zip(records, times, strict=True)]
    requests.sort(key=lambda request: request.arrival)
    return Trace(requests, options.rate if records[0].timestamp is None else None)


def _check_time(record: TraceRecord, first: TraceRecord, options: TraceOptions) -> None:
    time = record.timestamp
    if type(time) is not type(first.timestamp):
        raise QueryError("timestamp: every line needs one, all numbers or all dates, or else none has one")
    if record is first and isinstance(time, float) and not options.time_unit:
        for unit in ("s", "us", "ns"):
            if _UNIX_NOW[0] <= time / _PER_SECOND[unit] < _UNIX_NOW[1]:
                raise QueryError(f"timestamp: {time:.0f} looks like Unix time in {unit}; give --time-unit")


def _check_fit(request: TraceRequest, fleet: Assumptions) -> None:
    if fleet.blocks_for(request.prompt_tokens + request.output_tokens) > fleet.cache_blocks:
        raise QueryError(
            f"{request.prompt_tokens} prompt and {request.output_tokens} output tokens do not fit in a pod's "
            f"{fleet.cache_blocks} blocks of {fleet.block_size}; raise --cache-tokens"
        )


def _arrivals(records: Sequence[TraceRecord], options: TraceOptions) -> list[float]:
    """In seconds. With no timestamps they are Poisson, and the same in every run."""
    times = [record.timestamp for record in records if record.timestamp is not None]
    if not times:
        generator = random.Random(0)
        return list(accumulate(generator.expovariate(options.rate) for _ in records))
    per_second = _PER_SECOND[options.time_unit or "ms"]
    return [time.timestamp() if isinstance(time, datetime) else time / per_second for time in times]
