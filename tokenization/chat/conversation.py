"""Reshapes a request's messages and tools into what vLLM hands to the template."""

import json
from typing import Any, TypeAlias

from kvindex.errors import EngineNeededError, InvalidTextError
from kvindex.tokenization.backend import ENGINE_CAN
from kvindex.tokenization.request import TEXT_FIELDS, ChatMessage, Tool

Turn: TypeAlias = dict[str, Any]

_MAX_ARGUMENT_VALUES = 1_000_000
# Some clients start the system prompt with this line, which differs for each request. vLLM removes it.
_BILLING_LINE = "x-anthropic-billing-header"


def build_conversation(messages: list[ChatMessage], *, as_parts: bool, knows_developer: bool) -> list[Turn]:
    turns = [_turn(message, i, as_parts) for i, message in enumerate(messages)]
    if not knows_developer and any(turn["role"] == "developer" for turn in turns):
        return _developer_as_system(turns)
    return turns


def build_tools(tools: list[Tool]) -> list[dict[str, Any]]:
    """Reshape the tools. Templates print them as JSON, so the order of the keys and the nulls matter."""
    built = []
    for tool in tools:
        source = tool.function
        function: dict[str, Any] = {
            "name": source.name,
            "description": source.description,
            "parameters": source.parameters,
        }
        defer_loading = tool.defer_loading if source.defer_loading is None else source.defer_loading
        function |= _without_nulls(strict=source.strict, defer_loading=defer_loading)
        built.append(
            {"type": "function", "function": function, **_without_nulls(defer_loading=tool.defer_loading)}
        )
    return built


def _without_nulls(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _turn(message: ChatMessage, number: int, as_parts: bool) -> Turn:
    role = message.role
    turn: Turn = {"role": role, "content": message.content}
    if as_parts or role == "system" or not isinstance(message.content, str):
        parts = _text_parts(message, f"messages[{number}]")
        if not as_parts:
            turn["content"] = "\n".join(part["text"] for part in parts if part["text"])
        else:
            turn["content"] = "\n".join(part["text"] for part in parts) if role == "tool" else parts
    if role == "assistant":
        if message.tool_calls:
            turn["tool_calls"] = [
                _tool_call(call, f"messages[{number}].tool_calls") for call in message.tool_calls
            ]
        if (thought := message.thought) is not None:
            turn.update(reasoning=thought, reasoning_content=thought, thinking=thought)
    elif role == "tool" and message.tool_call_id is not None:
        turn["tool_call_id"] = message.tool_call_id
    if message.name is not None or message.task is not None or role == "developer":
        tools = message.tools if role == "developer" else None
        turn |= _without_nulls(name=message.name, task=message.task, tools=tools)
    return turn


def _text_parts(message: ChatMessage, place: str) -> list[dict[str, Any]]:
    parts = []
    for part in [message.content] if isinstance(message.content, str) else message.content or []:
        if isinstance(part, str):
            text, others = part, {}
        else:
            kind = part.get("type")
            field = TEXT_FIELDS.get(kind) if isinstance(kind, str) else None
            if field is None:
                raise EngineNeededError(
                    f"{place}.content: only text parts can be tokenized here; {ENGINE_CAN}"
                )
            if not isinstance(part.get(field), str):
                raise InvalidTextError(f"{place}.content: a {kind} part needs a string in {field}")
            text = part[field]
            others = {
                key: value for key, value in part.items() if key not in ("type", "closed", *TEXT_FIELDS)
            }
        if (
            message.role == "system"
            and text.startswith(_BILLING_LINE)
            and not (text := text.partition("\n")[2])
        ):
            continue
        parts.append({"type": "text", "text": text, **others})
    return parts


def _tool_call(call: dict[str, Any], place: str) -> dict[str, Any]:
    function = call.get("function")
    if call.get("type", "function") != "function" or not isinstance(function, dict):
        raise InvalidTextError(f"{place}: each must be of type function, with a function object")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        if arguments.count(",") > _MAX_ARGUMENT_VALUES:
            raise InvalidTextError(f"{place}: arguments with more than {_MAX_ARGUMENT_VALUES} values")
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = None
    return call | {"function": function | {"arguments": arguments if isinstance(arguments, dict) else {}}}


def _developer_as_system(turns: list[Turn]) -> list[Turn]:
    for turn in turns:
        if turn["role"] == "developer":
            turn["role"] = "system"
            turn.pop("tools", None)
    if not any(turn["role"] == "system" for turn in turns[1:]):
        return turns
    contents = [turn["content"] for turn in turns if turn["role"] == "system"]
    texts = [c if isinstance(c, str) else "\n".join(part["text"] for part in c) for c in contents]
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(turn for turn in turns if turn["role"] != "system")]
