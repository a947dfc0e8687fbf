"""Answering llm-d's client."""

import secrets
from typing import Any

import msgspec

from kvindex.errors import InvalidTextError, NoTokenizerError, TokenizationError
from kvindex.tokenization.backend import ModelSpec
from kvindex.tokenization.pool import TokenizerPool
from kvindex.tokenization.request import TextRequest, parse_request
from kvindex.tokenization.settings import TokenizerSettings
from kvindex.tokenization.sidecar.llmd_messages import messages
from kvindex.tokenization.sidecar.offsets import character_offsets
from kvindex.tokenization.tokenizer import ModelTokenizer


class LlmdService:
    """It serves the configured models. If there are none, it serves those that the client initializes."""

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
            return messages.InitializeTokenizerResponse(
                success=False, error_message=f"{error} (model {model!r})"
            )
        self._served.add(model)
        return messages.InitializeTokenizerResponse(success=True)

    async def tokenize(self, request: Any) -> Any:
        def job(tokenizer: ModelTokenizer) -> Any:
            ids = tokenizer.encode(TextRequest(prompt=request.input, add_special_tokens=False))
            offsets = character_offsets(tokenizer.encoder, request.input, ids)
            if request.add_special_tokens:
                ids = tokenizer.before + ids + tokenizer.after
                offsets = [0, 0] * len(tokenizer.before) + offsets + [0, 0] * len(tokenizer.after)
            return messages.TokenizeResponse(input_ids=ids, offset_pairs=offsets, success=True)

        return await self._pool.run(self._spec(request.model_name), request.ByteSize(), job)

    async def render_completion(self, request: Any) -> Any:
        def job(tokenizer: ModelTokenizer) -> Any:
            ids = tokenizer.encode(TextRequest(prompt=request.prompt))
            return messages.RenderCompletionResponse(
                request_id=secrets.token_hex(8), token_ids=ids, success=True
            )

        return await self._pool.run(self._spec(request.model_name), request.ByteSize(), job)

    async def render_chat(self, request: Any) -> Any:
        def job(tokenizer: ModelTokenizer) -> Any:
            # The template field is how llm-d's configuration names a template, so it is run.
            ids = tokenizer.encode(_chat_request(request), trusted=True)
            return messages.RenderChatCompletionResponse(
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
        "add_generation_prompt": request.add_generation_prompt
        or not request.HasField("add_generation_prompt"),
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
