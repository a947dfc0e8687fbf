"""The engines of one model, as one backend."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import TypeVar

from kvindex.errors import EngineNeededError, InvalidTextError, TokenizationError, TooManyTokensError
from kvindex.tasks import keep_running
from kvindex.tokenization.backend import (
    Backend,
    Encoded,
    Ids,
    Job,
    ModelInfo,
    ModelSpec,
    Rendering,
    SampleVerdict,
)
from kvindex.tokenization.engine_routes import EngineRoutes
from kvindex.tokenization.probe import Answers, Fit
from kvindex.tokenization.profiles import Profiles

TIMEOUT_SECONDS = 60.0
PATIENCE_SECONDS = 5.0
"""How long an engine has for a request, while another could be asked."""
SETTLE_SECONDS = 1.0
"""How long the engines have for a request of which we have ids already, though not for certain."""
RECHECK_SECONDS = 1.0
NOT_COMPARED = "kvindex's own tokenizer has not answered yet"
"""The misfit of an engine that has answered its probe, until we have too."""

_QUICK_SECONDS = 0.1
_MOST_FAILURES = 3
"""Of engines that do answer. A request that breaks them all must not go round the fleet."""
_MOST_WAYS = 4
_ENGINES_DIFFER = "this model's engines tokenize in different ways, and the request may get other ids on some"

_T = TypeVar("_T")


class EnginePool:
    """The backend that asks a model's engines in turn, and passes over those that are away."""

    name = "engine"

    def __init__(self, with_files: Backend) -> None:
        """Make an empty pool. An engine does not tell its EOS ids, so `with_files` describes the model."""
        self.misfits: dict[EngineRoutes, str] = {}
        """Why we cannot tokenize as each of these engines does."""
        self._with_files = with_files
        self._engines: list[EngineRoutes] = []
        self._ways: dict[tuple[Profiles, tuple[bytes, ...]], list[EngineRoutes]] = {}
        """The probed engines, by their profiles and answers."""
        self._turn = 0
        self._rechecks: dict[EngineRoutes, asyncio.Task[None]] = {}

    @property
    def engines(self) -> Sequence[EngineRoutes]:
        return self._engines

    @property
    def is_probed(self) -> bool:
        """Whether it is known of any engine how it tokenizes."""
        return bool(self._ways)

    def add(self, engine: EngineRoutes) -> None:
        self._engines.append(engine)

    def remove(self, engine: EngineRoutes) -> None:
        self.forget_answers(engine)
        self.misfits.pop(engine, None)
        self._engines.remove(engine)
        if recheck := self._rechecks.pop(engine, None):
            recheck.cancel()

    def note_probe(self, engine: EngineRoutes, answers: Answers, fit: Fit) -> None:
        self.forget_answers(engine)
        way = fit.profiles, tuple(ids.tobytes() for ids in answers.values())
        self._ways.setdefault(way, []).append(engine)
        if fit.misfit:
            self.misfits[engine] = fit.misfit
        else:
            self.misfits.pop(engine, None)

    def forget_answers(self, engine: EngineRoutes) -> None:
        if self.misfits.get(engine) == NOT_COMPARED:
            del self.misfits[engine]
        for way, engines in list(self._ways.items()):
            if engines == [engine]:
                del self._ways[way]
            elif engine in engines:
                engines.remove(engine)

    async def encode(self, spec: ModelSpec, job: Job, seconds: float | None = None) -> Encoded:
        """Ask one engine, or one of each way if the probes have found several."""
        ask = partial(
            self._ask_one, spec, lambda engine, left: engine.encode(spec, job, left), seconds=seconds
        )
        if len(self._ways) < 2:
            encoded = await ask(self._engines)
            probed = {engine for engines in self._ways.values() for engine in engines}
            present = [engine for engine in self._engines if not engine.client.away]
            if self._ways and probed.issuperset(present):
                encoded.renderings[0].profiles = next(iter(self._ways))[0]
            # Otherwise one engine's word is taken for every pod, as `--tokenizer-url` asks.
            elif len({engine.served.profiles_of_version for engine in present if engine.served.version}) > 1:
                encoded.doubt = encoded.doubt or _ENGINES_DIFFER
            return encoded
        ways = sorted(self._ways.items(), key=lambda item: -len(item[1]))
        asked = (ask(engines) for _, engines in ways[:_MOST_WAYS])
        return _merge([way[0] for way, _ in ways], await asyncio.gather(*asked, return_exceptions=True))

    async def settle(self, spec: ModelSpec, job: Job, ours: Encoded) -> Encoded:
        """Let the engines decide what our own result leaves open about them. It stands if they cannot."""
        if ours.doubt:
            is_open = not ours.doubt.startswith("body:")  # No engine knows which route was meant.
        else:
            is_open = any(sum(bool(r.profiles & own) for r in ours.renderings) > 1 for own, _ in self._ways)
        if not is_open:
            return ours
        try:
            theirs = await self.encode(spec, job, SETTLE_SECONDS)
        except TokenizationError:
            return ours
        if theirs.doubt:
            return ours
        unasked = ~sum(rendering.profiles for rendering in theirs.renderings)
        for rendering in ours.renderings:
            if rendering.profiles & unasked:
                _add_rendering(theirs.renderings, rendering).profiles |= rendering.profiles & unasked
                theirs.doubt, theirs.is_truncated = ours.doubt, False
        theirs.turn_token = ours.turn_token
        return theirs

    async def decode(self, spec: ModelSpec, ids: Ids) -> str:
        return await self._ask_one(
            spec, lambda engine, seconds: engine.decode(spec, ids, seconds), self._engines
        )

    async def describe(self, spec: ModelSpec) -> ModelInfo:
        return await self._with_files.describe(spec)

    async def audit(self, spec: ModelSpec, ids: Ids, at_start: bool) -> SampleVerdict:
        return SampleVerdict()  # The engine is the reference.

    async def close(self) -> None:
        for engine in list(self._engines):
            self.remove(engine)

    async def _ask_one(
        self,
        spec: ModelSpec,
        call: Callable[[EngineRoutes, float], Awaitable[_T]],
        engines: Sequence[EngineRoutes],
        seconds: float | None = None,
    ) -> _T:
        """Return the first answer. A refusal of the request itself is one."""
        if not engines:
            raise EngineNeededError("the model's last engine has just gone")
        self._turn += 1
        first = self._turn % len(engines)
        waiting = self._worth_asking(spec, [*engines[first:], *engines[:first]])
        failures: list[TokenizationError] = []
        absence: TokenizationError = engines[0].client.absence()
        deadline = time.monotonic() + (seconds or TIMEOUT_SECONDS)
        for place, engine in enumerate(waiting):
            if len(failures) == _MOST_FAILURES or (left := round(deadline - time.monotonic(), 2)) <= 0:
                break
            is_last = all(other.client.away for other in waiting[place + 1 :])
            try:
                return await call(engine, left if is_last else min(left, PATIENCE_SECONDS))
            except TokenizationError as error:
                is_refusal = isinstance(error, InvalidTextError | TooManyTokensError)
                if is_refusal and not isinstance(error, EngineNeededError):
                    raise
                if engine.client.away:
                    absence = error
                else:
                    failures.append(error)
        raise failures[0] if failures else absence

    def _worth_asking(self, spec: ModelSpec, engines: Collection[EngineRoutes]) -> list[EngineRoutes]:
        """Return those that are there, and first the ones with render routes. Then those quick to fail."""
        away = [engine for engine in engines if engine.client.away]
        for engine in away:
            if engine not in self._rechecks:
                self._rechecks[engine] = asyncio.create_task(
                    keep_running("engine recheck", partial(self._recheck, spec, engine))
                )
        present = sorted((e for e in engines if not e.client.away), key=lambda engine: not engine.may_render)
        return present + [engine for engine in away if engine.client.wasted_seconds < _QUICK_SECONDS]

    async def _recheck(self, spec: ModelSpec, engine: EngineRoutes) -> None:
        """Call an engine until it is back, so that no request has to."""
        while engine.client.away:
            await asyncio.sleep(RECHECK_SECONDS)
            with suppress(TokenizationError):
                await engine.ping(spec, PATIENCE_SECONDS)
        del self._rechecks[engine]


def _merge(profiles: Sequence[Profiles], results: Sequence[Encoded | BaseException]) -> Encoded:
    """Put together what the ways with these profiles have given. Those past the last result were not asked.

    Only profiles tell pods apart. So there is doubt where two ways that share one are not seen to agree.
    """
    merged = next((result for result in results if isinstance(result, Encoded)), results[0])
    if not isinstance(merged, Encoded):
        raise merged
    renderings: list[Rendering] = []
    covered = unseen = 0
    for own, result in zip_longest(profiles, results):
        if not isinstance(result, Encoded):
            unseen |= 0 if type(result) is InvalidTextError else own
            continue
        same = _add_rendering(renderings, result.renderings[0])
        unseen |= own & covered & ~same.profiles
        same.profiles |= own & ~covered
        covered |= own
        merged.doubt = merged.doubt or result.doubt
    merged.renderings = [rendering for rendering in renderings if rendering.profiles]
    merged.doubt = merged.doubt or (_ENGINES_DIFFER if unseen & covered else None)
    return merged


def _add_rendering(renderings: list[Rendering], new: Rendering) -> Rendering:
    """Return the one with the same ids and media. If there is none, add it, with no profiles yet."""
    same = next((r for r in renderings if r.prompts == new.prompts and [*r.media] == [*new.media]), None)
    if same is None:
        renderings.append(same := Rendering(0, new.prompts, new.media))
    return same
