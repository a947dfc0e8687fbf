"""Made-up conversations. They share a few system prompts, and each turn repeats those before it."""

import random
from itertools import product

Chat = list[dict[str, str]]

SYSTEM_PROMPTS = (
    "You help gardeners plan their beds. Answer in one sentence, and name the season.",
    "You review SQL for a library catalogue. Point out slow joins before anything else.",
    "You write packing lists for hikers. Assume rain, and keep the pack under ten kilos.",
)
_QUESTIONS = [
    f"{opening} {subject}?"
    for opening, subject in product(
        ("What about", "Should I change", "Can you check", "How would you improve"),
        (
            "the first step",
            "my plan for Monday",
            "the longest part",
            "what we said before",
            "the cheap option",
        ),
    )
]
_ANSWERS = ("Yes, but start smaller.", "I would leave that as it is.", "Try it once and compare.")
_OPEN_CHATS = 10
_MOST_TURNS = 6


class Chats:
    """A few open conversations, which go on in a random but repeatable order."""

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)
        self._open: list[Chat] = [[] for _ in range(_OPEN_CHATS)]

    def next_turn(self) -> tuple[Chat, str]:
        """Return some conversation with a new question at its end, and the answer that it will get."""
        chat = self._random.choice(self._open)
        if not chat or len(chat) > 2 * _MOST_TURNS:
            chat[:] = [{"role": "system", "content": self._random.choice(SYSTEM_PROMPTS)}]
        answer = self._random.choice(_ANSWERS)
        chat.append({"role": "user", "content": self._random.choice(_QUESTIONS)})
        chat.append({"role": "assistant", "content": answer})
        return chat[:-1], answer
