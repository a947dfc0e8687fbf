"""Tokenizes through a sidecar."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

import grpc
import msgspec

from kvindex.errors import (
    InvalidTextError,
    NoTokenizerError,
    TokenizationError,
    TooManyTokensError,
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
from kvindex.tokenization.pool import LOAD_WAIT_SECONDS, LONG_BYTES
from kvindex.tokenization.settings import DEFAULT_SIDECAR_SECONDS
from kvindex.tokenization.sidecar import llmd, protocol

TIMEOUT_SECONDS = LOAD_WAIT_SECONDS + 5
_REDIAL_MILLISECONDS = 100
_MAX_IDLE_STREAMS = 64
_RETRY_OWN_CALL_SECONDS = 5
_LOOK_SECONDS = 0.25
_NO_METHOD = f"/{protocol.SERVICE}/Ping"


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

    def __init__(
        self, path: str, with_files: Backend, silent_seconds: float = DEFAULT_SIDECAR_SECONDS
    ) -> None:
        """Make a client. llm-d's sidecar only encodes, so `with_files` then decodes and describes."""
        self._path = path
        options = [
            *protocol.message_limits(),
            ("grpc.initial_reconnect_backoff_ms", _REDIAL_MILLISECONDS),
            ("grpc.max_reconnect_backoff_ms", _REDIAL_MILLISECONDS),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
        ]
        self._channel = grpc.aio.insecure_channel(protocol.address(path), options)
        self._idle_streams: list[grpc.aio.StreamStreamCall[bytes, bytes]] = []
        self._with_files = with_files
        self._is_llmd_until = 0.0
        self._silent_seconds = silent_seconds
        self._waits: set[asyncio.Timeout] = set()
        self._watch: asyncio.Task[None] | None = None
        self._long_turn = asyncio.Lock()
        """A text is copied twice on its way. The sidecar takes long ones in turn, so they queue here."""

    async def encode(self, spec: ModelSpec, job: Job) -> Encoded:
        async with self._waiting(), self._long_turn if len(job.body) > LONG_BYTES else nullcontext():
            if (reply := await self._own(protocol.Call.to_encode(spec, job))) is None:
                return await self._encode_by_llmd(spec, job)
        if not reply:
            raise TooManyTokensError
        return protocol.unpack_encoded(reply)

    async def _encode_by_llmd(self, spec: ModelSpec, job: Job) -> Encoded:
        plan, replies, room = await asyncio.to_thread(llmd.plan, spec, job), [], job.max_tokens
        for method, message in plan.calls:
            try:
                replies.append(await self._ask_llmd(method, message))
            except _RefusedError:
                replies.append(await self._initialize_and_ask(method, message))
            if (room := room - len(llmd.ids_of(method, replies[-1]))) < 0:
                raise TooManyTokensError
        return await asyncio.to_thread(plan.read, replies)

    async def decode(self, spec: ModelSpec, ids: Ids) -> str:
        reply = await self._watched(protocol.Call("decode", spec, ids.tobytes()))
        return await self._with_files.decode(spec, ids) if reply is None else reply.decode()

    async def describe(self, spec: ModelSpec) -> ModelInfo:
        if (reply := await self._watched(protocol.Call("describe", spec))) is None:
            return await self._with_files.describe(spec)
        return msgspec.msgpack.decode(reply, type=ModelInfo)

    async def audit(self, spec: ModelSpec, ids: Ids, at_start: bool) -> SampleVerdict:
        reply = await self._watched(protocol.Call("audit", spec, ids.tobytes(), at_start))
        return SampleVerdict() if reply is None else msgspec.msgpack.decode(reply, type=SampleVerdict)

    async def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        await self._channel.close(None)

    @asynccontextmanager
    async def _waiting(self) -> AsyncIterator[None]:
        """Raise UnavailableError if the sidecar freezes, or takes longer than a tokenizer may load."""
        if self._watch is None or self._watch.done():
            self._watch = asyncio.create_task(self._watch_for_silence())
        wait = asyncio.timeout(TIMEOUT_SECONDS)
        try:
            async with wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            is_silent = wait not in self._waits
            limit = f"{self._silent_seconds:g} s (--sidecar-seconds)" if is_silent else f"{TIMEOUT_SECONDS} s"
            raise UnavailableError(f"the sidecar at {self._path} did not answer in {limit}") from None
        finally:
            self._waits.discard(wait)

    async def _watch_for_silence(self) -> None:
        """While a call lingers, ask for signs of life. Without one, end every wait.

        A load or a long text may rightly take a minute, so the call's own age tells nothing.
        """
        while earlier := set(self._waits):
            await asyncio.sleep(_LOOK_SECONDS)
            if earlier & self._waits and await self._is_silent():
                waits, self._waits = self._waits, set()
                for wait in waits:
                    if not wait.expired():
                        wait.reschedule(0)

    async def _watched(self, call: protocol.Call) -> bytes | None:
        async with self._waiting():
            return await self._own(call)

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

    async def _is_silent(self) -> bool:
        """Call a method that no sidecar has. One that is alive says so, however busy its threads are."""
        ask: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(_NO_METHOD)
        return await ask(b"", timeout=self._silent_seconds).code() is grpc.StatusCode.DEADLINE_EXCEEDED

    async def _knows_our_call(self) -> bool:
        """Ask with an empty stream. If a write races with the refusal of a call, gRPC loses the status."""
        stream = self._open_stream(TIMEOUT_SECONDS)
        with suppress(grpc.aio.InternalError):  # The call has ended already.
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
            try:
                return await send(request)
            except grpc.aio.AioRpcError as error:
                if error.code() in _ERROR_OF:
                    raise
            self._idle_streams.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._channel.channel_ready(), 3 * _REDIAL_MILLISECONDS / 1000)
            return await send(request)
        except grpc.aio.AioRpcError as error:
            if kind := _ERROR_OF.get(error.code()):
                raise kind(error.details()) from None
            raise UnavailableError(f"the sidecar at {self._path} did not answer: {error.details()}") from None
