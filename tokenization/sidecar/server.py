"""The sidecar: the in-process backend behind a Unix socket, in our protocol and in llm-d's."""

from array import array
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
import msgspec

from kvindex.errors import BusyError, InvalidTextError, NoTokenizerError, TokenizationError
from kvindex.tokenization.backend import ModelSpec
from kvindex.tokenization.pool import TokenizerPool
from kvindex.tokenization.settings import TokenizerSettings
from kvindex.tokenization.sidecar import llmd, protocol
from kvindex.tokenization.tokenizer import ModelTokenizer

_CALL = msgspec.msgpack.Decoder(protocol.Call)
_INLINE_BYTES = 65_536
"""About a millisecond of work. Handing it to a thread would add a third."""
_GRACE_SECONDS = 0.5
"""Idle streams stay open, so a stop always takes this long."""
_MAX_DETAIL = 1000
"""A status travels in headers, whose size is limited."""


class Sidecar:
    """The sidecar's gRPC server. Whoever may open its socket is trusted to name models."""

    def __init__(self, settings: TokenizerSettings) -> None:
        self._settings = settings
        self._pool = TokenizerPool(settings, inline_bytes=_INLINE_BYTES)
        self._waiting = 0
        self._served = {*settings.sources, *settings.sources.values()}
        """What llm-d's client may name: these models or their sources, or else those that it initializes."""
        self._names = {
            source: model for model, source in settings.sources.items() if source not in settings.sources
        }
        calls: grpc.RpcMethodHandler[Any, Any] = grpc.stream_stream_rpc_method_handler(self._answer_each)
        handlers = [
            grpc.method_handlers_generic_handler(protocol.SERVICE, {protocol.METHOD: calls}),
            protocol.LLMD.handler(
                InitializeTokenizer=self._guarded(self._initialize),
                Tokenize=self._on_pool(llmd.answer_tokenize),
                RenderCompletion=self._on_pool(llmd.answer_completion),
                RenderChatCompletion=self._on_pool(llmd.answer_chat),
            ),
        ]
        self._server = grpc.aio.server(handlers=handlers, options=protocol.MESSAGE_LIMITS)

    async def start(self, path: str) -> None:
        self._server.add_insecure_port(protocol.address(path))
        await self._server.start()
        self._pool.preload([self._settings.spec(model) for model in self._settings.sources])

    async def stop(self) -> None:
        await self._server.stop(_GRACE_SECONDS)
        await self._pool.close()

    def _guarded(self, call: Callable[[Any], Awaitable[Any]]) -> Callable[[Any, Any], Awaitable[Any]]:
        async def handle(request: Any, context: Any) -> Any:
            self._waiting += 1
            try:
                if self._waiting > self._settings.max_waiting:
                    raise BusyError(f"{self._settings.max_waiting} requests are waiting in the sidecar")
                return await call(request)
            except TokenizationError as error:
                status, detail = protocol.STATUS_OF[type(error)], str(error)[:_MAX_DETAIL]
            except Exception as error:  # gRPC would log its text, which might quote the prompt.
                status, detail = grpc.StatusCode.INTERNAL, f"the sidecar failed with {type(error).__name__}"
            finally:
                self._waiting -= 1
            model = getattr(request, "model_name", None)
            return await context.abort(
                status, detail if model is None else f"{detail} (model {model[:200]!r})"
            )

        return handle

    def _on_pool(self, answer: Callable[[Any, ModelTokenizer], Any]) -> Callable[[Any, Any], Awaitable[Any]]:
        def run(request: Any) -> Awaitable[Any]:
            return self._pool.run(
                self._spec(request.model_name), request.ByteSize(), partial(answer, request)
            )

        return self._guarded(run)

    async def _initialize(self, request: Any) -> Any:
        model, reply = request.model_name, llmd.MESSAGES.InitializeTokenizerResponse
        try:
            await self._pool.describe(
                self._spec(model) if self._settings.sources else self._settings.spec(model)
            )
        except TokenizationError as error:
            return reply(success=False, error_message=f"{error} (model {model!r})")
        self._served.add(model)
        return reply(success=True)

    def _spec(self, model: str) -> ModelSpec:
        if model not in self._served:
            raise NoTokenizerError(
                "no tokenizer: the sidecar has no --tokenizer for it, and has not initialized it"
            )
        return self._settings.spec(self._names.get(model, model))

    async def _answer_each(self, _: object, context: Any) -> None:
        answer = self._guarded(self._answer)
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(await answer(request, context))

    async def _answer(self, request: bytes) -> bytes:
        try:
            call = _CALL.decode(request)
        except msgspec.DecodeError as error:
            raise InvalidTextError(f"not a call that this sidecar knows: {error}") from None
        spec = self._merged(call.spec)
        if call.action == "encode":
            return protocol.pack_encoded(await self._pool.encode(spec, call.job))
        if call.action == "decode":
            return (await self._pool.decode(spec, array("I", call.data))).encode()
        if call.action == "audit":
            return msgspec.msgpack.encode(await self._pool.audit(spec, array("I", call.data), call.at_start))
        return msgspec.msgpack.encode(await self._pool.describe(spec))

    def _merged(self, sent: ModelSpec) -> ModelSpec:
        """Merge the caller's settings with ours. The caller knows the engines, but we know our own disk."""
        own = self._settings.spec(sent.model)
        given = {name: value for name, value in msgspec.structs.asdict(sent).items() if value is not None}
        return msgspec.structs.replace(own, **given | {"source": own.source or sent.source})
