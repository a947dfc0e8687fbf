"""gRPC's standard health check, `grpc.health.v1.Health`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from kvindex.budget import BodyBudget
from kvindex.errors import KvindexError, OverloadedError
from kvindex.grpc_calls import Arrival, parse_message
from kvindex.protos import ProtoService

_HEALTH = ProtoService("kvindex", "health.binpb")
_WATCH_SECONDS = 0.25
_MAX_FIELDS = 16


class Health:
    """Tells whether a server is ready, when asked about the whole of it or about its one service."""

    def __init__(self, service: str, check_ready: Callable[[], Awaitable[None]], budget: BodyBudget) -> None:
        """`check_ready` raises a KvindexError if it is not."""
        self._names = ("", service)
        self._check_ready = check_ready
        self._budget = budget
        self.handler = _HEALTH.handler(Check=self._check, Watch=self._watch)

    async def _check(self, context: Any) -> Any:
        with Arrival(self._budget, least_bytes=0) as arrival:  # A full budget must not fail a probe.
            is_known = await self._is_known(arrival, context)
        if not is_known:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return _HEALTH.messages.HealthCheckResponse(status=await self._status())

    async def _watch(self, context: Any) -> None:
        with Arrival(self._budget) as arrival:
            is_known, told = await self._is_known(arrival, context), None
            while True:
                if (status := await self._status() if is_known else "SERVICE_UNKNOWN") != told:
                    await context.write(_HEALTH.messages.HealthCheckResponse(status=status))
                    told = status
                await asyncio.sleep(_WATCH_SECONDS)

    async def _is_known(self, arrival: Arrival, context: Any) -> bool:
        try:
            data = await arrival.read(context)
            return (
                parse_message(_HEALTH.messages.HealthCheckRequest, data, _MAX_FIELDS).service in self._names
            )
        except KvindexError as error:
            is_busy, codes = isinstance(error, OverloadedError), grpc.StatusCode
            await context.abort(codes.UNAVAILABLE if is_busy else codes.INVALID_ARGUMENT, str(error))
            raise

    async def _status(self) -> str:
        try:
            await self._check_ready()
        except KvindexError:
            return "NOT_SERVING"
        return "SERVING"
