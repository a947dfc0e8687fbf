"""llm-d's `indexer.v1.IndexerService`, over the same scorer as HTTP."""

import asyncio
from pathlib import Path
from typing import Any

import grpc
import msgspec

from kvindex.app.api.access import Access
from kvindex.app.api.peers.llmd.scores import BlockScorer
from kvindex.app.api.peers.replies import WARNING_HEADER
from kvindex.app.api.reading import LONG_BODY_BYTES
from kvindex.app.api.replies import Failure
from kvindex.app.api.server import listen
from kvindex.app.bodies import ParsedBody, ScoreBody, parse_body
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.app.monitoring.stages import Stages
from kvindex.app.settings import Settings
from kvindex.errors import SettingError
from kvindex.indexer.hosts import with_port
from kvindex.protos import ProtoService

_INDEXER = ProtoService("kvindex.app.api.peers.llmd", "indexer.binpb")
_ROUTE = f"/{_INDEXER.name}/GetPodScores"
_MAX_DETAIL = 1000
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


class GrpcApi:
    """The gRPC server, with the same key, certificate and limit on size as HTTP."""

    def __init__(
        self, scorer: BlockScorer, access: Access, metrics: RequestMetrics, settings: Settings
    ) -> None:
        self._scorer = scorer
        self._access = access
        self._metrics = metrics
        self._settings = settings
        most_bytes = min(settings.max_body_bytes, 2**31 - 1)
        self._server = grpc.aio.server(
            handlers=[_INDEXER.handler(GetPodScores=self._get_pod_scores)],
            options=[("grpc.max_receive_message_length", most_bytes), ("grpc.so_reuseport", 0)],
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

    async def _get_pod_scores(self, request: Any, context: Any) -> Any:
        stages, status = Stages(), 200
        headers = {n.encode(): v.encode() for n, v in context.invocation_metadata() if isinstance(v, str)}
        try:
            if self._access.has_key:
                self._access.check_key(headers)
            is_long = len(request.prompt) >= LONG_BODY_BYTES
            body = await asyncio.to_thread(self._parse, request) if is_long else self._parse(request)
            stages.end("parse")
            scores, warnings = await self._scorer.score(body, stages)
            context.set_trailing_metadata([(WARNING_HEADER, warning.code) for warning in warnings])
            return _INDEXER.messages.GetPodScoresResponse(
                scores=[{"pod": p, "score": s} for p, s in scores.items()]
            )
        except Exception as error:
            status, _, cause = Failure.of(error)
            await context.abort(_CODES.get(status, grpc.StatusCode.INTERNAL), cause[:_MAX_DETAIL])
        finally:
            self._metrics.count_request(_ROUTE, status, headers, stages)

    def _parse(self, request: Any) -> ParsedBody[ScoreBody]:
        """Check the request as a score's fields. They pass through JSON, which is what tokenizers read."""
        fields = {
            "model": request.model_name,
            "prompt": request.prompt,
            "pods": list(request.pod_identifiers) or None,
        }
        return parse_body(msgspec.json.encode(fields), ScoreBody, self._settings)
