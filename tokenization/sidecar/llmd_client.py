"""Asks llm-d's sidecar. What its messages cannot carry is refused, never dropped."""

import asyncio
from array import array
from typing import Any

import msgspec

from kvindex.errors import InvalidTextError, NoTokenizerError
from kvindex.tokenization.backend import ENGINE_CAN, Encoded, Media, ModelSpec
from kvindex.tokenization.request import ChatMessage, TextRequest, parse_request
from kvindex.tokenization.sidecar.channel import Channel, RefusedError
from kvindex.tokenization.sidecar.protocol import LLMD

_messages = LLMD.messages


async def encode_with_llmd(channel: Channel, spec: ModelSpec, body: bytes) -> Encoded:
    method, request = await asyncio.to_thread(_translate, spec, body)
    try:
        reply = await _call(channel, method, request)
    except RefusedError:
        # It fails in one way for everything, including a model that it has not loaded since its start.
        initialize = _messages.InitializeTokenizerRequest(model_name=request.model_name)
        try:
            await _call(channel, "InitializeTokenizer", initialize)
        except RefusedError as error:
            raise NoTokenizerError(f"no tokenizer in llm-d's sidecar: {error}") from None
        try:
            reply = await _call(channel, method, request)
        except RefusedError as error:
            raise InvalidTextError(f"llm-d's sidecar refused the request: {error}") from None
    ids = await asyncio.to_thread(array, "I", reply.input_ids if method == "Tokenize" else reply.token_ids)
    return Encoded(ids, _media(reply.features) if method == "RenderChatCompletion" else ())


async def _call(channel: Channel, method: str, request: Any) -> Any:
    reply = getattr(_messages, f"{method}Response").FromString(
        await channel.call(LLMD.name, method, request.SerializeToString())
    )
    if not reply.success:
        raise RefusedError(reply.error_message)
    return reply


def _cannot_carry(field: str) -> InvalidTextError:
    return InvalidTextError(f"{field}: llm-d's sidecar cannot be told that; kvindex tokenizer-server can")


def _translate(spec: ModelSpec, body: bytes) -> tuple[str, Any]:
    request, model = parse_request(body), spec.source or spec.model
    if request.messages is not None:
        return "RenderChatCompletion", _chat(request, request.messages, spec)
    if not request.adds_special_tokens:
        return "Tokenize", _messages.TokenizeRequest(
            input=request.text, model_name=model, add_special_tokens=False
        )
    if (spec.add_bos_token, spec.add_eos_token) != (None, None):
        raise _cannot_carry("add_bos_token or add_eos_token")
    return "RenderCompletion", _messages.RenderCompletionRequest(model_name=model, prompt=request.text)


def _chat(request: TextRequest, chat: list[ChatMessage], spec: ModelSpec) -> Any:
    if request.adds_special_tokens:
        raise _cannot_carry("add_special_tokens")
    request.check_template_is_trusted(spec.trust_request_chat_template)
    return _messages.RenderChatCompletionRequest(
        model_name=spec.source or spec.model,
        messages=[_message(message, f"messages[{i}]") for i, message in enumerate(chat)],
        tools_json=None if request.tools is None else _json(request.tools),
        chat_template=request.chat_template or spec.chat_template,
        add_generation_prompt=request.adds_generation_prompt,
        continue_final_message=bool(request.continue_final_message),
        chat_template_kwargs=_json(variables) if (variables := request.template_variables) else None,
    )


def _message(message: ChatMessage, place: str) -> Any:
    for field in ("name", "task", "reasoning", "reasoning_content", "tool_call_id", "tools"):
        if getattr(message, field) is not None:
            raise _cannot_carry(f"{place}.{field}")
    content = message.content
    return _messages.ChatMessage(
        role=message.role,
        content=content if isinstance(content, str) else None,
        content_parts=[_part(part, place) for part in content] if isinstance(content, list) else [],
        tool_calls_json=_json(message.tool_calls) if message.tool_calls else None,
    )


def _part(part: str | dict[str, Any], place: str) -> dict[str, object]:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)}} if "uuid" not in part:
            return {"type": "image_url", "image_url": {"url": url}}
    raise InvalidTextError(
        f"{place}.content: llm-d's sidecar takes only text and image_url parts; {ENGINE_CAN}"
    )


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _media(features: Any) -> list[Media]:
    return [
        Media(identifier, place.offset, place.length)
        for modality, hashes in sorted(features.mm_hashes.items())
        for identifier, place in zip(hashes.values, features.mm_placeholders[modality].ranges, strict=True)
    ]
