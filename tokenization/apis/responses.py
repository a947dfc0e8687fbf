"""Converts a Responses request into a chat, as vLLM does."""

import json

import msgspec

from kvindex.errors import InvalidTextError
from kvindex.tokenization.apis.fields import (
    TEXT_FIELDS,
    Body,
    ChatMessage,
    Content,
    InputItem,
    Json,
    TextRequest,
    checked,
    is_media,
    lone_text,
    text_part,
    tool_call,
    without_nulls,
)
from kvindex.tokenization.apis.openai import VLLM_EFFORTS, check_effort, history_in_engine
from kvindex.tokenization.apis.response_tools import (
    SEARCH,
    ResponseTool,
    read_tools,
    vllm_functions,
    with_added,
)
from kvindex.tokenization.apis.traits import Traits
from kvindex.tokenization.profiles import VLLM_0_32, Choices

UNFINISHED = ("incomplete", "in_progress")
_SINCE_0_36 = ("tool_search_call", "tool_search_output", "agent_message", "additional_tools")


class _Reasoning(msgspec.Struct):
    """A request's `reasoning`."""

    effort: str | None = None


def read_items(body: Body) -> list[InputItem]:
    """Return `input` as items, if the body holds the whole conversation."""
    for field in ("previous_response_id", "conversation"):
        if getattr(body, field) is not None:
            raise history_in_engine(field)
    if body.input is None or (body.input == [] and not body.instructions):
        raise InvalidTextError("input: a Responses request needs one")
    if isinstance(body.input, str):
        return [InputItem("user", body.input)]
    items = [item for item in body.input if not isinstance(item, str)]
    if len(items) < len(body.input):
        raise InvalidTextError("input: must be a text or a list of objects")
    return items


def unknown_item(item: InputItem, number: int) -> InvalidTextError:
    if item.type == "item_reference" or (item.type is None and item.id):
        return history_in_engine(f"input[{number}]")
    if item.type in (None, "message"):
        return InvalidTextError(f"input[{number}].role: a message needs one")
    return InvalidTextError(f"input[{number}].type: the engine does not take {item.type!r:.60}")


def required(item: InputItem, number: int, field: str) -> str:
    value = getattr(item, field)
    if not isinstance(value, str):
        raise InvalidTextError(f"input[{number}].{field}: a {item.type} needs a string here")
    return value


def read_effort(body: Body) -> str | None:
    return None if body.reasoning is None else checked(body.reasoning, _Reasoning, "reasoning").effort


def read_responses(body: Body, choices: Choices, traits: Traits) -> TextRequest:
    items, tools, effort = read_items(body), read_tools(body.tools, "tools"), read_effort(body)
    check_effort(effort, VLLM_EFFORTS, "reasoning.effort")
    if body.prompt is not None:
        raise InvalidTextError("prompt: vLLM takes none in a Responses request")
    last = None
    for number, item in enumerate(items):
        if item.type == "additional_tools" and not choices.among(VLLM_0_32):
            tools = with_added(tools, read_tools(item.tools, f"input[{number}].tools"))
        else:
            last = item
    functions = list(vllm_functions(tools, choices))
    if body.tool_choice is not None:
        _check_tool_choice(body.tool_choice, tools, items, choices)
    chat = _Chat(body.instructions, choices, traits, functions)
    for number, item in enumerate(items):
        chat.add(item, number)
    is_open = last is not None and last.type in (None, "message", "reasoning") and last.status in UNFINISHED
    request = TextRequest(
        messages=chat.messages,
        cache_salt=body.cache_salt,
        tools=[{"type": "function", "function": function} for function in functions] if tools else None,
        reasoning_effort=effort,
        chat_template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=not is_open,
        continue_final_message=is_open,
    )
    request.doubt = chat.doubt
    return request


def _check_tool_choice(
    choice: str | Json | None, tools: list[ResponseTool], items: list[InputItem], choices: Choices
) -> None:
    for number, item in enumerate(items):
        if item.type == "tool_search_output":  # The model may call what it has found, too.
            tools = [*tools, *read_tools(item.tools, f"input[{number}].tools")]
    if isinstance(choice, dict) and choice.get("type") in ("function", "custom"):
        names = [tool.name for tool in tools]
        names += [n for group in tools for t in group.tools for n in (t.name, f"{group.name}__{t.name}")]
        if not choice.get("name") or choice["name"] not in names:
            raise InvalidTextError("tool_choice: asks for a tool that is not in tools")
    elif choice == "required" and not any(vllm_functions(tools, choices)):
        raise InvalidTextError("tool_choice: needs a function in tools")


class _Chat:
    """The messages so far. An assistant's reasoning, text and calls are separate items, and join up here."""

    def __init__(
        self, instructions: str | None, choices: Choices, traits: Traits, functions: list[Json]
    ) -> None:
        self.messages = [ChatMessage("system", instructions)] if instructions else []
        self.doubt: str | None = None
        self._choices, self._traits, self._functions = choices, traits, functions

    def add(self, item: InputItem, number: int) -> None:
        kind = item.type
        if kind is None or kind == "message":
            self._add_message(item, number)
        elif kind in _SINCE_0_36 and self._choices.among(VLLM_0_32):
            if not item.role:
                raise unknown_item(item, number)
            self.messages.append(item.as_message())  # It takes any item with a role for a message.
            self.doubt = f"input[{number}]: this vLLM hands a {kind} item to the template unread"
        elif kind in ("function_call", "custom_tool_call", "tool_search_call"):
            message = self._assistant(None)
            message.tool_calls = message.tool_calls or []
            message.tool_calls.append(self._call(item, number))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            output = item.output if isinstance(item.output, str) else _parts(item.output, number, "output")
            self.messages.append(ChatMessage("tool", output, tool_call_id=required(item, number, "call_id")))
        elif kind == "reasoning":
            self._assistant("reasoning").reasoning = self._reasoning(item, number)
        elif kind == "tool_search_output":
            self.messages.append(ChatMessage("tool", self._found(item, number), tool_call_id=_id(item)))
        elif kind == "agent_message":
            self.messages.append(ChatMessage("user", _agent_parts(item, number)))
        elif kind != "additional_tools":
            raise unknown_item(item, number)

    def _add_message(self, item: InputItem, number: int) -> None:
        role, content = item.role, item.content
        if role == "user" and (text := lone_text(content, "input_text")):
            self.messages.append(ChatMessage(role, text, item.name))
        elif not role:
            raise unknown_item(item, number)
        elif role == "assistant" and content == [] and self._choices.among(VLLM_0_32):
            self.messages.append(ChatMessage(role, content))
        elif role == "assistant":
            text = content if isinstance(content, str) else _first_text(content, number, "content")
            self._assistant("content").content = text
        elif role not in ("user", "system", "developer"):
            raise InvalidTextError(f"input[{number}].role: must be user, assistant, system or developer")
        else:
            content = content if isinstance(content, str) else _parts(content, number, "content")
            self.messages.append(ChatMessage(role, content, item.name))

    def _assistant(self, field: str | None) -> ChatMessage:
        """Return the last message if it is an assistant's that lacks this field, and else a new one."""
        last = self.messages[-1] if self.messages else None
        if last is None or last.role != "assistant" or (field and getattr(last, field) is not None):
            self.messages.append(last := ChatMessage("assistant"))
        return last

    def _call(self, item: InputItem, number: int) -> Json:
        if item.type == "tool_search_call":
            arguments = (
                item.arguments if isinstance(item.arguments, str) else json.dumps(item.arguments or {})
            )
            return tool_call(_id(item), SEARCH, arguments)
        name, is_custom = required(item, number, "name"), item.type == "custom_tool_call"
        if item.namespace and not (is_custom and self._choices.among(VLLM_0_32)):
            name = f"{item.namespace}__{name}"
        if is_custom:
            arguments = json.dumps({"input": required(item, number, "input")})
        else:
            arguments = required(item, number, "arguments")
        return tool_call(required(item, number, "call_id"), name, arguments)

    def _reasoning(self, item: InputItem, number: int) -> str:
        if item.encrypted_content:
            raise InvalidTextError(f"input[{number}].encrypted_content: vLLM cannot read it")
        if item.summary is None and self._choices.among(VLLM_0_32):
            raise InvalidTextError(f"input[{number}].summary: a reasoning item needs a list here")
        if item.content:
            return _first_text(item.content, number, "content")
        return _first_text(item.summary, number, "summary")

    def _found(self, item: InputItem, number: int) -> Content:
        """Return a tool search's result: references if the template can expand them, else the schemas."""
        tools = [tool for tool in read_tools(item.tools, f"input[{number}].tools") if tool.type != SEARCH]
        found = list(vllm_functions(tools, self._choices))
        if found and {each["name"] for each in found} <= {each["name"] for each in self._functions}:
            self.doubt = self._traits.doubt_about(f"input[{number}]")
            if self._traits.expands_tool_references:
                return [{"type": "tool_reference", "name": each["name"]} for each in found]
        schemas = [
            without_nulls(
                name=f["name"], parameters=f["parameters"], type="function", description=f["description"]
            )
            for f in found
        ]
        return "\n".join(json.dumps(schema, ensure_ascii=False) for schema in schemas)


def _id(item: InputItem) -> str:
    return item.call_id or item.id or ""


def _first_text(parts: object, number: int, field: str) -> str:
    if not parts:
        return ""
    text = parts[0].get("text") if isinstance(parts, list) and isinstance(parts[0], dict) else None
    if not isinstance(text, str):
        raise InvalidTextError(f"input[{number}].{field}[0].text: must be a string")
    return text


def _parts(parts: object, number: int, field: str) -> Content:
    if not isinstance(parts, list):
        raise InvalidTextError(f"input[{number}].{field}: must be a text or a list of parts")
    for index, part in enumerate(parts):
        name = TEXT_FIELDS.get(str(part.get("type"))) if isinstance(part, dict) else None
        if not (isinstance(part.get(name), str) if name else is_media(part)):
            raise InvalidTextError(f"input[{number}].{field}[{index}]: must be a text part or an image")
    return parts


def _agent_parts(item: InputItem, number: int) -> Content:
    texts = []
    for index, part in enumerate(item.content or ()):
        match part:
            case {"type": "input_text", "text": str(text)}:
                texts.append(text)
            case {"type": "encrypted_content", "encrypted_content": str(text)}:
                texts.append(text)
            case {"type": "input_image"}:
                return item.content
            case _:
                raise InvalidTextError(f"input[{number}].content[{index}]: must be a text part or an image")
    return [text_part("".join(texts))] if texts else []
