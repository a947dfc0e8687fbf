"""The examples in `/openapi.json`. Their prompts are made up, and their names are the fleet's own."""

from typing import Any

from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.index.status import State
from kvindex.indexer.index.view import IndexView

SYSTEM_PROMPT = "You help gardeners plan their beds. Answer in one sentence, and name the season."
PROMPT = "A gardener's year begins in autumn, when the beds are cleared and the bulbs for next spring go in."
"""Each is longer than a usual block, so an engine that has served it has a match."""

_CHAT = [
    {"role": "system", "content": SYSTEM_PROMPT},
    {"role": "user", "content": "What about the first step?"},
]
# A report that agrees within a claim teaches nothing about the pod, so trying this one changes no score.
_FEEDBACK = {
    "predicted_cached_tokens": 96,
    "predicted_claimed_tokens": 32,
    "prompt_tokens": 136,
    "cached_tokens": 96,
}


def examples(view: IndexView) -> dict[str, Any]:
    """Return each operation's body or path parameter, by its id. None adds or deletes a pod."""
    streams = [
        (stream.state is not State.LIVE, model, stream.pod, stream.rank)
        for model, table in view.by_model.items()
        for stream in table.streams
        if not shared_tier_of(stream.pod)
    ]
    _, model, pod, rank = min(streams, default=(False, "MODEL", "POD", 0))
    chat = {"model": model, "messages": _CHAT}
    return {
        **dict.fromkeys(("score", "explain", "route", "tokenize", "llmd_score_chat_completions"), chat),
        "claim": {**chat, "pod": pod, "dp_rank": rank},
        "release": "the-claim_id-of-a-reply",
        "feedback": {"pod": pod, **_FEEDBACK},
        "detokenize": {"model": model, "token_ids": [72, 105]},
        "describe_model": model,
        "llmd_score_completions": {"model": model, "prompt": PROMPT},
    }
