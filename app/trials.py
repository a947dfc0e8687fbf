"""Trials: requests on which engines differ, and what a pod's blocks say of the way that it went."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import permutations
from typing import NamedTuple, TypeAlias

from kvindex.indexer.buffers import Tokens, shared_length
from kvindex.indexer.scoring.types import Query
from kvindex.tokenization.profiles import VERSIONS, Profiles

Held: TypeAlias = Mapping[int, int]
"""How many tokens a pod holds of each reading, by its number."""


class Reading(NamedTuple):
    """What the engines of some profiles make of a request: a query for each of its prompts."""

    profiles: Profiles
    queries: list[Query]


class Evidence(NamedTuple):
    """The profiles that a pod's blocks speak against. Each set is part of the one before it."""

    faint: Profiles = 0
    """The blocks follow another reading, but could be generated text or another request's."""
    clear: Profiles = 0
    whole: Profiles = 0
    """The pod has served this very request in another way."""


class _Fork(NamedTuple):
    """The place where one reading leaves another."""

    taken: int
    other: int
    """These two number the readings."""
    parting: int
    turn_end: int
    """Where the turn ends in which they part, if it may be one that the pod itself generated."""
    same_text: Profiles
    """The other's profiles that differ only in how a text is tokenized, which no request can fake."""


class Trial:
    """One prompt of a request, in each of its readings."""

    def __init__(self, readings: Sequence[Reading], turn_token: int | None) -> None:
        """`turn_token` frames the turns of the model's chats."""
        prompts = list(zip(*(reading.queries for reading in readings), strict=False))
        self.queries = next((ways for ways in prompts if ways.count(ways[0]) < len(ways)), prompts[0])
        self.profiles = [reading.profiles for reading in readings]
        self.size = sum(len(query.tokens or ()) for query in self.queries)
        pairs = permutations(range(len(readings)), 2)
        self._forks = [fork for pair in pairs if (fork := self._fork(*pair, turn_token))]
        self.first_parting = min((fork.parting for fork in self._forks), default=self.size)

    def can_narrow(self, profiles: Profiles) -> bool:
        """Tell whether a pod that has one of these profiles could show which it has not."""
        own = self.profiles
        return any(own[fork.taken] & profiles and own[fork.other] & profiles for fork in self._forks)

    def weigh(self, held: Held, before: Held, block_size: int, kind: Profiles, hint: Profiles) -> Evidence:
        """Judge a pod by what it holds, and by what it held when the request was first seen.

        One engine's text is often another's for a request that lacks a field, so it tells only if the pod
        has stored it since, or if `hint`, the engine that its events look like, agrees. No reading counts
        that a pod of this `kind` cannot have.
        """
        faint = clear = whole = 0
        for taken, other, parting, turn_end, same_text in self._forks:
            reach, against = held.get(taken, 0), self.profiles[other]
            if not (reach > parting >= held.get(other, 0) and self.profiles[taken] & kind):
                continue
            faint |= against
            if reach > turn_end and reach + block_size >= len(self.queries[taken].tokens or ()):
                whole |= against if reach > before.get(taken, 0) else same_text
                clear |= against & ~hint if self.profiles[taken] & hint else 0
            elif reach > turn_end > parting:
                clear |= same_text
        return Evidence(faint, clear | whole, whole)

    def _fork(self, taken: int, other: int, turn_token: int | None) -> _Fork | None:
        ours, theirs = self.queries[taken], self.queries[other]
        # Blocks under another salt or adapter may be any request's, and must not show in this one's answer.
        if not (ours.tokens and theirs.tokens) or (ours.salt, ours.target) != (theirs.salt, theirs.target):
            return None
        parting = shared_length(ours.tokens, theirs.tokens)
        turns = _turns_after(ours.tokens, parting, turn_token)
        # Where one reading only goes on for longer, or the answer has begun, the model may have written it.
        is_in_answer = not turns and turn_token in ours.tokens[1:parting]
        if is_in_answer or parting == min(len(ours.tokens), len(theirs.tokens)):
            return None
        same_text = self.profiles[other] & sum(each for each in VERSIONS if self.profiles[taken] & each)
        return _Fork(taken, other, parting, turns[0] if len(turns) > 1 else parting, same_text)


def _turns_after(tokens: Tokens, start: int, turn_token: int | None) -> list[int]:
    """Return the places of the next two turn tokens, as far as there are any."""
    places: list[int] = []
    with suppress(ValueError):
        while turn_token is not None and len(places) < 2:
            places.append(start := tokens.index(turn_token, start + 1))
    return places
