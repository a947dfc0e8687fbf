"""The OpenAPI paths of the peers' routes. Their schemas are written in place, so they need no components."""

from typing import Any

import msgspec

from kvindex.app.api.peers.dynamo.bodies import QueryBody, RegisterBody, UnregisterBody
from kvindex.app.api.peers.dynamo.overlap import QueryReply
from kvindex.app.api.peers.dynamo.routes import UNSUPPORTED
from kvindex.app.api.peers.dynamo.workers import WorkerInfo
from kvindex.app.api.peers.replies import WARNING_HEADER

TOKEN_IDS = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 2**32 - 1}}
_WARNINGS = {WARNING_HEADER: {"description": "The codes of any warnings", "schema": {"type": "string"}}}
_LLMD_ERRORS = {
    "400": "Plain text: a field is wrong",
    "413": "Plain text: past a limit",
    "500": "Plain text: the tokenizer or the store cannot answer",
}
_FORM_ERRORS = {
    "400": "Plain text: not JSON",
    "413": "Plain text: too large",
    "415": "Plain text: Content-Type is not application/json",
    "422": "Plain text: a field is missing or of the wrong type",
}


class _Completion(msgspec.Struct):
    """Any body of `/v1/score` will do."""

    model: str
    prompt: str


class _Chat(msgspec.Struct):
    """Any body of `/v1/score` will do. `conversation` may stand for `messages`."""

    model: str
    messages: list[dict[str, Any]]


def describe_peers() -> dict[str, Any]:
    return _tagged("llm-d", _llmd_paths()) | _tagged("Dynamo", _dynamo_paths())


def _llmd_paths() -> dict[str, Any]:
    scores = {"200": _answer(dict[str, float], headers=_WARNINGS), **_errors(_LLMD_ERRORS)}
    return {
        "/score_completions": _post("Each pod's weighted blocks of a prompt", _schema(_Completion), scores),
        "/score_chat_completions": _post("Each pod's weighted blocks of a chat", _schema(_Chat), scores),
    }


def _dynamo_paths() -> dict[str, Any]:
    query, done, errors = _schema(QueryBody), _answer(dict[str, str]), _errors(_FORM_ERRORS)
    query["properties"]["token_ids"] = TOKEN_IDS
    filters = [
        {"name": name, "in": "query", "schema": _schema(str)} for name in ("model_name", "routing_group")
    ]
    return {
        "/query": _post(
            "The tokens of a prefix that each worker holds",
            query,
            {"200": _answer(QueryReply, headers=_WARNINGS), **errors, **_errors({"404": "No such workers"})},
        ),
        "/register": _post(
            "Follow a worker's rank",
            _schema(RegisterBody),
            {"201": done, **errors, **_errors({"409": "It contradicts an earlier registration"})},
        ),
        "/unregister": _post(
            "Forget a worker, or one rank",
            _schema(UnregisterBody),
            {"200": done, **errors, **_errors({"404": "No such worker"})},
        ),
        "/workers": {
            "get": {
                "summary": "The registered workers",
                "parameters": filters,
                "responses": {"200": _answer(list[WorkerInfo])},
            }
        },
        "/health": {
            "get": {"summary": "The process answers", "responses": {"200": {"description": "Empty"}}}
        },
        **{
            path: {methods[0].lower(): {"summary": "Not supported", "responses": _errors({"501": advice})}}
            for path, (methods, advice) in UNSUPPORTED.items()
        },
    }


def _tagged(tag: str, paths: dict[str, Any]) -> dict[str, Any]:
    return {
        path: {method: {"tags": [tag], **operation} for method, operation in operations.items()}
        for path, operations in paths.items()
    }


def _post(summary: str, body: dict[str, Any], responses: dict[str, Any]) -> dict[str, Any]:
    request = {"required": True, "content": {"application/json": {"schema": body}}}
    return {"post": {"summary": summary, "requestBody": request, "responses": responses}}


def _answer(kind: object, **more: object) -> dict[str, Any]:
    return {"description": "The answer", "content": {"application/json": {"schema": _schema(kind)}}, **more}


def _errors(causes: dict[str, str]) -> dict[str, Any]:
    return {status: {"description": cause} for status, cause in causes.items()}


def _schema(kind: object) -> dict[str, Any]:
    (schema,), named = msgspec.json.schema_components([kind], ref_template="{name}")

    def in_place(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        return {key: in_place(value) for key, value in named.get(part.get("$ref", ""), part).items()}

    return dict(in_place(schema))
