"""llm-d's HTTP routes. Both answer `{pod: score}`, and refuse in plain text."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec import Raw

from kvindex.app.api.app import HttpApi
from kvindex.app.api.openapi import describe_errors, named_by_path
from kvindex.app.api.peers.llmd.scores import BlockScorer
from kvindex.app.api.peers.replies import WARNED, warned_reply
from kvindex.app.api.replies import TEXT, Failure, Reply
from kvindex.app.api.route_group import Headers, Parser
from kvindex.app.bodies import ParsedBody, ScoreBody, decode_json, parse_body
from kvindex.app.monitoring.stages import Stages
from kvindex.app.settings import Settings
from kvindex.errors import QueryError
from kvindex.tokenization.backend import Api

_CALLERS_FAULTS = (400, 401, 405, 413)
_ERRORS: dict[int | str, str] = {
    400: "Plain text: a field is wrong",
    413: "Plain text: past a limit",
    500: "Plain text: the tokenizer or the store cannot answer",
    503: "Plain text: the service is overloaded",
}
_EMPTY_PROMPT = re.compile(rb'"prompt"\s*:\s*""')
_CONVERSATION = re.compile(rb'"conversation"\s*:')


class CompletionBody(msgspec.Struct):
    """A prompt to score. Any body of `/v1/score` will do."""

    model: str
    prompt: str


class ChatBody(msgspec.Struct):
    """A chat to score. Any body of `/v1/score` will do, and `conversation` may stand for `messages`."""

    model: str
    messages: list[dict[str, Any]]


class _Prompts(msgspec.Struct, gc=False):
    """The fields that llm-d reads differently from `/v1/score`."""

    prompt: Raw = msgspec.field(default_factory=Raw)
    messages: Raw = msgspec.field(default_factory=Raw)
    conversation: Raw = msgspec.field(default_factory=Raw)


def add_llmd_routes(api: HttpApi, scorer: BlockScorer, settings: Settings) -> None:
    def parse_completion(body: bytes, headers: Headers, api: Api | None = None) -> ParsedBody[ScoreBody]:
        if _EMPTY_PROMPT.search(body) and decode_json(body, _Prompts).prompt == Raw(b'""'):
            raise QueryError("prompt: must not be empty")
        return parse_body(body, ScoreBody, settings, api)

    def parse_chat(body: bytes, headers: Headers, api: Api | None = None) -> ParsedBody[ScoreBody]:
        if _CONVERSATION.search(body):  # llm-d's examples send `messages`, and its server reads this.
            given = decode_json(body, _Prompts)
            if given.conversation and not given.messages:
                body = b'{"messages":%b,%b' % (given.conversation, body.lstrip()[1:])
        return parse_body(body, ScoreBody, settings, api)

    async def score(body: ParsedBody[ScoreBody], stages: Stages) -> Reply:
        return warned_reply(*await scorer.score(body, stages))

    group = api.add_group(
        _refuse,
        tags=["llm-d"],
        generate_unique_id_function=named_by_path("llmd"),
        responses=WARNED | describe_errors(_ERRORS),
    )
    for path, noun, parse, body in (
        ("/score_completions", "prompt", parse_completion, CompletionBody),
        ("/score_chat_completions", "chat", parse_chat, ChatBody),
    ):
        summary = f"Each pod's weighted blocks of a {noun}"
        group.hot_route(path, summary, parse, body, dict[str, float], partial(_as_kind, parse))(score)


def _as_kind(parse: Callable[..., ParsedBody[ScoreBody]], api: Api) -> Parser[ParsedBody[ScoreBody]]:
    return partial(parse, api=api)


def _refuse(error: Exception) -> Reply:
    """Answer an error in plain text. llm-d answers 500 whenever a sound request cannot be scored."""
    status, code, message = failure = Failure.of(error)
    is_kept = status in _CALLERS_FAULTS or code == "overloaded"
    return Reply(status if is_kept else 500, f"{message}\n".encode(), TEXT, failure.headers)
