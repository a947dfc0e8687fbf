"""Reshapes a chat into the messages that SGLang hands to the template."""

from typing import Any, Literal

import msgspec

from kvindex.errors import InvalidTextError
from kvindex.tokenization.apis.fields import (
    ChatMessage,
    Json,
    TextRequest,
    checked,
    is_media,
    text_part,
    without_nulls,
)
from kvindex.tokenization.apis.tools import sglang_tools
from kvindex.tokenization.chat.conversation import needs_engine_for_media, parse_arguments
from kvindex.tokenization.profiles import SGLANG_1_0, Choices

_OTHER_ROLES = ("system", "assistant", "tool", "function", "developer", "latest_reminder", "root")


class _Called(msgspec.Struct):
    """The function of a tool call."""

    name: str | None = None
    arguments: str | Json | None = None


class _Call(msgspec.Struct):
    """One of a message's `tool_calls`."""

    function: _Called
    id: str | None = None
    index: int | None = None
    type: Literal["function"] = "function"


def build_conversation(request: TextRequest, choices: Choices, *, as_parts: bool) -> tuple[list[Json], str]:
    """Return the turns, and the text that the model is to continue.

    A last message by the assistant that is not continued is given to the user.
    """
    turns = [
        _turn(request, message, i, as_parts, choices) for i, message in enumerate(request.messages or ())
    ]
    last = turns[-1]
    if last["role"] == "assistant" and isinstance(last["content"], str):
        if request.continue_final_message:
            return turns[:-1], last["content"]
        if "reasoning_content" not in last or not choices.among(SGLANG_1_0):
            turns[-1] = {"role": "user", "content": last["content"]}
    return turns, ""


def _turn(request: TextRequest, message: ChatMessage, number: int, as_parts: bool, choices: Choices) -> Json:
    role, content = message.role, message.content
    if role == "user" and isinstance(content, str):
        return {"role": role, "content": content}
    if role != "user" and (role := role.lower()) not in _OTHER_ROLES:
        raise InvalidTextError(f"{request.place(number, '.role')}: SGLang does not take {message.role!r:.60}")
    if role == "user" and content is None:
        raise InvalidTextError(f"{request.place(number, '.content')}: a user's message needs some")
    turn: Json = {"role": role, "content": "" if content is None else content}
    thought = message.reasoning_content
    if (
        thought is None
        and message.reasoning is not None
        and role == "assistant"
        and choices.among(SGLANG_1_0)
    ):
        thought = message.reasoning
    if isinstance(content, list):
        parts, thoughts = _parts(request, number, role, content)
        if thoughts and thought is None and choices.among(SGLANG_1_0):
            thought = "".join(thoughts)
        keeps_parts = as_parts and (role != "tool" or any("name" in part for part in parts))
        turn["content"] = parts if keeps_parts else " ".join(part["text"] for part in parts if "text" in part)
    return turn if role == "user" else turn | _further_fields(request, message, number, thought, choices)


def _further_fields(
    request: TextRequest, message: ChatMessage, number: int, thought: str | None, choices: Choices
) -> Json:
    return without_nulls(
        tool_call_id=message.tool_call_id,
        name=message.name,
        phase=message.phase,
        reasoning_content=thought,
        tool_calls=message.tool_calls and _calls(message.tool_calls, request.place(number, ".tool_calls")),
        tools=message.tools and sglang_tools(message.tools, choices, request.place(number, ".tools")),
        prefix=message.prefix,
    )


def _parts(
    request: TextRequest, number: int, role: str, content: list[str | Json]
) -> tuple[list[Json], list[str]]:
    parts, thoughts = [], []
    for part in content:
        match part:
            case {"type": "text", "text": str(text)}:
                parts.append(text_part(text))
            case {"type": "tool_reference", "name": str(name)}:
                parts.append({"type": "tool_reference", "name": name})
            case {"type": "thinking" | "reasoning", "thinking": str(text)} if role == "assistant":
                thoughts.append(text)
            case {"type": "thinking" | "reasoning", "text": str(text)} if role == "assistant":
                thoughts.append(text)
            case _ if is_media(part):
                raise needs_engine_for_media(request)
            case _:
                place = request.place(number, ".content")
                raise InvalidTextError(f"{place}: SGLang takes only parts of type text, and media")
    return parts, thoughts


def _calls(calls: list[Json], place: str) -> list[Json]:
    built = []
    for call in checked(calls, list[_Call], place):
        arguments: Any = call.function.arguments
        if isinstance(arguments, str) and not isinstance(
            arguments := parse_arguments(arguments, place), dict
        ):
            raise InvalidTextError(f"{place}: SGLang needs the arguments to be a JSON object")
        function = {"name": call.function.name, "arguments": arguments}
        built.append({"id": call.id, "index": call.index, "type": "function", "function": function})
    return built
