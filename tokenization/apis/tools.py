"""Reshapes a chat's tools as each engine does. Templates print them, so key order and nulls matter."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from kvindex.tokenization.apis.fields import Json, checked, without_nulls
from kvindex.tokenization.profiles import SGLANG_1_0, Choices

_SGLANG_TYPES = {
    "string": "string|str|text|varchar|char|enum|uuid|date|datetime|time|timestamp"
    "|binary|blob|bytea|bytes|varbinary",
    "boolean": "boolean|bool",
    "integer": r"integer|bigint|smallint|tinyint|(u?int|long|short|unsigned)([0-9\[< \t].*)?",
    "number": r"number|double|decimal|real|numeric|(num|float)([0-9\[< \t].*)?",
    "array": r"array|arr|tuple|set|list([0-9\[< \t].*)?",
    "object": r"object|map|dict([0-9\[< \t].*)?",
    "null": "null",
}
"""JSON Schema's types, and the spellings that SGLang turns into them."""
_DEFINITIONS = ("$defs", "definitions")
_MAPS_OF_SCHEMAS = frozenset(["properties", "patternProperties", "dependentSchemas", *_DEFINITIONS])
_SCHEMAS = frozenset(
    [
        *("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalProperties", "not", "if", "then"),
        *("else", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    ]
)


class _Function(msgspec.Struct):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _Tool(msgspec.Struct):
    """One entry of a chat's `tools`."""

    function: _Function
    type: Literal["function"] = "function"
    defer_loading: bool | None = None

    def options(self) -> Json:
        own = self.function.defer_loading
        return without_nulls(
            strict=self.function.strict, defer_loading=self.defer_loading if own is None else own
        )


_Tools = list[_Tool]


def vllm_tools(tools: list[Json]) -> list[Json]:
    built = []
    for tool in checked(tools, _Tools, "tools"):
        source = tool.function
        function = {"name": source.name, "description": source.description, "parameters": source.parameters}
        deferred = without_nulls(defer_loading=tool.defer_loading)
        built.append({"type": "function", "function": function | tool.options(), **deferred})
    return built


def sglang_tools(
    tools: list[Json], choices: Choices, place: str = "tools", *, mends: bool = True
) -> list[Json]:
    """Reshape the tools. A function's keys keep the caller's order, and absent ones follow as nulls."""
    built = []
    for given, tool in zip(tools, checked(tools, _Tools, place), strict=True):
        source = tool.function
        schema = _mended(source.parameters) if mends else source.parameters
        fields = {
            "description": source.description,
            "name": source.name,
            "parameters": schema,
        } | tool.options()
        function = {key: None for key in given["function"] if key in fields} | fields
        entry: Json = {"type": "function", "function": function}
        if tool.defer_loading is not None or not choices.among(SGLANG_1_0):
            entry["defer_loading"] = tool.defer_loading
        built.append(entry)
    return built


def sglang_doubt(tools: list[Json] | None, choices: Choices) -> str | None:
    """Return a doubt if SGLang may copy definitions from within a tool's schema to its top."""
    for tool in tools or ():
        schema = tool["function"]["parameters"] or {}
        absent = [key for key in _DEFINITIONS if key not in schema]
        if any(key in inner for inner in _subschemas(schema) for key in absent) and choices.among(SGLANG_1_0):
            return "tools: SGLang rearranges a schema whose $defs are not at its top"
    return None


def _subschemas(schema: Json) -> Iterator[Json]:
    pending: list[Any] = [schema]
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, dict):
            yield node
            for key, value in node.items():
                if key in _SCHEMAS:
                    pending.append(value)
                elif key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                    pending += value.values()


def _mended(schema: Json | None) -> Json | None:
    """Return the schema with its types in their standard spelling."""
    if not schema or all(
        node["type"] == _type(node["type"]) for node in _subschemas(schema) if "type" in node
    ):
        return schema
    schema = msgspec.json.decode(msgspec.json.encode(schema), type=Json)
    for node in _subschemas(schema):
        if "type" in node:
            node["type"] = _type(node["type"])
    return schema


def _type(given: object) -> object:
    if isinstance(given, list) and all(isinstance(each, str) for each in given):
        return [*dict.fromkeys(map(_type, given))]
    if not isinstance(given, str) or given in _SGLANG_TYPES:
        return given
    word = given.partition("(")[0].strip().lower()
    return next((name for name, pattern in _SGLANG_TYPES.items() if re.fullmatch(pattern, word)), given)
