"""The one path from a request to a ranking: name the model, tokenize, look up, add claims and pick.

A plain request by ids on the memory store never suspends, so its caller may run it without a task.
Every step that can wait calls `enter_task` first.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

from msgspec.structs import replace

from kvindex.app.bodies import Body, ClaimBody, ParsedBody, RouteBody, ScoreBody
from kvindex.app.loop_share import LoopShare, enter_task
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.app.monitoring.stages import Stages
from kvindex.app.prompts import UNKNOWN_LENGTH, PromptReader
from kvindex.app.settings import MEMORY, Settings
from kvindex.errors import NoTokenizerError, QueryError, StoreError, TokenizationError, WrongRoleError
from kvindex.indexer.backends.memory import IndexBackend
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.explaining.sums import ExplanationSum
from kvindex.indexer.explaining.types import Explanation, PodExplanation
from kvindex.indexer.index.pods import PodTable
from kvindex.indexer.routing.claims import CLAIM_ID
from kvindex.indexer.routing.picker import Load
from kvindex.indexer.routing.router import Choice, Router
from kvindex.indexer.scoring.caveats import about_doubt
from kvindex.indexer.scoring.names import find_target
from kvindex.indexer.scoring.sums import RankingSum
from kvindex.indexer.scoring.types import Caveat, PodScore, Query, Ranking, Rule, Share, Target, WarningCode
from kvindex.tokenization.backend import Api, ModelInfo
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.truncation import AS_MANY_AS_FIT

CONTEXT_TOKENS = 16
"""How many tokens an explanation shows on each side of a match's end."""
MAX_EXPLAINED_ENDS = 64
"""How many different ends get their text. Each costs two calls of the tokenizer."""

_EMBEDDINGS = Api.EMBEDDINGS

_Answer = TypeVar("_Answer", Ranking, Explanation)
_Selection: TypeAlias = Callable[[PodTable | None], Sequence[str] | None]
"""Chooses the candidates from the pods that serve the model, in place of the body's `pods`."""


class QueryService:
    """Answers every question about a prompt, for HTTP, gRPC and the other indexers' APIs alike."""

    def __init__(
        self,
        settings: Settings,
        backend: IndexBackend,
        tokenizers: Tokenizers,
        prompts: PromptReader,
        metrics: RequestMetrics,
        loop_share: LoopShare,
        *,
        is_anonymized: bool = False,
        on_pick: Callable[[Ranking, PodScore, str | None, bool], None] | None = None,
    ) -> None:
        self._settings = settings
        self._backend = backend
        self._tokenizers = tokenizers
        self._prompts = prompts
        self._metrics = metrics
        self._loop_share = loop_share
        self._on_pick = on_pick
        self._is_anonymized = is_anonymized
        self._is_shared = settings.store != MEMORY
        self._router = Router(backend.claims, settings.for_routing())

    async def score(self, body: ParsedBody[ScoreBody], stages: Stages) -> tuple[Sequence[Query], Ranking]:
        """Rank the pods by what they hold and what they have claimed. There is a query for each prompt."""
        query, shares, ranking = await self._look_up(body, stages, self._rank)
        if self._router.book.prefilling and not shares:
            self._router.show_claims(self._backend.view, query, ranking, time.monotonic())
        self._count_and_cut(ranking, body.fields.limit)
        return shares[0].queries if shares else (query,), ranking

    async def route(
        self, body: ParsedBody[RouteBody], stages: Stages
    ) -> tuple[Sequence[Query], Ranking, Choice]:
        """Rank the pods, pick one and claim it. The pick's row is from before its claim."""
        fields, backend = body.fields, self._backend
        select = _every_pod if fields.pods is None else None
        ask = self._rank_briefly if fields.limit == 0 else self._rank
        query, shares, ranking = await self._look_up(body, stages, ask, select)
        if select and shares:  # Pods may have gone between its prompts.
            query.pods = select(self._members(query.target, query.group))
        given = (fields.loads or {}).items()
        loads = {pod: load if isinstance(load, Load) else Load(load) for pod, load in given}
        now, hold = time.monotonic(), fields.hold_seconds
        choice = self._router.route(backend.view, query, ranking, loads, now, shares, hold)
        try:
            await backend.share(choice.claim, choice.seconds)
        except StoreError as error:
            message = f"other replicas will not see this claim: {error}"
            ranking.warnings.append(Caveat(WarningCode.CLAIM_NOT_SHARED, message))
        except asyncio.CancelledError:
            backend.claims.withdraw(choice.claim.id)
            raise
        self._note_pick(query, ranking, choice.row, is_claim=False)
        self._count_and_cut(ranking, fields.limit)
        return shares[0].queries if shares else (query,), ranking, choice

    async def claim(self, body: ParsedBody[ClaimBody], stages: Stages) -> Choice:
        """Claim the prompt for the pod that the caller has sent it to."""
        fields, backend = body.fields, self._backend
        query, shares, ranking = await self._look_up(body, stages, self._rank, lambda _: [fields.pod])
        now, hold = time.monotonic(), fields.hold_seconds
        choice = self._router.claim(backend.view, query, ranking, fields.dp_rank, now, shares, hold)
        try:
            await backend.share(choice.claim, choice.seconds)
        except StoreError:
            backend.claims.withdraw(choice.claim.id)
            raise
        self._note_pick(query, ranking, choice.row, is_claim=True)
        return choice

    async def release(self, claim_id: str) -> None:
        """End a claim, since its request is over. An id that is unknown or has ended is no error."""
        if CLAIM_ID.fullmatch(claim_id):
            if self._is_shared:
                await enter_task()
            await self._backend.end_claim(claim_id)

    async def explain(self, body: ParsedBody[ScoreBody], stages: Stages) -> Explanation:
        """Tell for each pod where its match ends, and why."""
        return (await self._look_up(body, stages, partial(self._explain, body.fields.limit)))[2]

    async def match_prefix(
        self,
        body: ParsedBody[ScoreBody],
        stages: Stages,
        rule: Rule,
        select: _Selection | None = None,
        target: Target | None = None,
    ) -> tuple[Query, Ranking]:
        """Rank the pods by another indexer's rule, with no claims. The caller counts the ranking."""
        query, _, ranking = await self._look_up(body, stages, self._rank, select, rule, target)
        return query, ranking

    async def tokenize(self, body: ParsedBody[ScoreBody]) -> tuple[Sequence[Query], list[Caveat]]:
        """Return the queries that a score would make for most pods, and what speaks against them."""
        await enter_task()
        fields = body.fields
        query = Query(self._find_target(fields), body.tokens, media=fields.mm_items or (), pods=fields.pods)
        query.group = fields.routing_group
        queries = (await self._prompts.read(body, query))[0].queries
        if UNKNOWN_LENGTH in queries[0].doubts and fields.truncate_prompt_tokens == AS_MANY_AS_FIT:
            raise QueryError(f"truncate_prompt_tokens: {UNKNOWN_LENGTH}")
        return queries, list(map(about_doubt, queries[0].doubts))

    async def detokenize(self, body: ParsedBody[ScoreBody]) -> str:
        target = self._find_target(body.fields)
        if body.tokens is None or body.rest:
            raise QueryError("token_ids: required")
        await enter_task()
        return await self._tokenizers.decode(self._prompts.known_model(target), body.tokens)

    async def describe(self, model: str) -> ModelInfo:
        target = self._find_target(ScoreBody(model=model))
        return replace(await self._tokenizers.describe(self._prompts.known_model(target)), attention=None)

    async def _look_up(
        self,
        body: ParsedBody[Body],
        stages: Stages,
        ask: Callable[[Query, Sequence[Share]], Awaitable[_Answer]],
        select: _Selection | None = None,
        rule: Rule = Rule.ENGINE,
        target: Target | None = None,
        may_retry: bool = True,
    ) -> tuple[Query, Sequence[Share], _Answer]:
        """Make the body into a query, and `ask` the store.

        There are shares only if one query will not do: for a batch, or for pods that read a request unalike.
        """
        if self._is_shared:
            if self._settings.role == "ingest":
                raise WrongRoleError("this replica has --role ingest; ask one with --role score")
            await enter_task()
        fields, view = body.fields, self._backend.view
        named = target or find_target(view, fields.model, fields.lora, self._tokenizers.named_models)
        group = fields.routing_group
        pods = select(self._members(named, group)) if select else fields.pods
        query = Query(named, body.tokens, fields.cache_salt, fields.mm_items or (), pods, False, (), rule)
        query.group = group
        is_plain = (
            body.tokens is not None and fields.is_plain and not body.rest and body.api is not _EMBEDDINGS
        )
        shares: Sequence[Share] = ()
        warning = None
        if not is_plain:
            query, shares, warning = await self._read(body, query, stages)
            await self._loop_share.resume()
            if select and not shares:  # A pod that has gone meanwhile would pass for an unknown, idle one.
                query.pods = select(self._members(query.target, group))
        answer = await ask(query, shares)
        # A shared store may have listed new models, adapters or pods since the names were resolved.
        if (
            self._backend.view is not view
            and may_retry
            and (select or not is_plain or self._find_target(fields) != named)
        ):
            return await self._look_up(body, stages, ask, select, rule, target, may_retry=False)
        stages.end("lookup")
        if warning:
            answer.warnings.append(warning)
        return query, shares, answer

    async def _read(
        self, body: ParsedBody[Body], query: Query, stages: Stages
    ) -> tuple[Query, Sequence[Share], Caveat | None]:
        """Complete the query. A model that no pod serves needs no ids, and may get a warning instead."""
        if body.tokens is None and self._is_anonymized:
            raise QueryError(
                f"{body.fields.prompt_field}: the capture is anonymized, so no text can match it; "
                "send token_ids from its own lines"
            )
        await enter_task()
        model = query.target.model or ""
        self._prompts.note_signs(body.fields, query.target)
        try:
            usual, *others = await self._prompts.read(body, query)
        except NoTokenizerError as error:
            if model in self._backend.view.by_model:
                raise
            is_named = model in self._tokenizers.named_models
            return query, (), Caveat(WarningCode.NO_TOKENIZER, str(error)) if is_named else None
        finally:
            if body.tokens is None:
                stages.end("tokenize")
        if not others and len(usual.queries) == 1:
            return usual.queries[0], (), None
        candidates = (
            _every_pod(self._members(query.target, query.group)) if query.pods is None else query.pods
        )
        taken = {pod for share in others for pod in share.pods}
        rest = [pod for pod in candidates or () if pod not in taken]
        return usual.queries[0], [Share(usual.queries, rest), *others], None

    def _rank(self, query: Query, shares: Sequence[Share]) -> Awaitable[Ranking]:
        if shares:
            return self._add_up(query, shares)
        return self._at_store(self._backend.rank, query) if self._is_shared else self._backend.rank(query)

    def _rank_briefly(self, query: Query, shares: Sequence[Share]) -> Awaitable[Ranking]:
        query.skips_rows = not shares
        return self._rank(query, shares)

    async def _at_store(self, ask: Callable[[Query], Awaitable[_Answer]], query: Query) -> _Answer:
        self._loop_share.num_at_store += 1
        try:
            return await ask(query)
        finally:
            self._loop_share.num_at_store -= 1

    async def _add_up(self, query: Query, shares: Sequence[Share]) -> Ranking:
        """Rank each share's prompts, with their claims."""
        rankings = RankingSum()
        async for number, part, all_tokens in self._parts(shares):
            if number:  # The first prompt has given every candidate its row.
                is_for_all = query.pods is None and len(shares) == 1
                part.pods, part.skips_zeros = None if is_for_all else part.pods, True
            ranking = await self._at_store(self._backend.rank, part)
            if part.rule is Rule.ENGINE:
                self._router.show_claims(self._backend.view, part, ranking, time.monotonic())
            rankings.add(ranking, all_tokens)
        return rankings.total(query.target.name, _length(shares[0]), keeps_zeros=query.pods is not None)

    async def _explain(self, limit: int | None, query: Query, shares: Sequence[Share]) -> Explanation:
        if shares:
            explanations = ExplanationSum(len(shares[0].queries))
            async for number, part, all_tokens in self._parts(shares):
                explanations.add(
                    await self._at_store(self._backend.explain, part), number, part.tokens, all_tokens
                )
            explanation, prompts = explanations.total(query.target.name, _length(shares[0]))
        else:
            explanation = await self._at_store(self._backend.explain, query)
            prompts = [query.tokens] * len(explanation.pods)
        explanation.pods = explanation.pods[:limit]
        # A fleet that is only asked by ids must not be made to fetch a tokenizer.
        if (model := query.target.model or "") in self._prompts.text_models:
            try:
                await self._add_text(model, explanation.pods, prompts)
            except TokenizationError as error:
                explanation.warnings.append(
                    Caveat(WarningCode.NO_TOKENIZER, f"the text is left out: {error}")
                )
        return explanation

    async def _parts(self, shares: Sequence[Share]) -> AsyncIterator[tuple[int, Query, int]]:
        """Yield each prompt's number, its query for its own pods, and its batch's length, with pauses."""
        for share in shares:
            length = _length(share)
            for number, query in enumerate(share.queries):
                yield number, replace(query, pods=share.pods), length
                await asyncio.sleep(0)
                await self._loop_share.resume()

    def _members(self, target: Target, group: str | None) -> PodTable | None:
        table = self._backend.view.by_model.get(target.model or "")
        return table and table.of_group(group)

    def _find_target(self, fields: ScoreBody) -> Target:
        return find_target(self._backend.view, fields.model, fields.lora, self._tokenizers.named_models)

    def _note_pick(self, query: Query, ranking: Ranking, row: PodScore, *, is_claim: bool) -> None:
        self._metrics.count_pick(ranking, row)
        if self._on_pick:
            self._on_pick(ranking, row, query.target.model, is_claim)

    def _count_and_cut(self, ranking: Ranking, limit: int | None) -> None:
        self._metrics.count_ranking(ranking)
        if limit is not None:
            del ranking.pods[limit:]

    async def _add_text(
        self, model: str, rows: Sequence[PodExplanation], prompts: "Sequence[Tokens | None]"
    ) -> None:
        """Give each row the text round its match's end in its own prompt."""
        await enter_task()
        texts: dict[tuple[int, int], list[str]] = {}
        for row, tokens in zip(rows, prompts, strict=False):
            end = row.ends_at
            place = id(tokens), end
            if tokens and place not in texts and len(texts) < MAX_EXPLAINED_ENDS:
                around = tokens[max(0, end - CONTEXT_TOKENS) : end], tokens[end : end + CONTEXT_TOKENS]
                texts[place] = [await self._tokenizers.decode(model, ids) if ids else "" for ids in around]
            if place in texts:
                row.text_before, row.text_after = texts[place]


def _every_pod(table: PodTable | None) -> Sequence[str] | None:
    return table.pod_names if table else None


def _length(share: Share) -> int:
    return sum(len(query.tokens or ()) for query in share.queries)
