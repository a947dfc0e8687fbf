"""The Prometheus metrics of each stream, written in slices, since a large fleet has a quarter of a million.

The client library would make three objects for each sample, and take ten times as long.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from kvindex.indexer.index.status import State, StreamReport

_SLICE = 500
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})
_STATES = State.LIVE, State.PARTIAL, State.DOWN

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


_FAMILIES = (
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
    _Family(
        "stream_state",
        "1 for the current state",
        lambda report: [(state, state == report.status.state) for state in _STATES],
        "state",
    ),
    _Family("stream_blocks", "Blocks that can score", lambda report: report.status.blocks.items(), "tier"),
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


def write_stream_metrics(reports: Sequence[StreamReport]) -> Iterator[bytes]:
    """Yield the text in pieces, each of which takes about a millisecond."""
    slices = [reports[start : start + _SLICE] for start in range(0, len(reports), _SLICE)]
    labels: list[list[str]] = []
    for name, description, samples, label in _FAMILIES:
        kind = "counter" if name.endswith("_total") else "gauge"
        lines = [f"# HELP kvindex_{name} {description}\n# TYPE kvindex_{name} {kind}\n"]
        for number, some in enumerate(slices):
            if number == len(labels):
                labels.append(list(map(_labels, some)))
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


def _labels(report: StreamReport) -> str:
    status = report.status
    model, pod = status.model.translate(_ESCAPES), status.pod.translate(_ESCAPES)
    return f'dp_rank="{status.dp_rank}",model="{model}",pod="{pod}"'
