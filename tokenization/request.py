"""The fields of an OpenAI request that decide its token ids, with vLLM's defaults."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from kvindex.errors import InvalidTextError

TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
"""The kinds of content part that are text, and the field that holds it."""


class Function(msgspec.Struct, omit_defaults=True):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Tool(msgspec.Struct):
    """One entry of a request's `tools`."""

    function: Function
    type: Literal["function"] = "function"
    defer_loading: bool | None = None


class ChatMessage(msgspec.Struct, omit_defaults=True, gc=False):
    """One message of a chat."""

    role: str
    content: str | list[str | dict[str, Any]] | None = None
    name: str | None = None
    task: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    tools: list[dict[str, Any]] | None = None

    @property
    def thought(self) -> str | None:
        return self.reasoning_content if self.reasoning is None else self.reasoning


class TextRequest(msgspec.Struct):
    """A completion or chat request, as far as it decides the token ids."""

    prompt: str | Annotated[list[str], Meta(min_length=1, max_length=1)] | None = None
    messages: Annotated[list[ChatMessage], Meta(min_length=1)] | None = None
    cache_salt: str | None = None
    tools: list[Tool] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: Annotated[bool | None, Meta(description="True if left out.")] = None
    continue_final_message: bool | None = None
    add_special_tokens: Annotated[bool | None, Meta(description="True for prompt, false for messages.")] = (
        None
    )

    @property
    def text(self) -> str:
        return self.prompt[0] if isinstance(self.prompt, list) else self.prompt or ""

    @property
    def adds_special_tokens(self) -> bool:
        return self.messages is None if self.add_special_tokens is None else self.add_special_tokens

    @property
    def adds_generation_prompt(self) -> bool:
        return self.add_generation_prompt is not False

    @property
    def has_media(self) -> bool:
        contents = [message.content for message in self.messages or () if isinstance(message.content, list)]
        parts = [part for content in contents for part in content if isinstance(part, dict)]
        return any(str(part.get("type")) not in TEXT_FIELDS for part in parts)

    @property
    def template_variables(self) -> dict[str, Any]:
        """`chat_template_kwargs`, with the fields that vLLM passes to the template in the same way."""
        variables = dict(self.chat_template_kwargs or {})
        if self.documents is not None:
            variables["documents"] = self.documents
        if self.reasoning_effort is not None:
            variables["reasoning_effort"] = self.reasoning_effort
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")
        return variables

    def check_template_is_trusted(self, trusted: bool | None) -> None:
        """Refuse a request's own template unless it is trusted. Even in a sandbox it can loop for ever."""
        if self.chat_template and not trusted:
            setting = "--model-setting MODEL:trust_request_chat_template=true"
            raise InvalidTextError(f"chat_template: a request's own is run only with {setting}")


_DECODER = msgspec.json.Decoder(TextRequest)


def parse_request(body: bytes) -> TextRequest:
    try:
        return _DECODER.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidTextError(describe_decode_error(error)) from None


def describe_decode_error(error: Exception) -> str:
    """Put the field first.

    >>> describe_decode_error(ValueError("Expected `str`, got `int` - at `$.messages[0].role`"))
    'messages[0].role: Expected `str`, got `int`'
    """
    problem, _, place = str(error).partition(" - at `$")
    return f"{place.strip('.`') or 'body'}: {problem}"
