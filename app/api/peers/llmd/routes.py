"""llm-d's HTTP routes. Both answer `{pod: score}`, and refuse in plain text."""

import asyncio
import re
from functools import partial

import msgspec
from msgspec import Raw

from kvindex.app.api.exchange import TEXT, Reply, Request, Route, WrongMethodError
from kvindex.app.api.peers.llmd.scores import BlockScorer
from kvindex.app.api.peers.replies import status_and_cause, warned_reply
from kvindex.app.monitoring.stages import Stages
from kvindex.app.runtime import Runtime
from kvindex.errors import QueryError
from kvindex.tokenization.request import describe_decode_error

_CALLERS_FAULTS = (400, 401, 413)
_EMPTY_PROMPT = re.compile(rb'"prompt"\s*:\s*""')
_CONVERSATION = re.compile(rb'"conversation"\s*:')


class _Prompts(msgspec.Struct, gc=False):
    prompt: Raw = msgspec.field(default_factory=Raw)
    messages: Raw = msgspec.field(default_factory=Raw)
    conversation: Raw = msgspec.field(default_factory=Raw)


_PROMPTS = msgspec.json.Decoder(_Prompts)


def llmd_routes(service: Runtime) -> dict[str, Route]:
    scorer = BlockScorer(service)
    return {
        "/score_completions": Route(partial(_score_completion, scorer), _refuse),
        "/score_chat_completions": Route(partial(_score_chat, scorer), _refuse),
    }


async def _score_completion(scorer: BlockScorer, request: Request, stages: Stages) -> Reply:
    if _EMPTY_PROMPT.search(request.body) and (await _prompts(request.body)).prompt == Raw(b'""'):
        raise QueryError("prompt: must not be empty")
    return warned_reply(*await scorer.score(request.body, stages))


async def _score_chat(scorer: BlockScorer, request: Request, stages: Stages) -> Reply:
    """llm-d's examples send `messages`, and its server reads `conversation`. Either will do."""
    body = request.body
    if _CONVERSATION.search(body) and (given := await _prompts(body)).conversation and not given.messages:
        body = b'{"messages":%b,%b' % (given.conversation, body.lstrip()[1:])
    return warned_reply(*await scorer.score(body, stages))


async def _prompts(body: bytes) -> _Prompts:
    try:
        return await asyncio.to_thread(_PROMPTS.decode, body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise QueryError(describe_decode_error(error)) from None


def _refuse(error: Exception) -> Reply:
    """llm-d answers 500 whenever a sound request cannot be scored."""
    if isinstance(error, WrongMethodError):
        return Reply(405, f"{error}\n".encode(), TEXT)
    status, cause = status_and_cause(error)
    return Reply(status if status in _CALLERS_FAULTS else 500, f"{cause}\n".encode(), TEXT)
