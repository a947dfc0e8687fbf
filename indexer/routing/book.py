"""The book of live claims."""

import heapq
from array import array
from collections.abc import Sequence

from msgspec import Struct

from kvindex.indexer.buffers import Keys
from kvindex.indexer.index.stream import StreamName
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.routing.claims import KEY_BYTES, LEAST_BYTES, STEP, Claim, ClaimedPrompt
from kvindex.indexer.routing.loads import LoadTable
from kvindex.indexer.routing.prefix_tree import Match, PrefixTree, Stretch
from kvindex.indexer.scoring.lookup import Runs

CHECK_SECONDS_A_PROMPT = 20e-6
"""The least time between two checks of the prefills, for each that is pending. It bounds their cost."""


class _Running(Struct, eq=False):
    """A prompt of a live claim."""

    model: str
    row: int
    last: Stretch
    prefill_tokens: int
    is_new_to_pod: bool


class _Entry(Struct):
    """A live claim."""

    end: float
    size: int
    prompts: list[_Running]


class PrefillCheck(Struct):
    """The prompts that are not known to be stored, and their last keys."""

    prompts: list[_Running]
    keys: Keys


class ClaimBook:
    """Owns the live claims, and the load that they imply. None can add or remove a block of the index.

    A claim counts as a running request until it ends. Until its last block turns up in the index, it is also
    prefill that the pod has yet to do, and a promise of its prefix.
    """

    def __init__(self, max_bytes: int, *, notes_lapses: bool = False) -> None:
        self.max_bytes = max_bytes
        self.loads = LoadTable()
        self.live: dict[str, _Entry] = {}
        self.prefilling: dict[_Running, int] = {}
        """The last key of each prompt that is not stored yet."""
        self.dropped = 0
        """Claims that were ended early to make room."""
        self._lapsed: list[str] | None = [] if notes_lapses else None
        self._tree = PrefixTree()
        self._by_end: list[tuple[float, str]] = []
        self._by_prefill_end: list[tuple[float, str, int]] = []
        """The prompts whose prefill no event may end, each by its claim and its place in that."""
        self._bytes = 0
        self._checked = float("-inf")

    def __len__(self) -> int:
        return len(self.live)

    def match(self, prefix_keys: bytes) -> list[Match]:
        return self._tree.match(prefix_keys)

    def add(self, claim: Claim, now: float, seconds: float, matches: Sequence[Match] | None = None) -> None:
        """Add a claim, unless it is there. If the book is then too full, those that end soonest go.

        `matches` are those of its one prompt, if the book has been expired to `now` and not changed since.
        """
        if matches is None:
            self.expire(now)
        if claim.id in self.live:
            return
        if (size := claim.size) > self.max_bytes:  # It would push out others, and then go itself.
            self.dropped += 1
            self._note_lapse(claim.id)
            return
        row = self.loads.row_of((claim.pod, claim.rank))
        self.loads.passed_over[row] = 0
        entry = self.live[claim.id] = _Entry(now + seconds, size, [])
        self._bytes += size
        heapq.heappush(self._by_end, (entry.end, claim.id))
        for place, prompt in enumerate(claim.prompts):
            own = self._tree.match(prompt.prefix_keys) if matches is None else matches
            entry.prompts.append(self._start(claim, row, prompt, own))
            if 0 < prompt.most_seconds < seconds:
                heapq.heappush(self._by_prefill_end, (now + prompt.most_seconds, claim.id, place))
        while self._bytes > self.max_bytes:
            self.dropped += self._end_first()

    def end(self, claim_id: str) -> bool:
        """End a claim, and return whether it was live."""
        entry = self.live.pop(claim_id, None)
        if entry is None:
            return False
        self._bytes -= entry.size
        for prompt in entry.prompts:
            self._end_prefill(prompt)
            self.loads.requests[prompt.row] -= 1
            self.loads.running_tokens[prompt.row] -= self._tree.remove(prompt.last, prompt.row)
        if len(self._by_end) > 2 * len(self.live) + 64:
            self._by_end = sorted((each.end, own_id) for own_id, each in self.live.items())
        if len(self._by_prefill_end) > 2 * self._bytes // LEAST_BYTES + 64:
            self._by_prefill_end = sorted(each for each in self._by_prefill_end if each[1] in self.live)
        return True

    def move(self, model: str, old: StreamName, new: StreamName) -> None:
        """Give a stream the claims that were made for it under another name, before it was known."""
        loads = self.loads
        if (source := loads.busy_row_of(old)) is None:
            return
        target = loads.row_of(new)
        for prompt in (prompt for entry in self.live.values() for prompt in entry.prompts):
            if prompt.row == source and prompt.model in (model, ""):
                is_pending = prompt in self.prefilling
                freed, added = self._tree.move(prompt.last, source, target, is_promised=is_pending)
                for row, sign, tokens in (source, -1, freed), (target, 1, added):
                    loads.requests[row] += sign
                    loads.prefill_tokens[row] += sign * is_pending * prompt.prefill_tokens
                    loads.running_tokens[row] += sign * tokens
                prompt.row = target

    def withdraw(self, claim_id: str) -> bool:
        """End a claim that no caller will, and note it as lapsed. Returns whether it was live."""
        if was_live := self.end(claim_id):
            self._note_lapse(claim_id)
        return was_live

    def expire(self, now: float) -> None:
        while self._by_end and self._by_end[0][0] <= now:
            self._end_first()
        while self._by_prefill_end and self._by_prefill_end[0][0] <= now:
            _, claim_id, place = heapq.heappop(self._by_prefill_end)
            if entry := self.live.get(claim_id):
                self._end_prefill(entry.prompts[place])

    def take_lapsed(self) -> list[str]:
        """Return the claims that have ended unasked since the last call, if those are noted."""
        if not self._lapsed:
            return []
        lapsed, self._lapsed = self._lapsed, []
        return lapsed

    def begin_check(self, now: float) -> PrefillCheck | None:
        """Return the keys to look up for `end_check`, unless none is pending or that was done just now."""
        if not self.prefilling or now - self._checked < CHECK_SECONDS_A_PROMPT * len(self.prefilling):
            return None
        self._checked = now
        return PrefillCheck(list(self.prefilling), array("Q", self.prefilling.values()))

    def end_check(self, check: PrefillCheck, runs: Runs, view: IndexView) -> None:
        """End each prefill whose last block is on its pod's GPU."""
        start = 0
        for count, holders in runs:
            for prompt in check.prompts[start : start + count] if holders else ():
                if prompt in self.prefilling and holders & self._gpu_slots(view, prompt):
                    self._end_prefill(prompt)
            start += count

    def _gpu_slots(self, view: IndexView, prompt: _Running) -> int:
        pod, rank = self.loads.names[prompt.row]
        table = view.by_model.get(prompt.model)
        streams = table.by_pod.get(pod, ()) if table else ()
        layouts = (each.layout for each in streams if each.rank == rank or prompt.is_new_to_pod)
        return sum(1 << group.slot for layout in layouts if layout for group in layout.groups)

    def _start(self, claim: Claim, row: int, prompt: ClaimedPrompt, matches: Sequence[Match]) -> _Running:
        keys, prefill_tokens = prompt.prefix_keys, prompt.prefill_tokens
        # Replicas that race each take a new prefix for unclaimed, yet the pod computes it only once.
        for stretch, end in matches:
            if row in stretch.promised:
                prefill_tokens = min(prefill_tokens, len(keys) // KEY_BYTES * STEP - end + STEP - 1)
        last, new_tokens = self._tree.add(keys, matches, row)
        running = _Running(claim.model, row, last, prefill_tokens, claim.is_new_to_pod)
        self.prefilling[running] = prompt.last_key
        self.loads.requests[row] += 1
        self.loads.prefill_tokens[row] += prefill_tokens
        self.loads.running_tokens[row] += new_tokens
        return running

    def _end_prefill(self, prompt: _Running) -> None:
        if self.prefilling.pop(prompt, None) is not None:
            self.loads.prefill_tokens[prompt.row] -= prompt.prefill_tokens
            self._tree.note_stored(prompt.last, prompt.row)

    def _note_lapse(self, claim_id: str) -> None:
        if self._lapsed is not None:
            self._lapsed.append(claim_id)

    def _end_first(self) -> bool:
        return self.withdraw(heapq.heappop(self._by_end)[1])
