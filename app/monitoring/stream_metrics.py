"""The Prometheus metrics of each stream, written in slices, since a large fleet has a quarter of a million.

The client library would make three objects for each sample, and take ten times as long.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.index.status import State, StreamReport

_SLICE = 500
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_STATES = State.LIVE, State.PARTIAL, State.DOWN, State.UNKNOWN

_Samples: TypeAlias = Callable[[StreamReport], Iterable[tuple[str, float]]]


class _Family(NamedTuple):
    """A metric. It is a counter if its name ends in `_total`."""

    name: str
    description: str
    samples: _Samples
    """Gives a stream's values, each with its value of `label`."""
    label: str = ""
    """The label that it has besides the stream's, if any."""


def _one(attribute: str) -> _Samples:
    read = attrgetter(attribute)
    return lambda report: (("", read(report)),)


def _states(report: StreamReport) -> list[tuple[str, float]]:
    return [(state, state == report.status.state) for state in _STATES]


_OF_PODS = (
    _Family("stream_messages_total", "Batches applied", _one("messages")),
    _Family("stream_redeliveries_total", "Batches that came again", _one("redeliveries")),
    _Family("stream_gaps_total", "Jumps in the sequence", _one("status.gaps")),
    _Family("stream_restarts_total", "Engine restarts", _one("status.restarts")),
    _Family("stream_replays_total", "Catch-ups by replay", _one("replays")),
    _Family("stream_replayed_total", "Batches that a replay brought", _one("replayed")),
    _Family("stream_failed_replays_total", "Replays with no answer", _one("failed_replays")),
    _Family("stream_lag_seconds", "Age of the last batch when read", _one("lag_seconds")),
    _Family("stream_orphans", "Blocks with no known place", _one("status.orphans")),
    _Family("tokenizer_drift", "1 if the engine tokenizes differently", _one("drifts")),
    _Family("stream_state", "1 for the current state", _states, "state"),
    _Family("stream_blocks", "Blocks that can score", lambda report: report.status.blocks.items(), "tier"),
    _Family("stream_evicted_total", "Blocks evicted", lambda report: report.evicted.items(), "tier"),
    _Family(
        "stream_rejected_total",
        "Skipped events and messages",
        lambda report: report.rejected.items(),
        "reason",
    ),
    _Family(
        "stream_dropped_total",
        "Items pushed out of a full queue",
        lambda report: (("held", report.dropped_while_held), ("orphans", report.dropped_while_waiting)),
        "queue",
    ),
)


_OF_SHARED_TIERS = (
    _Family("shared_tier_messages_total", "Batches applied", _one("messages")),
    _Family("shared_tier_gaps_total", "Jumps in a publisher's sequence", _one("status.gaps")),
    _Family("shared_tier_rejected_total", "Skipped events", lambda report: report.rejected.items(), "reason"),
    _Family(
        "shared_tier_blocks", "Blocks that can score", lambda report: report.status.blocks.items(), "tier"
    ),
    _Family("shared_tier_orphans", "Hashes that no pod has named", _one("status.orphans")),
    _Family("shared_tier_state", "1 for the current state", _states, "state"),
)


def write_stream_metrics(reports: Sequence[StreamReport]) -> Iterator[bytes]:
    """Yield the text in pieces, each of which takes about a millisecond."""
    pods: list[StreamReport] = []
    tiers: list[StreamReport] = []
    for start in range(0, len(reports), _SLICE):
        for report in reports[start : start + _SLICE]:
            (tiers if shared_tier_of(report.status.pod) else pods).append(report)
        yield b""
    yield from _write(_OF_PODS, pods, "pod")
    yield from _write(_OF_SHARED_TIERS, tiers, "name")


def _write(families: Iterable[_Family], reports: Sequence[StreamReport], noun: str) -> Iterator[bytes]:
    slices = [reports[start : start + _SLICE] for start in range(0, len(reports), _SLICE)]
    labels: list[list[str]] = []
    for name, description, samples, label in families:
        kind = "counter" if name.endswith("_total") else "gauge"
        lines = [f"# HELP kvindex_{name} {description}\n# TYPE kvindex_{name} {kind}\n"]
        for number, some in enumerate(slices):
            if number == len(labels):
                labels.append([_labels(report, noun) for report in some])
            lines += [
                f'kvindex_{name}{{{stream},{label}="{own.translate(_ESCAPES)}"}} {float(value)}\n'
                if label
                else f"kvindex_{name}{{{stream}}} {float(value)}\n"
                for stream, report in zip(labels[number], some, strict=True)
                for own, value in samples(report)
            ]
            yield "".join(lines).encode()
            lines = []
        if lines:
            yield lines[0].encode()


def _labels(report: StreamReport, noun: str) -> str:
    status = report.status
    model, name = status.model.translate(_ESCAPES), status.pod.translate(_ESCAPES)
    return f'dp_rank="{status.dp_rank}",model="{model}",{noun}="{name}"'
