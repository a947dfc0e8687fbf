"""The OpenAPI schemas of the bodies and replies that FastAPI neither parses nor encodes."""

from collections.abc import Mapping
from typing import Any

import msgspec
from pydantic import BaseModel

from kvindex.app.api.replies import JSON
from kvindex.app.bodies import IDS_SCHEMA, PACKED, ScoreBody
from kvindex.tokenization.request import TextRequest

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
            if example := getattr(body, "example", None):
                content[JSON]["example"] = example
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
        fields["prompt"]["anyOf"].append(IDS_SCHEMA)
        self.components[name]["properties"] |= fields


def describe_errors(causes: Mapping[int | str, str], **shared: Any) -> dict[int | str, dict[str, Any]]:
    """Return FastAPI's `responses` for errors with these statuses and causes."""
    return {status: {"description": cause, **shared} for status, cause in causes.items()}
