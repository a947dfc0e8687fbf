"""Loading tokenizers on demand, and running them off the event loop."""

import asyncio
import logging
import threading
from array import array
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

from tokenization.errors import BusyError, NoTokenizerError, TokenizationError, UnavailableError
from tokenization.files import find_folder
from tokenization.request import parse_request
from tokenization.settings import TokenizerSettings
from tokenization.tokenizer import ModelTokenizer

logger = logging.getLogger("kvindex")

MAX_MODELS = 16
MAX_WAITING = 1024
LOAD_WAIT_SECONDS = 60
LONG_BODY_BYTES = 256 * 1024


class TokenizerPool:
    """Use it from one event loop. It loads whichever model it is asked for, so the caller must vet names."""

    def __init__(self, settings: TokenizerSettings) -> None:
        self._settings = settings
        self._loads: OrderedDict[str, asyncio.Future[ModelTokenizer]] = OrderedDict()
        self._waiting = 0
        # Long texts queue apart, so that they never hold up short ones.
        self._short_lane = ThreadPoolExecutor(2, "tokenize")
        self._long_lane = ThreadPoolExecutor(1, "tokenize-long")

    def preload(self) -> None:
        """Start loading the configured models."""
        for model in list(self._settings.sources)[:MAX_MODELS]:
            self._load(model)

    async def encode(self, model: str, body: bytes) -> "array[int]":
        """The token ids of an OpenAI request, given as JSON. Raises TokenizationError."""
        if self._waiting >= MAX_WAITING:
            raise BusyError(f"{MAX_WAITING} requests are already waiting to be tokenized")
        self._waiting += 1
        try:
            lane = self._long_lane if len(body) > LONG_BODY_BYTES else self._short_lane
            loop, load = asyncio.get_running_loop(), self._loads.get(model)
            if load is None or not load.done():
                await loop.run_in_executor(lane, parse_request, body)  # A malformed request need not wait.
            tokenizer = await self._tokenizer(model)
            return await loop.run_in_executor(lane, lambda: tokenizer.encode(parse_request(body)))
        finally:
            self._waiting -= 1

    def close(self) -> None:
        for lane in (self._short_lane, self._long_lane):
            lane.shutdown(wait=False, cancel_futures=True)

    async def _tokenizer(self, model: str) -> ModelTokenizer:
        load = self._load(model)
        if not load.done():
            await asyncio.wait([load], timeout=LOAD_WAIT_SECONDS)
        if not load.done():
            raise UnavailableError(
                f"the tokenizer for {model!r} is still loading after {LOAD_WAIT_SECONDS} s"
            )
        return load.result()

    def _load(self, model: str) -> asyncio.Future[ModelTokenizer]:
        """One load serves all who wait for it. A failed one is forgotten, so the next request tries again."""
        if model not in self._loads:
            result: Future[ModelTokenizer] = Future()
            # A daemon, so that a download that hangs cannot keep the process from ending.
            threading.Thread(
                target=self._read, args=(model, result), name="load-tokenizer", daemon=True
            ).start()
            self._loads[model] = asyncio.wrap_future(result)
            self._loads[model].add_done_callback(lambda load: self._settle(model, load))
        self._loads.move_to_end(model)
        return self._loads[model]

    def _settle(self, model: str, load: asyncio.Future[ModelTokenizer]) -> None:
        if error := load.exception():
            logger.warning("%s", error)
            self._loads.pop(model, None)
        loaded = [name for name, other in self._loads.items() if other.done()]
        for name in loaded[:-MAX_MODELS]:
            del self._loads[name]

    def _read(self, model: str, result: Future[ModelTokenizer]) -> None:
        try:
            folder = find_folder(self._settings.source_of(model))
            result.set_result(ModelTokenizer(folder, self._settings.of_model(model)))
        except Exception as error:  # Configuration files come in any shape.
            cause = error if isinstance(error, TokenizationError) else f"its files are malformed: {error!r}"
            message = f"no tokenizer for {model!r}: {cause}. Name one with --tokenizer MODEL=FOLDER_OR_HUB_ID"
            result.set_exception(NoTokenizerError(message))
