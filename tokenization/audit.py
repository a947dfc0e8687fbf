"""Judges whether a piece of a prompt, as an engine tokenized it, is what our tokenizer would give.

Callers may send random ids, and models need not generate canonical ones. So only ids that are distributed
like a text count, and a disagreement must be broad and start early. Narrow ones between words, where
pre-tokenizers differ, are only reported: they mean something if they recur. A sample agrees if any of the
model's pipelines or BOS rules explains it, since which of them an engine has is learned elsewhere.
"""

from array import array
from collections import Counter
from difflib import SequenceMatcher
from itertools import groupby

from msgspec.structs import replace

from kvindex.tokenization.backend import Ids, SampleVerdict
from kvindex.tokenization.encoders import Encoder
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
_BEST_FIRST = (True, False, None)
_CONTENT = "content-goes-here"


def judge(tokenizer: ModelTokenizer, ids: Ids, at_start: bool) -> SampleVerdict:
    if len(ids) < _LEAST_TOKENS or max(ids) >= _MEDIA_IDS or not _repeats_like_text(ids):
        return SampleVerdict()
    verdicts = []
    for _, encoder in tokenizer.encoders:
        verdicts.append(_judge_pieces(encoder, ids))
        if verdicts[-1].pieces_agree and not verdicts[-1].quirks:
            break
    best = min(verdicts, key=lambda each: (_BEST_FIRST.index(each.pieces_agree), len(each.quirks)))
    is_text = best.pieces_agree or _as_text(tokenizer.encoder, ids) is not None
    return replace(best, start_agrees=_start_agrees(tokenizer, ids)) if at_start and is_text else best


def _judge_pieces(encoder: Encoder, ids: Ids) -> SampleVerdict:
    if (text := _as_text(encoder, ids)) is None:
        # A text in another vocabulary, unless the ids are drawn from a small range or go wrong only late.
        is_foreign = (
            max(ids) - min(ids) > _SMALL_RANGE and _as_text(encoder, ids[: 2 * _LEAST_TOKENS]) is None
        )
        return SampleVerdict(pieces_agree=False) if is_foreign else SampleVerdict()
    differences = _differences(ids, encoder.encode(text))
    differing = [i for stretch in differences for i in stretch]
    is_broad = len(differing) >= _BROAD_SHARE * (len(ids) - 2 * _EDGE) and differing[0] < _LEAST_TOKENS
    pieces = [ids[stretch.start : stretch.stop] for stretch in differences]
    return SampleVerdict(
        pieces_agree=not is_broad and not _lost_its_spaces(encoder, text),
        quirks=frozenset(
            tuple(piece) for piece in pieces if not any(map(str.isalpha, encoder.decode(piece)))
        ),
    )


def _as_text(encoder: Encoder, ids: Ids) -> str | None:
    if max(ids) >= encoder.size:
        return None
    try:
        text = encoder.decode(ids)
    except KeyError:  # The vocabulary has a gap there.
        return None
    return None if "\ufffd" in text[_EDGE:-_EDGE] else text


def _repeats_like_text(ids: Ids) -> bool:
    """Whether ids recur as a text's do. A run of one id, such as padding or placeholders, counts once."""
    counts = Counter(token for token, _ in groupby(ids))
    equal_pairs, total = sum(count * (count - 1) for count in counts.values()), counts.total()
    return equal_pairs > 4 and _COINCIDENCE[0] <= equal_pairs / (total * (total - 1)) <= _COINCIDENCE[1]


def _lost_its_spaces(encoder: Encoder, text: str) -> bool:
    """Whether prose lacks all whitespace, as with a byte-level vocabulary behind another pre-tokenizer."""
    letters = [character for character in text if "a" <= character <= "z"]
    is_prose = len(letters) >= max(_LEAST_LETTERS, 0.6 * len(text)) and len(set(letters)) >= 12
    return is_prose and len(text.split()) == 1 and " " in encoder.decode(encoder.encode("a b"))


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
    """Whether a completion begins as one of the model's BOS rules would have it. A chat says nothing."""
    starts_a_turn = tokenizer.marker is not None and ids[0] == tokenizer.encoder.token_id(tokenizer.marker)
    if starts_a_turn or any(head and ids[: len(head)] == head for head in _chat_heads(tokenizer)):
        return None
    return any(
        ids[: len(before)] == before if before else ids[0] != tokenizer.bos_id
        for _, (before, _) in tokenizer.wrappings
    )


def _chat_heads(tokenizer: ModelTokenizer) -> list[Ids]:
    """How chats begin, whatever their content: two tokens at most, as a default system prompt may follow."""
    heads = []
    for roles in (("user",), ("system", "user")):
        fixed = tokenizer.chat.sample(*roles, content=_CONTENT).partition(_CONTENT)[0]
        heads.append(tokenizer.encoder.encode(fixed.rstrip(" "))[:2] if fixed else array("I"))
    return heads
