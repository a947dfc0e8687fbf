"""Judges whether a piece of a prompt, as an engine tokenized it, is what our tokenizer would give.

Callers may send random ids, and models need not generate canonical ones. So only ids that are distributed
like a text count, and a disagreement must be broad and start early. Narrow ones between words, where
pre-tokenizers differ, are only reported: they mean something if they recur.
"""

from array import array
from collections import Counter
from difflib import SequenceMatcher
from itertools import groupby

from kvindex.tokenization.backend import Ids, SampleVerdict
from kvindex.tokenization.tokenizer import ModelTokenizer

_LEAST_TOKENS = 24
_EDGE = 4
"""A sample starts and ends anywhere, even inside a character, so its outermost tokens may differ."""
_COINCIDENCE = (0.004, 0.2)
"""The chance that two of a text's tokens are equal. Random ids fall below, and short cycles above."""
_MEDIA_IDS = 1_000_000
"""SGLang writes media as ids from here up."""
_SMALL_RANGE = 2000
_BROAD_SHARE = 0.1
_LEAST_LETTERS = 60
_CONTENT = "content-goes-here"


def judge(tokenizer: ModelTokenizer, ids: Ids, at_start: bool) -> SampleVerdict:
    if len(ids) < _LEAST_TOKENS or max(ids) >= _MEDIA_IDS or not _repeats_like_text(ids):
        return SampleVerdict()
    if (text := _as_text(tokenizer, ids)) is None:
        # A text in another vocabulary, unless the ids are drawn from a small range or go wrong only late.
        is_foreign = (
            max(ids) - min(ids) > _SMALL_RANGE and _as_text(tokenizer, ids[: 2 * _LEAST_TOKENS]) is None
        )
        return SampleVerdict(pieces_agree=False) if is_foreign else SampleVerdict()
    differences = _differences(ids, tokenizer.encoder.encode(text))
    differing = [i for stretch in differences for i in stretch]
    is_broad = len(differing) >= _BROAD_SHARE * (len(ids) - 2 * _EDGE) and differing[0] < _LEAST_TOKENS
    pieces = [ids[stretch.start : stretch.stop] for stretch in differences]
    return SampleVerdict(
        pieces_agree=not is_broad and not _lost_its_spaces(tokenizer, text),
        start_agrees=_start_agrees(tokenizer, ids) if at_start else None,
        quirks=frozenset(
            tuple(piece) for piece in pieces if not any(map(str.isalpha, tokenizer.decode(piece)))
        ),
    )


def _as_text(tokenizer: ModelTokenizer, ids: Ids) -> str | None:
    if max(ids) >= tokenizer.encoder.size:
        return None
    text = tokenizer.decode(ids)
    return None if "\ufffd" in text[_EDGE:-_EDGE] else text


def _repeats_like_text(ids: Ids) -> bool:
    """Whether ids recur as a text's do. A run of one id, such as padding or placeholders, counts once."""
    counts = Counter(token for token, _ in groupby(ids))
    equal_pairs, total = sum(count * (count - 1) for count in counts.values()), counts.total()
    return equal_pairs > 4 and _COINCIDENCE[0] <= equal_pairs / (total * (total - 1)) <= _COINCIDENCE[1]


def _lost_its_spaces(tokenizer: ModelTokenizer, text: str) -> bool:
    """Whether prose lacks all whitespace, as with a byte-level vocabulary behind another pre-tokenizer."""
    letters = [character for character in text if "a" <= character <= "z"]
    is_prose = len(letters) >= max(_LEAST_LETTERS, 0.6 * len(text)) and len(set(letters)) >= 12
    return is_prose and len(text.split()) == 1 and " " in tokenizer.decode(tokenizer.encoder.encode("a b"))


def _differences(theirs: Ids, ours: Ids) -> list[range]:
    """The stretches of `theirs`, away from its edges, that we tokenize otherwise."""
    if theirs == ours:
        return []
    changes = SequenceMatcher(None, theirs, ours, autojunk=False).get_opcodes()
    inner = [
        range(max(start, _EDGE), min(end, len(theirs) - _EDGE))
        for tag, start, end, *_ in changes
        if tag != "equal"
    ]
    return [stretch for stretch in inner if stretch]


def _start_agrees(tokenizer: ModelTokenizer, ids: Ids) -> bool | None:
    """Whether a completion has the BOS that we add, or lacks the one that we do not. A chat says nothing."""
    starts_a_turn = tokenizer.marker is not None and ids[0] == tokenizer.encoder.token_id(tokenizer.marker)
    if starts_a_turn or any(head and ids[: len(head)] == head for head in _chat_heads(tokenizer)):
        return None
    if tokenizer.before:
        return ids[: len(tokenizer.before)] == tokenizer.before
    return ids[0] != tokenizer.bos_id


def _chat_heads(tokenizer: ModelTokenizer) -> list[Ids]:
    """How chats begin, whatever their content: two tokens at most, as a default system prompt may follow."""
    heads = []
    for roles in (("user",), ("system", "user")):
        fixed = tokenizer.chat.sample(*roles, content=_CONTENT).partition(_CONTENT)[0]
        heads.append(tokenizer.encoder.encode(fixed.rstrip(" "))[:2] if fixed else array("I"))
    return heads
