"""Answers the calls of llm-d's client."""

import secrets
from typing import Any

import msgspec

from kvindex.errors import InvalidTextError, NoTokenizerError, TokenizationError
from kvindex.tokenization.backend import Ids, ModelSpec
from kvindex.tokenization.encoders.base import Encoder
from kvindex.tokenization.pool import TokenizerPool
from kvindex.tokenization.request import TextRequest, parse_request
from kvindex.tokenization.settings import TokenizerSettings
from kvindex.tokenization.sidecar.protocol import LLMD
from kvindex.tokenization.tokenizer import ModelTokenizer

_messages = LLMD.messages
_LONGEST_CHARACTER = 4


class LlmdService:
    """llm-d's tokenization service, for the configured models, or else those that the client initializes."""

    def __init__(self, settings: TokenizerSettings, pool: TokenizerPool) -> None:
        self._settings = settings
        self._pool = pool
        self._served = {*settings.sources, *settings.sources.values()}  # Its client may send either.
        self._names = {
            source: model for model, source in settings.sources.items() if source not in settings.sources
        }

    async def initialize(self, request: Any) -> Any:
        model = request.model_name
        try:
            await self._pool.describe(
                self._spec(model) if self._settings.sources else self._settings.spec(model)
            )
        except TokenizationError as error:
            return _messages.InitializeTokenizerResponse(
                success=False, error_message=f"{error} (model {model!r})"
            )
        self._served.add(model)
        return _messages.InitializeTokenizerResponse(success=True)

    async def tokenize(self, request: Any) -> Any:
        def job(tokenizer: ModelTokenizer) -> Any:
            ids = tokenizer.encode(TextRequest(prompt=request.input, add_special_tokens=False))
            offsets = _character_offsets(tokenizer.encoder, request.input, ids)
            if request.add_special_tokens:
                ids = tokenizer.before + ids + tokenizer.after
                offsets = [0, 0] * len(tokenizer.before) + offsets + [0, 0] * len(tokenizer.after)
            return _messages.TokenizeResponse(input_ids=ids, offset_pairs=offsets, success=True)

        return await self._pool.run(self._spec(request.model_name), request.ByteSize(), job)

    async def render_completion(self, request: Any) -> Any:
        def job(tokenizer: ModelTokenizer) -> Any:
            ids = tokenizer.encode(TextRequest(prompt=request.prompt))
            return _messages.RenderCompletionResponse(
                request_id=secrets.token_hex(8), token_ids=ids, success=True
            )

        return await self._pool.run(self._spec(request.model_name), request.ByteSize(), job)

    async def render_chat(self, request: Any) -> Any:
        def job(tokenizer: ModelTokenizer) -> Any:
            # The template field is how llm-d's configuration names a template, so it is run.
            ids = tokenizer.encode(_chat_request(request), trusted=True)
            return _messages.RenderChatCompletionResponse(
                request_id=secrets.token_hex(8), token_ids=ids, success=True
            )

        return await self._pool.run(self._spec(request.model_name), request.ByteSize(), job)

    def _spec(self, model: str) -> ModelSpec:
        if model not in self._served:
            raise NoTokenizerError(
                "no tokenizer: the sidecar has no --tokenizer for it, and has not initialized it"
            )
        return self._settings.spec(self._names.get(model, model))


def _chat_request(request: Any) -> TextRequest:
    body = {
        "messages": [_chat_message(message) for message in request.messages],
        "tools": _embedded_json("tools_json", request.tools_json),
        "chat_template": request.chat_template or None,
        "chat_template_kwargs": _embedded_json("chat_template_kwargs", request.chat_template_kwargs),
        "add_generation_prompt": request.add_generation_prompt,
        "continue_final_message": request.continue_final_message,
    }
    return parse_request(msgspec.json.encode(body))


def _chat_message(message: Any) -> dict[str, Any]:
    parts = [{"type": part.type, "text": part.text} for part in message.content_parts]
    return {
        "role": message.role,
        "content": parts or (message.content if message.HasField("content") else None),
        "tool_calls": _embedded_json("tool_calls_json", message.tool_calls_json),
    }


def _embedded_json(name: str, text: str) -> msgspec.Raw | None:
    try:
        return msgspec.json.decode(text, type=msgspec.Raw) if text else None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidTextError(f"{name}: {error}") from None


def _character_offsets(encoder: Encoder, text: str, ids: Ids) -> list[int]:
    """Return each token's start and end, which llm-d's client insists on and the encoder does not give.

    They are found by decoding. Tokens that share a character share a span. Where the vocabulary changes
    the text, as by lowering its case, the spans are only near.
    """
    offsets: list[int] = []
    position = first = 0
    for last in range(1, len(ids) + 1):
        piece = encoder.decode(ids[first:last])
        is_whole = not piece.endswith("\ufffd") or text.startswith(piece, position)
        if is_whole or last - first >= 2 * _LONGEST_CHARACTER or last == len(ids):
            found = text.find(piece, position, position + len(piece) + 8)
            end = min(len(text), max(found, position) + len(piece))
            offsets += [position, end] * (last - first)
            position, first = end, last
    return offsets
