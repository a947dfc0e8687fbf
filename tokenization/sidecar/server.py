"""The sidecar: the in-process backend behind a Unix socket, in our protocol and in llm-d's."""

from array import array
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import grpc
import msgspec

from kvindex import errors
from kvindex.budget import BodyBudget
from kvindex.errors import (
    BusyError,
    InvalidTextError,
    KvindexError,
    NoTokenizerError,
    NotReadyError,
    OverloadedError,
    TokenizationError,
    TooManyTokensError,
)
from kvindex.grpc_calls import FLOW_OPTIONS, Arrival, check_escapes, parse_message
from kvindex.grpc_health import Health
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
_STATUS_OF: dict[type, grpc.StatusCode] = {
    **protocol.STATUS_OF,
    errors.QueryError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.TooLargeError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.TooSlowError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.OverloadedError: grpc.StatusCode.UNAVAILABLE,
    KvindexError: grpc.StatusCode.INTERNAL,
}

_Answer: TypeAlias = Callable[[Any, llmd.Limits, ModelTokenizer], Any]


class Sidecar:
    """The sidecar's gRPC server. Whoever may open its socket is trusted to name models."""

    def __init__(self, settings: TokenizerSettings, budget: BodyBudget, limits: llmd.Limits) -> None:
        """The limits are for llm-d's client. Our own has applied the service's, and sends that on tokens."""
        self._settings = settings
        self._budget = budget
        self._limits = limits
        self._is_stopping = False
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
                InitializeTokenizer=partial(self._guarded, self._initialize),
                Tokenize=self._on_pool("Tokenize", llmd.answer_tokenize),
                RenderCompletion=self._on_pool("RenderCompletion", llmd.answer_completion),
                RenderChatCompletion=self._on_pool("RenderChatCompletion", llmd.answer_chat),
            ),
            Health(protocol.LLMD.name, self._check_ready, budget).handler,
        ]
        options = [*protocol.message_limits(budget.max_body_bytes), *FLOW_OPTIONS]
        self._server = grpc.aio.server(handlers=handlers, options=options)

    async def start(self, path: str) -> None:
        self._server.add_insecure_port(protocol.address(path))
        await self._server.start()
        self._pool.preload([self._settings.spec(model) for model in self._settings.sources])

    async def stop(self) -> None:
        self._is_stopping = True
        await self._server.stop(_GRACE_SECONDS)
        await self._pool.close()

    async def _check_ready(self) -> None:
        if self._is_stopping:
            raise NotReadyError("the sidecar is stopping")

    async def _guarded(self, call: Callable[[Any], Awaitable[Any]], context: Any) -> Any:
        """Make a call if the queue has room, and give any error its status."""
        self._waiting += 1
        try:
            if self._waiting > self._settings.max_waiting:
                raise BusyError(f"{self._settings.max_waiting} requests are waiting in the sidecar")
            return await call(context)
        except KvindexError as error:
            status = next(_STATUS_OF[kind] for kind in type(error).__mro__ if kind in _STATUS_OF)
            detail = str(error)[:_MAX_DETAIL]
        except Exception as error:  # gRPC would log its text, which might quote the prompt.
            status, detail = grpc.StatusCode.INTERNAL, f"the sidecar failed with {type(error).__name__}"
        finally:
            self._waiting -= 1
        return await context.abort(status, detail)

    def _on_pool(self, method: str, answer: _Answer) -> Callable[[Any], Awaitable[Any]]:
        async def run(context: Any) -> Any:
            with Arrival(self._budget) as arrival:
                request, size = await self._parse(method, await arrival.read(context))
                model, limits = request.model_name, self._limits
                try:
                    return await self._pool.run(self._spec(model), size, partial(answer, request, limits))
                except TooManyTokensError:
                    raise errors.TooLargeError(
                        f"more than {limits.max_tokens} tokens (--max-prompt-tokens)"
                    ) from None
                except TokenizationError as error:
                    raise type(error)(f"{error!s:.{_MAX_DETAIL - 250}} (model {model[:200]!r})") from None

        return partial(self._guarded, run)

    async def _parse(self, method: str, data: bytes) -> tuple[Any, int]:
        """Return one of llm-d's requests, and its size."""

        def parse() -> Any:
            request = parse_message(getattr(llmd.MESSAGES, f"{method}Request"), data, self._limits.max_fields)
            if method == "RenderChatCompletion":
                check_escapes(data, self._budget.max_body_bytes)
            return request

        size = len(data)
        return parse() if size <= _INLINE_BYTES else await self._pool.off_loop(size, parse), size

    async def _initialize(self, context: Any) -> Any:
        with Arrival(self._budget) as arrival:
            model = (await self._parse("InitializeTokenizer", await arrival.read(context)))[0].model_name
            return await self._load(model)

    async def _load(self, model: str) -> Any:
        reply = llmd.MESSAGES.InitializeTokenizerResponse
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
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(await self._guarded(partial(self._answer_within_budget, request), context))
            del request  # The stream may now be idle for long.

    async def _answer_within_budget(self, request: bytes, _: object) -> bytes:
        allotment = self._budget.admit()
        try:
            allotment.resize(min(len(request), self._budget.max_body_bytes))
            return await self._answer(request)
        except OverloadedError as error:
            raise BusyError(f"in the sidecar, {error}") from None
        except TooManyTokensError:
            return b""
        finally:
            allotment.release()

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
