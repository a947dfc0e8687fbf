"""Reshapes a chat into the variables that vLLM hands to the template."""

import json

from kvindex.errors import EngineNeededError, InvalidTextError
from kvindex.tokenization.apis.fields import (
    BILLING_LINE,
    TEXT_FIELDS,
    ChatMessage,
    Json,
    TextRequest,
    is_media,
    without_nulls,
)
from kvindex.tokenization.backend import ENGINE_CAN, Api
from kvindex.tokenization.profiles import VLLM_0_32, Choices

_MAX_ARGUMENT_VALUES = 1_000_000
_RESERVED_VARIABLES = frozenset(["messages", "conversation", "chat_template", "tokenize"])
_TOKENIZER_OPTIONS = frozenset(["padding", "max_length", "tokenizer_kwargs", "return_dict", "return_tensors"])
_NOT_VARIABLES = _TOKENIZER_OPTIONS | {"truncation", "continue_final_message", "return_assistant_tokens_mask"}
_CALL_KEYS: Json = {"id": None, "function": None, "type": "function"}
_KNOWN_PART_FIELDS = frozenset(["type", "closed", "name", "data", "uuid", *TEXT_FIELDS.values()])


def needs_engine_for_media(request: TextRequest) -> EngineNeededError:
    return EngineNeededError(f"{request.media_place()}: only text parts can be tokenized here; {ENGINE_CAN}")


def own_variables(given: Json) -> Json:
    """Return those of `chat_template_kwargs` that transformers passes on to the template."""
    if reserved := given.keys() & _RESERVED_VARIABLES:
        raise InvalidTextError(f"chat_template_kwargs: may not set {', '.join(sorted(reserved))}")
    return {name: value for name, value in given.items() if name not in _NOT_VARIABLES}


def parse_arguments(text: str, place: str) -> object:
    """Parse a tool call's arguments. Return None if they are not JSON."""
    if text.count(",") > _MAX_ARGUMENT_VALUES:
        raise InvalidTextError(f"{place}: arguments with more than {_MAX_ARGUMENT_VALUES} values")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def build_variables(request: TextRequest, choices: Choices) -> Json:
    """Return all but the messages."""
    variables: Json = {"tools": request.tools, "documents": None}
    if given := request.template_variables:
        if (options := given.keys() & _TOKENIZER_OPTIONS) and not choices.among(VLLM_0_32):
            raise InvalidTextError(f"chat_template_kwargs: may not set {', '.join(sorted(options))}")
        for name, value in own_variables(given).items():
            may_keep_unset = request.api is Api.RESPONSES and name not in variables
            if value not in (None, "auto") or (may_keep_unset and not choices.among(VLLM_0_32)):
                variables[name] = value
    variables["add_generation_prompt"] = request.adds_generation_prompt
    return variables


def build_conversation(
    request: TextRequest, choices: Choices, *, as_parts: bool, knows_developer: bool
) -> list[Json]:
    turns, has_developer = [], False
    for number, message in enumerate(request.messages or ()):
        role, content = message.role, message.content
        if (
            not as_parts
            and type(content) is str
            and message.name is message.task is None
            and (
                role == "user"
                or (
                    role == "assistant"
                    and not message.tool_calls
                    and message.reasoning is message.reasoning_content is message.refusal is None
                )
            )
        ):
            turns.append({"role": role, "content": content})  # Most are this plain.
        else:
            turns.append(_turn(request, message, number, as_parts, choices))
            has_developer |= role == "developer"
    return _developer_as_system(turns) if has_developer and not knows_developer else turns


def _turn(request: TextRequest, message: ChatMessage, number: int, as_parts: bool, choices: Choices) -> Json:
    role, content = message.role, message.content
    if not content and message.refusal and role == "assistant" and not choices.among(VLLM_0_32):
        content = message.refusal
    turn: Json = {"role": role, "content": content}
    if as_parts or role == "system" or not isinstance(content, str):
        parts = _parts(request, number, role, [content] if isinstance(content, str) else content or [])
        if not as_parts:
            turn["content"] = "\n".join(filter(None, (part.get("text", part.get("name")) for part in parts)))
        elif role == "tool" and all("text" in part for part in parts):
            turn["content"] = "\n".join(part["text"] for part in parts)
        else:
            turn["content"] = parts
    if role == "assistant":
        if message.tool_calls:
            turn["tool_calls"] = [_tool_call(call, request, number) for call in message.tool_calls]
        if (thought := message.thought) is not None:
            turn.update(reasoning=thought, reasoning_content=thought)
    elif role == "tool" and message.tool_call_id is not None:
        turn["tool_call_id"] = message.tool_call_id
    if message.name is not None or message.task is not None:
        turn |= without_nulls(name=message.name, task=message.task)
    if role == "developer":
        turn["tools"] = message.tools
    return turn


def _parts(request: TextRequest, number: int, role: str, content: list[str | Json]) -> list[Json]:
    parts = []
    for part in content:
        if isinstance(part, str):
            kind, text, others = "text", part, {}
        elif is_media(part):
            raise needs_engine_for_media(request)
        elif (field := TEXT_FIELDS.get(kind := str(part["type"]))) is None:
            raise InvalidTextError(f"{request.place(number, '.content')}: vLLM takes no {kind!r:.60} part")
        elif not isinstance(part.get(field), str):
            raise InvalidTextError(
                f"{request.place(number, '.content')}: a {kind} part needs a string in {field}"
            )
        else:
            text, others = part[field], {key: part[key] for key in part if key not in _KNOWN_PART_FIELDS}
        if role == "system" and kind == "text" and text.startswith(BILLING_LINE):
            if text := text.partition("\n")[2]:
                parts.append({"type": "text", "text": text, **others})
        elif kind == "tool_reference":
            parts.append({"type": kind, "name": text})
        else:
            parts.append({"type": "text", "text": text, **others})
    return parts


def _tool_call(call: Json, request: TextRequest, number: int) -> Json:
    function, place = call.get("function"), request.place(number, ".tool_calls")
    if call.get("type", "function") != "function" or not isinstance(function, dict):
        raise InvalidTextError(f"{place}: each must be of type function, with a function object")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        arguments = parse_arguments(arguments, place)
    arguments = arguments if isinstance(arguments, dict) else {}
    # Some templates print a call whole. vLLM's types put their own keys first, in this order.
    order = {} if request.api is Api.RESPONSES else {"arguments": None}
    function = {**order, **function, "arguments": arguments}
    return _CALL_KEYS | call | {"function": function}


def _developer_as_system(turns: list[Json]) -> list[Json]:
    for turn in turns:
        if turn["role"] == "developer":
            turn["role"] = "system"
            del turn["tools"]
    if not any(turn["role"] == "system" for turn in turns[1:]):
        return turns
    contents = [turn["content"] for turn in turns if turn["role"] == "system"]
    texts = [c if isinstance(c, str) else "\n".join(p["text"] for p in c if "text" in p) for c in contents]
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(turn for turn in turns if turn["role"] != "system")]
