"""The relay, by which replicas on a shared store pool what speaks against a pod.

Only an ingest replica sees an engine's token ids, only a scorer may have the tokenizer to judge them, and
each report of feedback reaches one replica. None of it is written to the store.
"""

import asyncio
import logging
import secrets
import time
from array import array
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias

import msgspec

from kvindex.app.lessons import Lesson, Lessons
from kvindex.app.monitoring.feedback import FeedbackTally, Verdict
from kvindex.errors import StoreError, StoreRefusedError, TokenizationError
from kvindex.indexer.buffers import Tokens
from kvindex.tokenization.backend import SampleVerdict
from kvindex.tokenization.router import Tokenizers

if TYPE_CHECKING:
    from kvindex.indexer.backends.redis.broadcast import Broadcast

logger = logging.getLogger("kvindex")

TICK_SECONDS = 0.25
_OFFER_SECONDS = 1.0
_LASTING_OFFERS = 5
"""An offer is taken up until this many are overdue."""
_JUDGING_SECONDS = 5.0
_REFUSED_SECONDS = 60.0


class _Offer(msgspec.Struct, tag="offer"):
    """A replica's offer to judge samples of the models that it tokenizes for."""

    replica: str
    models: list[str]


class _Sample(msgspec.Struct, tag="sample"):
    """Token ids from an engine's events, for one replica to judge."""

    replica: str
    number: int
    model: str
    ids: list[int]
    at_start: bool


class _Judgement(msgspec.Struct, tag="judgement"):
    """The answer to a sample. It has no verdict if the tokenizer failed."""

    number: int
    verdict: SampleVerdict | None


class _Feedback(msgspec.Struct, tag="feedback"):
    """The verdicts of the feedback that one replica has had since it last told, by pod."""

    replica: str
    verdicts: dict[str, list[Verdict]]


class _Lessons(msgspec.Struct, tag="lessons"):
    """What one replica has learned of engines, each with the seconds for which it stands."""

    replica: str
    lessons: list[tuple[Lesson, float]]


_Message: TypeAlias = _Offer | _Sample | _Judgement | _Feedback | _Lessons
_DECODER: msgspec.msgpack.Decoder[_Message] = msgspec.msgpack.Decoder(_Message)
_encode = msgspec.msgpack.encode


class Relay:
    """Shares this replica's feedback, its lessons and its tokenizers with the others."""

    def __init__(
        self,
        broadcast: "Broadcast",
        feedback: FeedbackTally,
        lessons: Lessons,
        tokenizers: Tokenizers,
        models: Collection[str],
    ) -> None:
        """`models` are those for which this replica tokenizes requests, now and later."""
        self.refusal: str | None = None
        """Why the store will not carry the messages, if it will not."""
        self._broadcast = broadcast
        self._feedback = feedback
        self._lessons = lessons
        self._tokenizers = tokenizers
        self._models = models
        self._name = secrets.token_hex(8)
        self._judges: dict[str, tuple[str, float]] = {}
        """For each model, the replica that offered last, and until when that holds."""
        self._samples: asyncio.Queue[_Sample] = asyncio.Queue(64)
        self._asked = 0
        self._judgement: asyncio.Future[SampleVerdict | None] | None = None

    def has_judge(self, model: str) -> bool:
        return model in self._judges and time.monotonic() < self._judges[model][1]

    async def audit(self, model: str, ids: Tokens, at_start: bool) -> SampleVerdict:
        """Have the model's judge look at a sample, one at a time. Raises TokenizationError."""
        self._asked += 1
        self._judgement = asyncio.get_running_loop().create_future()
        sample = _Sample(self._name, self._asked, model, ids.tolist(), at_start)
        with suppress(StoreError, TimeoutError):
            await self._broadcast.send(_encode(sample), self._judges[model][0])
            if verdict := await asyncio.wait_for(self._judgement, _JUDGING_SECONDS):
                return verdict
        raise TokenizationError("no replica has judged the sample")

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for work in (self._listen(), self._tell(), self._pass_on_lessons(), self._judge()):
                group.create_task(work)

    async def _listen(self) -> None:
        while True:
            try:
                async for message in self._broadcast.listen(self._name):
                    self.refusal = None
                    with suppress(msgspec.DecodeError, asyncio.QueueFull):  # A later release may say more.
                        self._hear(_DECODER.decode(message))
            except StoreError as error:
                await self._pause_after(error)

    def _hear(self, message: _Message) -> None:
        if isinstance(message, _Judgement):
            if message.number == self._asked and self._judgement and not self._judgement.done():
                self._judgement.set_result(message.verdict)
        elif isinstance(message, _Sample):
            self._samples.put_nowait(message)
        elif message.replica == self._name:
            pass
        elif isinstance(message, _Feedback):
            self._feedback.note_shared(message.verdicts)
        elif isinstance(message, _Lessons):
            for lesson, seconds in message.lessons:
                self._lessons.take_in(lesson, seconds)
        else:
            until = time.monotonic() + _LASTING_OFFERS * _OFFER_SECONDS
            self._judges |= dict.fromkeys(message.models, (message.replica, until))

    async def _tell(self) -> None:
        offer_due = 0.0
        while True:
            try:
                if verdicts := self._feedback.take_unshared():
                    await self._broadcast.send(_encode(_Feedback(self._name, verdicts)))
                if self._models and time.monotonic() >= offer_due:
                    offer_due = time.monotonic() + _OFFER_SECONDS
                    await self._broadcast.send(_encode(_Offer(self._name, list(self._models))))
            except StoreError as error:
                await self._pause_after(error)
            await asyncio.sleep(TICK_SECONDS)

    async def _pass_on_lessons(self) -> None:
        """Send each at once, since a request's should reach the pod's writer before its events do."""
        while True:
            await self._lessons.has_news.wait()
            message = _encode(_Lessons(self._name, self._lessons.take_unshared()))
            while True:
                try:
                    await self._broadcast.send(message)
                    break
                except StoreError as error:
                    await self._pause_after(error)

    async def _judge(self) -> None:
        while True:
            sample, verdict = await self._samples.get(), None
            if sample.model in self._models:
                with suppress(Exception):  # Requests report a tokenizer's failure.
                    verdict = await self._tokenizers.audit(
                        sample.model, array("I", sample.ids), sample.at_start
                    )
            with suppress(StoreError):
                await self._broadcast.send(_encode(_Judgement(sample.number, verdict)), sample.replica)

    async def _pause_after(self, error: StoreError) -> None:
        """Wait before the next try. The backend reports a store that is away."""
        is_refused = isinstance(error, StoreRefusedError)
        if is_refused and not self.refusal:
            logger.warning("replicas cannot share feedback and drift: %s", error)
        self.refusal = str(error) if is_refused else self.refusal
        await asyncio.sleep(_REFUSED_SECONDS if is_refused else TICK_SECONDS)
