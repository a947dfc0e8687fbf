"""The fields of a request, of any kind, that decide its token ids."""

from functools import cached_property
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
from msgspec import Meta

from kvindex.errors import InvalidTextError
from kvindex.tokenization.backend import Api

_T = TypeVar("_T")

Json: TypeAlias = dict[str, Any]
Content: TypeAlias = str | list[str | Json] | None

TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
    "tool_reference": "name",
}
"""The kinds of content part that vLLM reads as text, and the field that holds it."""
_MEDIA_TYPES = (
    *(None, "image_url", "input_image", "image_pil", "audio_url", "input_audio", "video_url"),
    *("image_embeds", "audio_embeds", "video_embeds", "prompt_embeds"),
)
BILLING_LINE = "x-anthropic-billing-header"
"""Some clients start the system prompt with this line, which differs for each request. vLLM removes it."""


class ChatMessage(msgspec.Struct, omit_defaults=True, gc=False):
    """One message of a chat, or of an Anthropic Messages request."""

    role: str
    content: Content = None
    name: str | None = None
    task: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None
    tools: list[Json] | None = None
    refusal: str | None = None
    phase: str | None = None
    prefix: bool | None = None
    clear_at: str | None = None

    @property
    def thought(self) -> str | None:
        return self.reasoning_content if self.reasoning is None else self.reasoning


class InputItem(ChatMessage, gc=False):
    """One item of `input`: a message, some reasoning, a tool call or its output."""

    role: str = ""
    type: str | None = None
    id: str | None = None
    status: str | None = None
    call_id: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: Any = None
    summary: list[Json] | None = None
    encrypted_content: str | None = None

    def as_message(self) -> ChatMessage:
        return ChatMessage(*msgspec.structs.astuple(self)[: len(ChatMessage.__struct_fields__)])


class TextRequest(msgspec.Struct, dict=True):
    """A request, as far as it decides the token ids. Once converted, it is a chat or a completion."""

    prompt: str | Annotated[list[str], Meta(min_length=1)] | None = None
    messages: Annotated[list[ChatMessage], Meta(min_length=1)] | None = None
    input: Annotated[
        str | list[str | InputItem] | None, Meta(description="Of a Responses or embeddings request.")
    ] = None
    instructions: Annotated[str | None, Meta(description="Of a Responses request.")] = None
    system: Annotated[str | list[Json] | None, Meta(description="Of an Anthropic Messages request.")] = None
    cache_salt: str | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    documents: list[Json] | None = None
    reasoning_effort: str | float | None = None
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: Annotated[
        bool | None, Meta(description="True if left out, but for embeddings.")
    ] = None
    continue_final_message: bool | None = None
    add_special_tokens: Annotated[bool | None, Meta(description="True for prompt, false for messages.")] = (
        None
    )
    input_ids: Annotated[
        list[Annotated[int, Meta(ge=0, lt=2**32)]] | None,
        Meta(description="SGLang takes these in place of a chat's messages."),
    ] = None

    # These three are set on the object, so that no body can give them.
    @cached_property
    def api(self) -> Api:
        """The kind of request that it was read as."""
        return Api.COMPLETIONS if self.messages is None else Api.CHAT

    @cached_property
    def sent(self) -> "TextRequest":
        """The body that it was converted from."""
        return TextRequest(messages=self.messages)

    @cached_property
    def doubt(self) -> str | None:
        """Why the engine may make something else of it, even as this kind."""
        return None

    @property
    def texts(self) -> list[str]:
        """A completion's prompts."""
        return self.prompt if isinstance(self.prompt, list) else [self.prompt or ""]

    @property
    def text(self) -> str:
        return self.texts[0]

    @property
    def adds_special_tokens(self) -> bool:
        return self.messages is None if self.add_special_tokens is None else self.add_special_tokens

    @property
    def adds_generation_prompt(self) -> bool:
        return self.add_generation_prompt is not False

    @property
    def has_media(self) -> bool:
        contents = [message.content for message in self.messages or () if isinstance(message.content, list)]
        return any(is_media(part) for content in contents for part in content)

    @property
    def template_variables(self) -> Json:
        """`chat_template_kwargs`, with the fields that vLLM passes to the template in the same way."""
        variables = dict(self.chat_template_kwargs or {})
        if self.documents is not None:
            variables["documents"] = self.documents
        if self.reasoning_effort is not None:
            variables["reasoning_effort"] = self.reasoning_effort
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")
        return variables

    def place(self, number: int | None = None, field: str = "") -> str:
        """Name the messages, or a field of one, as the caller knows them. Converting renumbers them."""
        name = "input" if self.sent.messages is None else "messages"
        is_converted = self.api in (Api.RESPONSES, Api.MESSAGES)
        return name if number is None or is_converted else f"{name}[{number}]{field}"

    def media_place(self) -> str:
        """Name the first image or other media in the body."""
        items = self.sent.messages or (self.sent.input if isinstance(self.sent.input, list) else [])
        for number, item in enumerate(items):
            for field in ("content", "output"):
                if path := _path_to_media(getattr(item, field, None)):
                    return f"{self.place()}[{number}].{field}{path}"
        return self.place()

    def check_template_is_trusted(self, trusted: bool | None) -> None:
        """Refuse a request's own template unless it is trusted. Even in a sandbox it can loop for ever."""
        if self.chat_template and not trusted:
            setting = "--model-setting MODEL:trust_request_chat_template=true"
            raise InvalidTextError(f"chat_template: a request's own is run only with {setting}")


class Body(TextRequest):
    """A request as it was sent. Each further field has a shape, or any meaning, only in some kinds."""

    reasoning: Any = None
    thinking: Any = None
    output_config: Any = None
    response_format: Any = None
    suffix: Any = None
    prompt_embeds: Any = None
    previous_response_id: Any = None
    conversation: Any = None
    kv_transfer_params: Any = None
    session_params: Any = None
    doc_split_options: Any = None
    padding: Any = None
    embed_overrides: Any = None
    echo: Any = None
    # The rest only tell the kind.
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    stop: Any = None
    stop_sequences: Any = None
    n: Any = None
    seed: Any = None
    logprobs: Any = None
    frequency_penalty: Any = None
    presence_penalty: Any = None
    stream: Any = None
    stream_options: Any = None
    temperature: Any = None
    top_p: Any = None
    parallel_tool_calls: Any = None
    metadata: Any = None
    store: Any = None
    include: Any = None
    text_options: Any = msgspec.field(default=None, name="text")
    truncation: Any = None
    prompt_cache_key: Any = None
    truncate_prompt_tokens: Any = None
    encoding_format: Any = None
    dimensions: Any = None
    embed_dtype: Any = None
    endianness: Any = None
    use_activation: Any = None


def is_media(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in _MEDIA_TYPES


def _path_to_media(parts: object, *, is_nested: bool = False) -> str:
    for index, part in enumerate(parts if isinstance(parts, list) else ()):
        if isinstance(part, dict):
            if is_media(part) or part["type"] == "image":
                return f"[{index}]"
            if not is_nested and (path := _path_to_media(part.get("content"), is_nested=True)):
                return f"[{index}].content{path}"
    return ""


def lone_text(content: Content, kind: str) -> str | None:
    """Return the text of a content that is one bare part of this kind, as most are."""
    if type(content) is list and len(content) == 1 and type(part := content[0]) is dict and len(part) == 2:
        text = part.get("text")
        return text if type(text) is str and part.get("type") == kind else None
    return None


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def tool_call(call_id: str | None, name: str | None, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def without_nulls(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def checked(value: object, kind: type[_T], place: str) -> _T:
    """Give a field's value its shape, or refuse it.

    >>> checked([{"a": 1}], list[dict[str, str]], "tools")
    Traceback (most recent call last):
    kvindex.errors.InvalidTextError: tools[0][...]: Expected `str`, got `int`
    """
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        problem, _, inner = str(error).partition(" - at `$")
        raise InvalidTextError(f"{(place + inner).strip('.`')}: {problem}") from None
