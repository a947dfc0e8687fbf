"""The picker, which weighs the prefill that a pod would save against the work that it already has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvindex.indexer.routing.claims import KEY_BYTES, STEP
from kvindex.indexer.routing.loads import Column, LoadTable
from kvindex.indexer.routing.prefix_tree import Match
from kvindex.indexer.scoring.types import PodScore

STARVED_ROUNDS = 4
"""A pod is starved once it has been passed over for this many picks for each candidate."""
OWN_TURNS = 3
"""So many running requests that share a prefix may be one chat's queued turns, and are not counted."""
FULL_SHARE = 0.9
"""Running prompts fill a cache once they take this much of it, since their outputs need room too."""
ROOMY_WEIGHT = 0.01
"""What any token of a running prompt counts as, where one that does not fit counts as 1 more."""
_MIXER = 0x5851F42D4C957F2D

Figures: TypeAlias = NDArray[np.float64]
Amount: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e15)]


class Load(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the caller knows of a pod's work."""

    requests: Amount = 0
    """Running and waiting."""
    prefill_tokens: Amount | None = None
    """Prompt tokens that it has yet to compute."""


@dataclass(frozen=True)
class RouteSettings:
    """The weights of a pick. docs/simulation.md says how the defaults were tuned."""

    affinity: float = 8.0
    """How many queued tokens are worth waiting for, to save computing one."""
    request_tokens: float = 64.0
    """How many queued tokens one running request counts as."""
    claim_seconds: float = 4.0
    max_imbalance: float = 64.0
    """How many requests a pod may have over the idlest. A long prefix's saving would outweigh hundreds."""
    memory_weight: float = 2.0
    """How many queued tokens a token of a running prompt counts as, if the cache has no room for it."""


class Prompt(NamedTuple):
    """The prompt of a pick. A batch has only its length."""

    num_tokens: int
    prefix_keys: bytes
    matches: Sequence[Match]
    """What it shares with live claims."""


class Standings(NamedTuple):
    """The candidates of a pick, as columns."""

    rows: Column
    """In the table of loads."""
    cached_tokens: Figures
    saved_tokens: Figures
    """Cached tokens at their tiers' weights, and claimed ones."""
    requests: Figures
    queued_tokens: Figures
    capacity_tokens: Figures
    """Infinite for a cache that has never evicted, which is taken to have room."""


def prefill_tokens(row: PodScore, prompt_tokens: int) -> float:
    """What the pod would have to compute. A token on a slower tier is saved only in part."""
    return max(0.0, prompt_tokens * (1 - row.score) - row.claimed_tokens)


def pick(standings: Standings, prompt: Prompt, loads: LoadTable, settings: RouteSettings) -> int:
    """Return the place of the cheapest candidate. Costs are in queued tokens."""
    rows, _, _, requests, queued, capacities = standings
    saved = _with_free_start(standings, prompt, loads)
    costs = _miss_costs(saved, _most(standings.cached_tokens), prompt, settings.affinity)
    costs += queued + settings.request_tokens * requests
    running = _running_tokens(rows, prompt, loads)
    costs += settings.memory_weight * (
        ROOMY_WEIGHT * running + np.maximum(0, running - FULL_SHARE * capacities)
    )
    if _most(requests) > (most_requests := _least(requests) + settings.max_imbalance):
        costs[requests > most_requests] = np.inf
    (tied,) = (costs == _least(costs)).nonzero()
    return int(tied[0] if len(tied) == 1 else tied[_break_tie(standings, tied, prompt, loads)])


def _break_tie(standings: Standings, tied: Column, prompt: Prompt, loads: LoadTable) -> int:
    """Choose by the prompt's first new key, so that replicas that race agree and other prompts spread.

    A starved pod goes first. If the prompt has no new key, the pod that has waited longest does.
    """
    rows = standings.rows[tied]
    start = round(_most(standings.saved_tokens[tied])) // STEP * KEY_BYTES
    key, passed_over = prompt.prefix_keys[start : start + KEY_BYTES], loads.passed_over[rows]
    if not key:
        return int(passed_over.argmax())
    order = (loads.name_hashes[rows] ^ int.from_bytes(key, signed=True)) * _MIXER
    if _most(passed_over) > (patience := STARVED_ROUNDS * len(standings.rows)):
        order[passed_over <= patience] = np.iinfo(np.int64).max
    return int(order.argmin())


def _miss_costs(saved: Figures, most_cached: float, prompt: Prompt, affinity: float) -> Figures:
    """Price the tokens that each candidate lacks.

    A token costs its own request 1, and the fleet `affinity - 1`. If some pod has it cached and many running
    requests share it, a second copy will serve others too, so the latter is divided among them.
    """
    ends, totals = [0.0], [0.0]
    for stretch, end in prompt.matches if affinity > 1 else ():
        if length := min(end, most_cached) - ends[-1]:
            sharers = max(1, stretch.num_prompts - OWN_TURNS)
            totals.append(totals[-1] + length * (1 + (affinity - 1) / sharers))
            ends.append(ends[-1] + length)
    if len(ends) == 1:
        return affinity * (prompt.num_tokens - saved)
    totals.append(totals[-1] + affinity * (prompt.num_tokens - ends[-1]))
    return totals[-1] - np.interp(saved, [*ends, prompt.num_tokens], totals)


def _with_free_start(standings: Standings, prompt: Prompt, loads: LoadTable) -> Figures:
    """Return the saved tokens, where a starved pod with little load is taken to hold the common prefix.

    That is the part of the prompt that most other pods hold, or that one holds and two running requests
    share. Otherwise a new pod would stay empty at any load too light to outweigh a system prompt.
    """
    rows, cached, saved, requests, _, _ = standings
    passed_over, patience = loads.passed_over[rows], STARVED_ROUNDS * len(rows)
    if _most(passed_over) <= patience:
        return saved
    is_starved = passed_over > patience
    others = np.sort(cached[~is_starved])
    held = others[(len(others) - 1) // 2] if len(others) > 1 else 0
    shared = max((end for stretch, end in prompt.matches if stretch.num_prompts > 1), default=0)
    common = max(held, min(shared, cached.max()))
    return np.where(is_starved & (requests < requests.mean()), np.maximum(saved, common), saved)


def _running_tokens(rows: Column, prompt: Prompt, loads: LoadTable) -> Column:
    """Return the tokens that each candidate's running prompts would keep in its cache, with this one."""
    running = loads.running_tokens + prompt.num_tokens
    start = 0
    for stretch, end in prompt.matches:
        running[np.fromiter(stretch.running, np.int64, len(stretch.running))] -= end - start
        start = end
    return running[rows]


def _most(column: Figures | Column) -> float:
    """Return the greatest value, in a third of the time that `max` takes on a short column."""
    return float(column[column.argmax()])


def _least(column: Figures) -> float:
    return float(column[column.argmin()])
