"""Carries calls to a sidecar, and turns gRPC's errors into ours."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import grpc

from kvindex.errors import TokenizationError, UnavailableError
from kvindex.tokenization.pool import LOAD_WAIT_SECONDS
from kvindex.tokenization.sidecar import protocol

TIMEOUT_SECONDS = LOAD_WAIT_SECONDS + 5
_REDIAL_MILLISECONDS = 100
_MAX_IDLE_STREAMS = 64


class UnknownCallError(UnavailableError):
    """A call that the sidecar does not know, because it is of the other kind."""


class RefusedError(UnavailableError):
    """A call on which the sidecar failed, without saying whose fault that is."""


_ERROR_OF: dict[grpc.StatusCode, type[TokenizationError]] = {
    status: kind for kind, status in protocol.STATUS_OF.items()
} | {grpc.StatusCode.UNIMPLEMENTED: UnknownCallError, grpc.StatusCode.INTERNAL: RefusedError}


class Channel:
    """A connection to a sidecar that outlives the sidecar's restarts."""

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
        self._idle_streams: list[grpc.aio.StreamStreamCall[bytes, bytes]] = []

    async def call(self, service: str, method: str, request: bytes) -> bytes:
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(
            f"/{service}/{method}"
        )
        return await self._with_redial(lambda: send(request))

    async def exchange(self, request: bytes) -> bytes:
        """Make one of our own calls, on a stream that nobody else is using."""
        return await self._with_redial(lambda: self._exchange(request))

    async def close(self) -> None:
        await self._channel.close(None)

    async def _exchange(self, request: bytes) -> bytes:
        while self._idle_streams and self._idle_streams[-1].done():
            self._idle_streams.pop()
        if self._idle_streams:
            stream = self._idle_streams.pop()
        else:
            stream = self._channel.stream_stream(f"/{protocol.SERVICE}/{protocol.METHOD}")()
        try:
            with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):  # The read gives the true status.
                await stream.write(request)
            reply = await stream.read()
            if not isinstance(reply, bytes):
                raise UnavailableError(f"the sidecar at {self._path} hung up")
        except BaseException:
            stream.cancel()
            raise
        if len(self._idle_streams) < _MAX_IDLE_STREAMS:
            self._idle_streams.append(stream)
        else:
            stream.cancel()
        return reply

    async def _with_redial(self, send: Callable[[], Awaitable[bytes]]) -> bytes:
        """Make a call, and if the sidecar is gone, once more after the next dial. Calls change nothing.

        gRPC's `wait_for_ready` would keep the caller of a dead sidecar for as long as a tokenizer may load.
        """
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                try:
                    return await send()
                except grpc.aio.AioRpcError as error:
                    if error.code() in _ERROR_OF:
                        raise
                self._idle_streams.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._channel.channel_ready(), 3 * _REDIAL_MILLISECONDS / 1000)
                return await send()
        except TimeoutError:
            raise UnavailableError(
                f"the sidecar at {self._path} did not answer in {TIMEOUT_SECONDS} s"
            ) from None
        except grpc.aio.AioRpcError as error:
            if kind := _ERROR_OF.get(error.code()):
                raise kind(error.details()) from None
            raise UnavailableError(f"the sidecar at {self._path} did not answer: {error.details()}") from None
