"""`POST /v1/explain`."""

from collections.abc import Sequence

import msgspec

from kvindex.app.api.body import ScoreBody
from kvindex.app.api.exchange import Request
from kvindex.app.api.handlers import Handlers
from kvindex.app.monitoring.stages import Stages
from kvindex.app.runtime import Runtime
from kvindex.errors import TokenizationError
from kvindex.indexer.buffers import Tokens
from kvindex.indexer.explaining.types import PodExplanation
from kvindex.indexer.scoring.types import Caveat

CONTEXT_TOKENS = 16
MAX_PLACES = 64
"""The best rows' different ends get their text. Each costs two calls of the tokenizer."""


class Explaining:
    def __init__(self, service: Runtime, handlers: Handlers) -> None:
        self._service = service
        self._handlers = handlers

    async def explain(self, request: Request, stages: Stages) -> bytes:
        service = self._service
        fields, query, ranking = await self._handlers.look_up(request, stages, ScoreBody)
        explanation = await service.backend.explain(query)
        explanation.warnings += [warning for warning in ranking.warnings if warning.code == "no_tokenizer"]
        if fields.limit is not None:
            del explanation.pods[fields.limit :]
        # A fleet that is only asked by ids must not be made to fetch a tokenizer.
        if query.tokens and query.target.model in service.drift.models:
            try:
                await self._add_text(query.target.model or "", query.tokens, explanation.pods)
            except TokenizationError as error:
                explanation.warnings.append(Caveat("no_tokenizer", f"the text is left out: {error}"))
        return msgspec.json.encode(explanation)

    async def _add_text(self, model: str, tokens: Tokens, rows: Sequence[PodExplanation]) -> None:
        decode = self._service.tokenizers.decode
        texts: dict[int, list[str]] = {}
        for row in rows:
            end = row.ends_at
            if end not in texts and len(texts) < MAX_PLACES:
                around = tokens[max(0, end - CONTEXT_TOKENS) : end], tokens[end : end + CONTEXT_TOKENS]
                texts[end] = [await decode(model, ids) if ids else "" for ids in around]
            if end in texts:
                row.text_before, row.text_after = texts[end]
