"""The POST routes: from a body's bytes to a reply's."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from kvindex.app.api.body import (
    LONG_BODY_BYTES,
    Body,
    ParsedBody,
    ScoreBody,
    parse_body,
    parse_packed_body,
    too_many_tokens,
)
from kvindex.app.api.errors import WrongRoleError
from kvindex.app.api.exchange import Request
from kvindex.app.monitoring.stages import Stages
from kvindex.app.runtime import Runtime
from kvindex.app.settings import Settings
from kvindex.errors import NoTokenizerError, QueryError
from kvindex.indexer.backends.memory import MemoryBackend
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.scoring.types import Caveat, MediaItem, Query, Ranking, Target, bypasses_cache
from kvindex.tokenization.backend import Encoded
from kvindex.tokenization.request import parse_request

# Writing more ids than this at once would hold up the event loop for milliseconds.
_LONG_IDS = 65_536

_UNKNOWN_LENGTH = "truncate_prompt_tokens: -1 cannot be applied without --model-setting MODEL:max_model_len=N"
_ENCODER = msgspec.json.Encoder()


class ScoreReply(Ranking, omit_defaults=True):
    """Pods, best first. `token_ids` and any `mm_items` are there if the request set `return_token_ids`."""

    token_ids: msgspec.Raw | msgspec.UnsetType = msgspec.UNSET
    mm_items: Sequence[MediaItem] = ()


class TokenizeReply(msgspec.Struct, omit_defaults=True):
    token_ids: msgspec.Raw
    count: int
    mm_items: list[MediaItem] = msgspec.field(default_factory=list)


class DetokenizeReply(msgspec.Struct):
    text: str


class Handlers:
    def __init__(self, service: Runtime) -> None:
        self._service = service
        self._memory = service.backend if isinstance(service.backend, MemoryBackend) else None

    def score(self, request: Request, stages: Stages) -> bytes | Awaitable[bytes]:
        """Ids that are to be looked up in memory as they stand wait for nothing, and so need no task."""
        if not self._memory or len(request.body) >= LONG_BODY_BYTES:
            return self._score_later(request, stages)
        service = self._service
        parsed = fields, tokens = _parse(request, ScoreBody, service.settings)
        if tokens is None or fields.truncate_prompt_tokens is not None or fields.return_token_ids:
            return self._score_later(request, stages, parsed)
        stages.end("parse")
        query = _query(fields, tokens, service.target(fields.model, fields.lora))
        ranking = self._memory.scorer.rank(service.index, query)
        stages.end("lookup")
        if self._memory.claims.by_stream:
            service.router.show_claims(service.index, query, ranking, time.monotonic())
        return _ENCODER.encode(self._counted_and_cut(fields, ranking))

    async def _score_later(
        self, request: Request, stages: Stages, parsed: ParsedBody[ScoreBody] | None = None
    ) -> bytes:
        fields, query, ranking = await self.look_up(request, stages, ScoreBody, None, parsed)
        self._service.router.show_claims(self._service.backend.view, query, ranking, time.monotonic())
        return _ENCODER.encode(await self.reply(fields, query, ranking))

    async def look_up(
        self,
        request: Request,
        stages: Stages,
        kind: type[Body],
        adjust: Callable[[Body, Query], None] | None = None,
        parsed: ParsedBody[Body] | None = None,
        may_retry: bool = True,
    ) -> tuple[Body, Query, Ranking]:
        """What the pods hold, with no claims and no limit. `adjust` may change the query first."""
        service = self._service
        if service.settings.role == "ingest":
            raise WrongRoleError("this replica has --role ingest; ask one with --role score")
        fields, tokens, target = await self._read(request, stages, kind, parsed)
        if tokens is None and service.is_anonymized:
            raise QueryError(
                f"{'messages' if fields.is_chat else 'prompt'}: the capture is anonymized, so no text "
                "can match it; send token_ids from its own lines"
            )
        view = service.backend.view
        query = _query(fields, tokens, target)
        load_failure = []
        try:
            await self._settle_tokens(query, fields, request.body)
        except NoTokenizerError as error:
            if target.model in view.by_model:
                raise
            if target.model in service.text.named_models:
                load_failure.append(Caveat("no_tokenizer", str(error)))
        if tokens is None:
            stages.end("tokenize")
        if adjust:
            adjust(fields, query)
        ranking = await service.backend.rank(query)
        stages.end("lookup")
        # A shared store may have listed new models, adapters or pods since the request's names were resolved.
        if (
            may_retry
            and service.backend.view is not view
            and (adjust or query.tokens is None or service.target(fields.model, fields.lora) != target)
        ):
            return await self.look_up(request, stages, kind, adjust, (fields, tokens), may_retry=False)
        ranking.warnings += load_failure
        return fields, query, ranking

    async def reply(self, fields: ScoreBody, query: Query, ranking: Ranking) -> Ranking:
        """Count the ranking, and cut or add to it as the request asks."""
        self._counted_and_cut(fields, ranking)
        if not fields.return_token_ids:
            return ranking
        ids = msgspec.Raw(b"null") if query.tokens is None else await _ids_as_json(query.tokens)
        return ScoreReply(
            ranking.model, ranking.prompt_tokens, ranking.pods, ranking.warnings, ids, query.media or ()
        )

    async def tokenize(self, request: Request, stages: Stages) -> bytes:
        fields, tokens, target = await self._read(request, stages, ScoreBody)
        query = Query(target, tokens, media=fields.mm_items or ())
        tokens = await self._settle_tokens(query, fields, request.body)
        stages.end("tokenize")
        if query.doubt:
            raise QueryError(query.doubt)
        return _ENCODER.encode(TokenizeReply(await _ids_as_json(tokens), len(tokens), list(query.media)))

    async def detokenize(self, request: Request, stages: Stages) -> bytes:
        _, tokens, target = await self._read(request, stages, ScoreBody)
        if tokens is None:
            raise QueryError("token_ids: required")
        service = self._service
        return _ENCODER.encode(
            DetokenizeReply(await service.tokenizers.decode(service.vetted(target), tokens))
        )

    def _counted_and_cut(self, fields: ScoreBody, ranking: Ranking) -> Ranking:
        self._service.metrics.count_ranking(ranking)
        if fields.limit is not None:
            del ranking.pods[fields.limit :]
        return ranking

    async def _read(
        self, request: Request, stages: Stages, kind: type[Body], parsed: ParsedBody[Body] | None = None
    ) -> tuple[Body, "Tokens | None", Target]:
        service = self._service
        if parsed is None and len(request.body) < LONG_BODY_BYTES:
            parsed = _parse(request, kind, service.settings)
        elif parsed is None:
            parsed = await asyncio.to_thread(lambda: _parse(request, kind, service.settings))
        fields, tokens = parsed
        stages.end("parse")
        return fields, tokens, service.target(fields.model, fields.lora)

    async def _settle_tokens(self, query: Query, fields: ScoreBody, body: bytes) -> Tokens:
        """Give the query the ids that the engine would see: tokenized if need be, and truncated."""
        service, model = self._service, query.target.model or ""
        tokens, max_model_len, is_framed = query.tokens, None, False
        if tokens is None:
            tokens, media, max_model_len = await self._encode(query.target, fields, body)
            query.media = query.media or [MediaItem(*item) for item in media]
            is_framed = not fields.is_chat if fields.add_special_tokens is None else fields.add_special_tokens
        if fields.truncate_prompt_tokens is not None:
            count = fields.most_tokens(max_model_len or service.text.of_model(model).max_model_len)
            if count is None:
                query.doubt = _UNKNOWN_LENGTH
            elif count < len(tokens):
                spares_bos = is_framed and fields.truncation_side is None
                tokens = fields.cut(
                    tokens, count, await service.tokenizers.count_added_before(model) if spares_bos else 0
                )
        query.tokens = tokens
        return tokens

    async def _encode(self, target: Target, fields: ScoreBody, body: bytes) -> Encoded:
        service = self._service
        try:
            model = service.vetted(target)
        except NoTokenizerError:
            await asyncio.to_thread(parse_request, body)  # A malformed request is a 400 for any model.
            raise
        encoded = await service.tokenizers.encode(model, body)
        service.drift.models.add(model)
        if len(encoded.ids) > service.settings.max_prompt_tokens:
            raise too_many_tokens("messages" if fields.is_chat else "prompt", service.settings)
        return encoded


def _parse(request: Request, kind: type[Body], settings: Settings) -> ParsedBody[Body]:
    return (parse_packed_body if request.is_packed else parse_body)(request.body, kind, settings)


def _query(fields: ScoreBody, tokens: "Tokens | None", target: Target) -> Query:
    bypasses = bypasses_cache(fields.prompt_logprobs, fields.echo, fields.logprobs)
    return Query(target, tokens, fields.cache_salt, fields.mm_items or (), fields.pods, bypasses)


async def _ids_as_json(tokens: Tokens) -> msgspec.Raw:
    pieces = []
    for start in range(0, len(tokens), _LONG_IDS):
        if start:
            await asyncio.sleep(0)
        pieces.append(_ENCODER.encode(tokens[start : start + _LONG_IDS].tolist())[1:-1])
    return msgspec.Raw(b"[%s]" % b",".join(pieces))
