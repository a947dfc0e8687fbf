"""Where each token lies in a text. llm-d's client insists on that, and the encoder does not give it."""

from kvindex.tokenization.backend import Ids
from kvindex.tokenization.encoders.base import Encoder

_LONGEST_CHARACTER = 4


def character_offsets(encoder: Encoder, text: str, ids: Ids) -> list[int]:
    """A start and an end for each token, found by decoding it. Tokens that share a character share a span.

    Where the vocabulary changes the text, as by lowering its case, the spans are only near.
    """
    offsets: list[int] = []
    position = first = 0
    for last in range(1, len(ids) + 1):
        piece = encoder.decode(ids[first:last])
        is_whole = not piece.endswith("\ufffd") or text.startswith(piece, position)
        if is_whole or last - first >= 2 * _LONGEST_CHARACTER or last == len(ids):
            found = text.find(piece, position, position + len(piece) + 8)
            end = min(len(text), max(found, position) + len(piece))
            offsets += [position, end] * (last - first)
            position, first = end, last
    return offsets
