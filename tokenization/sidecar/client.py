"""Tokenizes through a sidecar."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc
import msgspec

from kvindex.errors import (
    InvalidTextError,
    NoTokenizerError,
    TokenizationError,
    UnavailableError,
)
from kvindex.tokenization.backend import (
    Backend,
    Encoded,
    Ids,
    Job,
    ModelInfo,
    ModelSpec,
    SampleVerdict,
)
from kvindex.tokenization.pool import LOAD_WAIT_SECONDS
from kvindex.tokenization.sidecar import llmd, protocol

TIMEOUT_SECONDS = LOAD_WAIT_SECONDS + 5
_REDIAL_MILLISECONDS = 100
_MAX_IDLE_STREAMS = 64
_RETRY_OWN_CALL_SECONDS = 5


class _UnknownCallError(UnavailableError):
    """A call that the sidecar does not know, because it is of the other kind."""


class _RefusedError(UnavailableError):
    """A call on which the sidecar failed, without saying whose fault that is."""


_ERROR_OF: dict[grpc.StatusCode, type[TokenizationError]] = {
    status: kind for kind, status in protocol.STATUS_OF.items()
} | {grpc.StatusCode.UNIMPLEMENTED: _UnknownCallError, grpc.StatusCode.INTERNAL: _RefusedError}


class SidecarClient:
    """The backend that asks a sidecar: ours, or llm-d's if it does not know our call.

    Its connection outlives the sidecar's restarts, and gRPC's errors become ours.
    """

    name = "sidecar"

    def __init__(self, path: str, with_files: Backend) -> None:
        """Make a client. llm-d's sidecar only encodes, so `with_files` then decodes and describes."""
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
        self._with_files = with_files
        self._is_llmd_until = 0.0

    async def encode(self, spec: ModelSpec, job: Job) -> Encoded:
        if (reply := await self._own(protocol.Call.to_encode(spec, job))) is not None:
            return protocol.unpack_encoded(reply)
        plan, replies = await asyncio.to_thread(llmd.plan, spec, job), []
        for method, message in plan.calls:
            try:
                replies.append(await self._ask_llmd(method, message))
            except _RefusedError:
                replies.append(await self._initialize_and_ask(method, message))
        return await asyncio.to_thread(plan.read, replies)

    async def decode(self, spec: ModelSpec, ids: Ids) -> str:
        reply = await self._own(protocol.Call("decode", spec, ids.tobytes()))
        return await self._with_files.decode(spec, ids) if reply is None else reply.decode()

    async def describe(self, spec: ModelSpec) -> ModelInfo:
        if (reply := await self._own(protocol.Call("describe", spec))) is None:
            return await self._with_files.describe(spec)
        return msgspec.msgpack.decode(reply, type=ModelInfo)

    async def audit(self, spec: ModelSpec, ids: Ids, at_start: bool) -> SampleVerdict:
        reply = await self._own(protocol.Call("audit", spec, ids.tobytes(), at_start))
        return SampleVerdict() if reply is None else msgspec.msgpack.decode(reply, type=SampleVerdict)

    async def close(self) -> None:
        await self._channel.close(None)

    async def _own(self, call: protocol.Call) -> bytes | None:
        """Make our own call. Return None if the sidecar is llm-d's."""
        if time.monotonic() < self._is_llmd_until:
            return None
        try:
            return await self._with_redial(self._exchange, msgspec.msgpack.encode(call))
        except (_UnknownCallError, _RefusedError) as error:
            if isinstance(error, _RefusedError) and await self._knows_our_call():
                raise
            self._is_llmd_until = time.monotonic() + _RETRY_OWN_CALL_SECONDS
            return None

    async def _knows_our_call(self) -> bool:
        """Ask with an empty stream. If a write races with the refusal of a call, gRPC loses the status."""
        stream = self._open_stream(TIMEOUT_SECONDS)
        await stream.done_writing()
        return await stream.code() is not grpc.StatusCode.UNIMPLEMENTED

    def _open_stream(self, seconds: float | None = None) -> "grpc.aio.StreamStreamCall[bytes, bytes]":
        return self._channel.stream_stream(f"/{protocol.SERVICE}/{protocol.METHOD}")(timeout=seconds)

    async def _initialize_and_ask(self, method: str, request: Any) -> Any:
        """Ask again. llm-d's sidecar fails in one way for everything, even a model that it has not loaded."""
        initialize = llmd.MESSAGES.InitializeTokenizerRequest(model_name=request.model_name)
        try:
            await self._ask_llmd("InitializeTokenizer", initialize)
        except _RefusedError as error:
            raise NoTokenizerError(f"no tokenizer in llm-d's sidecar: {error}") from None
        try:
            return await self._ask_llmd(method, request)
        except _RefusedError as error:
            raise InvalidTextError(f"llm-d's sidecar refused the request: {error}") from None

    async def _ask_llmd(self, method: str, request: Any) -> Any:
        route = f"/{protocol.LLMD.name}/{method}"
        send: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(route)
        data = await self._with_redial(send, request.SerializeToString())
        reply = getattr(llmd.MESSAGES, f"{method}Response").FromString(data)
        if not reply.success:
            raise _RefusedError(reply.error_message)
        return reply

    async def _exchange(self, request: bytes) -> bytes:
        """Make one of our own calls, on a stream that nobody else is using."""
        while self._idle_streams and self._idle_streams[-1].done():
            self._idle_streams.pop()
        stream = self._idle_streams.pop() if self._idle_streams else self._open_stream()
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

    async def _with_redial(self, send: Callable[[bytes], Awaitable[bytes]], request: bytes) -> bytes:
        """Make a call, and if the sidecar is gone, once more after the next dial. Calls change nothing.

        gRPC's `wait_for_ready` would keep the caller of a dead sidecar for as long as a tokenizer may load.
        """
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                try:
                    return await send(request)
                except grpc.aio.AioRpcError as error:
                    if error.code() in _ERROR_OF:
                        raise
                self._idle_streams.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._channel.channel_ready(), 3 * _REDIAL_MILLISECONDS / 1000)
                return await send(request)
        except TimeoutError:
            raise UnavailableError(
                f"the sidecar at {self._path} did not answer in {TIMEOUT_SECONDS} s"
            ) from None
        except grpc.aio.AioRpcError as error:
            if kind := _ERROR_OF.get(error.code()):
                raise kind(error.details()) from None
            raise UnavailableError(f"the sidecar at {self._path} did not answer: {error.details()}") from None
