"""Reads the files of a trace into requests, in order of arrival.

An entry has Mooncake's form, or is any request that the service reads, bare or as a gateway logs it.
"""

import random
from array import array
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing, suppress
from enum import Enum, auto
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta
from xxhash import xxh32_intdigest

from kvindex.app.bodies import ParsedBody, ScoreBody, parse_body, too_many_tokens
from kvindex.app.lessons import ConfigReader, Lessons
from kvindex.app.options import Options, option
from kvindex.app.profiles import ProfileLearner
from kvindex.app.prompts import PromptReader
from kvindex.app.settings import Settings
from kvindex.app.tools.simulator.arrivals import Arrivals, Time, in_seconds
from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.log_entry import LogEntry
from kvindex.app.tools.simulator.log_files import NEEDS, TraceError, read_entries
from kvindex.app.tools.simulator.skipped import Cause, Place, Skipped
from kvindex.app.tools.simulator.workload import TraceRequest
from kvindex.errors import (
    EngineNeededError,
    InvalidTextError,
    KvindexError,
    NotJsonError,
    NoTokenizerError,
    QueryError,
    TokenizationError,
    TooLargeError,
)
from kvindex.indexer.backends.memory import MemoryBackend
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.index.local import LocalIndex
from kvindex.indexer.scoring.names import find_target
from kvindex.indexer.scoring.types import Query, Target
from kvindex.tokenization.backend import Api
from kvindex.tokenization.request import parse_request
from kvindex.tokenization.router import Tokenizers

_Count = Annotated[int, Meta(ge=0, le=2**40)]
_CAUSES: dict[type[KvindexError], Cause] = {
    NotJsonError: Cause.NOT_JSON,
    NoTokenizerError: Cause.NO_TOKENIZER,
    EngineNeededError: Cause.NEEDS_ENGINE,
    TooLargeError: Cause.TOO_LONG,
    QueryError: Cause.INVALID,
    InvalidTextError: Cause.INVALID,
}
"""The faults of one entry. The first that fits counts, and any other ends the command."""
_HOPELESS_LINES = 1000
"""If none of so many first lines can be used, the rest is not waited for."""


class TraceOptions(Options):
    """What stands in for the facts that a trace leaves out."""

    model: str | None = option(None, "MODEL", "the model of lines that name none")
    output_tokens: int = option(256, "N", "for lines that state no length", ge=1, le=2**40)
    hash_tokens: int = option(512, "N", "tokens for each of hash_ids", ge=1, le=65_536)
    time_unit: Literal["s", "ms", "us", "ns"] | None = option(
        None, "UNIT", "of timestamps: s, ms, us or ns; else that of a Unix time, or ms"
    )
    rate: float = option(4.0, "N", "requests a second, if the trace has no timestamps", ge=0.001, le=1e9)
    max_skipped: float = option(0.2, "SHARE", "of the lines, at most, may be left out", ge=0, le=1)


class Trace(NamedTuple):
    """The requests of some files, in order of arrival."""

    requests: list[TraceRequest]
    assumed_rate: float | None
    """Requests a second, if the files have no timestamps."""
    skipped: dict[str, int]
    """The lines that were left out, by cause."""
    notes: list[str]
    """What was left out or assumed. They hold no text of the trace."""
    warnings: list[str]
    """The same for the user's terminal, with the first line of each cause."""
    token_bytes: int | None = None
    """A token's cache, if every model's config tells it. Several models count by their prompt tokens."""


class _Length(Enum):
    """Where an entry's output length comes from."""

    GIVEN = auto()
    USAGE = auto()
    LIMIT = auto()
    DEFAULT = auto()
    TYPICAL = auto()


class _Read(NamedTuple):
    """The requests of one entry, with no arrivals set."""

    place: Place
    time: Time | None
    requests: list[TraceRequest]
    length: _Length
    is_mooncake: bool


class _Body(ScoreBody):
    """A request, with the limits on its output."""

    max_tokens: _Count | msgspec.UnsetType | None = msgspec.UNSET
    max_completion_tokens: _Count | None = None
    max_output_tokens: _Count | None = None


class _TracePrompts(PromptReader):
    """The service's reader. A trace is the user's own file, so any model that it names may be loaded."""

    def known_model(self, target: Target) -> str:
        if not target.model:
            raise NoTokenizerError("text needs a tokenizer, and the line names no model; give --model")
        return target.model


class _EntryReader:
    """Collects the requests of a trace's entries, and tokenizes those that hold text."""

    def __init__(self, settings: Settings, options: TraceOptions) -> None:
        self.entries: list[_Read] = []
        self.skipped = Skipped()
        self.num_lines = 0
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
        self._salt_labels: dict[str, str] = {}

    async def read(self, place: Place, text: bytes) -> None:
        """Read one entry, or count it as left out. Raises KvindexError if there is no use in going on."""
        self.num_lines += 1
        try:
            await self._read(place, LogEntry(text, self._settings.max_nesting))
        except tuple(_CAUSES) as error:
            cause = next(cause for kind, cause in _CAUSES.items() if isinstance(error, kind))
            detail = str(error).removeprefix("body: ")
            if cause is Cause.NEEDS_ENGINE:  # The rest advises a flag of the service.
                detail = detail.partition(";")[0]
            self.skipped.add(cause, place, detail)
        if self.num_lines == _HOPELESS_LINES and self._options.max_skipped < 1:
            self.skipped.check(self.num_lines, 1)

    async def token_bytes(self) -> int | None:
        """Ask the configs of the models whose tokenizers were used or named. No other is fetched."""
        tokens, total = Counter[str](), 0
        for entry in self.entries:
            for request in entry.requests:
                tokens[request.model] += request.prompt_tokens
        for model, num_tokens in tokens.items():
            attention = None
            if model in self._prompts.text_models or model in self._tokenizers.named_models:
                with suppress(TokenizationError):
                    attention = await self._tokenizers.attention(model)
            if not attention or not attention.token_bytes:
                return None
            total += num_tokens * attention.token_bytes
        return round(total / tokens.total()) if total else None

    async def aclose(self) -> None:
        await self._tokenizers.close()

    async def _read(self, place: Place, entry: LogEntry) -> None:
        hashes = entry.hash_ids()
        if entry.has_failed():
            return self.skipped.add(Cause.FAILED, place, "its status is an error")
        if hashes is not None and (prompt_tokens := entry.count("input_length")) is not None:
            requests, length = [self._from_hashes(hashes, prompt_tokens)], _Length.DEFAULT
        elif body := entry.body():
            requests, length = await self._from_body(body, entry)
        else:
            return self.skipped.add(Cause.NO_PROMPT, place, f"needs {NEEDS}")
        if not all(request.prompt_tokens for request in requests):
            raise QueryError("the prompt is empty")
        if (real := entry.count("output_length")) is not None:
            length = _Length.GIVEN
        elif (real := entry.usage()) is not None:
            length = _Length.USAGE
        if real is not None:
            requests = [each._replace(output_tokens=max(1, real // len(requests))) for each in requests]
        return self.entries.append(_Read(place, entry.time(), requests, length, hashes is not None))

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
        return TraceRequest(0.0, ids, length, self._options.output_tokens, size, is_hashed=True)

    async def _from_body(self, body: bytes, entry: LogEntry) -> tuple[list[TraceRequest], _Length]:
        parsed = parse_body(body, _Body, self._settings, entry.api())
        fields = parsed.fields
        is_adapter = fields.lora in self._view.settings.adapters
        name = fields.model or (None if is_adapter else self._model or entry.model())
        target = find_target(self._view, name, fields.lora, self._models)
        named = Query(target, parsed.tokens, fields.cache_salt, fields.mm_items or ())
        queries = (await self._prompts.read(parsed, named))[0].queries
        limit, length = _output_limit(parsed)
        output_tokens = limit or self._options.output_tokens
        requests = list[TraceRequest]()
        for number, query in enumerate(queries):
            tokens = _with_media(query)
            owner = (self.num_lines, number) if query.bypasses_cache else None
            key = (
                fields.extra_key[number : number + 1]
                if isinstance(fields.extra_key, list)
                else [fields.extra_key]
            )
            parts = query.target.model or "", query.target.adapter or "", query.salt or ""
            salt = repr((*parts, owner, key) if owner is not None or any(key) else parts)
            request = TraceRequest(0.0, tokens, len(tokens), output_tokens, 1, salt, number > 0)
            requests.append(request._replace(model=parts[0], salt_label=self._label(query.salt)))
        return requests, length

    def _label(self, salt: str | None) -> str:
        labels = self._salt_labels
        return labels.setdefault(salt, f"salt {len(labels) + 1}") if salt else ""


async def read_trace(
    paths: Sequence[Path], options: TraceOptions, settings: Settings, fleet: Assumptions
) -> Trace:
    """Read a whole trace. Raises KvindexError, which names the file, the line and the cause."""
    if twice := [path for path, count in Counter(map(Path.resolve, paths)).items() if count > 1]:
        raise TraceError(f"{twice[0]} is given twice")
    async with aclosing(_EntryReader(settings, options)) as reader:
        for path in paths:
            for within, text in read_entries(path):
                await reader.read(Place(path, within), text)
        token_bytes = await reader.token_bytes()
    if not reader.num_lines:
        raise TraceError(f"{', '.join(map(str, paths))} holds no request")
    reader.skipped.check(reader.num_lines, options.max_skipped)
    entries = _with_typical_lengths(reader.entries)
    (times, assumed, doubts), rate = _arrivals(entries, options)
    kept = []
    for entry, time in zip(entries, times, strict=True):
        if time is None:
            detail = "timestamp: every line needs one, all dates or Unix times, or else all from one start"
            reader.skipped.add(Cause.NO_TIME, entry.place, detail)
        elif misfit := next(filter(None, (_misfit(request, fleet) for request in entry.requests)), None):
            reader.skipped.add(Cause.TOO_LONG, entry.place, misfit)
        else:
            kept.append((time, entry))
    reader.skipped.check(reader.num_lines, options.max_skipped)
    kept.sort(key=lambda pair: pair[0])
    guesses = _length_notes([entry for _, entry in kept], options)
    return Trace(
        [request._replace(arrival=time - kept[0][0]) for time, entry in kept for request in entry.requests],
        rate,
        {cause.value: count for cause, count in reader.skipped.counts.most_common()},
        [*reader.skipped.notes(reader.num_lines), *guesses.values(), *assumed],
        [*reader.skipped.warnings(), *doubts, *filter(None, [guesses.get(_Length.LIMIT)])],
        token_bytes,
    )


def _arrivals(entries: Sequence[_Read], options: TraceOptions) -> tuple[Arrivals, float | None]:
    """Return the times, and any assumed rate. Random times are the same in every run."""
    if all(entry.time is None for entry in entries):
        generator = random.Random(0)
        times = accumulate(generator.expovariate(options.rate) for _ in entries)
        return Arrivals(list(times), [], []), options.rate
    is_mooncake = all(entry.is_mooncake for entry in entries)
    return in_seconds([entry.time for entry in entries], options.time_unit, is_mooncake=is_mooncake), None


def _with_typical_lengths(entries: list[_Read]) -> list[_Read]:
    """In a log that mostly has `usage`, give the other entries its mean, since a limit is seldom reached."""
    real = [r.output_tokens for entry in entries if entry.length is _Length.USAGE for r in entry.requests]
    if 2 * len(real) < sum(len(entry.requests) for entry in entries):
        return entries
    mean = round(sum(real) / len(real))

    def typical(entry: _Read) -> _Read:
        most = entry.requests[0].output_tokens if entry.length is _Length.LIMIT else mean
        requests = [request._replace(output_tokens=min(mean, most)) for request in entry.requests]
        return entry._replace(requests=requests, length=_Length.TYPICAL)

    return [typical(e) if e.length in (_Length.LIMIT, _Length.DEFAULT) else e for e in entries]


def _length_notes(entries: Sequence[_Read], options: TraceOptions) -> dict[_Length, str]:
    counts = Counter(entry.length for entry in entries)
    stand_ins = {
        _Length.LIMIT: "the request's limit (max_tokens or its like) is taken. Real replies are "
        "mostly shorter, so times may be far too long",
        _Length.TYPICAL: "the mean of the others' usage is taken, within any max_tokens",
        _Length.DEFAULT: f"{options.output_tokens:,} tokens are taken (--output-tokens)",
    }
    return {
        length: f"No real output length is in {counts[length]:,} of {len(entries):,} lines, so {what}."
        for length, what in stand_ins.items()
        if counts[length]
    }


def _misfit(request: TraceRequest, fleet: Assumptions) -> str | None:
    if fleet.blocks_for(request.prompt_tokens + request.output_tokens) <= fleet.cache_blocks:
        return None
    return (
        f"{request.prompt_tokens} prompt and {request.output_tokens} output tokens do not fit in a pod's "
        f"{fleet.cache_blocks} blocks of {fleet.block_size}; raise --cache-tokens"
    )


def _output_limit(body: ParsedBody[_Body]) -> tuple[int | None, _Length]:
    """Return the limit in the field that the request's kind has. An embedding takes one step."""
    fields, api = body.fields, body.api
    if api is None and fields.prompt_field == "input":
        api = parse_request(body.json).api
    if api is Api.EMBEDDINGS:
        return 1, _Length.GIVEN
    if api is Api.RESPONSES:
        limit = fields.max_output_tokens
    else:
        limit = (api is not Api.MESSAGES and fields.max_completion_tokens) or fields.max_tokens or None
    return limit, _Length.LIMIT if limit else _Length.DEFAULT


def _with_media(query: Query) -> Tokens:
    """Put each item's id into its first token, since images have equal placeholders but share no block."""
    tokens = array("I", query.tokens or ())
    for item in query.media:
        if item.offset + item.length > len(tokens):
            raise QueryError(f"mm_items: an item ends after the prompt's {len(tokens)} tokens")
        tokens[item.offset] = xxh32_intdigest(item.id.encode())
    return tokens
