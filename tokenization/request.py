"""The fields of an OpenAI request that decide its token ids, with vLLM's defaults."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from tokenization.errors import InvalidTextError


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Tool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"
    defer_loading: bool | None = None


class ChatMessage(msgspec.Struct):
    role: str
    content: str | list[str | dict[str, Any]] | None = None
    name: str | None = None
    task: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | UnsetType | None = UNSET
    tools: list[dict[str, Any]] | None = None


class TextRequest(msgspec.Struct):
    prompt: str | Annotated[list[str], Meta(min_length=1, max_length=1)] | None = None
    messages: Annotated[list[ChatMessage], Meta(min_length=1)] | None = None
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
