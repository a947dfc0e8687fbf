"""Lessons: what configs, engines, requests and feedback tell of engines, on its way to their streams.

The replica that applies a stream keeps its lessons with it, so a store and a snapshot carry them too.
"""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from kvindex.errors import TokenizationError
from kvindex.indexer.index.learned import NOTHING, Learned, Standing, merged
from kvindex.tokenization.router import Tokenizers

TICK_SECONDS = 0.1
REPEAT_SECONDS = 1.0
"""How often the other replicas are told again, since one may have just started."""
SIGN_SECONDS = 600.0
"""For how long one request, or one pod's feedback, also counts against engines that start later."""
MAX_STANDING = 65_536

_RETRY_SECONDS = 2.0, 600.0
"""The first and the longest pause before a config that could not be had is tried again."""


class Lesson(NamedTuple):
    """Facts about one pod of a model, or with None about all."""

    model: str
    pod: str | None
    facts: Learned


class Lessons:
    """Owns the lessons that also hold for streams yet to start, and those that other replicas must hear."""

    def __init__(self, standing: Standing, teach: Callable[[str, str | None, Learned], None]) -> None:
        """`standing` is the index's table of facts for new streams, which this keeps up to date."""
        self.has_news = asyncio.Event()
        self._standing = standing
        self._teach = teach
        self._until: dict[Lesson, float] = {}
        self._unshared: dict[Lesson, float] = {}
        self._told: dict[Lesson, float] = {}
        """When this replica last gave each lesson."""

    def give(self, lesson: Lesson, seconds: float = 0) -> None:
        """Teach every replica's streams, and those that start within `seconds`. A repeat is cheap."""
        now = time.monotonic()
        if not seconds or now - self._told.get(lesson, -math.inf) >= REPEAT_SECONDS:
            self.take_in(lesson, seconds)
            if lesson in self._until:
                self._told[lesson] = now
            if len(self._unshared) < MAX_STANDING:
                self._unshared[lesson] = seconds
                self.has_news.set()

    def take_in(self, lesson: Lesson, seconds: float) -> None:
        """Teach this replica's streams alone."""
        is_standing = lesson in self._until
        if seconds and (is_standing or len(self._until) < MAX_STANDING):
            self._until[lesson] = time.monotonic() + seconds
        if not is_standing:
            if lesson in self._until:
                self._stand(lesson)
            self._teach(*lesson)

    def withdraw(self, lesson: Lesson) -> None:
        """Stop teaching it to new streams."""
        self._told.pop(lesson, None)
        if self._until.pop(lesson, None):
            self._standing.pop(lesson[:2], None)
            for other in self._until:
                if other[:2] == lesson[:2]:
                    self._stand(other)

    def take_unshared(self) -> list[tuple[Lesson, float]]:
        unshared, self._unshared = self._unshared, {}
        self.has_news.clear()
        return list(unshared.items())

    async def run(self) -> None:
        while True:
            await asyncio.sleep(REPEAT_SECONDS)
            now = time.monotonic()
            for lesson in [lesson for lesson, until in self._until.items() if until < now]:
                self.withdraw(lesson)

    def _stand(self, lesson: Lesson) -> None:
        self._standing[lesson[:2]] = merged(self._standing.get(lesson[:2], NOTHING), lesson.facts)


class ConfigReader:
    """Makes a lesson of each model's `config.json`, where its tokenizer's files are at hand anyway."""

    def __init__(self, lessons: Lessons, tokenizers: Tokenizers, text_models: Collection[str]) -> None:
        self._lessons = lessons
        self._tokenizers = tokenizers
        self._text_models = text_models
        self._read: dict[str, Lesson | None] = {}
        self._reading: set[str] = set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                for model in self._models() - self._reading - self._read.keys():
                    self._reading.add(model)
                    group.create_task(self._keep_trying(model))
                for lesson in filter(None, self._read.values()):
                    self._lessons.give(lesson, SIGN_SECONDS)
                await asyncio.sleep(TICK_SECONDS)

    async def read_folders(self) -> None:
        """Read the configs that are on this disk, so that they count from the first request."""
        for model in self._models():
            if await self._tokenizers.folder_of(model):
                with suppress(TokenizationError):  # `run` tries again.
                    await self.read_once(model)

    async def read_once(self, model: str) -> None:
        """Read a model's config, unless that has been done. Raises TokenizationError."""
        if model in self._read:
            return
        attention = await self._tokenizers.attention(model)
        self._read[model] = None
        if attention:
            facts = Learned(
                has_mamba=attention.has_mamba,
                has_window=attention.has_window,
                attention_chunk_tokens=attention.chunk_tokens,
                replayed_tokens=attention.replayed_tokens,
            )
            self._read[model] = lesson = Lesson(model, None, facts)
            self._lessons.give(lesson, SIGN_SECONDS)

    def _models(self) -> set[str]:
        return set(filter(self._tokenizers.has_files, {*self._text_models, *self._tokenizers.named_models}))

    async def _keep_trying(self, model: str) -> None:
        pause, longest = _RETRY_SECONDS
        try:
            while model not in self._read and model in self._models():
                try:
                    await self.read_once(model)
                except TokenizationError:  # Requests and the doctor report it.
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, longest)
        finally:
            self._reading.remove(model)
