"""Real English for tests and benchmarks: the language reference that ships with Python."""

import random
from pydoc_data.topics import topics

_SENTENCES = [
    f"{sentence}."
    for _, text in sorted(topics.items())
    for sentence in " ".join(text.split()).split(". ")
    if 40 < len(sentence) < 400 and "---" not in sentence and "===" not in sentence and "***" not in sentence
]


def prose(rng: random.Random, characters: int) -> str:
    """Whole sentences in random order, at least this long."""
    chosen, length = [], 0
    while length < characters:
        chosen.append(rng.choice(_SENTENCES))
        length += len(chosen[-1]) + 1
    return " ".join(chosen)


def chat(rng: random.Random, turns: int, characters: int) -> list[dict[str, str]]:
    """An odd number of turns ends with the user's."""
    return [{"role": ("user", "assistant")[i % 2], "content": prose(rng, characters)} for i in range(turns)]
