"""Sends each model's work to its backend."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

import msgspec

from kvindex.errors import BusyError, InvalidTextError, TokenizationError
from kvindex.tokenization.backend import Backend, Encoded, Ids, Job, ModelInfo, ModelSpec, SampleVerdict
from kvindex.tokenization.engine_routes import EngineRoutes
from kvindex.tokenization.pool import TokenizerPool
from kvindex.tokenization.profiles import Profiles
from kvindex.tokenization.settings import TokenizerSettings

_T = TypeVar("_T")


class Tokenizers:
    """Every model's tokenizer, whichever backend it is in, for one event loop.

    It loads whichever model it is asked for, so the caller must check names.
    """

    def __init__(self, settings: TokenizerSettings) -> None:
        self._settings = settings
        self.failed_at: dict[str, float] = {}
        """When each model's tokenizer last failed a caller, by the monotonic clock."""
        self._waiting: Counter[str] = Counter()
        self._pool = pool = TokenizerPool(settings)
        self._default: Backend = pool
        if settings.socket:
            from kvindex.tokenization.sidecar.client import SidecarClient  # gRPC is slow to import.

            self._default = SidecarClient(settings.socket, pool)
        else:
            pool.preload([settings.spec(model) for model in settings.sources if model not in settings.urls])
        self._engines = {model: EngineRoutes(url, self._default) for model, url in settings.urls.items()}

    @property
    def named_models(self) -> Collection[str]:
        """The models that have a tokenizer even if no pod has announced them."""
        return self._settings.named_models

    def max_model_len(self, model: str) -> int | None:
        return self._settings.of_model(model).max_model_len

    async def encode(self, model: str, job: Job) -> Encoded:
        try:
            return await self._call(model, lambda backend, spec: backend.encode(spec, job))
        except TokenizationError as error:
            if not isinstance(error, InvalidTextError):
                self.failed_at[model] = time.monotonic()
            raise

    async def try_out(self, model: str) -> None:
        """Tokenize a short text, and raise as `encode` would, without noting a failure."""
        await self._call(model, lambda backend, spec: backend.encode(spec, Job(b'{"prompt": "a"}')))

    async def count_added_before(self, model: str, profiles: Profiles) -> int:
        """How many tokens `add_special_tokens` puts before a text. Not every backend can simply be asked."""
        whole = (await self.encode(model, Job(b'{"prompt": "a"}', None, profiles))).ids
        bare = (
            await self.encode(model, Job(b'{"prompt": "a", "add_special_tokens": false}', None, profiles))
        ).ids
        return next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)

    async def decode(self, model: str, ids: Ids) -> str:
        return await self._call(model, lambda backend, spec: backend.decode(spec, ids))

    async def describe(self, model: str) -> ModelInfo:
        info = await self._call(model, lambda backend, spec: backend.describe(spec))
        return msgspec.structs.replace(info, backend=self._backend(model).name)

    async def audit(self, model: str, ids: Ids, at_start: bool) -> SampleVerdict:
        return await self._call(model, lambda backend, spec: backend.audit(spec, ids, at_start))

    async def close(self) -> None:
        for backend in {self._pool, self._default, *self._engines.values()}:
            await backend.close()

    def _backend(self, model: str) -> Backend:
        return self._engines.get(model) or self._default

    async def _call(self, model: str, call: Callable[[Backend, ModelSpec], Awaitable[_T]]) -> _T:
        """Make a call in its model's own queue, so that one that is slow to load cannot shut out others."""
        self._waiting[model] += 1
        try:
            if self._waiting[model] > self._settings.max_waiting:
                raise BusyError(f"{self._settings.max_waiting} requests are waiting (--max-tokenizer-queue)")
            return await call(self._backend(model), self._settings.spec(model))
        except TokenizationError as error:
            raise type(error)(f"{error} (model {model!r})") from None
        finally:
            self._waiting[model] -= 1
            if not self._waiting[model]:
                del self._waiting[model]
