"""A small scheduler: it asks the service over HTTP, and sends each chat to the simulated pod it names.

The chats are made up. They share a few system prompts, and each turn repeats those before it. The
prompts of the examples at `/docs` are in the traffic too, so that those find a match.
"""

import asyncio
import random
from collections import Counter, deque

from kvindex._client import AsyncClient
from kvindex.app.api import examples
from kvindex.app.captures.capture import QueryLine, RecordedRequest
from kvindex.app.tools.captures.recorder import Recorder
from kvindex.app.tools.engine import SimulatedEngine
from kvindex.app.tools.publisher import Publisher
from kvindex.indexer.scoring.types import Ranking

Chat = list[dict[str, str]]

SYSTEM_PROMPTS = (
    examples.SYSTEM_PROMPT,
    "You review SQL for a library catalogue. Point out slow joins before anything else.",
    "You write packing lists for hikers. Assume rain, and keep the pack under ten kilos.",
)
_OPENINGS = ("What about", "Should I change", "Can you check", "How would you improve")
_TOPICS = (
    "the first step",
    "my plan for Monday",
    "the longest part",
    "what we said before",
    "the cheap option",
)
_QUESTIONS = [f"{opening} {topic}?" for opening in _OPENINGS for topic in _TOPICS]
_ANSWERS = ("Yes, but start smaller.", "I would leave that as it is.", "Try it once and compare.")
_OPEN_CHATS = 10
_MOST_TURNS = 6
_COMPLETION_EVERY = 10
MODEL = "demo"
_BLOCKS_PER_POD = 96
_LOAD_PENALTY = 0.2
"""The score that a pod gives up for each request it has served above the others."""


class SimulatedPod:
    """A simulated engine, and the socket on which it publishes."""

    def __init__(self, name: str, connect: str | None = None) -> None:
        self.name = name
        self.engine = SimulatedEngine(_BLOCKS_PER_POD, seed=name.encode())
        self.publisher = Publisher(f"kv@{name}@{MODEL}", connect=connect)


class Traffic:
    """Routes chat turns by the service's scores, and checks each score against the engine's own count."""

    def __init__(
        self, client: AsyncClient, pods: list[SimulatedPod], recorder: Recorder | None = None
    ) -> None:
        """Set up the traffic. A recorder that hears the pods is given each request too, as a query line."""
        self._recorder = recorder
        self._exact = self._prompt_tokens = self._cached_tokens = self._evicted_blocks = 0
        self._client = client
        self._pods = {pod.name: pod for pod in pods}
        self._served: Counter[str] = Counter()
        self._recent: deque[Ranking] = deque(maxlen=20)
        self._random = random.Random(0)
        self._chats: list[Chat] = [[] for _ in range(_OPEN_CHATS)]

    async def serve_one(self) -> None:
        """Route and serve one request: a chat turn, or now and then a plain completion."""
        if self._served.total() % _COMPLETION_EVERY == 0:
            reply, answer = await self._rank(prompt=examples.PROMPT), ""
        else:
            chat, answer = self._next_turn()
            reply = await self._rank(messages=chat)
            self._recent.append(reply)
        best = max(reply.pods, key=lambda row: row.score - _LOAD_PENALTY * self._served[row.pod])
        pod = self._pods[best.pod]
        served = pod.engine.serve(reply.token_ids, await self._tokens_of(answer))
        if self._recorder:
            query = QueryLine(pod.name, reply.token_ids, served.cached_tokens, RecordedRequest(MODEL))
            self._recorder.write(query)
        if served.events:
            await self._wait_until_applied(pod.name, pod.publisher.publish(served.events))

        self._served[pod.name] += 1
        self._exact += best.cached_tokens == served.cached_tokens
        self._prompt_tokens += len(reply.token_ids)
        self._cached_tokens += served.cached_tokens
        self._evicted_blocks += sum(event["type"] == "BlockRemoved" for event in served.events)

    def summary(self) -> str:
        return (
            f"{self._exact} of {self._served.total()} predictions equalled the engine's own count. "
            f"{self._cached_tokens / self._prompt_tokens:.0%} of prompt tokens were cached, "
            f"and {self._evicted_blocks} blocks evicted."
        )

    def telling_ranking(self) -> Ranking:
        """The recent ranking in which the pods differ most."""
        return max(self._recent, key=lambda ranking: len({row.cached_tokens for row in ranking.pods}))

    def _next_turn(self) -> tuple[Chat, str]:
        """Return some conversation with a new question at its end, and the answer that it will get."""
        number = self._random.randrange(_OPEN_CHATS)
        chat = self._chats[number]
        if not chat or len(chat) > 2 * _MOST_TURNS:
            chat[:] = [{"role": "system", "content": SYSTEM_PROMPTS[number % len(SYSTEM_PROMPTS)]}]
        answer = self._random.choice(_ANSWERS)
        chat.append({"role": "user", "content": self._random.choice(_QUESTIONS)})
        chat.append({"role": "assistant", "content": answer})
        return chat[:-1], answer

    async def _rank(self, **prompt: object) -> Ranking:
        body = {"model": MODEL, **prompt, "pods": list(self._pods), "return_token_ids": True}
        return await self._client.score(body)

    async def _tokens_of(self, answer: str) -> list[int]:
        """Ask for an answer's ids. Any others would rightly be taken for tokenizer drift."""
        body = {"model": MODEL, "prompt": answer, "add_special_tokens": False}
        return list((await self._client.tokenize(body)).token_ids) if answer else []

    async def _wait_until_applied(self, pod: str, seq: int) -> None:
        async with asyncio.timeout(30):
            while True:
                statuses = await self._client.pods()
                is_applied = any(status.pod == pod and status.last_seq == seq for status in statuses)
                if is_applied and (not self._recorder or self._recorder.last_seq(pod) == seq):
                    return
                await asyncio.sleep(0.002)
