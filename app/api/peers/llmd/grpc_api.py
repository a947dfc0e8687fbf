"""llm-d's `indexer.v1.IndexerService`, over the same scorer as HTTP."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import msgspec

from kvindex.app.api.access import SCHEDULERS, Access
from kvindex.app.api.peers.llmd.scores import BlockScorer, BlockScores
from kvindex.app.api.peers.replies import WARNING_HEADER
from kvindex.app.api.replies import ABANDONED, Failure
from kvindex.app.api.server import listen
from kvindex.app.bodies import MAX_CANDIDATES, ParsedBody, ScoreBody, parse_body
from kvindex.app.loop_share import LoopShare
from kvindex.app.monitoring.grpc_codes import GRPC, GRPC_CODES
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.app.monitoring.readiness import Readiness
from kvindex.app.monitoring.stages import Stages
from kvindex.app.settings import Settings
from kvindex.budget import BodyBudget
from kvindex.errors import SettingError
from kvindex.grpc_calls import FLOW_OPTIONS, Arrival, check_escapes, parse_message
from kvindex.grpc_health import Health
from kvindex.indexer.hosts import with_port
from kvindex.protos import ProtoService
from kvindex.tokenization.work import Work, run_in

_INDEXER = ProtoService("kvindex.app.api.peers.llmd", "indexer.binpb")
_GROUP = b"kvindex-routing-group"
"""The metadata that names a routing group, for which llm-d's message has no field."""
_ROUTE = f"/{_INDEXER.name}/GetPodScores"
_MAX_DETAIL = 1000
_MAX_FIELDS = MAX_CANDIDATES + 16
_LONG_BYTES = 131_072
"""A longer message may have to be counted field by field, so a thread parses it."""


class GrpcApi:
    """The gRPC server, with the same key, certificate, limits and budget as HTTP."""

    def __init__(
        self,
        scorer: BlockScorer,
        access: Access,
        metrics: RequestMetrics,
        share: LoopShare,
        readiness: Readiness,
        budget: BodyBudget,
        settings: Settings,
    ) -> None:
        self._scorer = scorer
        self._access = access
        self._metrics = metrics
        self._share = share
        self._settings = settings
        self._budget = budget
        self._long_lane = ThreadPoolExecutor(1, "parse-grpc")
        """Parsing takes several times a message's size, so long ones take turns."""
        most_bytes = min(settings.max_body_bytes, 2**31 - 1)
        self._server = grpc.aio.server(
            handlers=[
                _INDEXER.handler(GetPodScores=self._get_pod_scores),
                Health(_INDEXER.name, readiness.check, budget).handler,
            ],
            options=[
                ("grpc.max_receive_message_length", most_bytes),
                ("grpc.so_reuseport", 0),
                *FLOW_OPTIONS,
            ],
        )

    async def start(self, host: str, port: int) -> int:
        """Start serving, and return the port. Raises SettingError."""
        listen(host, port).close()  # gRPC would report a taken port in many lines.
        settings, address = self._settings, with_port(host, port)
        try:
            if settings.tls_cert and settings.tls_key:
                pair = Path(settings.tls_key).read_bytes(), Path(settings.tls_cert).read_bytes()
                port = self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise SettingError(f"cannot listen on {address} for gRPC") from None
        await self._server.start()
        return port

    async def aclose(self) -> None:
        await self._server.stop(1)
        self._long_lane.shutdown(wait=False, cancel_futures=True)

    async def _get_pod_scores(self, context: Any) -> Any:
        stages, status = Stages(), ABANDONED
        headers = {n.encode(): v.encode() for n, v in context.invocation_metadata() if isinstance(v, str)}
        try:
            if self._access.has_key:
                self._access.check_key(headers, SCHEDULERS)
            if not self._share.has_turn():
                await self._share.wait()
            scores, warnings = await self._share.metered(self._score(context, headers.get(_GROUP), stages))
            status = 200
            context.set_trailing_metadata([(WARNING_HEADER, warning.code) for warning in warnings])
            return _INDEXER.messages.GetPodScoresResponse(
                scores=[{"pod": p, "score": s} for p, s in scores.items()]
            )
        except Exception as error:
            status, _, cause = Failure.of(error)
            self._metrics.unauthorized += status == 401
        finally:
            self._metrics.count_request(GRPC, _ROUTE, status, headers, stages)
        # Out here, so that the first error's frames, which hold the message, are gone before this waits.
        return await context.abort(grpc.StatusCode[GRPC_CODES.get(status, "INTERNAL")], cause[:_MAX_DETAIL])

    async def _score(self, context: Any, group: bytes | None, stages: Stages) -> BlockScores:
        with Arrival(self._budget) as arrival:
            body = await self._parse_in_turn(await arrival.read(context), group)
            arrival.resize(len(body.json))
            stages.end("parse")
            return await self._scorer.score(body, stages)

    async def _parse_in_turn(self, data: bytes, group: bytes | None) -> ParsedBody[ScoreBody]:
        if len(data) <= _LONG_BYTES:
            return self._parse(data, group)
        return await run_in(self._long_lane, Work(partial(self._parse, data, group)))

    def _parse(self, data: bytes, group: bytes | None) -> ParsedBody[ScoreBody]:
        """Check the request as a score's fields. They pass through JSON, which is what tokenizers read."""
        request = parse_message(_INDEXER.messages.GetPodScoresRequest, data, _MAX_FIELDS)
        check_escapes(data, self._settings.max_body_bytes)
        fields = {
            "model": request.model_name,
            "prompt": request.prompt,
            "pods": list(request.pod_identifiers) or None,
            "routing_group": None if group is None else group.decode(),
        }
        del request
        return parse_body(msgspec.json.encode(fields), ScoreBody, self._settings)
