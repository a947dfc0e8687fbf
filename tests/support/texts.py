"""Real vocabularies of four kinds, and texts that try their edges. As a module, it downloads the former."""

from kvindex.tokenization.hub import find_folder
from tests.support.recorded import SMOL

VOCABULARIES = [
    SMOL,
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
]
PIECES = [
    *(
        "word",
        "Word",
        "it's",
        "3.14",
        "2026",
        "größe",
        "e\u0301",
        "重さは",
        "Привет",
        "🙂",
        "👩‍👧",
        "ﬁ",
        "مرحبا",
    ),
    *(
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\t",
        "\r\n",
        "\u00a0",
        "\u2581",
        ".",
        "_",
        "<",
        "|>",
        "</",
        "[",
        "def f(x):",
    ),
]


def awkward_text(rng, added_tokens):
    added = rng.sample(added_tokens, min(3, len(added_tokens)))
    return "".join(rng.choices([*PIECES, *added * 2], k=rng.randrange(25)))


if __name__ == "__main__":
    for vocabulary in VOCABULARIES:
        find_folder(vocabulary)
