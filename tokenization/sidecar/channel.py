"""A connection to a sidecar that outlives the sidecar's restarts."""

import asyncio
from contextlib import suppress

import grpc

from tokenization.errors import TokenizationError, UnavailableError
from tokenization.pool import LOAD_WAIT_SECONDS
from tokenization.sidecar import protocol

TIMEOUT_SECONDS = LOAD_WAIT_SECONDS + 5
_REDIAL_MILLISECONDS = 100


class UnknownCallError(UnavailableError):
    """The sidecar is of the other kind."""


class RefusedError(UnavailableError):
    """The sidecar failed on this call, and did not say whose fault that is."""


_ERROR_OF: dict[grpc.StatusCode, type[TokenizationError]] = {
    status: kind for kind, status in protocol.STATUS_OF.items()
} | {grpc.StatusCode.UNIMPLEMENTED: UnknownCallError, grpc.StatusCode.INTERNAL: RefusedError}


class Channel:
    def __init__(self, path: str) -> None:
        self._path = path
        options = [
            *protocol.MESSAGE_LIMITS,
            ("grpc.initial_reconnect_backoff_ms", _REDIAL_MILLISECONDS),
            ("grpc.max_reconnect_backoff_ms", _REDIAL_MILLISECONDS),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
        ]
        self._channel = grpc.aio.insecure_channel(protocol.address(path), options)

    async def call(self, service: str, method: str, request: bytes) -> bytes:
        """Calls change nothing, so one that finds the sidecar gone is made again after the next dial."""
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            f"/{service}/{method}"
        )
        try:
            try:
                return await send(request, timeout=TIMEOUT_SECONDS)
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.UNAVAILABLE:
                    raise
            with suppress(TimeoutError):
                await asyncio.wait_for(self._channel.channel_ready(), 3 * _REDIAL_MILLISECONDS / 1000)
            return await send(request, timeout=TIMEOUT_SECONDS)
        except grpc.aio.AioRpcError as error:
            if kind := _ERROR_OF.get(error.code()):
                raise kind(error.details()) from None
            raise UnavailableError(f"the sidecar at {self._path} did not answer: {error.details()}") from None

    async def close(self) -> None:
        await self._channel.close(None)
