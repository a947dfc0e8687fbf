"""Turns a request into what an engine's routes take, and says what they cannot be told."""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from kvindex.errors import InvalidTextError
from kvindex.tokenization.apis.fields import Body, ChatMessage, Json, TextRequest, without_nulls
from kvindex.tokenization.apis.traits import Traits
from kvindex.tokenization.backend import Api
from kvindex.tokenization.profiles import SGLANG, SGLANG_0_5, SGLANG_1_0, VLLM_0_32, Profiles, explore
from kvindex.tokenization.request import convert, decode_body

RENDER_ROUTES = {
    Api.CHAT: "/v1/chat/completions/render",
    Api.COMPLETIONS: "/v1/completions/render",
    Api.RESPONSES: "/v1/responses/render",
    Api.MESSAGES: "/v1/messages/render",
}
"""vLLM's. Each takes the body as it is, and older versions lack the last two."""

_NOT_FOR_THE_ENGINE = (
    *("token_ids", "pods", "limit", "lora", "mm_items", "return_token_ids"),
    *("pod", "dp_rank", "loads", "hold_seconds", "routing_group"),
    *("stream", "stream_options"),
)
_NOT_IN_SGLANGS_CHAT = ("prompt", "add_generation_prompt", "add_special_tokens")
"""Its chat route ignores them, but its `/tokenize` would render in another way."""
_MISTRAL_ID_LENGTH = 9


class Sent(NamedTuple):
    """A caller's body, both parsed and as the engine is to get it."""

    body: Body
    fields: Json

    @classmethod
    def read(cls, data: bytes) -> "Sent":
        body = decode_body(data)
        fields: Json = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
        for name in _NOT_FOR_THE_ENGINE:
            fields.pop(name, None)
        return cls(body, fields)

    def with_effort(self, effort: str) -> Json:
        """Return a Messages request's fields, with this reasoning effort in place of its `thinking`."""
        given = self.body.output_config if isinstance(self.body.output_config, dict) else {}
        return self.fields | {"thinking": None, "output_config": given | {"effort": effort}}

    @property
    def disables_thinking(self) -> bool:
        return isinstance(self.body.thinking, dict) and self.body.thinking.get("type") == "disabled"


class ToldTraits(Traits, frozen=True):
    """A model's traits, of which an engine's answers have shown some."""

    settled: tuple[str, ...] = ()
    """The fields whose conversion depends on those alone."""

    def doubt_about(self, field: str) -> str | None:
        return None if field.startswith(self.settled) else super().doubt_about(field)


def conversions(body: Body, api: Api, profiles: Profiles, traits: Traits) -> list[TextRequest]:
    """Return the different chats or completions that these profiles make of a body."""
    requests: list[TextRequest] = []
    for _, request in explore(profiles, lambda choices: convert(body, api, choices, traits)):
        if request in requests:
            known = requests[requests.index(request)]
            known.doubt = known.doubt or request.doubt
        else:
            requests.append(request)
    return requests


def preview(body: Body, api: Api, profiles: Profiles) -> TextRequest | InvalidTextError:
    """Return our own reading of a body that the engine will convert itself, or why we would refuse it."""
    try:
        return conversions(body, api, profiles, Traits(is_guess=False))[0]
    except InvalidTextError as error:
        return error


def for_tokenize(sent: Sent, request: TextRequest, profiles: Profiles) -> list[Json]:
    """Build the bodies for `/tokenize`, one for each prompt."""
    if request.messages is None:
        return [{"prompt": text, "add_special_tokens": request.adds_special_tokens} for text in request.texts]
    if profiles & SGLANG:
        return [_for_sglang(sent, request)]
    messages = [replace(each, reasoning=each.thought, reasoning_content=None) for each in request.messages]
    for message in messages if request.api is Api.RESPONSES else ():
        if isinstance(message.content, list):
            message.content = [_as_chat_part(part) for part in message.content]
    fields = {
        "messages": messages,
        "tools": request.tools,
        "chat_template": request.chat_template,
        # Version 0.32 reads the effort and the documents only among the template's variables.
        "chat_template_kwargs": request.template_variables
        if profiles & VLLM_0_32
        else request.chat_template_kwargs or {},
        "add_generation_prompt": request.adds_generation_prompt,
        "continue_final_message": bool(request.continue_final_message),
        "add_special_tokens": request.adds_special_tokens,
    }
    if profiles & ~VLLM_0_32:
        fields |= without_nulls(
            reasoning_effort=request.reasoning_effort,
            documents=request.documents,
            response_format=sent.body.response_format if request.api is Api.CHAT else None,
        )
    return [fields]


def _as_chat_part(part: str | Json) -> str | Json:
    """vLLM's Responses route passes its own text parts on to the template, but `/tokenize` refuses them."""
    if isinstance(part, dict) and part.get("type") in ("input_text", "output_text"):
        return part | {"type": "text"}
    return part


def _for_sglang(sent: Sent, request: TextRequest) -> Json:
    """SGLang's `/tokenize` hands all other fields to its chat path."""
    if request.api is Api.CHAT:
        return {name: value for name, value in sent.fields.items() if name not in _NOT_IN_SGLANGS_CHAT}
    variables = request.chat_template_kwargs or {}
    if request.api is Api.MESSAGES and "enable_thinking" in variables:  # The model reads one of the two.
        variables = {"thinking": variables["enable_thinking"]} | variables
    return without_nulls(
        messages=request.messages,
        tools=request.tools,
        chat_template_kwargs=variables or None,
        continue_final_message=request.continue_final_message,
    )


def with_mistral_ids(fields: Json) -> Json | None:
    """Return a chat with its calls' ids cut, as vLLM's chat route cuts them for Mistral. None if none is."""

    def cut(call_id: object) -> object:
        return call_id[-_MISTRAL_ID_LENGTH:] if isinstance(call_id, str) else call_id

    def of_message(message: ChatMessage) -> ChatMessage:
        calls = message.tool_calls and [call | {"id": cut(call.get("id"))} for call in message.tool_calls]
        return replace(message, tool_calls=calls, tool_call_id=cut(message.tool_call_id))

    messages = [of_message(message) for message in fields.get("messages", ())]
    return fields | {"messages": messages} if messages != fields.get("messages", []) else None


def choice_of(body: Body) -> Json:
    """Return `tool_choice` as an object, whichever way it was written."""
    return body.tool_choice if isinstance(body.tool_choice, dict) else {"type": body.tool_choice}


def field_for_code(body: Body, request: TextRequest, profiles: Profiles) -> str | None:
    """Name a field that `/tokenize` is not told. No template misses it, but a format that is code may."""
    api, choice = request.api, choice_of(body)
    variables = (body if api is Api.CHAT else request).chat_template_kwargs or {}
    if profiles & SGLANG_0_5 and variables.get("reasoning_effort"):  # Only its chat route looks there.
        return "reasoning_effort"
    if profiles & SGLANG and api is Api.CHAT:
        return None
    if body.tools and choice.get("type") not in (None, "auto"):
        return "tool_choice"
    if body.tools and (body.parallel_tool_calls is False or choice.get("disable_parallel_tool_use")):
        return "parallel_tool_calls"
    if api is Api.CHAT and body.response_format and profiles & VLLM_0_32:
        return "response_format"
    if api is Api.MESSAGES and isinstance(body.output_config, dict) and body.output_config.get("format"):
        return "output_config.format"
    return None


def sglang_loss(request: TextRequest, profiles: Profiles) -> str | None:
    """Say why SGLang's `/tokenize` may give other ids than its own route for the request."""
    if request.has_media:
        return f"{request.place()}: SGLang does not tell which ids stand for media"
    for tool in request.tools if request.tools and profiles & SGLANG_1_0 else ():
        is_null = [value is None for value in tool["function"].values()]
        if is_null != sorted(is_null):
            return "tools: SGLang's /tokenize moves a function's null fields to its end"
    return None
