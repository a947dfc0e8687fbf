"""Sends each model's work to its backend."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from kvindex.errors import (
    BusyError,
    EngineNeededError,
    InvalidTextError,
    NoTokenizerError,
    TokenizationError,
    TooManyTokensError,
    UnavailableError,
)
from kvindex.tokenization.attention import Attention, read_attention
from kvindex.tokenization.backend import Backend, Encoded, Ids, Job, ModelInfo, ModelSpec, SampleVerdict
from kvindex.tokenization.engine_client import EngineClient
from kvindex.tokenization.engine_pool import NOT_COMPARED, EnginePool
from kvindex.tokenization.engine_routes import EngineRoutes
from kvindex.tokenization.files import read_json
from kvindex.tokenization.hub import local_folder
from kvindex.tokenization.pool import TokenizerPool
from kvindex.tokenization.probe import Answers, Fit, ask_probes, compare
from kvindex.tokenization.profiles import Profiles
from kvindex.tokenization.served import Served
from kvindex.tokenization.settings import TokenizerSettings

logger = logging.getLogger("kvindex")

PROBE_SECONDS = 5.0
"""How long an engine has for each probe, and how long a request waits for its model's first."""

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

            self._default = SidecarClient(settings.socket, pool, settings.sidecar_seconds)
        else:
            pool.preload([settings.spec(model) for model in settings.sources if model not in settings.urls])
        self._engines: dict[str, EnginePool] = {}
        self._named = set(settings.named_models)
        self._sources: dict[str, str | None] = {}
        """Where the tokenizers are that no flag gives, as far as engines have told."""
        self._first_probes: dict[str, asyncio.Event] = {}
        """Until a model's first probe has ended, nobody knows whether our tokenizer is its own."""
        self._untried: set[EngineRoutes] = set()
        self.engines_by_flag = [
            self.add_engine(model, self.connect(url), Served()).client
            for model, urls in settings.urls.items()
            for url in urls
        ]
        """Those of `--tokenizer-url`."""

    @property
    def named_models(self) -> Collection[str]:
        """The models that have a tokenizer even if no pod has announced them."""
        return self._named

    def max_model_len(self, model: str) -> int | None:
        return self._settings.of_model(model).max_model_len or self.engines_length(model)

    def engines_length(self, model: str) -> int | None:
        """Return the greatest length of a prompt, if the model's engines have told one and the same."""
        engines = self._engines[model].engines if model in self._engines else ()
        told = {engine.served.max_model_len for engine in engines} - {None}
        return told.pop() if len(told) == 1 else None

    async def encode(self, model: str, job: Job) -> Encoded:
        async def by(backend: Backend, spec: ModelSpec) -> Encoded:
            encoded = await backend.encode(spec, job)
            engines = self._engines.get(model)
            if engines and engines is not backend and (encoded.doubt or len(encoded.renderings) > 1):
                return await engines.settle(spec, job, encoded)
            return encoded

        try:
            return await self._call(model, by)
        except TokenizationError as error:
            if not isinstance(error, InvalidTextError | TooManyTokensError):
                self.failed_at[model] = time.monotonic()
            raise

    async def try_out(self, model: str) -> None:
        """Tokenize a short text, and raise as `encode` would, without noting a failure."""
        await self._call(model, lambda backend, spec: backend.encode(spec, Job(b'{"prompt": "a"}')))

    async def decode(self, model: str, ids: Ids) -> str:
        return await self._call(model, lambda backend, spec: backend.decode(spec, ids))

    async def describe(self, model: str) -> ModelInfo:
        info = await self._call(model, lambda backend, spec: backend.describe(spec))
        return msgspec.structs.replace(info, backend=self._backend(model).name)

    def has_files(self, model: str) -> bool:
        """Whether a model's files are read in any case. One that only its engines tokenize needs none."""
        return model not in self._settings.urls or model in self._settings.sources

    async def folder_of(self, model: str) -> Path | None:
        """Return the model's source, if that is a folder on this disk."""
        source = self._spec(model).source
        return await self._pool.off_loop(0, partial(local_folder, source)) if source else None

    async def attention(self, model: str) -> Attention | None:
        """Tell what the model's config says of its layers. A folder's does not wait for the tokenizer."""
        if folder := await self.folder_of(model):
            return read_attention(await self._pool.off_loop(0, partial(read_json, folder / "config.json")))
        return (await self.describe(model)).attention

    async def audit(self, model: str, ids: Ids, at_start: bool) -> SampleVerdict:
        return await self._call(model, lambda backend, spec: backend.audit(spec, ids, at_start))

    async def close(self) -> None:
        for backend in {self._pool, self._default, *self._engines.values()}:
            await backend.close()
        for client in self.engines_by_flag:
            await client.close()

    # The engines that can be asked.

    @property
    def misfits(self) -> dict[str, str]:
        """The models that are left to their engines after a probe, each with the reason."""
        return {model: min(pool.misfits.values()) for model, pool in self._engines.items() if pool.misfits}

    def connect(self, url: str) -> EngineClient:
        """Make a client with the engines' key. The address must be the operator's or discovery's."""
        return EngineClient(url, self._settings.engine_key)

    def add_engine(self, model: str, client: EngineClient, served: Served) -> EngineRoutes:
        """Have an engine asked for what we cannot tokenize. Unless a flag gave it, it must be probed next."""
        if model not in self._engines:
            self._engines[model] = EnginePool(self._default)
            self._named.add(model)
        if self._sources.get(model) is None:
            given = (self._settings.sources.get(name) for name in served.names)
            self._sources[model] = next(filter(None, given), served.source)
        served = served._replace(kind=served.kind or self._settings.of_model(model).engine)
        self._engines[model].add(engine := EngineRoutes(client, served, self._default))
        if model not in self._settings.urls and not self._engines[model].is_probed:
            self._first_probes.setdefault(model, asyncio.Event())
            self._untried.add(engine)
        return engine

    def remove_engine(self, model: str, engine: EngineRoutes) -> None:
        self._note_tried(model, engine)
        self._engines[model].remove(engine)
        if not self._engines[model].engines:
            del self._engines[model], self._sources[model]
            if model not in self._settings.named_models:
                self._named.remove(model)

    async def probe(self, model: str, engine: EngineRoutes) -> Profiles:
        """Return the profiles that fit an engine's answers. While none does, the model is left to engines.

        Raises TokenizationError if the engine or our tokenizer does not answer.
        """
        engines = self._engines[model]
        try:
            answers = await ask_probes(lambda job: engine.encode(self._spec(model), job, PROBE_SECONDS))
        finally:
            self._note_tried(model, engine)
        if not engines.is_probed:  # Our tokenizer may take long to load, and requests need not wait.
            engines.misfits.setdefault(engine, NOT_COMPARED)
        self._end_first_probe(model)
        fit = await self._compare(model, answers, engine.served)
        if fit.misfit and not {*engines.misfits.values()} - {NOT_COMPARED}:
            logger.warning("model %r is tokenized by its engines from now on: %s", model, fit.misfit)
        engines.note_probe(engine, answers, fit)
        return fit.profiles

    def forget_probe(self, model: str, engine: EngineRoutes) -> None:
        """Note that an engine may have restarted."""
        engine.forget()
        self._note_tried(model, engine)
        self._engines[model].forget_answers(engine)

    async def _compare(self, model: str, answers: Answers, served: Served) -> Fit:
        """Compare with the files at the engine's source, or else with those of the model's name."""
        if model in self._settings.urls:
            return Fit(served.profiles_of_version)
        spec = self._spec(model)
        fit = await compare(answers, served, partial(self._default.encode, spec))
        if fit.misfit and spec.source not in (None, model, *self._settings.sources.values()):
            by_name = await compare(
                answers, served, partial(self._default.encode, self._settings.spec(model))
            )
            if not by_name.misfit:
                self._sources[model] = None
                return by_name
        return fit

    def _note_tried(self, model: str, engine: EngineRoutes) -> None:
        """Stop waiting for an engine's probe, and for the model's if no other is under way."""
        self._untried.discard(engine)
        if model in self._first_probes and self._untried.isdisjoint(self._engines[model].engines):
            self._end_first_probe(model)

    def _end_first_probe(self, model: str) -> None:
        if ended := self._first_probes.pop(model, None):
            ended.set()

    # The way of a call.

    def _spec(self, model: str) -> ModelSpec:
        return self._settings.spec(model, self._sources.get(model))

    def _backend(self, model: str) -> Backend:
        engines = self._engines.get(model)
        return engines if engines and (engines.misfits or model in self._settings.urls) else self._default

    async def _call(self, model: str, call: Callable[[Backend, ModelSpec], Awaitable[_T]]) -> _T:
        """Make a call in its model's own queue, so that one that is slow to load cannot shut out others."""
        self._waiting[model] += 1
        try:
            if self._waiting[model] > self._settings.max_waiting:
                raise BusyError(f"{self._settings.max_waiting} requests are waiting (--max-tokenizer-queue)")
            if probed := self._first_probes.get(model):
                with suppress(TimeoutError):
                    await asyncio.wait_for(probed.wait(), PROBE_SECONDS)
            backend, spec = self._backend(model), self._spec(model)
            try:
                return await call(backend, spec)
            except (EngineNeededError, NoTokenizerError, UnavailableError):
                if self._engines.get(model, backend) is backend:
                    raise
            return await call(self._engines[model], spec)
        except TokenizationError as error:
            raise type(error)(f"{error} (model {model!r})") from None
        finally:
            self._waiting[model] -= 1
            if not self._waiting[model]:
                del self._waiting[model]
