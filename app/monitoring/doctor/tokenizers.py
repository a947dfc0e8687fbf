"""The doctor's check of the tokenizers that the service depends on."""

import asyncio
import math
import time
from collections import defaultdict

from kvindex.app.monitoring.doctor.finding import Finding, Severity
from kvindex.errors import BusyError, TokenizationError, UnavailableError
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.settings import TokenizerSettings

_WAIT_SECONDS = 3.0
_REST_SECONDS = 10.0
"""Between trials. A tokenizer that failed to load is loaded again by each, perhaps from the hub."""

_LOAD_CURE = (
    "Give --tokenizer MODEL=FOLDER_OR_HUB_ID with the model's tokenizer files (a gated model needs "
    "HF_TOKEN), or let the engine tokenize with --engine URL. Token ids are scored meanwhile."
)
_ANSWER_CURE = "Check the sidecar, the engines or the hub, whichever this model uses."
_SLOW = Finding(
    "tokenizer_unavailable",
    Severity.WARNING,
    "A tokenizer has not answered yet.",
    f"It may still be loading: ask again. {_ANSWER_CURE}",
)


class TokenizerCheck:
    """Tries the tokenizers that were configured or asked for, so a fleet asked only by ids loads none."""

    def __init__(self, tokenizers: Tokenizers, text: TokenizerSettings) -> None:
        self._tokenizers = tokenizers
        self._text = text
        self._trials: dict[str, asyncio.Task[Finding | None]] = {}
        self._started = self._deadline = -math.inf

    async def findings(self, moment: float) -> list[Finding]:
        text = self._text
        if text.socket and (finding := await _try_socket(text.socket)):
            return [finding]
        failed = {model for model, when in self._tokenizers.failed_at.items() if when >= moment}
        models = sorted(text.named_models | failed, key=lambda model: (model not in failed, model))
        trials = await self._trials_of(models[: text.max_loaded])
        by_finding: defaultdict[Finding, list[str]] = defaultdict(list)
        for model, trial in trials.items():
            if finding := trial.result() if trial.done() else _SLOW:
                by_finding[finding].append(model)
        return [finding.about(names) for finding, names in by_finding.items()]

    async def _trials_of(self, models: list[str]) -> dict[str, asyncio.Task[Finding | None]]:
        """Start the trials that are due, and wait only for new ones, so one that hangs slows no other."""
        if time.monotonic() - self._started > _REST_SECONDS:
            self._started = time.monotonic()
            self._trials = {model: trial for model, trial in self._trials.items() if not trial.done()}
        new = {model: asyncio.create_task(self._try(model)) for model in models if model not in self._trials}
        self._trials |= new
        trials = {model: self._trials[model] for model in models}
        if new:
            self._deadline = time.monotonic() + _WAIT_SECONDS
        if pending := [trial for trial in trials.values() if not trial.done()]:
            await asyncio.wait(pending, timeout=max(0, self._deadline - time.monotonic()))
        return trials

    async def _try(self, model: str) -> Finding | None:
        try:
            await self._tokenizers.try_out(model)
        except BusyError as error:
            return Finding(
                "tokenizer_busy", Severity.ERROR, f"Text is refused: {error}.", "Add CPU or replicas."
            )
        except UnavailableError as error:
            return Finding(
                "tokenizer_unavailable", Severity.ERROR, f"Text is refused: {error}.", _ANSWER_CURE
            )
        except TokenizationError as error:
            return Finding("no_tokenizer", Severity.ERROR, f"A tokenizer does not load: {error}.", _LOAD_CURE)
        return None


async def _try_socket(path: str) -> Finding | None:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_unix_connection(path), _WAIT_SECONDS)
    except OSError as error:
        return Finding(
            "sidecar_unreachable",
            Severity.ERROR,
            f"The tokenizer sidecar at {path} cannot be reached, so text is refused: "
            f"{error.strerror or 'no answer'}.",
            f"Start kvindex tokenizer-server --socket {path}. In a pod, both containers need its folder.",
        )
    writer.close()
    return None
