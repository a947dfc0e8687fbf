"""Puts a sweep into words and tables: what to buy, each fleet's figures, and who gains."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvindex.app.tools.simulator.comparison import Part
from kvindex.app.tools.simulator.sweep import SWEPT, Comparison, Point

LEAST_GAIN = 0.05
"""The share by which the mean time to first token must fall for a purchase to count."""
NEARLY = 0.8
"""A smaller or cheaper purchase is preferred if it has this share of the best gain."""
_CHEAPEST_FIRST = "cpu_cache_tokens", "shared_cache_tokens", "cache_tokens", "pods"
_GIB = 2**30


class Table(NamedTuple):
    """Figures for the terminal and the page alike."""

    title: str
    about: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


class _Offer(NamedTuple):
    """More of one thing, with all else as in the first fleet."""

    setting: str
    point: Point
    gain: float
    """The share by which the mean time to first token falls."""


def seconds(value: float) -> str:
    """Spell a duration with about three digits.

    >>> seconds(0.0234), seconds(2.345), seconds(1234.5)
    ('0.023 s', '2.35 s', '1,234 s')
    """
    return f"{value:,.{3 if value < 0.1 else 2 if value < 100 else 0}f} s"


def scale(comparison: Comparison, setting: str) -> tuple[float, str]:
    """Return how many of a setting's own units make one of the report's, and that one's name."""
    if setting == "pods":
        return 1, "pods"
    return (_GIB / comparison.token_bytes, "GiB") if comparison.token_bytes else (1, "tokens")


def amount(comparison: Comparison, setting: str, size: int) -> str:
    divisor, unit = scale(comparison, setting)
    value = size / divisor
    number = f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
    return "none" if not size else f"{number} {unit.removesuffix('s') if number == '1' else unit}"


def advice(comparison: Comparison) -> list[str]:
    """Say what to buy, and then what each other purchase would give. A lone fleet gets nothing."""
    if not comparison.swept:
        return []
    offers = _best_offers(comparison)
    choice, first = _choose(comparison), comparison.sweep[0].result
    if choice:
        after = choice.point.result
        answer = (
            f"Buy more {SWEPT[choice.setting]}: with {_purchase(comparison, choice)}, the hit rate goes from "
            f"{first.hit_rate:.1%} to {after.hit_rate:.1%}, and the mean time to first token falls from "
            f"{seconds(first.mean_ttft_seconds)} to {seconds(after.mean_ttft_seconds)}."
        )
    elif offers:
        answer = (
            f"Buy none of these: the hit rate is {first.hit_rate:.1%}, and no one purchase cuts the mean "
            f"time to first token of {seconds(first.mean_ttft_seconds)} by {LEAST_GAIN:.0%}."
        )
    else:
        return ["No fleet is larger than the first, which stands for today's, so there is nothing to buy."]
    others = [
        f"{_purchase(comparison, offer)} would give {offer.point.result.hit_rate:.1%} and "
        f"{seconds(offer.point.result.mean_ttft_seconds)}."
        for offer in offers
        if not choice or offer.setting != choice.setting
    ]
    tried = {offer.setting for offer in offers}
    untried = [
        f"More {SWEPT[name]} was not tried: give --{name.replace('_', '-')} today's size and larger ones."
        for name in ("cache_tokens", "cpu_cache_tokens")
        if name not in tried
    ]
    bound = f"No cache can hit more than {comparison.bound.hit_rate:.1%}."
    return [answer, *others, bound, f"Today's fleet is taken to be {_first_fleet(comparison)}.", *untried]


def _offers(comparison: Comparison, setting: str) -> list[_Offer]:
    first = comparison.sweep[0]
    return [
        _Offer(setting, point, 1 - point.result.mean_ttft_seconds / first.result.mean_ttft_seconds)
        for point in comparison.along(setting)
        if point.size(setting) > first.size(setting)
    ]


def _best_offers(comparison: Comparison) -> list[_Offer]:
    """Return for each thing the least purchase that is worth making, or else the greatest that was tried."""
    by_setting = (_offers(comparison, setting) for setting in _CHEAPEST_FIRST)
    return [_nearly_best(offers) or offers[-1] for offers in by_setting if offers]


def _nearly_best(offers: Sequence[_Offer]) -> _Offer | None:
    least = max(LEAST_GAIN, NEARLY * max((offer.gain for offer in offers), default=0))
    return next((offer for offer in offers if offer.gain >= least), None)


def _choose(comparison: Comparison) -> _Offer | None:
    """Choose among caches, cheapest and smallest first. Pods are chosen only if no cache helps."""
    caches = [offer for setting in _CHEAPEST_FIRST[:-1] for offer in _offers(comparison, setting)]
    return _nearly_best(caches) or _nearly_best(_offers(comparison, "pods"))


def _purchase(comparison: Comparison, offer: _Offer) -> str:
    size = amount(comparison, offer.setting, offer.point.size(offer.setting))
    if offer.setting == "pods":
        return size
    return f"{size} of {SWEPT[offer.setting]}{'' if offer.setting == 'shared_cache_tokens' else ' a pod'}"


def _first_fleet(comparison: Comparison) -> str:
    first = comparison.sweep[0]
    caches = [
        _purchase(comparison, _Offer(name, first, 0)) for name in SWEPT if name != "pods" and first.size(name)
    ]
    return f"{amount(comparison, 'pods', first.pods)} with {' and '.join(caches)}"


def tables(comparison: Comparison) -> Iterator[Table]:
    """Give the sweep's table, if there is a sweep, and each split that has several parts."""
    first = comparison.sweep[0]
    if comparison.swept:
        yield _sweep_table(comparison)
    choice = _choose(comparison)
    about = f"Under {first.result.policy}{', on the first fleet' if comparison.swept else ''}."
    if choice:
        about += f" After the arrow, with {_purchase(comparison, choice)}."
    results = [first.result, *([choice.point.result] if choice else [])]
    splits = {"model": [each.by_model for each in results], "salt": [each.by_salt for each in results]}
    for name, split in splits.items():
        if len(split[0]) > 1:
            headings = name, "requests", "prompt tokens", "hit rate", "mean TTFT"
            order = " Salts are numbered as they first appear in the files." if name == "salt" else ""
            yield Table(f"By {name}", about + order, headings, list(map(_part_row, zip(*split, strict=True))))


def _part_row(parts: Sequence[Part]) -> tuple[str, ...]:
    return (
        parts[0].name,
        f"{parts[0].requests:,}",
        f"{parts[0].prompt_tokens:,}",
        " → ".join(f"{part.hit_rate:.1%}" for part in parts),
        " → ".join(seconds(part.mean_ttft_seconds) for part in parts),
    )


def _sweep_table(comparison: Comparison) -> Table:
    swept = comparison.swept
    rows = [
        (
            *(
                f"{point.pods:,}" if name == "pods" else amount(comparison, name, point.size(name))
                for name in swept
            ),
            f"{point.result.hit_rate:.1%}",
            f"{point.result.hit_rate_by_tier['gpu']:.1%}",
            seconds(point.result.mean_ttft_seconds),
            seconds(point.result.ttft_seconds.p90),
        )
        for point in comparison.sweep
    ]
    about = f"Under {comparison.sweep[0].result.policy}. The first stands for today's."
    headings = *(SWEPT[name] for name in swept), "hit rate", "on the GPU", "mean TTFT", "p90"
    return Table("Every fleet", about, headings, rows)
