"""The doctor's checks of callers: names that no pod goes by, and prompts that no pod holds."""

import re
from collections.abc import Collection, Iterator
from difflib import get_close_matches

from kvindex.app.monitoring.doctor.finding import MOST_NAMED, Finding, Severity
from kvindex.app.monitoring.metrics import RequestMetrics
from kvindex.errors import QueryError
from kvindex.indexer.index.view import IndexView
from kvindex.indexer.ingest.sources import UNNAMED_MODEL
from kvindex.indexer.scoring.names import find_candidates, find_target, listed

_ENOUGH_SCORES = 100
_MOST_COMPARED = 256
_COMPARED_CHARACTERS = 64


def name_findings(view: IndexView, metrics: RequestMetrics, moment: float) -> Iterator[Finding]:
    """Find the names that were asked for after `moment`, and are unknown still."""
    by_model = view.by_model
    models = [name for name in metrics.unknown_models.after(moment) if not _is_served(view, name)]
    if models and by_model:
        yield Finding(
            "unknown_model",
            Severity.ERROR,
            f"Callers ask for models that no pod has announced. The fleet serves {listed(by_model)}.",
            _model_cure(models, by_model),
        ).about(models)
    pods = [
        name
        for name in metrics.unknown_pods.after(moment)
        if not any(find_candidates(pool, [name])[0] for pool in by_model.values())
    ]
    if pods and by_model:
        known = {pod for pool in by_model.values() for pod in pool.by_pod}
        yield Finding(
            "unknown_pod",
            Severity.ERROR,
            f"Callers name pods that have sent no event, and these score 0. There are {listed(known)}.",
            _pod_cure(pods, known),
        ).about(pods)


def hit_findings(metrics: RequestMetrics) -> Iterator[Finding]:
    """Report that no prompt has matched. It is for when no other finding explains that."""
    num_scores = sum(metrics.score_counts())
    if num_scores >= _ENOUGH_SCORES and not metrics.cached_tokens:
        yield Finding(
            "no_hits",
            Severity.WARNING,
            f"None of {num_scores:,} scored prompts has matched any pod.",
            "If prompts share more than a block, compare /v1/tokenize with the engine's /tokenize: the chat "
            "template may differ. Pass cache_salt and lora on. POST /v1/explain says where a match ends.",
        )


def nearest(name: str, known: Collection[str]) -> str | None:
    """Return the known name that was probably meant.

    >>> nearest("llama-3-8b", ["Qwen/Qwen3-8B", "meta-llama/Llama-3-8B-Instruct"])
    'meta-llama/Llama-3-8B-Instruct'
    >>> nearest("gpt-4", ["Qwen/Qwen3-8B"])
    """
    by_gist = {_gist(each): each for each in sorted(known)[:_MOST_COMPARED]}
    close = get_close_matches(_gist(name), by_gist, n=1)
    return by_gist[close[0]] if close else None


def _gist(name: str) -> str:
    return re.sub(r"[\W_]", "", name.rstrip("/").rpartition("/")[2].lower())[:_COMPARED_CHARACTERS]


def _is_served(view: IndexView, name: str) -> bool:
    try:
        return find_target(view, name, None).model in view.by_model
    except QueryError:  # An adapter of several models.
        return True


def _model_cure(names: list[str], served: Collection[str]) -> str:
    flags = [
        f"--alias {name}={near}" for name in sorted(names)[:MOST_NAMED] if (near := nearest(name, served))
    ]
    cure = (
        f"If the near match is meant, add {' '.join(flags)}."
        if flags
        else "For another name of a served model, add --alias NAME=MODEL."
    )
    if UNNAMED_MODEL in served:
        cure += (
            f" {UNNAMED_MODEL!r} stands for a topic that is not kv@POD@MODEL: add model=NAME to --connect."
        )
    return f"{cure} For an adapter with no blocks yet, add --lora NAME=MODEL."


def _pod_cure(names: list[str], known: Collection[str]) -> str:
    first = min(names)
    hint = f" The nearest to {first} is {near}." if (near := nearest(first, known)) else ""
    return (
        f"Make POD in the engine's topic kv@POD@MODEL the name that callers use.{hint} "
        "A new engine is unknown until it serves its first request."
    )
