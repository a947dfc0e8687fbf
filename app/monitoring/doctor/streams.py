"""What is wrong with the streams that there are."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from kvindex.app.monitoring.doctor.finding import Finding, Severity
from kvindex.app.monitoring.doctor.recency import FAILED_REPLAYS, FaultClock
from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.events.types import RejectReason
from kvindex.indexer.index.doubts import DRIFT_KINDS, FEEDBACK_KINDS, DoubtKind
from kvindex.indexer.index.status import StreamReport
from kvindex.indexer.index.stream import LOSS_BY_REJECTION

_HEAL = "Then reset the engine's cache (/reset_prefix_cache in vLLM, /flush_cache in SGLang) or restart it."
_GIVE_REPLAY = (
    'Add "replay_endpoint": "tcp://*:5657" to the engine\'s --kv-events-config, and give kvindex '
    "--replay-port 5657, or replay=tcp://HOST:5657 in --connect."
)
_NEWER_ENGINE = "The log names the first. Check that kvindex is as new as the engine."

_DOWN = Finding(
    "pod_down",
    Severity.ERROR,
    "Some pods have no connection or are not ready, and score 0.",
    "Check the engine, and the path to its event port. One that is gone for good is forgotten after "
    "--forget-seconds, or at once with DELETE /v1/pods/POD.",
)
_UNWRITTEN = Finding(
    "no_writer",
    Severity.ERROR,
    "No ingest replica writes these pods' events to the store, so their scores are ageing.",
    "Start a replica with --role ingest that hears them, on the same --store and --store-prefix.",
)
_CLASH = Finding(
    "publishers_clash",
    Severity.ERROR,
    "Two publishers have the same topic and rank, so their events are mixed up.",
    f"Give each engine a pod name of its own in its topic, kv@POD@MODEL, or with pod= in --connect. {_HEAL}",
)
_BEHIND = Finding(
    "lagging",
    Severity.WARNING,
    "kvindex is seconds behind some pods' events.",
    "Give it more CPU, or split the fleet between ingest replicas.",
)
_LATE_JOIN = Finding(
    "late_join",
    Severity.WARNING,
    "kvindex joined late: it missed what these pods had cached, so their scores may be too low, or 0.",
    f"Start kvindex before the engines, or let it replay. {_GIVE_REPLAY} {_HEAL}",
)
_GAPS = Finding(
    "gaps_without_replay",
    Severity.WARNING,
    "Messages were lost, and kvindex knows of no replay socket to fetch them from.",
    f"{_GIVE_REPLAY} {_HEAL}",
)
_REPLAY_FAILS = Finding(
    "replay_failing",
    Severity.WARNING,
    "Some pods' replay sockets do not answer, so lost messages stay lost.",
    "Check that the engine's replay_endpoint has the port that kvindex was given, and that kvindex can "
    "reach it. A pod that is partial then needs its cache reset, or a restart.",
)
_REPLAY_TOO_SHORT = Finding(
    "replay_too_short",
    Severity.WARNING,
    "The replay socket answers, but no longer held the messages that kvindex had missed.",
    f"Raise buffer_steps in the engine's --kv-events-config, and give kvindex a --snapshot. {_HEAL}",
)
_REPLAY_UNSURE = Finding(
    "replay_failing",
    Severity.WARNING,
    "Messages stayed lost. The replay socket has both answered and failed to, or no longer held them.",
    "Check that kvindex can reach the engine's replay_endpoint. If it can, raise buffer_steps in the "
    f"engine's --kv-events-config. {_HEAL}",
)
_DRIFT_CURE = (
    "Let the engine tokenize, with --tokenizer-url MODEL=URL. Or give --tokenizer the engine's own files, "
    "and if it is BOS, set --model-setting MODEL:add_bos_token=true or false."
)
_REJECTIONS: dict[RejectReason, tuple[str, str]] = {
    RejectReason.FRAMES: (
        "messages that are not a topic, a number and a batch",
        "Find what else publishes there.",
    ),
    RejectReason.FRAME_SIZE: ("batches over --max-frame-bytes", f"Raise --max-frame-bytes. {_HEAL}"),
    RejectReason.PAYLOAD: ("batches that cannot be read", f"{_NEWER_ENGINE} {_HEAL}"),
    RejectReason.EVENT: ("events that cannot be read", f"{_NEWER_ENGINE} {_HEAL}"),
    RejectReason.EVENT_TYPE: ("events of an unknown type", _NEWER_ENGINE),
    RejectReason.TIER: (
        "events of a cache layer that cannot be read or kept, or that have an unknown owner or locality",
        "The log names the first. Hits on the GPU are not affected.",
    ),
    RejectReason.LIMIT: (
        "stores past a limit",
        f"Raise the one that the log names, such as --max-blocks. {_HEAL}",
    ),
}
_OF_SHARED_TIERS = (
    (
        {DoubtKind.DISCONNECTED},
        Finding(
            "shared_tier_away",
            Severity.WARNING,
            "No publisher of these shared tiers is connected. Their blocks still count, but are ageing.",
            "Check the publishers' endpoints. A tier that is gone for good is dropped after "
            "--forget-seconds, or at once with DELETE /v1/pods/NAME.",
        ),
    ),
    (
        {DoubtKind.LATE_JOIN, DoubtKind.MESSAGES_LOST, DoubtKind.LEDGER_LOST, *LOSS_BY_REJECTION.values()},
        Finding(
            "shared_tier_partial",
            Severity.WARNING,
            "kvindex has missed or dropped some of these shared tiers' events, so it may count too little.",
            "Start kvindex before the publishers, give it a --snapshot, and raise --max-blocks if a limit "
            "was reached. DELETE /v1/pods/NAME drops all that is known of a tier.",
        ),
    ),
)
_UNPLACED = Finding(
    "shared_tier_unplaced",
    Severity.WARNING,
    "No pod's events have named most of these shared tiers' hashes, so those blocks count for nobody.",
    "Follow every pod that writes to the store, under the model name of the tier's topic, and leave "
    "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES at 1.",
)
_TIER_UNPLACED = Finding(
    "approximate",
    Severity.WARNING,
    "Some blocks of these pods' offload tiers have no known place in a prompt, so a score that such a tier "
    "could raise is not exact.",
    "Follow each engine from its start, since the GPU's events give those places. This ends when the tier "
    "evicts the blocks, or the engine restarts.",
)
_PASSING = {
    *(DoubtKind.DISCONNECTED, DoubtKind.INTERRUPTED, DoubtKind.REPLAYING, DoubtKind.REPLAY_FAILED),
    *(DoubtKind.RANK_UNREADABLE, DoubtKind.BEHIND, DoubtKind.QUEUE_FULL, DoubtKind.REPLICAS_DIFFER),
    DoubtKind.SILENT,
    *DRIFT_KINDS,
    *FEEDBACK_KINDS,
}
"""The doubts that the next message or replay settles, or that have a finding of their own."""


def stream_findings(reports: Sequence[StreamReport], faults: FaultClock, moment: float) -> list[Finding]:
    """Report the streams' faults. One that is counted must be after `moment`, or leave its pod partial."""
    pods: defaultdict[Finding, set[str]] = defaultdict(set)
    for report in reports:
        for finding in _of_stream(report, faults, moment):
            pods[finding].add(report.status.pod)
    return [finding.about(names) for finding, names in pods.items()]


def _of_stream(report: StreamReport, faults: FaultClock, moment: float) -> Iterator[Finding]:
    doubts = {doubt.kind for doubt in report.doubts}
    if DoubtKind.UNWRITTEN in doubts:
        yield _UNWRITTEN
        return
    if shared_tier_of(report.status.pod):
        yield from (finding for kinds, finding in _OF_SHARED_TIERS if kinds & doubts)
        if report.status.orphans > sum(report.status.blocks.values()):
            yield _UNPLACED
        return
    if DoubtKind.DOWN in doubts:
        yield _DOWN
        return
    if doubts & {DoubtKind.CLASH, DoubtKind.MIXED}:
        yield _CLASH
        return
    for drift in (doubt for doubt in report.doubts if doubt.kind in DRIFT_KINDS):
        yield Finding("tokenizer_drift", Severity.ERROR, f"Tokenizer drift: {drift}.", _DRIFT_CURE)
    if DoubtKind.BEHIND in doubts:
        yield _BEHIND
    if fails_now := faults.has_grown(FAILED_REPLAYS, moment, report):
        yield _REPLAY_FAILS
    for reason, (what, cure) in _REJECTIONS.items():
        still_hurts = reason in report.rejected and LOSS_BY_REJECTION.get(reason) in doubts
        if still_hurts or faults.has_grown(reason, moment, report):
            yield Finding("rejected_events", Severity.WARNING, f"kvindex skipped {what}.", cure)
    yield from _of_doubts(report, doubts, fails_now)


def _of_doubts(report: StreamReport, doubts: set[DoubtKind], replay_fails_now: bool) -> Iterator[Finding]:
    """Report a stream's doubts. Missing history brings others with it, so it is reported alone."""
    if DoubtKind.LATE_JOIN in doubts or DoubtKind.MESSAGES_LOST in doubts:
        if report.failed_replays > 0:
            yield _REPLAY_FAILS if replay_fails_now or not report.replayed else _REPLAY_UNSURE
        elif report.replays or report.replayed:
            yield _REPLAY_TOO_SHORT
        else:
            yield _LATE_JOIN if DoubtKind.LATE_JOIN in doubts else _GAPS
    elif not any(loss in doubts and reason in report.rejected for reason, loss in LOSS_BY_REJECTION.items()):
        if report.status.orphans and not doubts:  # Those of the GPU are a doubt of the stream's.
            yield _TIER_UNPLACED
        for doubt in report.doubts:
            if doubt.kind not in _PASSING:
                yield Finding(
                    "approximate",
                    Severity.WARNING,
                    f"Some pods' scores are not exact: {doubt}.",
                    "A pod that is partial needs its cache reset, or a restart. For one that is live, "
                    "docs/engines.md lists the engine settings that are exact.",
                )
