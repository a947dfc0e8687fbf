"""Finds prefix churn: prompts that used to part at one fork, and now part at an earlier one.

A timestamp in a system prompt moves the fork from the prompt's end to the timestamp:

    before   system prompt ─────────────┬─ question        after   system ─┬─ 12:00:01 prompt ─── question
                                        └─ question                        └─ 12:00:02 prompt ─── question

Both halves must show. A tenant that leaves only silences a fork, and one that arrives only adds one.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple
from weakref import WeakKeyDictionary

from kvindex.indexer.buffers import Tokens, shared_length
from kvindex.indexer.changes.tree import MARK_SECONDS, Branch, Fork, PromptTree, Tally
from kvindex.indexer.changes.types import Change, ChangeKind

_LOOKBACKS = (20, 40, 80, 160, 320, 640, 1280)
"""In seconds. Each is compared with up to four times as long before it."""
_LOOKS_A_LOOKBACK = 16
_LEAST_SECONDS = 15
_LEAST_BRANCHES = 6
_MOST_WATCHED = 128
_MOST_EXAMINED = 4
_MOST_COMPARED = 256
_LEAST_KIN = 3
_LEAST_TOKENS_LOST = 32
_LONGEST_LEAD = 64
"""Prompts may leave the old prefix this many tokens before they part, as after "The time is"."""
_LONG_BRANCH = 1024
_PIECE = 12
_SHOWN_TOKENS = 24


class _Span(NamedTuple):
    """The time round a supposed change."""

    start: float
    onset: float
    now: float

    def counts(self, tallies: Sequence[Tally]) -> tuple[float, int]:
        """Count the branches since the onset: as the rate before it would have given, and as they came."""
        after = sum(tally.since(self.onset) for tally in tallies)
        return (sum(tally.since(self.start) for tally in tallies) - after) * self.ratio, after

    @property
    def ratio(self) -> float:
        return (self.now - self.onset) / (self.onset - self.start)


@dataclass(slots=True)
class Churn:
    """A change, with the counts by which to tell whether it lasts."""

    change: Change
    tallies: list[Tally]
    least_rate: float
    """In branches a second: halfway between that before the change and that after."""

    def lasts(self, now: float) -> bool:
        seconds = min(now - self.change.t, max(60, 10 / self.least_rate))
        return sum(tally.since(now - seconds) for tally in self.tallies) >= self.least_rate * seconds / 2


class ChurnFinder:
    """Watches a tree's busiest forks. When one falls quiet, it looks for where its prompts went."""

    def __init__(self, model: str, tree: PromptTree) -> None:
        self._model = model
        self._tree = tree
        self._num_seen = 0
        self._due = dict.fromkeys(_LOOKBACKS, -math.inf)
        """When to try each lookback again. A long one shows little that is new in one period."""
        self._next_look: WeakKeyDictionary[Fork, float] = WeakKeyDictionary()
        self._explained: WeakKeyDictionary[Fork, float] = WeakKeyDictionary()
        """For a fork that a change has named, the moment before which its branches are of no account."""

    def find(self, now: float) -> Iterator[Churn]:
        if self._tree.num_branches < self._num_seen + 2:
            return
        self._num_seen = self._tree.num_branches
        lookbacks = [seconds for seconds, due in self._due.items() if due <= now]
        self._due.update({seconds: now + seconds / _LOOKS_A_LOOKBACK - 1 for seconds in lookbacks})
        oldest, num_examined = now - _LOOKBACKS[-1], 0
        forks = [
            fork for fork in self._tree.forks.values() if fork.turns.last > oldest and fork.own.total > 1
        ]
        busy = [fork for fork in forks if fork.turns.total > _LEAST_BRANCHES]
        for old in heapq.nlargest(_MOST_WATCHED, busy, key=lambda fork: fork.turns.total):
            is_due = old.depth >= _LEAST_TOKENS_LOST or not old.run.is_placed
            if not is_due or now < self._next_look.get(old, now):
                continue
            # Conversations that are under way may keep the old prefix, or be nearly all that there is.
            counts = (old.through, old.turns) if old.turns.total > old.through.total else (old.through,)
            spans = [(tally, span) for tally in counts if (span := self._fall(old, tally, lookbacks, now))]
            if not spans:
                continue
            self._next_look[old] = now + (now - spans[-1][1].onset) / 4
            groups = _earlier_forks(old, [fork for fork in forks if fork.own.last >= spans[-1][1].onset])
            judged = (
                (self._judge(old, tally, group, busy, span), group)
                for group in groups
                for tally, span in reversed(spans)
            )
            for churn, group in judged:
                if churn:
                    self._explained.update(dict.fromkeys(group, now) | {old: now})
                    yield churn
                    break
            num_examined += 1
            if num_examined == _MOST_EXAMINED:
                return

    def _fall(self, fork: Fork, tally: Tally, lookbacks: list[int], now: float) -> _Span | None:
        """Find when the fork's rate fell, if it did."""
        earliest = self._explained.get(fork, fork.first)
        for seconds in lookbacks:
            start, middle = max(earliest, now - 5 * seconds), now - seconds
            if middle - start < _LEAST_SECONDS:
                break
            after = tally.since(middle)
            expected = (tally.since(start) - after) * seconds / (middle - start)
            if expected >= _LEAST_BRANCHES and after <= min(0.7 * expected, expected - 2.4 * expected**0.5):
                return _likeliest_fall(tally, start, now)
        return None

    def _judge(
        self, old: Fork, old_tally: Tally, group: list[Fork], busy: list[Fork], span: _Span
    ) -> Churn | None:
        """Decide whether the prompts that are missing at `old` now part at the forks of `group`."""
        start = max(span.start, *(self._explained.get(fork, span.start) for fork in group))
        # Each fork may have a stray branch from long before, such as the model's very first prompt.
        tallies = [fork.own for fork in group]
        is_new = sum(tally.total - tally.since(span.onset - _LEAST_SECONDS) for tally in tallies) <= 1
        firsts = [time for tally in tallies for time, _ in tally.marks(span.onset - _LEAST_SECONDS)[:1]]
        span = _Span(start, min(firsts) if is_new and firsts else span.onset, span.now)
        if min(span.onset - start, span.now - span.onset) < _LEAST_SECONDS:
            return None
        usual, left = span.counts([old_tally])
        expected, found = span.counts(tallies)
        others = [fork for fork in busy if fork.first < span.onset and fork is not old and fork not in group]
        others_usual, others_left = span.counts([fork.own for fork in others])
        swell = others_left / others_usual if others_usual >= 2 * _LEAST_BRANCHES else None
        expected *= max(1, swell or 1)
        excess, noise = found - expected - _LEAST_BRANCHES, (expected * (1 + span.ratio)) ** 0.5
        if usual < _LEAST_BRANCHES or excess < noise:
            return None
        late = sum(tally.since((span.onset + span.now) / 2) for tally in tallies) - expected / 2
        if not 0.2 <= late / (found - expected) <= 0.8:  # The rise began at another time, or has passed.
            return None
        prefix = old.prefix() if old.run.is_placed else None
        kin, has_old_text = _nearest_branches(group, prefix, span.onset)
        lengths = [branch.num_tokens for _, branch in kin]
        if prefix is None:
            least_length = 2 * median(branch.num_tokens for branch in old.branches) + _LONGEST_LEAD
        else:
            least_length = min(_LONG_BRANCH, (old.depth - kin[0][0].depth) / 2) if kin else 0
        if len(kin) < _LEAST_KIN or median(lengths) < least_length:
            return None
        at_token, around = _parting(kin)
        has_risen, has_stopped = excess >= 4 * noise, left <= 0.1 * usual
        if has_old_text:
            is_churn = (has_risen and left <= 0.7 * usual) or (has_stopped and usual >= 3 * _LEAST_BRANCHES)
        else:
            # With only the tree's shape to go by, new work that displaces the old must be ruled out.
            is_alone = swell is not None and swell >= 0.6 and 0.3 * usual <= found - expected <= 8 * usual
            is_busy = usual >= 2.5 * _LEAST_BRANCHES and old.own.total > _LEAST_BRANCHES
            # A flood that began a little earlier is not the reason for this fall.
            lead = max(_LEAST_SECONDS, (span.now - span.onset) * 2 * _LEAST_BRANCHES / (found - expected))
            leads = (span._replace(start=max(start, span.onset - n * lead)) for n in (1, 2, 3))
            lately = max(each.counts(tallies)[0] for each in leads)
            has_risen = has_risen and lately < (found + expected) / 2
            is_churn = is_busy and has_risen and has_stopped and (is_alone or (is_new and at_token > 0))
        if not is_churn:
            return None
        # The old fork's last branch is before the change. The first new one is soon after, if it was kept.
        is_kept = all(
            len(fork.branches) == fork.own.total or fork.branches[0].time <= span.onset for fork in group
        )
        gap = (span.now - span.onset) / usual
        began = kin[0][1].time if is_kept and has_old_text else min(kin[0][1].time, span.onset + 2 * gap)
        change = Change(began, ChangeKind.PREFIX_CHURN, self._model, around=around)
        if kin[0][0].run.is_placed:
            change.at_token = at_token
            change.was_token = None if prefix is None else old.depth
        return Churn(change, tallies, (found + expected) / 2 / (span.now - span.onset))


def _likeliest_fall(tally: Tally, start: float, now: float) -> _Span | None:
    """Find the moment that best splits the branches into a higher Poisson rate and a lower one."""
    total, best, onset = tally.since(start), -math.inf, None
    for (time, _), (following, after) in pairwise([*tally.marks(start), (now, 0)]):
        moment, before = min(time + MARK_SECONDS, following), total - after
        if start < moment < now and before * (now - moment) > after * (moment - start):
            fit = before * math.log(before / (moment - start))
            fit += after * math.log(after / (now - moment)) if after else 0
            if fit > best:
                best, onset = fit, moment
    return None if onset is None else _Span(start, onset, now)


def _earlier_forks(old: Fork, forks: Sequence[Fork]) -> list[list[Fork]]:
    """Group the forks that lie before `old` by where they leave its prefix, the latest first.

    A timestamp that spans two blocks makes a new fork each minute or hour, and these belong together.
    """
    groups: defaultdict[object, list[Fork]] = defaultdict(list)
    if not old.run.is_placed:
        for fork in forks:
            if fork is not old and fork.depth <= _LONGEST_LEAD:
                groups[list(fork.run.lineage())[-1]].append(fork)
        return [
            group for group in groups.values() if sum(fork.own.total for fork in group) >= _LEAST_BRANCHES
        ]
    prefix, block_size = old.prefix(), old.run.block_size
    near = [fork for fork in forks if fork.run.is_placed and fork.depth <= old.depth - _LEAST_TOKENS_LOST]
    shared = {fork: shared_length(prefix, fork.prefix()) for fork in near}
    for fork in sorted(near, key=lambda fork: -shared[fork]):
        if fork.depth - shared[fork] <= _LONGEST_LEAD:
            groups[shared[fork] // max(block_size, _LONGEST_LEAD // 4)].append(fork)
    # Among other tenants' prompts, forks that the change itself made stand out sooner.
    fresh = (
        [fork for fork in group if fork.first >= old.through.last - _LEAST_SECONDS]
        for group in groups.values()
    )
    return [*groups.values(), *filter(None, fresh)]


def _nearest_branches(
    group: Sequence[Fork], prefix: "Tokens | None", onset: float
) -> tuple[list[tuple[Fork, Branch]], bool]:
    """Return the branches since the onset that are most like the old prefix, and whether they have its text.

    The others are other tenants'.
    """
    branches = [(fork, branch) for fork in group for branch in fork.branches if branch.time >= onset]
    branches = sorted(branches, key=lambda each: each[1].time)[-_MOST_COMPARED:]
    if prefix is None or len(branches) < _LEAST_KIN:
        return branches, False
    starts = {fork: fork.prefix() for fork in {fork for fork, _ in branches}}
    shared = [(each, shared_length(prefix, starts[each[0]] + each[1].head)) for each in branches]
    resuming = [each for each, length in shared if _resumes(prefix, length, each[1].head)]
    if len(resuming) >= _LEAST_KIN:
        return resuming, True
    least = sorted(length for _, length in shared)[-_LEAST_KIN]
    return [each for each, length in shared if length >= least], False


def _parting(kin: Sequence[tuple[Fork, Branch]]) -> tuple[int, tuple[list[int], list[int]]]:
    """Find the token at which these branches part from each other, and the last one's tokens round it."""
    prompts = [fork.prefix() + branch.head for fork, branch in kin]
    pairs = zip(prompts, prompts[len(prompts) // 2 :], kin, strict=False)
    lengths = [(shared_length(a, b), min(len(a), len(b)), fork.depth) for a, b, (fork, _) in pairs]
    # If the tokens are the same, it is a salt or an image that differs.
    at_token = min(depth if shared == most else shared for shared, most, depth in lengths)
    last = prompts[-1]
    before, after = (
        last[max(0, at_token - _SHOWN_TOKENS) : at_token],
        last[at_token : at_token + _SHOWN_TOKENS],
    )
    return at_token, (before.tolist(), after.tolist())


def _resumes(prefix: Tokens, at_token: int, head: Tokens) -> bool:
    """Tell whether a branch goes on with the old prefix's own tokens. No anonymized one does."""
    pieces = (prefix[at_token + gap : at_token + gap + _PIECE] for gap in (4, 32, 96))
    text = head.tobytes()
    return any(len(piece) == _PIECE and piece.tobytes() in text for piece in pieces)
