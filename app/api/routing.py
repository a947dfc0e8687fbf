"""The routes that follow a scheduler's decision: claims, picks and feedback."""

import time
from typing import Annotated

import msgspec

from kvindex.app.api.body import MAX_CANDIDATES, PodName, ScoreBody, decode_json
from kvindex.app.api.exchange import Request
from kvindex.app.api.handlers import Handlers, ScoreReply
from kvindex.app.monitoring.feedback import FeedbackBody, Verdict
from kvindex.app.monitoring.stages import Stages
from kvindex.app.runtime import Runtime
from kvindex.errors import StoreError
from kvindex.indexer.routing.claims import KEY_BYTES, STEP
from kvindex.indexer.routing.picker import Amount, Load
from kvindex.indexer.scoring.types import Caveat, Query


class ClaimBody(ScoreBody, kw_only=True):
    """A score's body, and the pod to which that request has been sent."""

    pod: PodName
    dp_rank: Annotated[int, msgspec.Meta(ge=0)] | None = None


class RouteBody(ScoreBody):
    """A score's body, and the pods' loads as far as they are known. A bare number is `requests`."""

    loads: Annotated[dict[PodName, Amount | Load], msgspec.Meta(max_length=MAX_CANDIDATES)] | None = None


class ClaimReply(msgspec.Struct):
    pod: str
    dp_rank: int
    claimed_tokens: int
    expires_in: float


class RouteReply(ScoreReply, kw_only=True):
    """A score's reply, and the pod that was picked and claimed, with its figures from before the claim."""

    pod: str
    dp_rank: int
    cached_tokens: int
    claimed_tokens: int


class FeedbackReply(msgspec.Struct):
    verdict: Verdict


class Routing:
    def __init__(self, service: Runtime, handlers: Handlers) -> None:
        self._service = service
        self._handlers = handlers

    async def claim(self, request: Request, stages: Stages) -> bytes:
        service, router = self._service, self._service.router
        fields, query, ranking = await self._handlers.look_up(request, stages, ClaimBody, _only_its_pod)
        row, claim = router.claim(service.backend.view, query, ranking, fields.dp_rank, time.monotonic())
        await service.backend.share(claim, router.settings.claim_seconds)
        tokens = len(claim.prefix_keys) // KEY_BYTES * STEP
        return msgspec.json.encode(ClaimReply(row.pod, row.dp_rank, tokens, router.settings.claim_seconds))

    async def route(self, request: Request, stages: Stages) -> bytes:
        service, router = self._service, self._service.router
        fields, query, ranking = await self._handlers.look_up(request, stages, RouteBody, self._every_pod)
        given = (fields.loads or {}).items()
        loads = {pod: load if isinstance(load, Load) else Load(load) for pod, load in given}
        row, claim = router.route(service.backend.view, query, ranking, loads, time.monotonic())
        try:
            await service.backend.share(claim, router.settings.claim_seconds)
        except StoreError as error:
            ranking.warnings.append(
                Caveat("claim_not_shared", f"other replicas will not see this claim: {error}")
            )
        score = msgspec.structs.asdict(await self._handlers.reply(fields, query, ranking))
        reply = RouteReply(
            **score,
            pod=row.pod,
            dp_rank=row.dp_rank,
            cached_tokens=row.cached_tokens,
            claimed_tokens=row.claimed_tokens,
        )
        return msgspec.json.encode(reply)

    async def feedback(self, request: Request, stages: Stages) -> bytes:
        service = self._service
        report = decode_json(request.body, FeedbackBody, service.settings.max_nesting)
        return msgspec.json.encode(FeedbackReply(service.agreement.note(service.backend.view, report)))

    def _every_pod(self, fields: RouteBody, query: Query) -> None:
        if query.pods is None and (pool := self._service.backend.view.by_model.get(query.target.model or "")):
            query.pods = list(pool.by_pod)


def _only_its_pod(fields: ClaimBody, query: Query) -> None:
    query.pods = [fields.pod]
