"""Puts a comparison into words and tables: for the terminal, for JSON, and as one HTML page."""

from collections.abc import Iterator, Mapping, Sequence

from kvindex.app.tools.pages import page
from kvindex.app.tools.simulator import plots, sizing
from kvindex.app.tools.simulator.assumptions import Assumptions
from kvindex.app.tools.simulator.catalog import POLICIES
from kvindex.app.tools.simulator.comparison import Served
from kvindex.app.tools.simulator.sizing import seconds
from kvindex.app.tools.simulator.sweep import Comparison

HEADINGS = ("policy", "hit rate", "prefill tokens", "spread", "TTFT p50", "p90", "p99")


def headline(comparison: Comparison) -> str:
    trace = comparison.trace
    return (
        f"{_counted(trace.requests, 'request')} with {trace.prompt_tokens:,} prompt tokens "
        f"in {trace.seconds:,.1f} s, on {_counted(comparison.assumptions.pods, 'pod')}"
    )


def table_rows(comparison: Comparison) -> list[tuple[str, ...]]:
    """Return a row for each policy, and a last one for the bound."""
    rows: list[tuple[str, ...]] = [
        (
            result.policy,
            f"{result.hit_rate:.1%}",
            f"{result.prefill_tokens:,}",
            f"{result.load_spread:.2f}",
            *map(seconds, (result.ttft_seconds.p50, result.ttft_seconds.p90, result.ttft_seconds.p99)),
        )
        for result in comparison.policies
    ]
    bound = comparison.bound
    return [*rows, ("unlimited cache", f"{bound.hit_rate:.1%}", f"{bound.prefill_tokens:,}", "", "", "", "")]


def verdict(comparison: Comparison) -> str:
    """Say which policy has the lowest p90, and how far behind each other one is. A lone one gets nothing."""
    p90s = {result.policy: result.ttft_seconds.p90 for result in comparison.policies}
    lowest = min(p90s.values())
    winners = [name for name, p90 in p90s.items() if p90 == lowest]
    behind = [f"{name} +{p90s[name] / lowest - 1:,.1%}" for name in sorted(p90s, key=p90s.__getitem__)]
    if len(winners) == len(p90s):
        return f"All tie, with a p90 of {seconds(lowest)}." if len(p90s) > 1 else ""
    wins = f"{winners[0]} wins" if len(winners) == 1 else f"{' and '.join(winners)} tie for first"
    return f"{wins}, with a p90 of {seconds(lowest)}. Over that: {', '.join(behind[len(winners) :])}."


def policy_notes(comparison: Comparison) -> dict[str, str]:
    return {r.policy: " ".join((POLICIES[r.policy].__doc__ or "").split()) for r in comparison.policies}


def assumption_notes(comparison: Comparison) -> list[str]:
    given, route, rate = comparison.assumptions, comparison.route, comparison.trace.assumed_rate
    timing = "as in the trace" if rate is None else f"at random, {rate:g} a second (the trace has no times)"
    faster = "" if given.speed_up == 1 else f", sped up {given.speed_up:g} times"
    return [
        *comparison.trace.notes,
        "Time to first token (TTFT) is modelled, not measured. Spread is the busiest pod's prefill tokens "
        "over the mean. The unlimited cache is one that all pods share and that never evicts.",
        f"Requests arrive {timing}{faster}, however slow the replies are. Caches start empty.",
        f"A pod{' of the first fleet' if comparison.swept else ''} caches {given.cache_tokens:,} tokens in "
        f"blocks of {given.block_size}, and evicts the least recently used. A request holds blocks for its "
        "prompt and whole output until it ends, and waits in line if there are none.",
        "A reply's blocks stay on its pod's GPU. A prompt that repeats a whole turn is taken to repeat the "
        f"reply too. That is so of {comparison.trace.repeated_replies:,} replies; hash_ids never show it.",
        *_tier_notes(comparison),
        f"A step computes up to {given.step_tokens:,} prompt tokens at {given.prefill_speed:,.0f} a second, "
        "first come first served, and a token for each decoding request. That adds "
        f"{1000 / given.decode_speed:.3g} ms, and 1 ms for each {given.context_speed / 1000:,.0f} tokens of "
        "their context.",
        f"A step's events reach the index {1000 * given.event_delay:g} ms after it ends, and none is lost.",
        *_fleet_notes(given),
        f"/v1/route has an affinity of {route.affinity:g}, counts a request as {route.request_tokens:g} "
        f"tokens, has a memory weight of {route.memory_weight:g}, keeps claims that are not held for "
        f"{route.claim_seconds:g} s, and passes over a pod with more than "
        f"{route.max_imbalance:g} requests over the idlest.",
    ]


def _tier_notes(comparison: Comparison) -> Iterator[str]:
    given = comparison.assumptions
    for setting, tier, speed in (
        ("cpu_cache_tokens", "A pod's CPU cache", given.cpu_load_speed),
        ("shared_cache_tokens", "The shared cache", given.shared_load_speed),
    ):
        if most := max(comparison.sizes(setting)):
            yield (
                f"{tier} of {'up to ' * (setting in comparison.swept)}{most:,} tokens keeps a copy of each "
                f"prompt, and evicts the least recently used. A pod loads {speed:,.0f} tokens a second from "
                "it, and its step waits meanwhile."
            )
    if not comparison.swept:
        return
    yield "The speeds below hold for every model and fleet. Put in your own engine's before you buy."
    if comparison.token_bytes is None:
        yield "Sizes are in tokens, since no model's config gives the bytes of one. --token-bytes does."
    else:
        source = (
            "--token-bytes" if given.token_bytes else "the config in 16 bits, or the mean of several models'"
        )
        yield f"A token takes {comparison.token_bytes / 1024:,.4g} KiB, by {source}."
    yield (
        f"A purchase counts if it cuts the mean TTFT by {sizing.LEAST_GAIN:.0%}. The advice is the smallest "
        f"size, and the cheapest cache, with {sizing.NEARLY:.0%} of the best gain. CPU cache is taken for "
        "the cheapest, then shared, then GPU. Pods are advised only if no cache counts."
    )


def _fleet_notes(given: Assumptions) -> Iterator[str]:
    if given.routers == 1:
        yield "One router sees every request, and takes no time."
    else:
        yield f"Each request goes to one of {given.routers} routers at random. They share only the events."
    if given.late_pods:
        yield f"The fleet lacks {_counted(given.late_pods, 'pod')} for the first {given.join_seconds:g} s."
    if given.restart_seconds is not None:
        yield (
            f"At {given.restart_seconds:g} s the first pod stops taking requests, and finishes those that it "
            f"has. It is back {given.away_seconds:g} s later, with an empty cache."
        )


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def render_page(comparison: Comparison, runs: Mapping[str, Sequence[Served]]) -> str:
    """Return an HTML page that needs no other file and runs no script."""
    return page.render(
        "simulator/report.html",
        file=comparison.trace.file,
        headline=headline(comparison),
        verdict=verdict(comparison),
        advice=sizing.advice(comparison),
        size_plots=list(plots.by_size(comparison)),
        tables=list(sizing.tables(comparison)),
        headings=HEADINGS,
        rows=table_rows(comparison),
        results=comparison.policies,
        bound=comparison.bound,
        plots=[
            plots.ttft_distribution(runs),
            plots.ttft_over_time(runs),
            plots.load_by_pod(comparison.policies),
        ],
        policy_notes=policy_notes(comparison),
        assumption_notes=assumption_notes(comparison),
    )
