"""The doctor's checks of callers' feedback."""

from collections.abc import Iterator, Mapping, Sequence

from kvindex.app.monitoring.doctor.finding import Finding, Severity
from kvindex.app.monitoring.feedback import Verdict, is_common

_CHECKS: tuple[tuple[Verdict, str, str], ...] = (
    (
        Verdict.PROMPT_DIFFERS,
        "The engine counted other prompt tokens than kvindex",
        "Let the engine tokenize, with --tokenizer-url MODEL=URL. That also covers a template or defaults "
        "that the engine was started with. To tokenize in kvindex again, give it the same template with "
        "--model-setting MODEL:chat_template=FILE.",
    ),
    (
        Verdict.OVERSTATED,
        "The engine reused less than kvindex predicted",
        "If it is always one block less, kvindex learns that from a few more reports. If the engine always "
        "says 0, start it with --enable-prompt-tokens-details (vLLM) or --enable-cache-report (SGLang). "
        "Otherwise removals were lost, or requests queue for so long that their blocks are evicted.",
    ),
    (
        Verdict.UNDERSTATED,
        "The engine reused more than kvindex predicted",
        "Heal the pod if it is partial. Otherwise claim each request (/v1/claims or /v1/route), and pass "
        "cache_salt and lora on to kvindex.",
    ),
)


def agreement_findings(verdicts: Mapping[str, Sequence[Verdict]]) -> Iterator[Finding]:
    """Find common disagreements, in each pod and in all together, since one pod may have few reports."""
    together = [verdict for own in verdicts.values() for verdict in own]
    for verdict, message, cure in _CHECKS:
        pods = [pod for pod, own in verdicts.items() if is_common(verdict, own)]
        if not pods and is_common(verdict, together):
            pods = [pod for pod, own in verdicts.items() if verdict in own]
        if pods:
            theirs = [each for pod in pods for each in verdicts[pod]]
            tally = f"in {theirs.count(verdict)} of {len(theirs)} recent reports"
            yield Finding(verdict, Severity.WARNING, f"{message}, {tally}.", cure).about(pods)


def relay_findings(refusal: str | None) -> Iterator[Finding]:
    if refusal:
        yield Finding(
            "relay_refused",
            Severity.WARNING,
            f"Replicas cannot share feedback and what they learn of engines, or judge each other's "
            f"samples for drift: {refusal}.",
            "Add +publish +subscribe &PREFIX:* to the store's user, as docs/redis.md shows.",
        )
