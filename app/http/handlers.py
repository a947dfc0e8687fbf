"""`POST /v1/score` and `POST /v1/tokenize`: from a body's bytes to a reply's."""

import asyncio

import msgspec

from app.http.body import ScoreBody, parse_body, too_many_tokens
from app.service import Service
from indexer.buffers import Tokens
from indexer.errors import QueryError
from indexer.scoring.names import find_target
from indexer.scoring.types import Query, Ranking, Target, bypasses_cache
from tokenization.errors import NoTokenizerError
from tokenization.request import parse_request

# Past these sizes, reading a body or writing ids would hold up the event loop for milliseconds.
_LONG_BODY_BYTES = 2 * 2**20
_LONG_IDS = 65_536

_UNKNOWN_LENGTH = "truncate_prompt_tokens of -1 needs --model-setting MODEL:max_model_len=N; nothing was cut"
_ENCODER = msgspec.json.Encoder()


class ScoreReply(Ranking):
    """Pods, best first. `token_ids` is there if the request set `return_token_ids`."""

    token_ids: msgspec.Raw


class TokenizeReply(msgspec.Struct):
    token_ids: msgspec.Raw
    count: int


class Handlers:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def score(self, body: bytes) -> bytes:
        service = self._service
        fields, tokens, target = await self._read(body)
        if tokens is None:
            try:
                tokens = await self._tokenize(body, fields, target)
            except NoTokenizerError:
                if target.model in service.fleet.by_model:
                    raise
        doubt = None
        if tokens is not None and fields.truncate_prompt_tokens is not None:
            kept = self._kept(fields, tokens, target)
            tokens, doubt = (tokens[kept], None) if kept else (tokens, _UNKNOWN_LENGTH)
        bypass = bypasses_cache(fields.prompt_logprobs, fields.echo, fields.logprobs)
        query = Query(
            target, tokens, fields.cache_salt, fields.mm_items or (), fields.pods, fields.limit, bypass, doubt
        )
        ranking = service.scorer.rank(query)
        service.metrics.count_ranking(ranking)
        if fields.return_token_ids:
            ids = msgspec.Raw(b"null") if tokens is None else await _ids_as_json(tokens)
            ranking = ScoreReply(ranking.model, ranking.prompt_tokens, ranking.pods, ranking.warnings, ids)
        return _ENCODER.encode(ranking)

    async def tokenize(self, body: bytes) -> bytes:
        fields, tokens, target = await self._read(body)
        if tokens is None:
            tokens = await self._tokenize(body, fields, target)
        kept = self._kept(fields, tokens, target)
        if kept is None:
            raise QueryError("truncate_prompt_tokens: -1 needs --model-setting MODEL:max_model_len=N")
        tokens = tokens[kept]
        return _ENCODER.encode(TokenizeReply(await _ids_as_json(tokens), len(tokens)))

    async def _read(self, body: bytes) -> tuple[ScoreBody, "Tokens | None", Target]:
        service = self._service
        if len(body) < _LONG_BODY_BYTES:
            parsed = parse_body(body, service.settings)
        else:
            parsed = await asyncio.to_thread(parse_body, body, service.settings)
        fields = parsed.fields
        return (
            fields,
            parsed.tokens,
            find_target(service.fleet, fields.model, fields.lora, service.text.sources),
        )

    async def _tokenize(self, body: bytes, fields: ScoreBody, target: Target) -> Tokens:
        service = self._service
        if target.model is None or not service.may_load(target.model):
            await asyncio.to_thread(parse_request, body)  # A malformed request is a 400 for any model.
            name = f"the model {target.name!r}" if target.name else "a request that names no model"
            raise NoTokenizerError(
                f"no tokenizer for {name}: no pod has announced it, and no --tokenizer names it"
            )
        tokens = await service.tokenizers.encode(target.model, body)
        if len(tokens) > service.settings.max_prompt_tokens:
            raise too_many_tokens("messages" if fields.is_chat else "prompt", service.settings)
        return tokens

    def _kept(self, fields: ScoreBody, tokens: Tokens, target: Target) -> slice | None:
        max_model_len = self._service.text.of_model(target.model or "").max_model_len
        return fields.kept(len(tokens), max_model_len)


async def _ids_as_json(tokens: Tokens) -> msgspec.Raw:
    pieces = []
    for start in range(0, len(tokens), _LONG_IDS):
        if start:
            await asyncio.sleep(0)
        pieces.append(_ENCODER.encode(tokens[start : start + _LONG_IDS].tolist())[1:-1])
    return msgspec.Raw(b"[%s]" % b",".join(pieces))
