"""Puts a replay's timeline and changes into words, tables and one HTML page."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import msgspec

from kvindex.app.tools.captures.activity import Figures, Period
from kvindex.app.tools.captures.timeline import Timeline
from kvindex.app.tools.pages import page
from kvindex.app.tools.pages.plots import Plot, Points, line_plot, linear_axis
from kvindex.indexer.changes.types import Change, ChangeKind, describe_churn, describe_eviction

HEADINGS = ("from", "model", "stored", "evicted", "lifetime", "restarts", "resets", "hit rate")
_LABEL_PERCENT = 6
_MOST_NAMED = 8
_MOST_MODELS = 12
_COLOURS = ("blue", "orange", "green", "pink", "grey")
_MOST_LINES = 2 * len(_COLOURS)

_Measure: TypeAlias = Callable[[Figures, float], float | None]
"""From a period's figures and its seconds."""


class ChangeReport(msgspec.Struct, omit_defaults=True):
    """A change, as `--json` prints it."""

    t: float
    kind: ChangeKind
    message: str
    model: str
    time: str | None = None
    pods: list[str] = []
    at_token: int | None = None
    was_token: int | None = None
    text_before: str | None = None
    text_after: str | None = None


class _ModelSection(NamedTuple):
    """One model's part of the page."""

    name: str
    plots: list[Plot]
    marks: list[tuple[float, str, ChangeKind]]
    """Each change's place on the axis of time, its label and its kind."""
    pods: list[tuple[str, ...]]


def report_change(change: Change, timeline: Timeline) -> ChangeReport:
    pods = ", ".join(change.pods[:_MOST_NAMED])
    if len(change.pods) > _MOST_NAMED:
        pods += f" and {len(change.pods) - _MOST_NAMED:,} more"
    match change.kind:
        case ChangeKind.RESTART:
            message = f"{pods} of {change.model} restarted, with an empty cache."
        case ChangeKind.RESET:
            message = f"The prefix cache was reset on {pods} of {change.model}."
        case ChangeKind.EVICTION:
            message = describe_eviction(change.model, change.factor, change.room)
        case ChangeKind.PREFIX_CHURN:
            message = describe_churn(change.model, change.at_token, change.was_token)
    time = timeline.date_of(change.t)
    return ChangeReport(
        change.t, change.kind, message, change.model, time, change.pods, change.at_token, change.was_token
    )


def clock(t: float) -> str:
    """Spell a time from the capture's start.

    >>> clock(3725.9), clock(-5)
    ('1:02:05', '-0:00:05')
    """
    minutes, seconds = divmod(int(abs(t)), 60)
    return f"{'-' if t <= -1 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def table_rows(periods: Sequence[Period]) -> list[tuple[str, ...]]:
    """Return a row for each model and period in which it did anything."""
    rows = [(clock(period.t), own.model, *_cells([own])) for period in periods for own in period.models]
    return sorted(rows, key=lambda row: row[1])


def render_page(
    files: Sequence[str],
    start: str | None,
    periods: Sequence[Period],
    changes: Sequence[ChangeReport],
    warnings: Sequence[str],
) -> str:
    stored = Counter[str]()
    for own in (own for period in periods for own in period.models):
        stored[own.model] += own.stored_blocks
    changed = {change.model for change in changes}
    models = sorted(stored, key=lambda model: (model not in changed, -stored[model]))
    return page.render(
        "captures/report.html",
        files=files,
        start=start,
        seconds=sum(period.seconds for period in periods),
        changes=changes,
        warnings=warnings,
        headings=("pod", *HEADINGS[2:]),
        models=[_section(model, periods, changes) for model in models[:_MOST_MODELS]],
        num_left_out=max(0, len(models) - _MOST_MODELS),
        colours=_COLOURS,
        clock=clock,
    )


def _cells(some: Sequence[Figures]) -> tuple[str, ...]:
    aged = [each for each in some if each.lifetime_seconds is not None]
    ages = sum((each.lifetime_seconds or 0) * each.evicted_blocks for each in aged)
    tokens = sum(each.prompt_tokens for each in some)
    return (
        f"{sum(each.stored_blocks for each in some):,}",
        f"{sum(each.evicted_blocks for each in some):,}",
        f"{ages / sum(each.evicted_blocks for each in aged):,.0f} s" if aged else "-",
        f"{sum(each.restarts for each in some):,}",
        f"{sum(each.resets for each in some):,}",
        f"{sum(each.cached_tokens for each in some) / tokens:.1%}" if tokens else "-",
    )


def _section(model: str, periods: Sequence[Period], changes: Sequence[ChangeReport]) -> _ModelSection:
    whole = {i: own for i, period in enumerate(periods) for own in period.models if own.model == model}
    by_pod: dict[str, dict[int, Figures]] = {}
    for i, period in enumerate(periods):
        for pod in (pod for pod in period.pods if pod.model == model):
            by_pod.setdefault(f"{pod.pod} rank {pod.dp_rank}" if pod.dp_rank else pod.pod, {})[i] = pod
    end = periods[-1].t + periods[-1].seconds
    origin = periods[0].t if not 0 <= periods[0].t <= end / 2 else 0
    unit, name = (
        (3600, "hours")
        if end - origin > 18_000
        else (60, "minutes")
        if end - origin > 180
        else (1, "seconds")
    )
    x = linear_axis(f"{name} from {clock(origin) if origin else 'the start'}", (end - origin) / unit)
    # A sliver at either end has too little in it for a rate.
    least = max(period.seconds for period in periods) / 2
    shown = [(i, period) for i, period in enumerate(periods) if period.seconds >= least]

    def line(figures: Mapping[int, Figures], measure: _Measure, idle: float | None) -> Points:
        values = ((p, measure(figures[i], p.seconds or 1) if i in figures else idle) for i, p in shown)
        return [((p.t + p.seconds / 2 - origin) / unit, value) for p, value in values if value is not None]

    def plot(
        title: str, about: str, y_title: str, lines: Mapping[str, Points], most: float = 0
    ) -> list[Plot]:
        drawn = {name: points for name, points in lines.items() if points}
        most = most or 1.05 * max((value for points in drawn.values() for _, value in points), default=0)
        return [line_plot(title, about, x, linear_axis(y_title, most), drawn)] if drawn else []

    def hits(figures: Figures, _: float) -> float | None:
        return None if figures.hit_rate is None else min(100, 100 * figures.hit_rate)

    def stores(figures: Figures, seconds: float) -> float:
        return figures.stored_blocks / seconds

    flow = {"stored": line(whole, stores, 0), "evicted": line(whole, lambda f, s: f.evicted_blocks / s, 0)}
    if any(own.offloaded_blocks for own in whole.values()):
        flow["offloaded"] = line(whole, lambda f, s: f.offloaded_blocks / s, 0)
    busiest = sorted(by_pod, key=lambda pod: -sum(own.stored_blocks for own in by_pod[pod].values()))
    drawn = sorted(busiest[:_MOST_LINES])
    which = "each pod" if len(drawn) == len(by_pod) else f"the {len(drawn)} pods that stored most"
    lifetimes = {"all pods": line(whole, lambda f, _: f.lifetime_seconds, None)}
    plots = [
        *plot("Hit rate", "Prompt tokens that were cached.", "%", {"all pods": line(whole, hits, None)}, 100),
        *plot("Stores and evictions", "A stored block is one that was not cached.", "blocks a second", flow),
        *plot("How long blocks live", "The mean age of the blocks that were evicted.", "seconds", lifetimes),
    ]
    if len(by_pod) > 1:
        own_stores = {pod: line(by_pod[pod], stores, 0) for pod in drawn}
        plots += plot("Stores by pod", f"For {which}.", "blocks a second", own_stores)
        plots += plot(
            "Hit rate by pod", f"For {which}.", "%", {p: line(by_pod[p], hits, None) for p in drawn}, 100
        )
    marks = [
        (x.place((change.t - origin) / unit), number, change.kind)
        for number, change in enumerate(changes, 1)
        if change.model == model
    ]
    rows = [(pod, *_cells(list(by_pod[pod].values()))) for pod in sorted(by_pod)]
    return _ModelSection(model, plots, _labelled(marks), rows)


def _labelled(marks: list[tuple[float, int, ChangeKind]]) -> list[tuple[float, str, ChangeKind]]:
    """Give marks whose numbers would overlap one label. Places are in percent.

    >>> places = 10, 50, 51, 80, 80, 82
    >>> [mark[1] for mark in _labelled([(x, n, ChangeKind.RESET) for n, x in enumerate(places, 1)])]
    ['1', '2,3', '', '4-6', '', '']
    """
    groups: list[list[tuple[float, int, ChangeKind]]] = []
    for mark in marks:
        if not groups or mark[0] - groups[-1][0][0] > _LABEL_PERCENT:
            groups.append([])
        groups[-1].append(mark)
    labelled = []
    for (place, first, kind), *rest in groups:
        label = f"{first}{',' if len(rest) == 1 else '-'}{rest[-1][1]}" if rest else str(first)
        labelled += [(place, label, kind), *((its_place, "", its_kind) for its_place, _, its_kind in rest)]
    return labelled
