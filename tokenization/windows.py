"""Encodes a very long text a window at a time, so that it can be refused or dropped before its end.

An encoder takes up to 130 times a text's size. Windows overlap, and a seam is made only where the ids show
that a cut changes nothing. For that the overlap is encoded alone: its ids must end as the first window's do,
and begin as the second's, with a long stretch that belongs to both.

    first window    a b c d e f'
    overlap             c' d e f'
    second window       c' d e f g h      gives a b c d e f g h

In BPE, ids are right if each pair of neighbours is. So that proves the seam, unless the pattern that splits
words sees across the whole overlap. With another kind of model, or where there is no such stretch, the
windows only count, and a text that fits is then encoded whole.
"""

import re
from array import array
from collections.abc import Iterator

import numpy as np

from kvindex.errors import TooManyTokensError
from kvindex.tokenization import work
from kvindex.tokenization.backend import Ids
from kvindex.tokenization.encoders import Encoder

WHOLE_CHARS = 2**20
WINDOW_CHARS = 2**18
OVERLAP_CHARS = 2**13
MOST_SHIFTS = 384
"""A run of one character becomes long tokens, so a window must start in step with those before it."""

_CUT_TOKENS = 640
"""More than the cuts round a window can add to a count."""
_LEAST_SHARED = 8
_DIGITS_A_GROUP = 3
_AHEAD_CHARS = 64
_SPACES = re.compile(r"\s*")
_TRAILING = "\r\n/"
"""Patterns attach any number of these to the punctuation before them."""
_REPEATS = re.compile(r"([\r\n])[\r\n]*|(/)/*")
_DIGITS = re.compile(r"\d*")


def encode_within(encoder: Encoder, text: str, max_tokens: int) -> Ids:
    """Return what `encoder.encode` would. A long text raises TooManyTokensError as soon as it has more."""
    if len(text) <= WHOLE_CHARS:
        return encoder.encode(text)
    ids, windows = array("I"), _Windows(encoder, text)
    for part in windows.joined() if encoder.is_bpe else ():
        ids += part
        if len(ids) > max_tokens:
            raise TooManyTokensError
    if windows.start == len(text):
        return ids
    count = len(ids)
    for more in windows.least_counts():
        count += more
        if count > max_tokens:
            raise TooManyTokensError
    return encoder.encode(text)


class _Windows:
    """A walk along a text.

    Patterns that split words can see across a whole run of whitespace or slashes, and take digits in threes.
    So a window that is cut in such a run is shown what lies beyond it, and starts in step with the digits.
    """

    def __init__(self, encoder: Encoder, text: str) -> None:
        self.start = 0
        """That of the current window, or the text's length after the last."""
        self._encoder, self._text = encoder, text
        self._behind = ""
        self._spaces_end = self._last_break = -1

    def joined(self) -> Iterator[Ids]:
        """Yield the text's ids in parts, as far as seams are found."""
        text, skipped = self._text, 0
        ids = self._encode(0, self._end(0))
        while self._end(self.start) < len(text):
            if not (seam := self._find_seam(ids)):
                return
            num_shared, overlap_length, following = seam
            yield ids[skipped : len(ids) - num_shared]
            ids, skipped = following, overlap_length - num_shared
        self.start = len(text)
        yield ids[skipped:]

    def least_counts(self) -> Iterator[int]:
        """Yield no more than the tokens in each window of the rest. An added token may eat whitespace."""
        text, first = self._text, self.start + OVERLAP_CHARS
        behind = text[:first].rstrip()[-_AHEAD_CHARS:]
        self._spaces_end = -1
        for start in range(first, len(text), WINDOW_CHARS):
            work.check()
            yield max(0, len(self._encode(start, start + WINDOW_CHARS, behind)) - _CUT_TOKENS)
            behind = (behind + text[start : start + WINDOW_CHARS]).rstrip()[-_AHEAD_CHARS:]

    def _end(self, start: int) -> int:
        return start + WINDOW_CHARS + OVERLAP_CHARS

    def _find_seam(self, ids: Ids) -> tuple[int, int, Ids] | None:
        """Move on a window. Return how many last ids the overlap shares, its length and the window's ids."""
        text, first, end = self._text, self.start + WINDOW_CHARS, self._end(self.start)
        passed = text[self.start : first]
        num_digits, ahead = _run_end(_DIGITS, passed[::-1], 0), self._ahead(end)
        context = _context(self._behind + passed)
        for start in range(first, first + MOST_SHIFTS):
            work.check()
            is_in_step = num_digits % _DIGITS_A_GROUP == 0
            behind = context if text[start] in _TRAILING else ""
            num_digits = num_digits + 1 if text[start].isdecimal() else 0
            context = _context(context + text[start])
            if not is_in_step:
                continue
            overlap = self._encoder.encode(behind + text[start:end] + ahead)
            least = max(_LEAST_SHARED, len(overlap) // 4)
            if (num_shared := _shared_length(ids, overlap, from_end=True)) >= 2 * least:
                following = self._encode(start, self._end(start), behind)
                if _shared_length(overlap, following) + num_shared - len(overlap) < least:
                    return None
                self.start, self._behind = start, behind
                return num_shared, len(overlap), following
        return None

    def _encode(self, start: int, end: int, behind: str = "") -> Ids:
        return self._encoder.encode(behind + self._text[start:end] + self._ahead(end))

    def _ahead(self, end: int) -> str:
        """Return a little of what follows, with any whitespace before it cut down to one line break."""
        text = self._text
        if end >= len(text):
            return ""
        if end > self._spaces_end:
            self._spaces_end = _run_end(_SPACES, text, end)
            self._last_break = max(text.rfind(each, end, self._spaces_end) for each in "\r\n")
        return "\n" * (self._last_break >= end) + text[self._spaces_end : self._spaces_end + _AHEAD_CHARS]


def _context(text: str) -> str:
    r"""Return a short text after which a pattern treats line breaks and slashes as it does after this one.

    >>> _context("end.\n\n////")
    '.\n/'
    """
    head = text.rstrip(_TRAILING)
    return head[-1:] + _REPEATS.sub(r"\1\2", text[len(head) :])[:3]


def _run_end(run: re.Pattern[str], text: str, start: int) -> int:
    match = run.match(text, start)
    return match.end() if match else start


def _shared_length(first: Ids, second: Ids, *, from_end: bool = False) -> int:
    count, way = min(len(first), len(second)), -1 if from_end else 1
    a, b = (np.frombuffer(ids, np.uint32)[::way][:count] for ids in (first, second))
    differing = np.flatnonzero(a != b)
    return int(differing[0]) if len(differing) else count
