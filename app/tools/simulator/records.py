"""One line of a trace: Mooncake's form, or an OpenAI request, bare or as the Batch API wraps it."""

from array import array
from datetime import UTC, datetime
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta, Raw
from xxhash import xxh32_intdigest

from kvindex.app.api.body import ScoreBody, decode_json, parse_body, too_many_tokens
from kvindex.app.settings import Settings
from kvindex.app.tools.simulator.request import TraceRequest
from kvindex.errors import QueryError
from kvindex.indexer.buffers import Tokens
from kvindex.tokenization.router import Tokenizers

_Count = Annotated[int, Meta(ge=0, le=2**40)]
_Length = Annotated[float, Meta(ge=0, le=2**40, multiple_of=1)]
"""A data frame may write 600 as 600.0."""
_NULL = Raw(b"null")
_PROMPT_FIELDS = frozenset(["body", "token_ids", "prompt", "messages"])


class _Line(msgspec.Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e19)] | datetime | None = None
    input_length: _Length | None = None
    output_length: _Length | None = None
    hash_ids: list[int | str] | None = None
    body: Raw = msgspec.field(default_factory=_NULL.copy)


class _Body(ScoreBody):
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None


class TraceRecord(NamedTuple):
    timestamp: float | datetime | None
    request: TraceRequest
    """Its arrival is not set yet."""


class RecordReader:
    """`model` and `output_tokens` stand in for what a line does not say."""

    def __init__(self, settings: Settings, model: str | None, output_tokens: int, hash_tokens: int) -> None:
        self._settings = settings
        self._index = settings.for_index()
        self._text = settings.for_tokenizers()
        named = self._text.named_models
        self._model = model or (next(iter(named)) if len(named) == 1 else None)
        self._output_tokens = output_tokens
        self._hash_tokens = hash_tokens
        self._token_of_hash: dict[int | str, int] = {}
        self._tokenizers: Tokenizers | None = None

    async def read(self, text: bytes) -> TraceRecord:
        """Raises KvindexError or TokenizationError."""
        line = decode_json(text, _Line, self._settings.max_nesting)
        if line.hash_ids is not None and line.input_length is not None:
            request = self._from_hashes(line.hash_ids, int(line.input_length))
        elif _PROMPT_FIELDS.isdisjoint(decode_json(text, dict[str, Raw], self._settings.max_nesting)):
            raise QueryError("needs input_length and hash_ids, or one of token_ids, prompt and messages")
        else:
            request = await self._from_body(text if line.body == _NULL else bytes(line.body))
        if not request.prompt_tokens:
            raise QueryError("the prompt is empty")
        if line.output_length is not None:
            request = request._replace(output_tokens=max(1, int(line.output_length)))
        time = line.timestamp
        return TraceRecord(
            time.replace(tzinfo=time.tzinfo or UTC) if isinstance(time, datetime) else time, request
        )

    async def aclose(self) -> None:
        if self._tokenizers:
            await self._tokenizers.close()

    def _from_hashes(self, hashes: list[int | str], length: int) -> TraceRequest:
        if length > self._settings.max_prompt_tokens:
            raise too_many_tokens("input_length", self._settings)
        size, known = self._hash_tokens, self._token_of_hash
        if len(hashes) != (needed := -(-length // size)):
            raise QueryError(
                f"an input_length of {length} needs {needed} hash_ids of {size} tokens (--hash-tokens), "
                f"but there are {len(hashes)}"
            )
        ids = array("I", [known.setdefault(name, len(known)) for name in hashes])
        return TraceRequest(0.0, ids, length, self._output_tokens, size)

    async def _from_body(self, body: bytes) -> TraceRequest:
        fields, tokens = parse_body(body, _Body, self._settings)
        model = self._index.canonical(fields.model or self._model or "")
        if tokens is None:
            tokens = await self._tokenize(model, body)
        _mark_media(tokens, fields)
        output_tokens = fields.max_completion_tokens or fields.max_tokens or self._output_tokens
        salt = repr((model, fields.lora or "", fields.cache_salt or ""))
        return TraceRequest(0.0, tokens, len(tokens), output_tokens, salt=salt)

    async def _tokenize(self, model: str, body: bytes) -> Tokens:
        if not model:
            raise QueryError("text needs a tokenizer, and the line names no model; give --model")
        self._tokenizers = self._tokenizers or Tokenizers(self._text)
        return (await self._tokenizers.encode(self._index.adapters.get(model, model), body)).ids


def _mark_media(tokens: Tokens, fields: _Body) -> None:
    """Two images have the same placeholder tokens, but share no block."""
    for item in fields.mm_items or ():
        if item.offset + item.length > len(tokens):
            raise QueryError(f"mm_items: an item ends after the prompt's {len(tokens)} tokens")
        tokens[item.offset] = xxh32_intdigest(item.id.encode())
