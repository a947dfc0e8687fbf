"""kvindex's own hot routes: scores, picks, claims, feedback, explanations and tokens."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import msgspec

from kvindex._bodies import PACKED
from kvindex.app.api.replies import Reply
from kvindex.app.api.route_group import Answer, Headers, Parser, RouteGroup
from kvindex.app.bodies import (
    IDS_SCHEMA,
    Body,
    ClaimBody,
    ParsedBody,
    RawIds,
    RouteBody,
    ScoreBody,
    decode_json,
    parse_body,
    parse_packed_body,
)
from kvindex.app.monitoring.feedback import FeedbackBody, FeedbackTally, Verdict
from kvindex.app.monitoring.stages import Stages
from kvindex.app.queries import QueryService
from kvindex.app.settings import Settings
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.explaining.types import Explanation
from kvindex.indexer.scoring.types import Caveat, MediaItem, Query, Ranking
from kvindex.tokenization.backend import Api

_LONG_IDS = 65_536
"""Writing more ids than this at once would hold up the event loop for milliseconds."""
_PACKED = PACKED.encode()
_encode = msgspec.json.Encoder().encode
_BATCH_SCHEMA = {"type": "array", "items": IDS_SCHEMA, "minItems": 2}
_PromptIds = Annotated[
    msgspec.Raw, msgspec.Meta(extra_json_schema={"anyOf": [IDS_SCHEMA, _BATCH_SCHEMA, {"type": "null"}]})
]


class ScoreReply(Ranking):
    """Pods, best first. `token_ids` and any `mm_items` are there if the request set `return_token_ids`."""

    token_ids: _PromptIds | msgspec.UnsetType = msgspec.UNSET


class RouteReply(ScoreReply, kw_only=True):
    """A score's reply, and the pod that was picked and claimed, with its figures from before the claim."""

    pod: str
    dp_rank: int
    cached_tokens: int
    claimed_tokens: int
    claim_id: str


class ClaimReply(msgspec.Struct):
    """The stream that was claimed, how many tokens the claim covers, and for how many seconds."""

    pod: str
    dp_rank: int
    claimed_tokens: int
    expires_in: float
    claim_id: str


class ReleaseReply(msgspec.Struct):
    """The claim that is now over, whether or not it was known."""

    claim_id: str


class FeedbackReply(msgspec.Struct):
    """How the prediction compares with the engine's count."""

    verdict: Verdict


class TokenizeReply(msgspec.Struct, omit_defaults=True):
    """The ids that a score would use, any media among them, and any reason why the engine's may differ."""

    token_ids: _PromptIds
    count: int
    mm_items: list[MediaItem] = msgspec.field(default_factory=list)
    warnings: list[Caveat] = msgspec.field(default_factory=list)


class DetokenizeBody(msgspec.Struct):
    """The ids to turn into text."""

    token_ids: RawIds
    model: str | None = None


class DetokenizeReply(msgspec.Struct):
    """The text of the ids, with special tokens kept."""

    text: str


def add_query_routes(group: RouteGroup, queries: QueryService, settings: Settings) -> None:
    def prompt_route(
        path: str, summary: str, kind: type[Body], reply: type
    ) -> Callable[[Answer[ParsedBody[Body]]], None]:
        parse_as = partial(_parser, kind, settings)
        return group.hot_route(path, summary, parse_as(), kind, reply, parse_as)

    @prompt_route("/v1/score", "Rank pods by how much of the prompt they hold", ScoreBody, ScoreReply)
    async def score(body: ParsedBody[ScoreBody], stages: Stages) -> Reply:
        prompts, ranking = await queries.score(body, stages)
        if body.fields.return_token_ids:
            ranking = msgspec.structs.replace(ranking, **await _echo(prompts))
        return Reply(200, _encode(ranking))

    @prompt_route("/v1/explain", "For each pod, where the match ends and why", ScoreBody, Explanation)
    async def explain(body: ParsedBody[ScoreBody], stages: Stages) -> Reply:
        return Reply(200, _encode(await queries.explain(body, stages)))

    @prompt_route("/v1/route", "Pick a pod by its cache and its load, and claim it", RouteBody, RouteReply)
    async def route(body: ParsedBody[RouteBody], stages: Stages) -> Reply:
        prompts, ranking, (row, claim, _) = await queries.route(body, stages)
        echo = await _echo(prompts) if body.fields.return_token_ids else {}
        reply = RouteReply(
            ranking.model,
            ranking.prompt_tokens,
            ranking.pods,
            ranking.warnings,
            **echo,
            pod=row.pod,
            dp_rank=row.dp_rank,
            cached_tokens=row.cached_tokens,
            claimed_tokens=row.claimed_tokens,
            claim_id=claim.id,
        )
        return Reply(200, _encode(reply))

    @prompt_route("/v1/claims", "Say that a request has been sent to a pod", ClaimBody, ClaimReply)
    async def claim(body: ParsedBody[ClaimBody], stages: Stages) -> Reply:
        row, claim, seconds = await queries.claim(body, stages)
        return Reply(200, _encode(ClaimReply(row.pod, row.dp_rank, claim.num_tokens, seconds, claim.id)))

    @group.hot_deletion("/v1/claims/", "claim_id", "Say that a claim's request is over", ReleaseReply)
    async def release(claim_id: str, stages: Stages) -> Reply:
        await queries.release(claim_id)
        return Reply(200, _encode(ReleaseReply(claim_id)))

    @prompt_route("/v1/tokenize", "The token ids that a score would use", ScoreBody, TokenizeReply)
    async def tokenize(body: ParsedBody[ScoreBody], stages: Stages) -> Reply:
        prompts, warnings = await queries.tokenize(body)
        stages.end("tokenize")
        count, media = sum(len(prompt.tokens or ()) for prompt in prompts), list(prompts[0].media)
        return Reply(200, _encode(TokenizeReply(await _prompt_ids(prompts), count, media, warnings)))

    parse = _parser(ScoreBody, settings)

    @group.hot_route("/v1/detokenize", "The text of token ids", parse, DetokenizeBody, DetokenizeReply)
    async def detokenize(body: ParsedBody[ScoreBody], stages: Stages) -> Reply:
        return Reply(200, _encode(DetokenizeReply(await queries.detokenize(body))))


def add_feedback_route(group: RouteGroup, tally: FeedbackTally, max_nesting: int) -> None:
    def parse(body: bytes, headers: Headers) -> FeedbackBody:
        return decode_json(body, FeedbackBody, max_nesting)

    @group.hot_route(
        "/v1/feedback", "Check a prediction against the engine", parse, FeedbackBody, FeedbackReply
    )
    async def feedback(report: FeedbackBody, stages: Stages) -> Reply:
        return Reply(200, _encode(FeedbackReply(tally.note(report))))


def _parser(kind: type[Body], settings: Settings, api: Api | None = None) -> Parser[ParsedBody[Body]]:
    """Return the parser of a body that holds a prompt, as JSON or packed."""

    def parse(body: bytes, headers: Headers) -> ParsedBody[Body]:
        is_packed = headers.get(b"content-type", b"").lower().startswith(_PACKED)
        return (parse_packed_body if is_packed else parse_body)(body, kind, settings, api)

    return parse


async def _echo(prompts: Sequence[Query]) -> dict[str, Any]:
    """Return the fields that `return_token_ids` adds to a reply."""
    return {"token_ids": await _prompt_ids(prompts), "mm_items": prompts[0].media or ()}


async def _prompt_ids(prompts: Sequence[Query]) -> msgspec.Raw:
    """Write one prompt's ids, or a list of lists for a batch."""
    lists = [b"null" if each.tokens is None else await _ids_as_json(each.tokens) for each in prompts]
    return msgspec.Raw(lists[0] if len(lists) == 1 else b"[%s]" % b",".join(lists))


async def _ids_as_json(tokens: Tokens) -> bytes:
    pieces = []
    for start in range(0, len(tokens), _LONG_IDS):
        if start:
            await asyncio.sleep(0)
        pieces.append(_encode(tokens[start : start + _LONG_IDS].tolist())[1:-1])
    return b"[%s]" % b",".join(pieces)
