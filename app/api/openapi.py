"""What FastAPI cannot see of the OpenAPI description: most bodies and replies, keys and examples."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import msgspec
from fastapi.routing import APIRoute
from pydantic import BaseModel

from kvindex._bodies import PACKED
from kvindex.app.api.access import OPEN_PATHS, Key, flags_of, keys_that_open
from kvindex.app.api.replies import JSON
from kvindex.app.bodies import IDS_SCHEMA, ScoreBody
from kvindex.tokenization.apis.fields import TextRequest

ABOUT = (
    "kvindex ranks LLM engines by how much of a prompt they have cached. The examples name a model and a pod "
    "of this fleet, if it has any. Their prompts are made up, so they match once an engine has served them."
)
_KEY_SCHEME = {
    "type": "http",
    "scheme": "bearer",
    "description": "The service's `--api-key`, `--read-key` or `--score-key`, if it was started with any.",
}
_REFERENCE = "#/components/schemas/{name}"
_PACKED_SCHEMA = {
    "type": "string",
    "format": "binary",
    "description": "The other fields as JSON on one line, a line feed, and the ids as little-endian uint32",
}


class Schemas:
    """Describes msgspec's and pydantic's types, and gathers the components that the descriptions refer to."""

    def __init__(self) -> None:
        self.components: dict[str, Any] = {}

    def operation(self, body: Any, reply: Any) -> dict[str, Any]:
        """Return the part of an operation that describes its body and its reply, where it has them."""
        operation: dict[str, Any] = {}
        if body:
            content = self.content(body)
            if issubclass(body, ScoreBody):
                self._add_text_fields(body.__name__)
                content[PACKED] = {"schema": _PACKED_SCHEMA}
            operation["requestBody"] = {"required": True, "content": content}
        if reply:
            operation["responses"] = {"200": {"content": self.content(reply)}}
        return operation

    def content(self, kind: Any) -> dict[str, Any]:
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            self.components[kind.__name__] = kind.model_json_schema()
            return {JSON: {"schema": {"$ref": _REFERENCE.format(name=kind.__name__)}}}
        (schema,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
        self.components = components | self.components
        return {JSON: {"schema": schema}}

    def _add_text_fields(self, name: str) -> None:
        """Add the fields that the tokenizer reads from a score's body."""
        self.content(TextRequest)
        fields = self.components.pop("TextRequest")["properties"]
        for prompt in ("prompt", "input"):
            fields[prompt]["anyOf"] += [IDS_SCHEMA, {"type": "array", "items": IDS_SCHEMA}]
        self.components[name]["properties"] |= fields


def describe_errors(causes: Mapping[int | str, str], **shared: Any) -> dict[int | str, dict[str, Any]]:
    """Return FastAPI's `responses` for errors with these statuses and causes."""
    return {status: {"description": cause, **shared} for status, cause in causes.items()}


def completed(
    declared: Mapping[str, Any], schemas: Schemas, examples: Mapping[str, Any], has_key: bool
) -> dict[str, Any]:
    """Return FastAPI's description with our schemas, the keys, and the examples by operation id.

    A service without a key calls it optional, so that a client made from it can ask one that has a key.
    """
    paths = deepcopy(declared["paths"])
    for path, operations in paths.items():
        for method, operation in operations.items():
            if path in OPEN_PATHS:
                operation["security"] = []
                del operation["responses"]["401"]
            else:
                operation["security"] = [{"key": []}] if has_key else [{"key": []}, {}]
                operation["description"] = _about_keys(keys_that_open(method.upper(), path), has_key)
            if example := examples.get(operation["operationId"]):
                body = operation.get("requestBody")
                (body["content"][JSON] if body else operation["parameters"][0])["example"] = example
    components = {"schemas": schemas.components, "securitySchemes": {"key": _KEY_SCHEME}}
    return {**declared, "paths": paths, "components": components}


def _about_keys(kinds: Key, has_key: bool) -> str:
    return f"{'It' if has_key else 'On a service with keys, it'} needs {flags_of(kinds)}."


def named_by_path(prefix: str) -> Callable[[APIRoute], str]:
    """Return the maker of operation ids for another project's API, such as `dynamo_query` for `/query`."""
    return lambda route: prefix + route.path.replace("/", "_")
