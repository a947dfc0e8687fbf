"""Converts a Responses request into a chat, as SGLang does."""

import base64
import json
import zlib

from kvindex.errors import InvalidTextError
from kvindex.tokenization.apis.fields import (
    Body,
    ChatMessage,
    Content,
    InputItem,
    Json,
    TextRequest,
    is_media,
    text_part,
    tool_call,
)
from kvindex.tokenization.apis.openai import SGLANG_EFFORTS, check_effort, sglang_variables
from kvindex.tokenization.apis.response_tools import read_tools, sglang_functions
from kvindex.tokenization.apis.responses import UNFINISHED, read_effort, read_items, required, unknown_item
from kvindex.tokenization.apis.tools import sglang_tools
from kvindex.tokenization.apis.traits import Traits
from kvindex.tokenization.profiles import SGLANG_1_0, Choices

_DEVELOPER_LABEL = "Developer instructions:"
_PACKED_REASONING = "sglang-reasoning-v1."
_MAX_PACKING = 50
"""How many times its packed size some reasoning may be. Prose is about three times."""


def read_sglang_responses(body: Body, choices: Choices, traits: Traits) -> TextRequest:
    messages = [ChatMessage("system", body.instructions)] if body.instructions else []
    runs: list[list[ChatMessage]] = []
    for number, item in enumerate(read_items(body)):
        if (message := _message(item, number, choices)) is None:
            continue
        if runs and _continues(runs[-1], message, choices):
            message.phase = message.phase or runs[-1][-1].phase
            runs[-1].append(message)
        else:
            runs.append([message])
    messages += [run[0] if len(run) == 1 else _joined(run) for run in runs]
    systems = [message for message in messages if message.role == "system"]
    is_in_order = not systems or (systems == messages[:1] and isinstance(systems[0].content, str))
    if not is_in_order and traits.sglang_merges_system:
        texts = [text for message in systems for text in _texts(message.content)]
        others = [message for message in messages if message.role != "system"]
        messages = [ChatMessage("system", "\n\n".join(texts)), *others] if texts else others
    effort = read_effort(body)
    if isinstance(body.reasoning, dict) and "effort" not in body.reasoning:
        effort = "medium"
    check_effort(effort, SGLANG_EFFORTS, "reasoning.effort")
    thinks = None if effort is None else effort != "none"
    request = TextRequest(
        messages=messages,
        cache_salt=body.cache_salt,
        tools=_tools(body, choices),
        chat_template_kwargs=sglang_variables(body.chat_template_kwargs, effort, thinks),
    )
    request.doubt = None if is_in_order else traits.doubt_about("input")
    return request


def _tools(body: Body, choices: Choices) -> list[Json] | None:
    functions, choice = list(sglang_functions(read_tools(body.tools, "tools"))), body.tool_choice
    if isinstance(choice, dict) and choice.get("type") in ("function", "custom"):
        nested = choice.get("function")
        if name := choice.get("name") or (isinstance(nested, dict) and nested.get("name")):
            functions, choice = [function for function in functions if function["name"] == name], "required"
    if choice == "required" and not functions:
        raise InvalidTextError("tool_choice: asks for a tool that is not in tools")
    tools = [{"function": function} for function in functions if choice != "none"]
    return sglang_tools(tools, choices, mends=False) or None


def _message(item: InputItem, number: int, choices: Choices) -> ChatMessage | None:
    kind = item.type
    if kind in ("function_call", "custom_tool_call"):
        arguments = (
            {"input": item.input or ""} if kind == "custom_tool_call" else _arguments(item, number, choices)
        )
        call = tool_call(item.call_id or item.id, required(item, number, "name"), arguments)
        return ChatMessage("assistant", tool_calls=[call])
    if kind in ("function_call_output", "custom_tool_call_output"):
        output = item.output
        if not isinstance(output, str | list | None):
            raise InvalidTextError(f"input[{number}].output: must be a text or a list of parts")
        if isinstance(output, list) and not (any(map(is_media, output)) and choices.among(SGLANG_1_0)):
            output = "".join(_texts(output))
        return ChatMessage("tool", output, tool_call_id=item.call_id)
    if kind == "reasoning":
        texts = [*filter(None, _texts(item.summary))] or [*filter(None, _texts(item.content))]
        thought = "\n".join(texts) or _unpacked(item.encrypted_content or "", number)
        return ChatMessage("assistant", reasoning_content=thought) if thought else None
    if kind not in (None, "message") or not item.role:
        raise unknown_item(item, number)
    message = item.as_message()
    if isinstance(item.content, list):
        message.content = [_part(part, number) for part in item.content]
    if item.role == "developer":
        message.role, message.content = "system", _labelled(message.content)
    return message


def _arguments(item: InputItem, number: int, choices: Choices) -> Json:
    try:
        arguments = json.loads(item.arguments or "{}") if isinstance(item.arguments, str) else item.arguments
    except (ValueError, RecursionError):
        arguments = None
    if isinstance(arguments, dict):
        return arguments
    if item.status not in UNFINISHED and choices.among(SGLANG_1_0):
        raise InvalidTextError(f"input[{number}].arguments: must be a JSON object")
    return {}


def _part(part: str | Json, number: int) -> str | Json:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return text_part(text)
    if not is_media(part):
        raise InvalidTextError(f"input[{number}].content: each must be a text part or an image")
    return part


def _texts(content: object) -> list[str]:
    if not isinstance(content, list):
        return [content] if isinstance(content, str) else []
    return [part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str)]


def _labelled(content: Content) -> Content:
    if not isinstance(content, list):
        return content if content is None else f"{_DEVELOPER_LABEL}\n{content}"
    if texts := _texts(content[:1]):
        return [text_part(f"{_DEVELOPER_LABEL}\n{texts[0]}"), *content[1:]]
    return [text_part(_DEVELOPER_LABEL), *content]


def _unpacked(content: str, number: int) -> str:
    """Return the reasoning that SGLang gave out as `encrypted_content`. It is only compressed."""
    if not content.startswith(_PACKED_REASONING):
        return ""
    unpacker = zlib.decompressobj()
    try:
        packed = base64.urlsafe_b64decode(content.removeprefix(_PACKED_REASONING))
        text = unpacker.decompress(packed, _MAX_PACKING * len(content))
        if unpacker.unconsumed_tail:
            raise InvalidTextError(f"input[{number}].encrypted_content: unpacks to too much text")
        return text.decode() if unpacker.eof else ""
    except (ValueError, zlib.error):
        return ""


def _continues(run: list[ChatMessage], message: ChatMessage, choices: Choices) -> bool:
    """Tell whether a message joins the assistant's turn before it. A change of phase may part them."""
    last = run[-1]
    if message.role != "assistant" or last.role != "assistant":
        return False
    if last.phase == message.phase or all(map(_is_only_reasoning, run)):
        return True
    is_only_call = message == ChatMessage("assistant", tool_calls=message.tool_calls)
    return last.phase == "commentary" and is_only_call and choices.among(SGLANG_1_0)


def _is_only_reasoning(message: ChatMessage) -> bool:
    return message == ChatMessage("assistant", reasoning_content=message.reasoning_content)


def _joined(run: list[ChatMessage]) -> ChatMessage:
    contents = [message.content for message in run if message.content not in (None, "")]
    split = next((i for i, content in enumerate(contents) if isinstance(content, list)), len(contents))
    text = "\n\n".join(map(str, contents[:split]))
    parts = [
        part
        for content in filter(None, [text, *contents[split:]])
        for part in (content if isinstance(content, list) else [text_part(content)])
    ]
    return ChatMessage(
        "assistant",
        parts if contents[split:] else text,
        run[0].name,
        reasoning_content="\n".join(m.reasoning_content for m in run if m.reasoning_content) or None,
        tool_calls=[call for message in run for call in message.tool_calls or ()] or None,
        phase=run[-1].phase,
    )
