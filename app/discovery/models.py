"""Puts to use what engines serve: their models' other names, their adapters and their tokenizing."""

import asyncio
import logging
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from kvindex.app.discovery.inquiry import ask_of_speculation
from kvindex.app.lessons import Lesson, Lessons
from kvindex.errors import TokenizationError
from kvindex.tokenization.engine_client import EngineClient
from kvindex.tokenization.engine_routes import EngineRoutes
from kvindex.tokenization.profiles import Profiles
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.served import Served

logger = logging.getLogger("kvindex")

PROBE_SECONDS = 300.0
"""Between an engine's probes. A replica that follows no events may not see it restart."""
FIRST_PAUSE_SECONDS = 0.5
MOST_PROBES_AT_ONCE = 8


@dataclass
class _Engine:
    """A pod's engine, as it last described itself."""

    model: str
    served: Served
    routes: EngineRoutes | None = None
    probing: asyncio.Task[None] | None = None
    lesson: Lesson | None = None
    """What it has told of its speculation, since it was last seen to start."""


class ServedModels:
    """Owns what each pod's engine serves, and keeps the index's names and the tokenizers in step with it."""

    def __init__(
        self,
        aliases: dict[str, str],
        adapters: dict[str, str],
        tokenizers: Tokenizers | None,
        note_probe: Callable[[str, Profiles | None, str], None],
        lessons: Lessons,
    ) -> None:
        """Take the index's own tables of names, to add to them. Without `tokenizers`, nothing is probed."""
        self._aliases, self._adapters = aliases, adapters
        self._given_aliases, self._given_adapters = dict(aliases), dict(adapters)
        self._tokenizers = tokenizers
        self._note_probe = note_probe
        self._lessons = lessons
        self._engines: dict[str, _Engine] = {}
        self._turns = asyncio.Semaphore(MOST_PROBES_AT_ONCE)

    @property
    def probes(self) -> bool:
        return self._tokenizers is not None

    def put(self, pod: str, model: str | None, client: EngineClient, served: Served) -> None:
        """Note what a pod serves. Its engine is probed if that is news."""
        model = self._given_aliases.get(model or "", model)
        old = self._engines.get(pod)
        if old and old.model == model and old.served._replace(adapters=served.adapters) == served:
            if old.served != served:
                old.served = served
                self._update_names()
            return
        self.remove(pod)
        if model:
            engine = self._engines[pod] = _Engine(model, served)
            self._update_names()
            if self._tokenizers:
                engine.routes = self._tokenizers.add_engine(model, client, served)
                self.probe_again(pod)

    async def study(self, pod: str, client: EngineClient) -> None:
        """Ask a pod's engine for what its events will not show, once in each of its lives."""
        engine = self._engines.get(pod)
        if engine and not engine.lesson:
            facts = await ask_of_speculation(client, engine.served)
            if self._engines.get(pod) is engine:
                engine.lesson = Lesson(engine.model, pod, facts)
                self._lessons.take_in(engine.lesson, math.inf)
                self._lessons.give(engine.lesson)

    def remove(self, pod: str) -> None:
        self.forget_probe(pod)
        if engine := self._engines.pop(pod, None):
            self._update_names()
            if self._tokenizers and engine.routes:
                self._tokenizers.remove_engine(engine.model, engine.routes)

    def forget_probe(self, pod: str) -> None:
        """Note that a pod's engine may come back as another. It is not probed until `probe_again`."""
        engine = self._engines.get(pod)
        if engine and engine.lesson:
            self._lessons.withdraw(engine.lesson)
            engine.lesson = None
        if engine and engine.probing and engine.routes and self._tokenizers:
            engine.probing.cancel()
            engine.probing = None
            self._tokenizers.forget_probe(engine.model, engine.routes)
            self._note_probe(pod, None, engine.model)

    def probe_again(self, pod: str) -> None:
        """Probe a pod's engine now and from time to time, unless that is being done."""
        engine = self._engines.get(pod)
        if engine and engine.routes and self._tokenizers and not engine.probing:
            work = self._keep_probing(self._tokenizers, pod, engine.model, engine.routes)
            engine.probing = asyncio.create_task(work)

    async def _keep_probing(self, tokenizers: Tokenizers, pod: str, model: str, routes: EngineRoutes) -> None:
        pause = FIRST_PAUSE_SECONDS
        while True:
            try:
                async with self._turns:
                    self._note_probe(pod, await tokenizers.probe(model, routes), model)
            except Exception as error:
                if pause == FIRST_PAUSE_SECONDS:
                    cause = None if isinstance(error, TokenizationError) else error
                    logger.warning("pod %s: its tokenizing cannot be probed: %s", pod, error, exc_info=cause)
                await asyncio.sleep(pause)
                pause = min(2 * pause, PROBE_SECONDS)
            else:
                pause = FIRST_PAUSE_SECONDS
                await asyncio.sleep(PROBE_SECONDS)

    def _update_names(self) -> None:
        """Add each name that means one thing on every engine, and that no flag speaks of."""
        meanings: defaultdict[str, set[tuple[str, bool]]] = defaultdict(set)
        for model, served in {(engine.model, engine.served) for engine in self._engines.values()}:
            for name in (model, *served.names, *served.adapters):
                meanings[name].add((model, name in served.adapters))
        for table, given in ((self._aliases, self._given_aliases), (self._adapters, self._given_adapters)):
            table.clear()
            table.update(given)
        taken = {*self._aliases, *self._aliases.values(), *self._adapters}
        for name, ((model, is_adapter), *others) in meanings.items():
            if name != model and name not in taken and not others:
                (self._adapters if is_adapter else self._aliases)[name] = model
