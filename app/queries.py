"""The one path from a request to a ranking: name the model, tokenize, look up, add claims and pick.

A request by ids on the memory store never suspends, so its caller may run it without a task.
Every step that can wait calls `enter_task` first.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias, TypeVar

from kvindex.app.bodies import Body, ClaimBody, ParsedBody, RouteBody, ScoreBody, too_many_tokens
from kvindex.app.monitoring.drift import DriftWatch
from kvindex.app.monitoring.feedback import FeedbackTally
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.app.monitoring.stages import Stages
from kvindex.app.profiles import ProfileLearner
from kvindex.app.settings import MEMORY, Settings
from kvindex.errors import NoTokenizerError, QueryError, StoreError, TokenizationError, WrongRoleError
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.explaining.types import Explanation, PodExplanation
from kvindex.indexer.index.doubts import Doubt, DoubtKind
from kvindex.indexer.index.pods import PodTable
from kvindex.indexer.routing.claims import Claim
from kvindex.indexer.routing.picker import Load
from kvindex.indexer.routing.router import Router
from kvindex.indexer.scoring.names import find_target
from kvindex.indexer.scoring.types import (
    Caveat,
    MediaItem,
    PodScore,
    Query,
    Ranking,
    Rule,
    Target,
    WarningCode,
    bypasses_cache,
)
from kvindex.tokenization.backend import Encoded, Job, ModelInfo
from kvindex.tokenization.profiles import ALL
from kvindex.tokenization.request import parse_request
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.settings import TokenizerSettings

CONTEXT_TOKENS = 16
"""How many tokens an explanation shows on each side of a match's end."""
MAX_EXPLAINED_ENDS = 64
"""How many different ends get their text. Each costs two calls of the tokenizer."""

_UNKNOWN_LENGTH = "truncate_prompt_tokens: -1 cannot be applied without --model-setting MODEL:max_model_len=N"

_Answer = TypeVar("_Answer", Ranking, Explanation)
_Selection: TypeAlias = Callable[[PodTable | None], Sequence[str] | None]
"""Chooses the candidates from the pods that serve the model, in place of the body's `pods`."""


async def enter_task() -> None:
    """Suspend once if no task runs this coroutine, which tells its caller to hand it to one.

    Call it before any wait: futures and `asyncio.timeout` work only in a task.
    """
    if asyncio.current_task() is None:
        await asyncio.sleep(0)


class QueryService:
    """Answers every question about a prompt, for HTTP, gRPC and the other indexers' APIs alike."""

    def __init__(
        self,
        settings: Settings,
        text: TokenizerSettings,
        backend: IndexBackend,
        tokenizers: Tokenizers,
        metrics: RequestMetrics,
        profiles: ProfileLearner,
        drift: DriftWatch,
        feedback: FeedbackTally,
        *,
        is_anonymized: bool = False,
    ) -> None:
        self._settings = settings
        self._text = text
        self._backend = backend
        self._tokenizers = tokenizers
        self._metrics = metrics
        self._profiles = profiles
        self._text_models = drift.models
        self._feedback = feedback
        self._is_anonymized = is_anonymized
        self._is_shared = settings.store != MEMORY
        self._router = Router(backend.claims, settings.for_routing())

    async def score(self, body: ParsedBody[ScoreBody], stages: Stages) -> tuple[Query, Ranking]:
        """Rank the pods by what they hold and what they have claimed."""
        query, ranking = await self._look_up(body, stages, self._backend.rank)
        if self._router.book.by_stream:
            self._router.show_claims(self._backend.view, query, ranking, time.monotonic())
        self._count_and_cut(ranking, body.fields.limit)
        return query, ranking

    async def route(self, body: ParsedBody[RouteBody], stages: Stages) -> tuple[Query, Ranking, PodScore]:
        """Rank the pods, pick one and claim it. The pick's row is from before its claim."""
        fields, backend = body.fields, self._backend
        select = _every_pod if fields.pods is None else None
        query, ranking = await self._look_up(body, stages, backend.rank, select)
        given = (fields.loads or {}).items()
        loads = {pod: load if isinstance(load, Load) else Load(load) for pod, load in given}
        row, claim = self._router.route(backend.view, query, ranking, loads, time.monotonic())
        try:
            await backend.share(claim, self._settings.claim_seconds)
        except StoreError as error:
            message = f"other replicas will not see this claim: {error}"
            ranking.warnings.append(Caveat(WarningCode.CLAIM_NOT_SHARED, message))
        self._count_and_cut(ranking, fields.limit)
        return query, ranking, row

    async def claim(self, body: ParsedBody[ClaimBody], stages: Stages) -> tuple[PodScore, Claim]:
        """Claim the prompt for the pod that the caller has sent it to."""
        fields, backend = body.fields, self._backend
        query, ranking = await self._look_up(body, stages, backend.rank, lambda _: [fields.pod])
        row, claim = self._router.claim(backend.view, query, ranking, fields.dp_rank, time.monotonic())
        await backend.share(claim, self._settings.claim_seconds)
        return row, claim

    async def explain(self, body: ParsedBody[ScoreBody], stages: Stages) -> Explanation:
        """Tell for each pod where its match ends, and why."""
        query, explanation = await self._look_up(body, stages, self._backend.explain)
        explanation.pods = explanation.pods[: body.fields.limit]
        # A fleet that is only asked by ids must not be made to fetch a tokenizer.
        if query.tokens and (model := query.target.model or "") in self._text_models:
            try:
                await self._add_text(model, query.tokens, explanation.pods)
            except TokenizationError as error:
                explanation.warnings.append(
                    Caveat(WarningCode.NO_TOKENIZER, f"the text is left out: {error}")
                )
        return explanation

    def match_prefix(
        self,
        body: ParsedBody[ScoreBody],
        stages: Stages,
        rule: Rule,
        select: _Selection | None = None,
        target: Target | None = None,
    ) -> Awaitable[tuple[Query, Ranking]]:
        """Rank the pods by another indexer's rule, with no claims. The caller counts the ranking."""
        return self._look_up(body, stages, self._backend.rank, select, rule, target)

    async def tokenize(self, body: ParsedBody[ScoreBody]) -> tuple[Tokens, Sequence[MediaItem]]:
        """Return the ids and the media that a score would use."""
        query = Query(self._find_target(body.fields), body.tokens, media=body.fields.mm_items or ())
        tokens = await self._settle_tokens(query, body)
        if query.doubt:
            raise QueryError(str(query.doubt))
        return tokens, query.media

    async def detokenize(self, body: ParsedBody[ScoreBody]) -> str:
        target = self._find_target(body.fields)
        if body.tokens is None:
            raise QueryError("token_ids: required")
        await enter_task()
        return await self._tokenizers.decode(self._known_model(target), body.tokens)

    async def describe(self, model: str) -> ModelInfo:
        return await self._tokenizers.describe(self._known_model(self._find_target(ScoreBody(model=model))))

    async def _look_up(
        self,
        body: ParsedBody[Body],
        stages: Stages,
        ask: Callable[[Query], Awaitable[_Answer]],
        select: _Selection | None = None,
        rule: Rule = Rule.ENGINE,
        target: Target | None = None,
        may_retry: bool = True,
    ) -> tuple[Query, _Answer]:
        """Make the body into a query, and `ask` the store."""
        if self._is_shared:
            if self._settings.role == "ingest":
                raise WrongRoleError("this replica has --role ingest; ask one with --role score")
            await enter_task()
        fields, view = body.fields, self._backend.view
        named = target or find_target(view, fields.model, fields.lora, self._tokenizers.named_models)
        bypasses = bypasses_cache(fields.prompt_logprobs, fields.echo, fields.logprobs)
        media = fields.mm_items or ()
        query = Query(named, body.tokens, fields.cache_salt, media, fields.pods, bypasses, None, rule)
        warning = None
        if body.tokens is None or fields.truncate_prompt_tokens is not None:
            warning = await self._try_to_settle_tokens(query, body, stages)
        if select:
            query.pods = select(self._backend.view.by_model.get(named.model or ""))
        answer = await ask(query)
        # A shared store may have listed new models, adapters or pods since the names were resolved.
        if (
            self._backend.view is not view
            and may_retry
            and (select or query.tokens is None or self._find_target(fields) != named)
        ):
            return await self._look_up(body, stages, ask, select, rule, target, may_retry=False)
        stages.end("lookup")
        if warning:
            answer.warnings.append(warning)
        return query, answer

    def _find_target(self, fields: ScoreBody) -> Target:
        return find_target(self._backend.view, fields.model, fields.lora, self._tokenizers.named_models)

    def _count_and_cut(self, ranking: Ranking, limit: int | None) -> None:
        self._metrics.count_ranking(ranking)
        if limit is not None:
            del ranking.pods[limit:]

    async def _try_to_settle_tokens(
        self, query: Query, body: ParsedBody[Body], stages: Stages
    ) -> Caveat | None:
        """Settle the query's ids. A model that no pod serves needs none, and may get a warning instead."""
        if body.tokens is None and self._is_anonymized:
            raise QueryError(
                f"{_prompt_field(body.fields)}: the capture is anonymized, so no text can match it; "
                "send token_ids from its own lines"
            )
        warning, model = None, query.target.model
        try:
            await self._settle_tokens(query, body)
        except NoTokenizerError as error:
            if model in self._backend.view.by_model:
                raise
            if model in self._tokenizers.named_models:
                warning = Caveat(WarningCode.NO_TOKENIZER, str(error))
        if body.tokens is None:
            stages.end("tokenize")
        return warning

    async def _settle_tokens(self, query: Query, body: ParsedBody[Body]) -> Tokens:
        """Give the query the ids that the engine would see: tokenized if need be, and truncated."""
        fields, model = body.fields, query.target.model or ""
        tokens, max_model_len, is_framed = body.tokens, None, False
        if tokens is None:
            encoded = await self._encode(query.target, body)
            tokens, media, max_model_len = encoded.ids, encoded.renderings[0].media, encoded.max_model_len
            max_model_len = len(tokens) + 1 if encoded.is_truncated else max_model_len
            query.media = query.media or [MediaItem(*item) for item in media]
            is_framed = not fields.is_chat if fields.add_special_tokens is None else fields.add_special_tokens
        if fields.truncate_prompt_tokens is not None:
            count = fields.most_tokens(max_model_len or self._tokenizers.max_model_len(model))
            if count is None:
                query.doubt = Doubt(DoubtKind.OTHER, _UNKNOWN_LENGTH)
            elif count < len(tokens):
                spares_bos = is_framed and fields.truncation_side is None
                spared = await self._tokenizers.count_added_before(model, ALL) if spares_bos else 0
                tokens = fields.cut(tokens, count, spared)
        query.tokens = tokens
        return tokens

    async def _encode(self, target: Target, body: ParsedBody[Body]) -> Encoded:
        await enter_task()
        try:
            model = self._known_model(target)
        except NoTokenizerError:
            await asyncio.to_thread(parse_request, body.json)  # A malformed request is a 400 for any model.
            raise
        encoded = await self._tokenizers.encode(model, Job(body.json))
        self._text_models.add(model)
        if len(encoded.ids) > self._settings.max_prompt_tokens:
            raise too_many_tokens(_prompt_field(body.fields), self._settings)
        return encoded

    def _known_model(self, target: Target) -> str:
        """Return the model to tokenize for. A request alone must not make us read a path or download."""
        view, model = self._backend.view, target.model
        aliased, adapted = view.settings.aliases.values(), view.settings.adapters.values()
        known = view.by_model, self._tokenizers.named_models, self._text.models, aliased, adapted
        if model is None or not any(model in names for names in known):
            name = f"the model {target.name!r}" if target.name else "a request that names no model"
            raise NoTokenizerError(
                f"no tokenizer for {name}: no pod has announced it, and no --tokenizer names it"
            )
        return model

    async def _add_text(self, model: str, tokens: Tokens, rows: Sequence[PodExplanation]) -> None:
        await enter_task()
        texts: dict[int, list[str]] = {}
        for row in rows:
            end = row.ends_at
            if end not in texts and len(texts) < MAX_EXPLAINED_ENDS:
                around = tokens[max(0, end - CONTEXT_TOKENS) : end], tokens[end : end + CONTEXT_TOKENS]
                texts[end] = [await self._tokenizers.decode(model, ids) if ids else "" for ids in around]
            if end in texts:
                row.text_before, row.text_after = texts[end]


def _every_pod(pool: PodTable | None) -> list[str] | None:
    return list(pool.by_pod) if pool else None


def _prompt_field(fields: ScoreBody) -> str:
    return "messages" if fields.is_chat else "prompt"
