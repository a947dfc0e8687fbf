"""The picker, which weighs the prefill that a pod would save against the work that it already has."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Annotated, TypeAlias

import msgspec
from xxhash import xxh3_64_intdigest

from kvindex.indexer.index.status import State
from kvindex.indexer.routing.claims import KEY_BYTES, STEP, ClaimBook, Claimed
from kvindex.indexer.routing.credit import Candidate
from kvindex.indexer.scoring.types import PodScore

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
    request_tokens: float = 256.0
    """How many queued tokens one running request counts as."""
    claim_seconds: float = 4.0
    max_imbalance: float = 64.0
    """How many requests a pod may have over the idlest. A long prefix's saving would outweigh hundreds."""


_NO_LOAD, _NO_CLAIMS = Load(), Claimed()


def prefill_tokens(row: PodScore, prompt_tokens: int) -> float:
    """What the pod would have to compute. A token on a slower tier is saved only in part."""
    return max(0.0, prompt_tokens * (1 - row.score) - row.claimed_tokens)


def cost(to_compute: float, queued_tokens: float, requests: float, settings: RouteSettings) -> float:
    """Return the cost of sending a request to a pod, in tokens."""
    return settings.affinity * to_compute + queued_tokens + settings.request_tokens * requests


def pick(
    candidates: Sequence[Candidate],
    prompt_tokens: int,
    prefix_keys: bytes,
    loads: Mapping[str, Load],
    book: ClaimBook,
    settings: RouteSettings,
) -> Candidate:
    """The cheapest candidate. `loads` goes by the rows' names, and a pod's ranks share its load evenly.

    A pod that is down has no load and would draw every request, so it is picked only if all are down.
    One that no writer follows may be down unseen, so it is picked only if no pod is known to be up.
    """
    ranks = Counter(candidate.row.pod for candidate in candidates)

    def work_of(candidate: Candidate) -> tuple[float, float]:
        """Its queued tokens and its requests."""
        pod = candidate.row.pod
        load, claimed = loads.get(pod, _NO_LOAD), book.by_stream.get(candidate.name, _NO_CLAIMS)
        queued = claimed.prefill_tokens if load.prefill_tokens is None else load.prefill_tokens / ranks[pod]
        # A burst outruns any report, so claims count even where there is one.
        return queued, max(load.requests / ranks[pod], len(claimed.prefixes))

    usable = [candidate for candidate in candidates if candidate.row.state is not State.DOWN] or candidates
    if any(not each.is_abandoned and each.row.state is not State.UNKNOWN for each in usable):
        usable = [candidate for candidate in usable if not candidate.is_abandoned]
    work = [work_of(candidate) for candidate in usable]
    most = min(requests for _, requests in work) + settings.max_imbalance
    costs = [
        cost(prefill_tokens(candidate.row, prompt_tokens), queued, requests, settings)
        if requests <= most
        else inf
        for candidate, (queued, requests) in zip(usable, work, strict=True)
    ]
    least = min(costs)
    tied = [candidate for candidate, own in zip(usable, costs, strict=True) if own == least]
    return tied[0] if len(tied) == 1 else _break_tie(tied, prefix_keys)


def _break_tie(tied: Sequence[Candidate], prefix_keys: bytes) -> Candidate:
    """Choose by the prompt's first new key, so that replicas that race agree and other prompts spread."""
    start = max(c.row.cached_tokens + c.row.claimed_tokens for c in tied) // STEP * KEY_BYTES
    key = prefix_keys[start : start + KEY_BYTES] or prefix_keys[-KEY_BYTES:]
    return min(tied, key=lambda c: xxh3_64_intdigest(b"%s%d@%s" % (key, c.name[1], c.name[0].encode())))
