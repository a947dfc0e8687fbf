"""Converts an Anthropic Messages request into a chat, as vLLM does."""

import json
from typing import Literal

import msgspec

from kvindex.errors import InvalidTextError
from kvindex.tokenization.apis.fields import (
    BILLING_LINE,
    Body,
    ChatMessage,
    Content,
    Json,
    TextRequest,
    checked,
    lone_text,
    text_part,
    tool_call,
    without_nulls,
)
from kvindex.tokenization.apis.traits import Traits
from kvindex.tokenization.profiles import VLLM_0_32, Choices

_BLOCKS = frozenset(
    ["text", "image", "tool_use", "tool_result", "tool_reference", "thinking", "redacted_thinking"]
)
_TOOL_CHANGES = ("tool_addition", "tool_removal")


class Block(msgspec.Struct, gc=False):
    """One block of a message's content."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: str | list[Json] | None = None
    source: str | Json | None = None
    title: str | None = None
    tool_name: str | None = None
    tool: Json | None = None


class MessagesTool(msgspec.Struct):
    """One entry of `tools`. One with a type of its own is run by Anthropic's servers, and has no schema."""

    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def schema(self, place: str) -> Json:
        if self.input_schema is None:
            raise InvalidTextError(f"{place}.input_schema: the engine needs one")
        return self.input_schema if "type" in self.input_schema else self.input_schema | {"type": "object"}


class _Thinking(msgspec.Struct):
    """A request's `thinking`."""

    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = None


class _OutputConfig(msgspec.Struct):
    """A request's `output_config`."""

    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class _ToolChoice(msgspec.Struct):
    """A request's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None


class Options(msgspec.Struct):
    """The fields beside the messages, with their shapes in this kind of request."""

    tools: list[MessagesTool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None

    @classmethod
    def of(cls, body: Body) -> "Options":
        if body.messages is None:
            raise InvalidTextError("messages: a Messages request needs them")
        return checked({name: getattr(body, name) for name in cls.__struct_fields__}, cls, "")


_Blocks = list[Block]


def read_content(message: ChatMessage, number: int) -> str | list[Block]:
    if message.role not in ("user", "assistant", "system"):
        raise InvalidTextError(f"messages[{number}].role: must be user, assistant or system")
    if isinstance(message.content, str):
        return message.content
    if (text := lone_text(message.content, "text")) is not None:
        return [Block("text", text)]
    return checked(message.content, _Blocks, f"messages[{number}].content")


def read_system(body: Body) -> str | list[Block]:
    return body.system if isinstance(body.system, str) else checked(body.system or [], _Blocks, "system")


def image_part(source: object) -> Json:
    source = source if isinstance(source, dict) else {}
    data = f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data', '')}"
    return {
        "type": "image_url",
        "image_url": {"url": source.get("url", "") if source.get("type") == "url" else data},
    }


def as_content(parts: list[Json]) -> Content:
    """Return a lone text as a string, as both engines do."""
    return parts[0]["text"] if len(parts) == 1 and parts[0]["type"] == "text" else [*parts] or None


def call_of(block: Block) -> Json:
    return tool_call(block.id or "", block.name or "", json.dumps(block.input or {}))


def read_messages(body: Body, choices: Choices, traits: Traits) -> TextRequest:
    options, system = Options.of(body), read_system(body)
    top = [system if isinstance(system, str) else _system_text(system)]
    messages: list[ChatMessage] = []
    changes: list[tuple[Block, str]] = []
    doubt = None
    for number, message in enumerate(body.messages or ()):
        role = message.role
        if role in ("user", "assistant") and (text := lone_text(message.content, "text")):
            messages.append(ChatMessage(role, text))
            continue
        content = read_content(message, number)
        if role == "system":
            place = f"messages[{number}]"
            if not isinstance(content, str):
                changes += [(block, f"{place}.content") for block in content if block.type in _TOOL_CHANGES]
            if text := _system_text(content):
                doubt = doubt or (traits.doubt_about(place) if number or top[0] else None)
                if traits.vllm_merges_system:
                    top.append(text)
                else:
                    messages.append(ChatMessage(role, text))
        elif isinstance(content, str):
            messages.append(ChatMessage(role, content))
        else:
            _add_blocks(messages, role, content, number, choices)
    if any(top):
        messages.insert(0, ChatMessage("system", "".join(top)))
    effort: str | None = options.output_config.effort if options.output_config else None
    if options.thinking and _is_disabled(options.thinking, choices):
        effort, doubt = traits.disabled_effort, doubt or traits.doubt_about("thinking")
    request = TextRequest(
        messages=messages,
        cache_salt=body.cache_salt,
        tools=_tools(options.tools, changes, choices),
        reasoning_effort=effort,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    choice, names = options.tool_choice, (tool["function"]["name"] for tool in request.tools or ())
    if choice and choice.type == "tool" and request.tools and choice.name not in names:
        raise InvalidTextError("tool_choice: asks for a tool that is not in tools")
    request.doubt = doubt
    return request


def _is_disabled(thinking: _Thinking, choices: Choices) -> bool:
    if thinking.type == "enabled" and (thinking.budget_tokens or 0) < 1024:
        raise InvalidTextError("thinking.budget_tokens: must be at least 1024")
    if thinking.type == "between_tools" and choices.among(VLLM_0_32):
        raise InvalidTextError("thinking.type: this vLLM does not know between_tools")
    return thinking.type in ("disabled", "between_tools")


def _system_text(content: str | list[Block]) -> str:
    texts = (
        [content] if isinstance(content, str) else [block.text for block in content if block.type == "text"]
    )
    return "".join(text for text in texts if text and not text.startswith(BILLING_LINE))


def _add_blocks(
    messages: list[ChatMessage], role: str, blocks: list[Block], number: int, choices: Choices
) -> None:
    parts, calls, thoughts = [], [], []
    for index, block in enumerate(blocks):
        kind = block.type
        if kind == "text" and block.text:
            parts.append(text_part(block.text))
        elif kind == "tool_use":
            calls.append(call_of(block))
        elif kind == "tool_result" and role == "user":
            messages += _result(block, f"messages[{number}].content[{index}]", choices)
        elif kind == "tool_result":
            parts.append(text_part(f"Tool result: {block.content or ''}"))
        elif kind == "thinking" and block.thinking is not None:
            thoughts.append(block.thinking)
        elif kind == "image" and block.source:
            parts.append(image_part(block.source))
        elif kind not in _BLOCKS:
            raise InvalidTextError(
                f"messages[{number}].content[{index}].type: vLLM does not take {kind!r:.60} here"
            )
    if parts or role != "user":
        thought = "".join(thoughts) if thoughts else None
        messages.append(ChatMessage(role, as_content(parts), reasoning=thought, tool_calls=calls or None))


def _result(block: Block, place: str, choices: Choices) -> list[ChatMessage]:
    call_id = block.tool_use_id or ""
    if not isinstance(block.content, list):
        return [ChatMessage("tool", block.content or "", tool_call_id=call_id)]
    items = checked(block.content, _Blocks, f"{place}.content")
    text = "\n".join(item.text or "" for item in items if item.type == "text")
    images: list[str | Json] = [image_part(item.source) for item in items if item.type == "image"]
    names = [item.tool_name or item.name for item in items if item.type == "tool_reference"]
    references: list[str | Json] = [{"type": "tool_reference", "name": name} for name in names if name]
    messages = [ChatMessage("tool", text, tool_call_id=call_id)]
    if images:
        messages.append(ChatMessage("user", images))
    if references and choices.among(VLLM_0_32):
        messages.append(ChatMessage("tool", references, tool_call_id=call_id))
    elif references:
        messages[0].content = [*references, text_part(text)] if text else references
    return messages


def _tools(
    tools: list[MessagesTool] | None, changes: list[tuple[Block, str]], choices: Choices
) -> list[Json] | None:
    if tools is None and not changes:
        return None
    functions = [_function(tool, f"tools[{number}]", choices) for number, tool in enumerate(tools or ())]
    if changes:
        functions = _changed(functions, changes, choices)
    return [{"type": "function", "function": function} for function in functions]


def _function(tool: MessagesTool, place: str, choices: Choices) -> Json:
    schema = tool.schema(place)
    if tool.type not in (None, "custom") and not choices.among(VLLM_0_32):
        raise InvalidTextError(f"{place}.type: vLLM takes only custom tools")
    options = without_nulls(strict=tool.strict, defer_loading=tool.defer_loading)
    return {"name": tool.name, "description": tool.description, "parameters": schema, **options}


def _changed(functions: list[Json], changes: list[tuple[Block, str]], choices: Choices) -> list[Json]:
    """Apply additions and removals in order. A tool that comes back keeps its place."""
    by_name = {function["name"]: function for function in functions}
    is_removed = {}
    for block, place in changes:
        match block.tool:
            case {"type": "tool_definition", "definition": definition} if block.type == "tool_addition":
                function = _function(checked(definition, MessagesTool, place), place, choices)
                by_name[name := function["name"]] = function
            case {"type": "tool_reference", "name": str(name)} if name in by_name:
                if block.type == "tool_addition":
                    by_name[name].pop("defer_loading", None)
            case _:
                raise InvalidTextError(f"{place}: a {block.type} must name a tool that is in tools")
        is_removed[name] = block.type == "tool_removal"
    return [function for name, function in by_name.items() if not is_removed.get(name)]
