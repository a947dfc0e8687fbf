"""Converts between our requests and llm-d's messages. What those cannot carry is refused, never dropped."""

import secrets
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from kvindex.errors import EngineNeededError, InvalidTextError
from kvindex.tokenization import work
from kvindex.tokenization.apis.fields import Body, ChatMessage, TextRequest
from kvindex.tokenization.apis.kinds import tell_api
from kvindex.tokenization.apis.traits import Traits
from kvindex.tokenization.backend import ENGINE_CAN, Api, Encoded, Ids, Job, Media, ModelSpec, Rendering
from kvindex.tokenization.encoders import Encoder
from kvindex.tokenization.profiles import VLLM, Profiles, explore
from kvindex.tokenization.request import ambiguity, convert, decode_body, parse_request
from kvindex.tokenization.sidecar.protocol import LLMD
from kvindex.tokenization.tokenizer import ModelTokenizer

MESSAGES = LLMD.messages
_LONGEST_CHARACTER = 4
_NOWHERE = array("I", [0, 0])
_MAX_PROMPTS = 1024
"""Each costs a call. vLLM has the same limit by default."""


class Call(NamedTuple):
    """One call to llm-d's sidecar, which tokenizes one prompt."""

    method: str
    message: Any


class Limits(NamedTuple):
    """What the service's HTTP routes allow a request, for the calls of llm-d's client."""

    max_tokens: int
    max_fields: int
    check_json: Callable[[bytes], object]
    """Raises TooLargeError for a body with too many values or levels."""


class Plan(NamedTuple):
    """How llm-d's sidecar is asked for a request's ids."""

    api: Api
    calls: list[Call]
    doubt: str | None

    def read(self, replies: list[Any]) -> Encoded:
        method = self.calls[0].method
        prompts = [array("I", ids_of(method, each)) for each in replies]
        media = _media(replies[0].features) if method == "RenderChatCompletion" else ()
        return Encoded([Rendering(VLLM, prompts, media)], self.api, self.doubt)


def ids_of(method: str, reply: Any) -> Any:
    return reply.input_ids if method == "Tokenize" else reply.token_ids


def plan(spec: ModelSpec, job: Job) -> Plan:
    """Convert a request as vLLM would. The sidecar has vLLM's code for chats and completions only."""
    if not (profiles := job.profiles & VLLM):
        raise EngineNeededError(f"body: llm-d's sidecar renders only as vLLM does; {ENGINE_CAN}")
    body = decode_body(job.body)
    api, other_api = (job.api, None) if job.api else tell_api(body, profiles)
    ours = _plan_as(spec, body, api, profiles)
    try:
        is_ambiguous = other_api and _plan_as(spec, body, other_api, profiles)[1:] != ours[1:]
    except InvalidTextError as error:
        is_ambiguous = isinstance(error, EngineNeededError)
    return ours._replace(doubt=ambiguity(api, other_api)) if other_api and is_ambiguous else ours


def _plan_as(spec: ModelSpec, body: Body, api: Api, profiles: Profiles) -> Plan:
    requests = [each for _, each in explore(profiles, lambda choices: convert(body, api, choices, Traits()))]
    calls, *others = (_calls(spec, request) for request in requests)
    doubt = next((request.doubt for request in requests if request.doubt), None)
    if any(other != calls for other in others):
        doubt = "body: versions of vLLM convert it differently, and llm-d's sidecar converts nothing"
    return Plan(api, calls, doubt)


def _cannot_carry(field: str) -> InvalidTextError:
    return EngineNeededError(f"{field}: llm-d's sidecar cannot be told that; kvindex tokenizer-server can")


def _calls(spec: ModelSpec, request: TextRequest) -> list[Call]:
    model, texts = spec.source or spec.model, request.texts
    if request.input_ids is not None:
        raise _cannot_carry("kv_transfer_params")
    if request.messages is not None:
        return [Call("RenderChatCompletion", _chat(request, request.messages, spec))]
    if len(texts) > _MAX_PROMPTS:
        raise _cannot_carry(f"a batch of more than {_MAX_PROMPTS} prompts")
    if not request.adds_special_tokens:
        bare = partial(MESSAGES.TokenizeRequest, model_name=model, add_special_tokens=False)
        return [Call("Tokenize", bare(input=text)) for text in texts]
    if (spec.add_bos_token, spec.add_eos_token) != (None, None):
        raise _cannot_carry("add_bos_token or add_eos_token")
    completion = partial(MESSAGES.RenderCompletionRequest, model_name=model)
    return [Call("RenderCompletion", completion(prompt=text)) for text in texts]


def _chat(request: TextRequest, chat: list[ChatMessage], spec: ModelSpec) -> Any:
    if request.adds_special_tokens:
        raise _cannot_carry("add_special_tokens")
    request.check_template_is_trusted(spec.trust_request_chat_template)
    return MESSAGES.RenderChatCompletionRequest(
        model_name=spec.source or spec.model,
        messages=[_message(request, message, number) for number, message in enumerate(chat)],
        tools_json=None if request.tools is None else _json(request.tools),
        chat_template=request.chat_template or spec.chat_template,
        add_generation_prompt=request.adds_generation_prompt,
        continue_final_message=bool(request.continue_final_message),
        chat_template_kwargs=_json(variables) if (variables := request.template_variables) else None,
    )


def _message(request: TextRequest, message: ChatMessage, number: int) -> Any:
    content, place = message.content, request.place(number, ".content")
    for field in ("name", "task", "reasoning", "reasoning_content", "tool_call_id", "tools", "refusal"):
        if getattr(message, field) is not None and not (field == "refusal" and content):
            is_numbered = place != request.place()
            what = "the ids of tool results" if field == "tool_call_id" else field
            raise _cannot_carry(request.place(number, f".{field}") if is_numbered else f"{what} in {place}")
    match content:
        case [{"type": "text" | "input_text", "text": str(text)}]:
            content = text
    return MESSAGES.ChatMessage(
        role=message.role,
        content=content if isinstance(content, str) else None,
        content_parts=[_part(part, place) for part in content] if isinstance(content, list) else [],
        tool_calls_json=_json(message.tool_calls) if message.tool_calls else None,
    )


def _part(part: str | dict[str, Any], place: str) -> dict[str, object]:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)}} | {
            "type": "input_image",
            "image_url": str(url),
        } if "uuid" not in part:
            return {"type": "image_url", "image_url": {"url": url}}
    raise EngineNeededError(f"{place}: llm-d's sidecar takes only text and image_url parts; {ENGINE_CAN}")


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _media(features: Any) -> list[Media]:
    return [
        Media(identifier, place.offset, place.length)
        for modality, hashes in sorted(features.mm_hashes.items())
        for identifier, place in zip(hashes.values, features.mm_placeholders[modality].ranges, strict=True)
    ]


def answer_tokenize(request: Any, limits: Limits, tokenizer: ModelTokenizer) -> Any:
    ids = tokenizer.encode(
        TextRequest(prompt=request.input, add_special_tokens=False), max_tokens=limits.max_tokens
    )
    offsets = _character_offsets(tokenizer.encoder, request.input, ids)
    if request.add_special_tokens:
        ids = tokenizer.before + ids + tokenizer.after
        offsets = _NOWHERE * len(tokenizer.before) + offsets + _NOWHERE * len(tokenizer.after)
    return MESSAGES.TokenizeResponse(input_ids=ids, offset_pairs=offsets, success=True)


def answer_completion(request: Any, limits: Limits, tokenizer: ModelTokenizer) -> Any:
    ids = tokenizer.encode(TextRequest(prompt=request.prompt), max_tokens=limits.max_tokens)
    return MESSAGES.RenderCompletionResponse(request_id=secrets.token_hex(8), token_ids=ids, success=True)


def answer_chat(request: Any, limits: Limits, tokenizer: ModelTokenizer) -> Any:
    # The template field is how llm-d's configuration names a template, so it is run.
    ids = tokenizer.encode(_chat_request(request, limits), trusted=True, max_tokens=limits.max_tokens)
    return MESSAGES.RenderChatCompletionResponse(request_id=secrets.token_hex(8), token_ids=ids, success=True)


def _chat_request(request: Any, limits: Limits) -> TextRequest:
    body = {
        "messages": [_chat_message(message) for message in request.messages],
        "tools": _embedded_json("tools_json", request.tools_json),
        "chat_template": request.chat_template or None,
        "chat_template_kwargs": _embedded_json("chat_template_kwargs", request.chat_template_kwargs),
        "add_generation_prompt": request.add_generation_prompt,
        "continue_final_message": request.continue_final_message,
    }
    limits.check_json(text := msgspec.json.encode(body))
    return parse_request(text, Api.CHAT, VLLM)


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


def _character_offsets(encoder: Encoder, text: str, ids: Ids) -> Ids:
    """Return each token's start and end, which llm-d's client insists on and the encoder does not give.

    They are found by decoding. Tokens that share a character share a span. Where the vocabulary changes
    the text, as by lowering its case, the spans are only near.
    """
    offsets = array("I")
    position = first = 0
    for last in range(1, len(ids) + 1):
        work.check()
        piece = encoder.decode(ids[first:last])
        is_whole = not piece.endswith("\ufffd") or text.startswith(piece, position)
        if is_whole or last - first >= 2 * _LONGEST_CHARACTER or last == len(ids):
            found = text.find(piece, position, position + len(piece) + 8)
            end = min(len(text), max(found, position) + len(piece))
            offsets.extend((position, end) * (last - first))
            position, first = end, last
    return offsets
