"""Converts an Anthropic Messages request into a chat, as SGLang does."""

from itertools import groupby

from kvindex.errors import EngineNeededError, InvalidTextError
from kvindex.tokenization.apis.anthropic import (
    Block,
    Options,
    as_content,
    call_of,
    image_part,
    read_content,
    read_system,
)
from kvindex.tokenization.apis.fields import (
    Body,
    ChatMessage,
    Json,
    TextRequest,
    checked,
    text_part,
    without_nulls,
)
from kvindex.tokenization.apis.tools import sglang_doubt, sglang_tools
from kvindex.tokenization.apis.traits import Traits
from kvindex.tokenization.backend import ENGINE_CAN
from kvindex.tokenization.profiles import REASONING_PARSER, SGLANG_1_0, Choices


def read_sglang_messages(body: Body, choices: Choices, traits: Traits) -> TextRequest:
    options, given = Options.of(body), body.messages or []
    chat = _Chat(read_system(body), choices, traits)
    last_user = max((number for number, message in enumerate(given) if message.role == "user"), default=-1)
    for number, message in enumerate(given):
        if not (message.clear_at == "next_user_message" and number < last_user and choices.among(SGLANG_1_0)):
            chat.add(message.role, read_content(message, number), number)
    variables: Json = {}
    if options.thinking:
        is_enabled = options.thinking.type != "disabled"
        if options.thinking.type == "between_tools":
            raise InvalidTextError("thinking.type: SGLang does not know between_tools")
        if is_enabled and not choices.among(REASONING_PARSER):
            raise InvalidTextError("thinking: SGLang needs a reasoning parser for it")
        if traits.thinking_switch and choices.among(REASONING_PARSER):
            variables[traits.thinking_switch] = is_enabled
    if options.output_config and (effort := options.output_config.effort):
        variables["reasoning_effort"] = "max" if effort == "xhigh" else effort
    top = [ChatMessage("system", "\n".join(chat.top))] if chat.top else []
    request = TextRequest(
        messages=top + chat.messages,
        cache_salt=body.cache_salt,
        tools=_tools(options, choices),
        chat_template_kwargs=variables,
    )
    request.doubt = chat.doubt or sglang_doubt(request.tools, choices)
    if options.thinking:
        request.doubt = request.doubt or traits.doubt_about("thinking")
        if not traits.sglang_knows_switch and choices.among(REASONING_PARSER):
            request.doubt = "thinking: SGLang's reasoning parser decides how the template is told"
    return request


def _tools(options: Options, choices: Choices) -> list[Json] | None:
    tools, choice = [], options.tool_choice
    for number, tool in enumerate(options.tools or ()):
        if tool.type not in (None, "custom") or (
            choice and choice.type == "tool" and choice.name != tool.name
        ):
            continue
        function: Json = {"name": tool.name}
        if tool.description is not None or not choices.among(SGLANG_1_0):
            function["description"] = tool.description or ""
        function |= {"parameters": tool.schema(f"tools[{number}]"), "strict": bool(tool.strict)}
        tools.append(
            {"type": "function", "function": function, **without_nulls(defer_loading=tool.defer_loading)}
        )
    if choice and choice.type in ("any", "tool") and not tools:
        raise InvalidTextError("tool_choice: asks for a tool that is not in tools")
    return None if choice and choice.type == "none" else sglang_tools(tools, choices) or None


class _Chat:
    """The messages so far, and the texts of the system message that goes before them."""

    def __init__(self, system: str | list[Block], choices: Choices, traits: Traits) -> None:
        if isinstance(system, str):
            self.top = [system] if system.strip() else []
        else:
            self.top = [block.text for block in system if block.type == "text" and block.text]
        self.messages: list[ChatMessage] = []
        self.doubt: str | None = None
        self._choices, self._traits = choices, traits
        self._has_begun = False

    def add(self, role: str, content: str | list[Block], number: int) -> None:
        if role != "system":
            self._has_begun = True
        else:
            self._check_tool_changes(content, number)
            self.doubt = self.doubt or self._traits.doubt_about(f"messages[{number}]")
        if role == "system" and self._traits.sglang_merges_system:
            self._merge_system(content)
        elif isinstance(content, str):
            self.messages.append(ChatMessage(role, content))
        else:
            self._add_blocks(ChatMessage(role), content, number)

    def _check_tool_changes(self, content: str | list[Block], number: int) -> None:
        kinds = set() if isinstance(content, str) else {block.type for block in content}
        if "tool_removal" in kinds:
            raise InvalidTextError(f"messages[{number}].content: SGLang does not take tool_removal")
        if "tool_addition" in kinds:
            raise EngineNeededError(
                f"messages[{number}].content: only code renders a tool_addition; {ENGINE_CAN}"
            )

    def _merge_system(self, content: str | list[Block]) -> None:
        texts = [content] if isinstance(content, str) else [b.text or "" for b in content if b.type == "text"]
        if not (text := "\n".join(filter(None, map(str.strip, texts)))):
            return
        if not self._has_begun or not self._choices.among(SGLANG_1_0):
            self.top.append(text)
            return
        note, last = f"<system>{text}</system>", self.messages[-1] if self.messages else None
        if last is None or last.role not in ("user", "tool"):
            self.messages.append(ChatMessage("user", note))
        elif isinstance(last.content, list):
            last.content.append(text_part(note))
        else:
            last.content = f"{last.content}\n\n{note}" if last.content else note

    def _add_blocks(self, message: ChatMessage, blocks: list[Block], number: int) -> None:
        parts = self._thinking(message, blocks, number) if message.role == "assistant" else []
        calls = []
        for index, block in enumerate(blocks):
            if block.type == "tool_use":
                calls.append(call_of(block))
            elif block.type != "tool_result":
                parts += _parts(block)
            elif message.role == "user":
                if parts:
                    self.messages.append(ChatMessage("user", as_content(parts)))
                parts, call_id = [], block.tool_use_id or block.id or ""
                result = _result_parts(block, f"messages[{number}].content[{index}].content")
                groups = [[*run] for _, run in groupby(result, lambda part: part["type"] == "tool_reference")]
                self.messages += [
                    ChatMessage("tool", as_content(g) or "", tool_call_id=call_id) for g in groups or [[]]
                ]
            else:
                result = _result_parts(block, f"messages[{number}].content[{index}].content")
                parts.append(text_part("Tool result: " + "\n".join(p["text"] for p in result if "text" in p)))
        if parts or calls or message.role != "user":
            message.content, message.tool_calls = as_content(parts) or "", calls or None
            self.messages.append(message)

    def _thinking(self, message: ChatMessage, blocks: list[Block], number: int) -> list[Json]:
        """Give the message its reasoning, or return the part that stands for it."""
        if any(block.type == "redacted_thinking" for block in blocks):
            raise InvalidTextError(f"messages[{number}].content: SGLang does not take redacted_thinking")
        thought = "\n".join(block.thinking for block in blocks if block.type == "thinking" and block.thinking)
        if not thought or not self._choices.among(REASONING_PARSER):
            return []
        self.doubt = self.doubt or self._traits.doubt_about(f"messages[{number}]")
        if self._traits.reads_reasoning_content and self._choices.among(SGLANG_1_0):
            message.reasoning_content = thought
            return []
        if not self._traits.has_think_tags:
            self.doubt = f"messages[{number}]: SGLang puts thinking between the tags of its reasoning parser"
        return [text_part(f"<think>{thought}\n</think>")]


def _parts(block: Block) -> list[Json]:
    if block.type == "text" and block.text is not None:
        return [text_part(block.text)]
    if block.type == "image" and block.source:
        return [image_part(block.source)]
    if block.type != "search_result":
        return []
    source, content = block.source, block.content
    if isinstance(source, dict):
        source = source.get("url") or source.get("text")
    if isinstance(content, list):
        content = "\n".join(str(p["text"]) for p in content if p.get("type") == "text" and p.get("text"))
    lines = {"Title": block.title, "Source": source, "Content": content}
    text = "\n".join(f"{label}: {value}" for label, value in lines.items() if value)
    return [text_part(text)] if text else []


def _result_parts(block: Block, place: str) -> list[Json]:
    if not isinstance(block.content, list):
        return [text_part(block.content or "")]
    parts = []
    for item in checked(block.content, list[Block], place):
        if item.type == "tool_reference" and (name := item.tool_name or item.name):
            parts.append({"type": "tool_reference", "name": name})
        elif item.type != "text" or item.text:
            parts += _parts(item)
    return parts
