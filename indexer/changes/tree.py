"""A bounded tree of one model's recent prompts, which shows the places where they part."""

import math
from array import array
from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from kvindex.indexer import core
from kvindex.indexer.buffers import EngineHashes, Keys, Tokens, no_keys

MAX_DEPTH = 32_768
"""Prompts are followed for this many tokens."""
_MOST_FORKS = 1024
_MOST_MARKS = 1024
MARK_SECONDS = 2.0
_MOST_ABOVE = 3
_MOST_REPLIES = 8192
_SAMPLES = 64
_SAMPLE_TOKENS = 192
_PREFILL_SECONDS = 5.0
_RECENT_SECONDS = 1200.0
_RUN_COST = 128
"""What a run's objects take, counted in tokens of 4 bytes."""


@dataclass(slots=True)
class Branch:
    """The start of what one prompt had that no earlier one did."""

    time: float
    head: Tokens
    num_tokens: int
    """With the later chunks of its prefill."""


@dataclass(slots=True, eq=False)
class Run:
    """Consecutive blocks that were new when they were stored."""

    parent: "Run | None"
    depth: int
    """The tokens before it: from the prompt's start if `is_placed`, else from a block that we never saw."""
    is_placed: bool
    keys: Keys
    tokens: Tokens
    block_size: int
    branch: Branch | None = None
    origin: int = 0
    """The key of the fork at which its branch began."""
    is_continued: bool = False

    def lineage(self) -> Iterator["Run"]:
        run: Run | None = self
        while run:
            yield run
            run = run.parent

    @property
    def cost(self) -> int:
        return len(self.tokens) + 8 * len(self.keys) + _RUN_COST


class Tally:
    """A count of branches over time, in bounded memory."""

    def __init__(self) -> None:
        self.total = 0
        self.last = -math.inf
        self._times, self._before = array("d"), array("q")
        """Marks: a branch's time, and the number of branches before it."""

    def add(self, now: float) -> None:
        times = self._times
        if not times or now - times[-1] >= MARK_SECONDS:
            if len(times) >= _MOST_MARKS:
                del times[1 : _MOST_MARKS // 2 : 2], self._before[1 : _MOST_MARKS // 2 : 2]
            times.append(now)
            self._before.append(self.total)
        self.total += 1
        self.last = now

    def since(self, moment: float) -> int:
        """Count the branches from that moment on. Old marks are thinned out, so old counts are rough."""
        i = bisect_left(self._times, moment)
        return self.total - self._before[i] if i < len(self._times) else 0

    def marks(self, start: float) -> list[tuple[float, int]]:
        """Return each mark's time from `start` on, with the number of branches from that time on."""
        i = bisect_left(self._times, start)
        return [(t, self.total - n) for t, n in zip(self._times[i:], self._before[i:], strict=True)]


class Fork:
    """A block after which prompts part."""

    def __init__(self, run: Run, depth: int, now: float) -> None:
        self.run = run
        self.depth = depth
        self.first = now
        self.branches: deque[Branch] = deque(maxlen=_SAMPLES)
        self.own = Tally()
        self.through = Tally()
        """With the branches of the forks below. Its own dry up once all its children are known."""
        self.turns = Tally()
        """With the later turns of their conversations too."""

    def prefix(self) -> Tokens:
        """Return the tokens that its prompts share."""
        pieces, end = [], self.depth
        for run in self.run.lineage():
            pieces.append(run.tokens[: end - run.depth].tobytes())
            end = run.depth
        return array("I", b"".join(reversed(pieces)))


class _Generation:
    """Runs, found by the key of any of their blocks."""

    def __init__(self) -> None:
        self.numbers = core.CopyTable()
        self.runs: list[Run] = []
        self.cost = 0


class PromptTree:
    """Two generations of runs, and the forks among them. A busy fork's runs outlast their generation.

    The tree is the whole model's, so a prompt that is stored again, on another pod or after an eviction or a
    restart, begins no branch until it leaves what was seen before.
    """

    def __init__(self) -> None:
        self.capacity = 2**20
        """The cost of a generation's runs."""
        self.forks: dict[int, Fork] = {}
        """By key. The empty prefix has the key 0, whatever the salt or the adapter."""
        self.num_branches = 0
        self._root = Run(None, 0, True, no_keys(1), array("I"), 0, is_continued=True)
        self._newer, self._older = _Generation(), _Generation()
        self._replies: OrderedDict[int, int] = OrderedDict()
        """For the last block of each recent reply, the origin of its prompt. Replies get no runs."""

    def find(self, key: int) -> Run | None:
        if number := self._newer.numbers.get(key):
            return self._newer.runs[number - 1]
        number = self._older.numbers.get(key)
        return self._older.runs[number - 1] if number else None

    def extend_reply(self, parent: int, key: int) -> bool:
        """Take in one block if it goes on with a reply. Returns whether it does."""
        if origin := self._replies.pop(parent, 0):
            self._replies[key] = origin
        return bool(origin)

    def add(self, parent: int, keys: Keys, tokens: Tokens, block_size: int, now: float) -> None:
        """Take in a store. `parent` is the key of the block before it, or 0 if it starts a prompt."""
        numbers = no_keys(len(keys))
        if not (
            self._newer.numbers.fill(EngineHashes(keys), numbers)
            and (num_new := self._older.numbers.fill(EngineHashes(keys), numbers))
        ):
            return
        start = numbers.index(0)
        parent = keys[start - 1] if start else parent
        before = self.find(parent) if parent else self._root
        if before is None:
            before = Run(
                None, 0, False, array("Q", [parent]), array("I"), 0, None, self._replies.pop(parent, 0)
            )
            self._keep(before)
        is_end = before.keys[-1] == parent
        depth = before.depth + before.block_size * (
            len(before.keys) if is_end else before.keys.index(parent) + 1
        )
        num_tokens = (len(keys) - start) * block_size
        stop = min(len(keys), start + (MAX_DEPTH - depth) // block_size)
        own = tokens[start * block_size : stop * block_size]
        if is_end and not before.is_continued and parent not in self.forks:
            before.is_continued, branch, origin = True, before.branch, before.origin
            if len(keys) == len(before.keys) == 1 and block_size < _SAMPLE_TOKENS:
                self._replies[keys[0]] = origin
                if len(self._replies) > _MOST_REPLIES:
                    self._replies.popitem(last=False)
                return
            if branch and now - branch.time < _PREFILL_SECONDS:
                branch.num_tokens += num_tokens
            elif origin and len(keys) > 1 and (fork := self.forks.get(origin)):
                branch = Branch(now, own[:0], num_tokens)
                fork.turns.add(now)
        else:
            branch, origin = Branch(now, own[:_SAMPLE_TOKENS], num_tokens), parent
            self._count(self._fork_at(parent, before, depth, now), branch)
        if stop > start:
            if start + num_new < len(keys):  # Some were seen without their start, and now have a place.
                self._newer.numbers.remove(EngineHashes(keys[start:stop]))
            self._keep(
                Run(before, depth, before.is_placed, keys[start:stop], own, block_size, branch, origin)
            )
        if self._newer.cost > self.capacity:
            self._turn_over(now)

    def _count(self, fork: Fork, branch: Branch) -> None:
        self.num_branches += 1
        fork.branches.append(branch)
        fork.own.add(branch.time)
        fork.through.add(branch.time)
        fork.turns.add(branch.time)
        for _ in range(_MOST_ABOVE):
            if not (fork.run.origin and (above := self.forks.get(fork.run.origin))):
                break
            above.through.add(branch.time)
            above.turns.add(branch.time)
            fork = above

    def _fork_at(self, key: int, run: Run, depth: int, now: float) -> Fork:
        if fork := self.forks.get(key):
            if run.is_placed:
                fork.run, fork.depth = run, depth
            return fork
        if len(self.forks) >= _MOST_FORKS:
            self.forks = dict(self._busiest(now)[: _MOST_FORKS // 2])
        fork = self.forks[key] = Fork(run, depth, now)
        return fork

    def _busiest(self, now: float) -> list[tuple[int, Fork]]:
        recently = now - _RECENT_SECONDS
        return sorted(
            self.forks.items(), key=lambda item: (-item[1].turns.since(recently), -item[1].turns.last)
        )

    def _keep(self, run: Run) -> None:
        newer = self._newer
        newer.runs.append(run)
        newer.numbers.add(EngineHashes(run.keys), array("Q", [len(newer.runs)]) * len(run.keys))
        newer.cost += run.cost

    def _turn_over(self, now: float) -> None:
        """Begin a generation with the runs of the busiest forks. Forget the forks that nothing leads to."""
        self._older, self._newer = self._newer, _Generation()
        kept, forks = {self._root}, {}
        for key, fork in self._busiest(now):
            if fork.turns.total > 1 and self._newer.cost < self.capacity // 2:
                for run in fork.run.lineage():
                    if run in kept:
                        break
                    kept.add(run)
                    self._keep(run)
            if not key or self.find(key):
                forks[key] = fork
        self.forks = forks
