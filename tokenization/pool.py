"""Tokenizes in this process."""

import asyncio
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from kvindex.errors import NoTokenizerError, SlowTemplateError, TokenizationError, UnavailableError
from kvindex.tokenization.audit import judge
from kvindex.tokenization.backend import Encoded, Ids, Job, ModelInfo, ModelSpec, SampleVerdict
from kvindex.tokenization.hub import HubError, find_folder
from kvindex.tokenization.long_texts import LongTextProcess
from kvindex.tokenization.rendering import render
from kvindex.tokenization.request import parse_request
from kvindex.tokenization.segments import SegmentCache
from kvindex.tokenization.settings import TokenizerSettings
from kvindex.tokenization.tokenizer import ModelTokenizer
from kvindex.tokenization.work import Work, run_in, template_seconds

logger = logging.getLogger("kvindex")

LOAD_WAIT_SECONDS = 60
LONG_BYTES = 2**20
HUB_PAUSE_SECONDS = (5, 60)
"""The first and the longest pause before the hub is asked again for a model that it did not give."""
_CLOSE_SECONDS = 1.0
_INLINE_TEMPLATE_SECONDS = 0.01
_SHORT_TEMPLATE_SECONDS = 0.1
"""A template that needs more than these starts again in a slower lane."""

_T = TypeVar("_T")


class TokenizerPool:
    """The in-process backend, which loads tokenizers on demand and runs them off the event loop."""

    name = "in-process"

    def __init__(self, settings: TokenizerSettings, *, inline_bytes: int = 0) -> None:
        """Make an empty pool. A loop with nothing more urgent may tokenize up to `inline_bytes` itself."""
        self._inline_bytes = inline_bytes
        self._max_loaded = settings.max_loaded
        self._cache = SegmentCache(settings.cache_bytes)
        self._loads: OrderedDict[ModelSpec, asyncio.Future[ModelTokenizer]] = OrderedDict()
        self._hub_pauses: dict[ModelSpec, float] = {}
        # Long texts and slow templates queue apart, so that they never hold up short ones.
        self._threads: list[threading.Thread] = []
        lane = partial(
            ThreadPoolExecutor, initializer=lambda: self._threads.append(threading.current_thread())
        )
        self._short_lane = lane(2, "tokenize")
        self._long_lane = lane(1, "tokenize-long")
        self._slow_lane = lane(1, "tokenize-slow")
        self._long_texts = LongTextProcess(settings.cache_bytes)

    def preload(self, specs: Sequence[ModelSpec]) -> None:
        for spec in specs[: self._max_loaded]:
            self._load(spec)

    async def encode(self, spec: ModelSpec, job: Job) -> Encoded:
        body = job.body

        def work(tokenizer: ModelTokenizer) -> Encoded:
            if len(body) > LONG_BYTES:
                return self._long_texts.encode(tokenizer, spec, job)
            return render(tokenizer, job)

        is_loaded = spec in self._loads and self._loads[spec].done()
        if is_loaded and len(body) <= self._inline_bytes and not spec.trust_request_chat_template:
            with suppress(SlowTemplateError):
                return Work(partial(work, await self._tokenizer(spec)), _INLINE_TEMPLATE_SECONDS).run()
        if not is_loaded and len(body) <= LONG_BYTES:  # A malformed request need not wait for the load.
            await self.off_loop(len(body), partial(parse_request, body, job.api, job.profiles))
        return await self.run(spec, len(body), work)

    async def decode(self, spec: ModelSpec, ids: Ids) -> str:
        return await self.run(spec, 4 * len(ids), lambda tokenizer: tokenizer.decode(ids))

    async def describe(self, spec: ModelSpec) -> ModelInfo:
        tokenizer = await self._tokenizer(spec)
        return ModelInfo(
            spec.model,
            tokenizer.eos_ids,
            tokenizer.bos_id,
            tokenizer.fingerprint,
            self.name,
            tokenizer.attention,
        )

    async def audit(self, spec: ModelSpec, ids: Ids, at_start: bool) -> SampleVerdict:
        return await self.run(spec, 4 * len(ids), lambda tokenizer: judge(tokenizer, ids, at_start))

    async def run(self, spec: ModelSpec, size: int, job: Callable[[ModelTokenizer], _T]) -> _T:
        """Do a job on about `size` bytes with the model's tokenizer, in a thread."""
        return await self.off_loop(size, partial(job, await self._tokenizer(spec)))

    async def close(self) -> None:
        for lane in (self._short_lane, self._long_lane, self._slow_lane):
            lane.shutdown(wait=False, cancel_futures=True)
        self._long_texts.close()
        with suppress(TimeoutError):  # One that is deep in a text ends later.
            async with asyncio.timeout(_CLOSE_SECONDS):
                while any(thread.is_alive() for thread in self._threads):
                    await asyncio.sleep(0.001)

    async def off_loop(self, size: int, job: Callable[[], _T]) -> _T:
        """Do a job on about `size` bytes in a thread. It may be started twice."""
        if size <= LONG_BYTES:
            with suppress(SlowTemplateError):
                return await run_in(self._short_lane, Work(job, _SHORT_TEMPLATE_SECONDS))
        lane = self._long_lane if size > LONG_BYTES else self._slow_lane
        return await run_in(lane, Work(job, template_seconds(size)))

    async def _tokenizer(self, spec: ModelSpec) -> ModelTokenizer:
        load = self._load(spec)
        if not load.done():
            await asyncio.wait([load], timeout=LOAD_WAIT_SECONDS)
        if not load.done():
            raise UnavailableError(f"the tokenizer is still loading after {LOAD_WAIT_SECONDS} s")
        return load.result()

    def _load(self, spec: ModelSpec) -> asyncio.Future[ModelTokenizer]:
        """Start or join a model's load. A failed one is forgotten, after a pause if the hub failed."""
        if spec not in self._loads:
            result: Future[ModelTokenizer] = Future()
            # A daemon, so that a download that hangs cannot keep the process from ending.
            threading.Thread(
                target=self._read, args=(spec, result), name="load-tokenizer", daemon=True
            ).start()
            self._loads[spec] = asyncio.wrap_future(result)
            self._loads[spec].add_done_callback(partial(self._settle, spec))
        self._loads.move_to_end(spec)
        return self._loads[spec]

    def _settle(self, spec: ModelSpec, load: asyncio.Future[ModelTokenizer]) -> None:
        if error := load.exception():
            logger.warning("model %r: %s", spec.model, error)
        else:
            logger.info("loaded the tokenizer of %r", spec.model)
        last_pause = self._hub_pauses.pop(spec, 0)
        if error and isinstance(error.__cause__, HubError):
            first, longest = HUB_PAUSE_SECONDS
            pause = self._hub_pauses[spec] = min(2 * last_pause or first, longest)
            load.get_loop().call_later(pause, self._loads.pop, spec, None)
        elif error:
            self._loads.pop(spec, None)
        loaded = [each for each, other in self._loads.items() if other.done() and not other.exception()]
        for each in loaded[: -self._max_loaded]:
            del self._loads[each]

    def _read(self, spec: ModelSpec, result: Future[ModelTokenizer]) -> None:
        try:
            load = partial(ModelTokenizer, find_folder(spec.source or spec.model), spec, self._cache)
            result.set_result(Work(load, template_seconds(0)).run())
        except BaseException as error:  # Files come in any shape, and a Rust panic is no Exception.
            cause = error if isinstance(error, TokenizationError) else f"its files are malformed: {error!r}"
            hint = "" if spec.source else "; name one with --tokenizer MODEL=FOLDER_OR_HUB_ID"
            failure = NoTokenizerError(f"no tokenizer: {cause}{hint}")
            failure.__cause__ = error if isinstance(error, HubError) else None
            result.set_exception(failure)
