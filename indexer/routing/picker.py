"""The picker, which weighs the prefill that a pod would save against the work that it already has."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypeAlias

import msgspec
import numpy as np

from kvindex.indexer import core
from kvindex.indexer.buffers import Column, Figures
from kvindex.indexer.routing.claims import KEY_BYTES, STEP
from kvindex.indexer.routing.loads import LoadTable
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


class Prompt(msgspec.Struct, gc=False):
    """The prompt of a pick. A batch has only its length."""

    num_tokens: int
    prefix_keys: bytes
    matches: Sequence[Match]
    """What it shares with live claims."""


class Standings(msgspec.Struct, gc=False):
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
    most_cached: float
    most_passed_over: int


def prefill_tokens(row: PodScore, prompt_tokens: int) -> float:
    """What the pod would have to compute. A token on a slower tier is saved only in part."""
    return max(0.0, prompt_tokens * (1 - row.score) - row.claimed_tokens)


def pick(standings: Standings, prompt: Prompt, loads: LoadTable, settings: RouteSettings) -> int:
    """Return the place of the cheapest candidate. Costs are in queued tokens."""
    rows, saved = standings.rows, standings.saved_tokens
    patience = STARVED_ROUNDS * len(rows)
    is_any_starved = standings.most_passed_over > patience
    shared, start = [], 0
    for stretch, end in prompt.matches:
        shared.append((stretch.running, end - start))
        start = end
    tied = core.find_cheapest(
        _with_free_start(standings, prompt, loads, patience) if is_any_starved else saved,
        standings.queued_tokens,
        standings.requests,
        core.tokens_with(loads.running_tokens, rows, prompt.num_tokens, shared),
        standings.capacity_tokens,
        _prices(standings.most_cached, prompt, settings.affinity),
        (settings.request_tokens, settings.max_imbalance, settings.memory_weight, ROOMY_WEIGHT, FULL_SHARE),
    )
    if len(tied) == 1:
        return tied[0]
    # The prompt's first new key breaks the tie, so that replicas that race agree and other prompts spread.
    start = round(core.bounds(core.take(saved, tied))[1]) // STEP * KEY_BYTES
    key = prompt.prefix_keys[start : start + KEY_BYTES]
    return tied[core.draw(core.take(rows, tied), loads.name_hashes, loads.passed_over, key, patience)]


def _prices(most_cached: float, prompt: Prompt, affinity: float) -> list[tuple[float, float]]:
    """Return the places at which a token's price changes, each with the price of all tokens before it.

    A token costs its own request 1, and the fleet `affinity - 1`. If some pod has it cached and many running
    requests share it, a second copy will serve others too, so the latter is divided among them.
    """
    prices, start, total = [], 0.0, 0.0
    for stretch, end in prompt.matches if affinity > 1 else ():
        if length := min(end, most_cached) - start:
            total += length * (1 + (affinity - 1) / max(1, stretch.num_prompts - OWN_TURNS))
            start += length
            prices.append((start, total))
    prices.append((prompt.num_tokens, total + affinity * (prompt.num_tokens - start)))
    return prices


def _with_free_start(standings: Standings, prompt: Prompt, loads: LoadTable, patience: int) -> Figures:
    """Return the saved tokens, where a starved pod with little load is taken to hold the common prefix.

    That is the part of the prompt that most other pods hold, or that one holds and two running requests
    share. Otherwise a new pod would stay empty at any load too light to outweigh a system prompt.
    """
    saved, requests = np.asarray(standings.saved_tokens), np.asarray(standings.requests)
    is_starved = np.asarray(core.take(loads.passed_over, standings.rows)) > patience
    others = np.sort(np.asarray(standings.cached_tokens)[~is_starved])
    held = others[(len(others) - 1) // 2] if len(others) > 1 else 0
    shared = max((end for stretch, end in prompt.matches if stretch.num_prompts > 1), default=0)
    common = max(held, min(shared, standings.most_cached))
    is_helped = is_starved & (requests < requests.mean())
    return array("d", np.where(is_helped, np.maximum(saved, common), saved).tobytes())
