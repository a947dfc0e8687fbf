"""Reads a trace file into requests, in order of arrival.

A line has Mooncake's form, or is any request that the service reads, bare or as the Batch API wraps it.
"""

import random
from array import array
from contextlib import aclosing
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Raw
from xxhash import xxh32_intdigest

from kvindex.app.bodies import ParsedBody, ScoreBody, decode_json, parse_body, too_many_tokens
from kvindex.app.captures.lines import read_lines
from kvindex.app.lessons import ConfigReader, Lessons
from kvindex.app.options import Options, option
from kvindex.app.profiles import ProfileLearner
from kvindex.app.prompts import PromptReader
from kvindex.app.settings import Settings
from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.workload import TraceRequest
from kvindex.errors import KvindexError, QueryError
from kvindex.indexer.backends.memory import MemoryBackend
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.scoring.names import find_target
from kvindex.indexer.scoring.types import Query, Target
from kvindex.tokenization.backend import Api
from kvindex.tokenization.request import parse_request
from kvindex.tokenization.router import Tokenizers

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_UNIX_NOW = (1e9, 1e10)
"""In seconds: from 2001 to 2286."""
_Count = Annotated[int, Meta(ge=0, le=2**40)]
_Length = Annotated[float, Meta(ge=0, le=2**40, multiple_of=1)]
"""A data frame may write 600 as 600.0."""
_NULL = Raw(b"null")
_PROMPT_FIELDS = frozenset(["body", "token_ids", "prompt", "messages", "input", "previous_response_id"])
_ROUTES = {
    "chat/completions": Api.CHAT,
    "completions": Api.COMPLETIONS,
    "responses": Api.RESPONSES,
    "messages": Api.MESSAGES,
    "embeddings": Api.EMBEDDINGS,
}
"""By the end of the path. The first that fits counts."""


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
    """A file's requests, in order of arrival."""

    requests: list[TraceRequest]
    assumed_rate: float | None
    """Requests a second, if the file has no timestamps."""


class _Line(msgspec.Struct):
    """The fields of a line that are not those of a request."""

    timestamp: Annotated[float, Meta(ge=0, le=1e19)] | datetime | None = None
    input_length: _Length | None = None
    output_length: _Length | None = None
    hash_ids: list[int | str] | None = None
    url: Any = None
    path: Any = None
    route: Any = None
    body: Raw = msgspec.field(default_factory=_NULL.copy)

    @property
    def api(self) -> Api | None:
        """The kind of request, if the line names an engine's route."""
        for given in (self.url, self.path, self.route):
            if isinstance(given, str):
                path = "/" + given.partition("?")[0].rstrip("/")
                if api := next((api for end, api in _ROUTES.items() if path.endswith(f"/{end}")), None):
                    return api
        return None


class _Body(ScoreBody):
    """A request, with the limits on its output."""

    max_tokens: _Count | msgspec.UnsetType | None = msgspec.UNSET
    max_completion_tokens: _Count | None = None
    max_output_tokens: _Count | None = None


class _TracePrompts(PromptReader):
    """The service's reader. A trace is the user's own file, so any model that it names may be loaded."""

    def known_model(self, target: Target) -> str:
        if not target.model:
            raise QueryError("text needs a tokenizer, and the line names no model; give --model")
        return target.model


class _LineReader:
    """Collects the requests of a trace's lines, and tokenizes those that hold text."""

    def __init__(self, settings: Settings, options: TraceOptions, fleet: Assumptions) -> None:
        self.requests: list[TraceRequest] = []
        """In the file's order, with no arrivals set."""
        self._times: list[float | datetime | None] = []
        self._fleet = fleet
        self._settings = settings
        text, backend = settings.for_tokenizers(), MemoryBackend(LocalIndex(settings.for_index()))
        self._view, self._tokenizers, named = backend.view, Tokenizers(text), text.named_models
        learner = ProfileLearner(backend, text)
        lessons = Lessons(backend.index.standing, backend.index.teach)
        configs = ConfigReader(lessons, self._tokenizers, ())
        self._prompts = _TracePrompts(
            settings, text, backend, self._tokenizers, learner, set(), lessons, configs
        )
        self._models = {*named, *filter(None, [options.model])}
        self._model = options.model or (next(iter(named)) if len(named) == 1 else None)
        self._options = options
        self._token_of_hash: dict[int | str, int] = {}

    async def read(self, text: bytes) -> None:
        """Read one line. Raises KvindexError."""
        line = decode_json(text, _Line, self._settings.max_nesting)
        if line.hash_ids is not None and line.input_length is not None:
            requests = [self._from_hashes(line.hash_ids, int(line.input_length))]
        elif _PROMPT_FIELDS.isdisjoint(decode_json(text, dict[str, Raw], self._settings.max_nesting)):
            raise QueryError(
                "needs input_length and hash_ids, or one of token_ids, prompt, messages and input"
            )
        else:
            requests = await self._from_body(text if line.body == _NULL else bytes(line.body), line.api)
        if not all(request.prompt_tokens for request in requests):
            raise QueryError("the prompt is empty")
        if line.output_length is not None:
            each = max(1, int(line.output_length) // len(requests))
            requests = [request._replace(output_tokens=each) for request in requests]
        for request in requests:
            self._add_time(line.timestamp)
            _check_fit(request, self._fleet)
            self.requests.append(request)

    def trace(self) -> Trace:
        """Put the requests in order. With no timestamps they arrive at random, the same in every run."""
        unit, rate = _PER_SECOND[self._options.time_unit or "ms"], None
        times = [t.timestamp() if isinstance(t, datetime) else t / unit for t in self._times if t is not None]
        if not times:
            generator, rate = random.Random(0), self._options.rate
            times = list(
                accumulate(0 if r.continues_batch else generator.expovariate(rate) for r in self.requests)
            )
        start = min(times)
        requests = [r._replace(arrival=time - start) for r, time in zip(self.requests, times, strict=True)]
        return Trace(sorted(requests, key=lambda request: request.arrival), rate)

    async def aclose(self) -> None:
        await self._tokenizers.close()

    def _add_time(self, time: float | datetime | None) -> None:
        self._times.append(time.replace(tzinfo=time.tzinfo or UTC) if isinstance(time, datetime) else time)
        if type(time) is not type(self._times[0]):
            raise QueryError(
                "timestamp: every line needs one, all numbers or all dates, or else none has one"
            )
        if not self.requests and isinstance(time, float) and not self._options.time_unit:
            for unit in ("s", "us", "ns"):
                if _UNIX_NOW[0] <= time / _PER_SECOND[unit] < _UNIX_NOW[1]:
                    raise QueryError(
                        f"timestamp: {time:.0f} looks like Unix time in {unit}; give --time-unit"
                    )

    def _from_hashes(self, hashes: list[int | str], length: int) -> TraceRequest:
        if length > self._settings.max_prompt_tokens:
            raise too_many_tokens("input_length", self._settings)
        size, known = self._options.hash_tokens, self._token_of_hash
        if len(hashes) != (needed := -(-length // size)):
            raise QueryError(
                f"an input_length of {length} needs {needed} hash_ids of {size} tokens (--hash-tokens), "
                f"but there are {len(hashes)}"
            )
        ids = array("I", [known.setdefault(name, len(known)) for name in hashes])
        return TraceRequest(0.0, ids, length, self._options.output_tokens, size)

    async def _from_body(self, body: bytes, api: Api | None) -> list[TraceRequest]:
        parsed = parse_body(body, _Body, self._settings, api)
        fields = parsed.fields
        name = fields.model or (None if fields.lora in self._view.settings.adapters else self._model)
        target = find_target(self._view, name, fields.lora, self._models)
        named = Query(target, parsed.tokens, fields.cache_salt, fields.mm_items or ())
        queries = (await self._prompts.read(parsed, named))[0].queries
        output_tokens = _output_limit(parsed) or self._options.output_tokens
        requests = list[TraceRequest]()
        for number, query in enumerate(queries):
            tokens = _with_media(query)
            owner = len(self.requests) + number if query.bypasses_cache else None
            key = (
                fields.extra_key[number : number + 1]
                if isinstance(fields.extra_key, list)
                else [fields.extra_key]
            )
            parts = query.target.model or "", query.target.adapter or "", query.salt or ""
            salt = repr((*parts, owner, key) if owner is not None or any(key) else parts)
            requests.append(TraceRequest(0.0, tokens, len(tokens), output_tokens, 1, salt, number > 0))
        return requests


async def read_trace(path: Path, options: TraceOptions, settings: Settings, fleet: Assumptions) -> Trace:
    """Read a whole trace. Raises KvindexError, which names the file, the line and the cause."""
    async with aclosing(_LineReader(settings, options, fleet)) as reader:
        for number, line in read_lines(path):
            try:
                await reader.read(line)
            except KvindexError as error:
                raise TraceError(f"{path}, line {number}: {str(error).removeprefix('body: ')}") from None
    if not reader.requests:
        raise TraceError(f"{path} holds no request")
    return reader.trace()


def _check_fit(request: TraceRequest, fleet: Assumptions) -> None:
    if fleet.blocks_for(request.prompt_tokens + request.output_tokens) > fleet.cache_blocks:
        raise QueryError(
            f"{request.prompt_tokens} prompt and {request.output_tokens} output tokens do not fit in a pod's "
            f"{fleet.cache_blocks} blocks of {fleet.block_size}; raise --cache-tokens"
        )


def _output_limit(body: ParsedBody[_Body]) -> int | None:
    """Return the limit in the field that the request's kind has. An embedding takes one step."""
    fields, api = body.fields, body.api
    if api is None and fields.prompt_field == "input":
        api = parse_request(body.json).api
    if api is Api.EMBEDDINGS:
        return 1
    if api is Api.RESPONSES:
        return fields.max_output_tokens
    return (api is not Api.MESSAGES and fields.max_completion_tokens) or fields.max_tokens or None


def _with_media(query: Query) -> Tokens:
    """Put each item's id into its first token, since images have equal placeholders but share no block."""
    tokens = array("I", query.tokens or ())
    for item in query.media:
        if item.offset + item.length > len(tokens):
            raise QueryError(f"mm_items: an item ends after the prompt's {len(tokens)} tokens")
        tokens[item.offset] = xxh32_intdigest(item.id.encode())
    return tokens
