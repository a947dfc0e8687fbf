"""Turns the tools of a Responses request into those of a chat."""

from collections.abc import Iterator
from typing import Any

import msgspec

from kvindex.errors import InvalidTextError
from kvindex.tokenization.apis.fields import Json, checked, without_nulls
from kvindex.tokenization.profiles import VLLM_0_32, Choices

SEARCH = "tool_search"
_SEARCH_DESCRIPTION = "Search for tools that are not loaded yet and load the matching ones."
_SEARCH_SCHEMA = {
    "type": "object",
    "properties": {"query": {"type": "string", "description": "What to search the available tools for."}},
    "required": ["query"],
}
_FREEFORM = "The freeform text payload for this tool."


class _Format(msgspec.Struct):
    """The form of a custom tool's input."""

    type: str
    syntax: str | None = None
    definition: str = ""


class ResponseTool(msgspec.Struct):
    """One entry of `tools`, or of a namespace in it."""

    type: str
    name: str = ""
    description: str | None = None
    parameters: Any = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: _Format | None = None
    execution: str | None = None
    tools: "list[ResponseTool]" = []

    def __post_init__(self) -> None:
        if self.type in ("function", "custom", "namespace") and not self.name:
            raise ValueError(f"a {self.type} tool needs a name")
        if self.type == "function" and not isinstance(self.parameters, dict | None):
            raise ValueError("parameters must be an object")

    @property
    def grammar(self) -> _Format | None:
        return self.format if self.format and self.format.type == "grammar" else None


def read_tools(tools: object, place: str) -> list[ResponseTool]:
    return checked(tools or [], list[ResponseTool], place)


def with_added(tools: list[ResponseTool], added: list[ResponseTool]) -> list[ResponseTool]:
    """Add tools. One with a known type and name takes the old one's place, and namespaces are joined."""
    merged = list(tools)
    places = {(tool.type, tool.name): i for i, tool in reversed(list(enumerate(tools))) if tool.name}
    for tool in added:
        place = places.setdefault((tool.type, tool.name), len(merged)) if tool.name else len(merged)
        if place == len(merged):
            merged.append(tool)
        else:
            merged[place] = msgspec.structs.replace(tool, tools=with_added(merged[place].tools, tool.tools))
    return merged


def vllm_functions(tools: list[ResponseTool], choices: Choices, prefix: str = "") -> Iterator[Json]:
    """Yield the functions that vLLM shows to the model. The engine's own tools are not among them."""
    for number, tool in enumerate(tools):
        name, description, schema, defers = prefix + tool.name, tool.description, tool.parameters, None
        if tool.type == "namespace" and not prefix:
            yield from vllm_functions(tool.tools, choices, f"{name}__")
            continue
        if tool.type == "function":
            defers = tool.defer_loading
        elif tool.type == "custom" and choices.among(VLLM_0_32):
            if prefix:
                continue
            if tool.grammar:
                raise InvalidTextError(f"tools[{number}].format: this vLLM takes no grammar")
            schema = _custom_schema(_FREEFORM)
        elif tool.type == "custom":
            schema, defers = _custom_schema("The text payload for this tool."), tool.defer_loading
            if grammar := tool.grammar:
                rule = f"The `input` argument must match this {grammar.syntax} grammar:\n{grammar.definition}"
                description = f"{description}\n\n{rule}" if description else rule
        elif tool.type == SEARCH and tool.execution == "client" and not choices.among(VLLM_0_32):
            name, description, schema = SEARCH, description or _SEARCH_DESCRIPTION, schema or _SEARCH_SCHEMA
        else:
            continue
        options = without_nulls(strict=tool.strict if tool.type == "function" else None, defer_loading=defers)
        yield {"name": name, "description": description, "parameters": schema, **options}


def sglang_functions(tools: list[ResponseTool]) -> Iterator[Json]:
    """Yield the functions that SGLang shows to the model. It leaves namespaces out."""
    for tool in tools:
        description, schema = tool.description, tool.parameters
        if tool.type == "custom":
            rule = tool.grammar and (
                f"The payload must conform to this {tool.grammar.syntax or 'lark'} grammar:\n"
                + tool.grammar.definition
            )
            description = "\n\n".join(text for text in (description, rule) if text) or None
            schema = _custom_schema(_FREEFORM)
        if tool.type in ("function", "custom"):
            yield {
                "name": tool.name,
                "description": description,
                "parameters": schema,
                "strict": bool(tool.strict),
            }


def _custom_schema(description: str) -> Json:
    return {
        "type": "object",
        "properties": {"input": {"type": "string", "description": description}},
        "required": ["input"],
        "additionalProperties": False,
    }
