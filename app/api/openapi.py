"""The OpenAPI description, made from the very types that decode requests and encode replies."""

from typing import Any

import msgspec
from fastapi import FastAPI

from kvindex.app.api.body import ScoreBody
from kvindex.app.api.dashboard.overview import Overview
from kvindex.app.api.errors import ErrorReply
from kvindex.app.api.exchange import PACKED
from kvindex.app.api.handlers import DetokenizeReply, ScoreReply, TokenizeReply
from kvindex.app.api.peers.openapi import TOKEN_IDS, describe_peers
from kvindex.app.api.routing import ClaimBody, ClaimReply, FeedbackReply, RouteBody, RouteReply
from kvindex.app.api.state_routes import EngineBody
from kvindex.app.monitoring.feedback import FeedbackBody
from kvindex.indexer.explaining.types import Explanation
from kvindex.indexer.index.status import PodStatus
from kvindex.tokenization.backend import ModelInfo
from kvindex.tokenization.request import TextRequest

_SCORE_BODIES = "ScoreBody", "ClaimBody", "RouteBody"
_PACKED = {
    "type": "string",
    "format": "binary",
    "description": "The other fields as JSON on one line, a line feed, and the ids as little-endian uint32",
}
_CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
_EXAMPLES = {
    "ScoreBody": _CHAT,
    "ClaimBody": {**_CHAT, "pod": "10.0.0.1:8000"},
    "RouteBody": _CHAT,
    "FeedbackBody": {
        "pod": "10.0.0.1:8000",
        "predicted_cached_tokens": 16,
        "prompt_tokens": 31,
        "cached_tokens": 16,
    },
    "DetokenizeBody": {"token_ids": [72, 105]},
}
_ERRORS = {
    "400": "A field is wrong",
    "401": "The API key is missing or wrong",
    "404": "No tokenizer for a model that needs one",
    "413": "Past a limit",
    "429": "Too many requests wait to be tokenized",
    "503": "The store or the tokenizer did not answer",
}


class PodsReply(msgspec.Struct):
    pods: list[PodStatus]


def describe_api(api: FastAPI) -> None:
    types = (
        ScoreBody,
        TextRequest,
        ScoreReply,
        Explanation,
        ClaimBody,
        ClaimReply,
        RouteBody,
        RouteReply,
        FeedbackBody,
        FeedbackReply,
        TokenizeReply,
        DetokenizeReply,
        PodsReply,
        Overview,
        ModelInfo,
        ErrorReply,
        EngineBody,
    )
    _, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    # Raw fields are read elsewhere: ids by the core, and text by the tokenizer.
    text_fields = schemas.pop("TextRequest")["properties"]
    text_fields["prompt"]["anyOf"].append(TOKEN_IDS)
    for name in _SCORE_BODIES:
        schemas[name]["properties"] |= text_fields
    for name in (*_SCORE_BODIES, "ScoreReply", "RouteReply"):
        schemas[name]["properties"]["token_ids"] = {"anyOf": [TOKEN_IDS, {"type": "null"}]}
    schemas["TokenizeReply"]["properties"]["token_ids"] = TOKEN_IDS
    schemas["DetokenizeBody"] = {
        "type": "object",
        "properties": {"model": schemas["ScoreBody"]["properties"]["model"], "token_ids": TOKEN_IDS},
        "required": ["token_ids"],
    }

    description = api.openapi()
    description["components"] = {"schemas": schemas}
    description["paths"]["/v1/pods"]["get"]["responses"]["200"]["content"] = _content("PodsReply")
    description["paths"]["/v1/overview"]["get"]["responses"] = _responses("Overview")
    description["paths"]["/v1/models/{model}"]["get"]["responses"] = _responses("ModelInfo")
    description["paths"]["/v1/pods"]["post"]["requestBody"] = {
        "required": True,
        "content": _content("EngineBody"),
    }
    del description["paths"]["/v1/pods/{pod}"]["delete"]["responses"]["422"]
    description["paths"] = {
        "/v1/score": _post("Rank pods by how much of the prompt they hold", "ScoreReply"),
        "/v1/explain": _post("For each pod, where the match ends and why", "Explanation"),
        "/v1/route": _post("Pick a pod by its cache and its load, and claim it", "RouteReply", "RouteBody"),
        "/v1/claims": _post("Say that a request has been sent to a pod", "ClaimReply", "ClaimBody"),
        "/v1/feedback": _post(
            "Compare a prediction with the engine's report", "FeedbackReply", "FeedbackBody"
        ),
        "/v1/tokenize": _post("The token ids that a score would use", "TokenizeReply"),
        "/v1/detokenize": _post("The text of token ids", "DetokenizeReply", "DetokenizeBody"),
        **description["paths"],
        **describe_peers(),
    }
    api.openapi = lambda: description  # type: ignore[method-assign]


def _content(schema: str, **more: object) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}, **more}}


def _responses(reply: str) -> dict[str, Any]:
    errors = {
        status: {"description": cause, "content": _content("ErrorReply")} for status, cause in _ERRORS.items()
    }
    return {"200": {"description": "The answer", "content": _content(reply)}, **errors}


def _post(summary: str, reply: str, body: str = "ScoreBody") -> dict[str, Any]:
    content = _content(body, example=_EXAMPLES[body])
    if body in _SCORE_BODIES:
        content[PACKED.decode()] = {"schema": _PACKED}
    request = {"required": True, "content": content}
    return {"post": {"summary": summary, "requestBody": request, "responses": _responses(reply)}}
