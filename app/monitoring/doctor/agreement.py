"""The doctor's checks of callers' feedback. The thresholds are those of the alerts."""

from collections.abc import Iterator, Mapping, Sequence

from kvindex.app.monitoring.doctor.finding import Finding, Severity
from kvindex.app.monitoring.feedback import Verdict

_ENOUGH_REPORTS = 20
_CHECKS: tuple[tuple[Verdict, float, str, str], ...] = (
    (
        Verdict.PROMPT_DIFFERS,
        0.02,
        "The engine counted other prompt tokens than kvindex",
        "Give kvindex the engine's tokenizer and chat template (--tokenizer, --model-setting "
        "MODEL:chat_template=FILE), or let the engine tokenize (--tokenizer-url).",
    ),
    (
        Verdict.OVERSTATED,
        0.2,
        "The engine reused less than kvindex predicted",
        "If it is always one block less, set --model-setting MODEL:eagle_drop=true. If the engine always "
        "says 0, start it with --enable-prompt-tokens-details (vLLM) or --enable-cache-report (SGLang). "
        "Otherwise removals were lost, or requests queue for so long that their blocks are evicted.",
    ),
    (
        Verdict.UNDERSTATED,
        0.2,
        "The engine reused more than kvindex predicted",
        "Heal the pod if it is partial. Otherwise claim each request (/v1/claims or /v1/route), and pass "
        "cache_salt and lora on to kvindex.",
    ),
)


def agreement_findings(verdicts: Mapping[str, Sequence[Verdict]]) -> Iterator[Finding]:
    """Find common disagreements, in each pod and in all together, since one pod may have few reports."""
    together = [verdict for own in verdicts.values() for verdict in own]
    for verdict, share, message, cure in _CHECKS:
        pods = [pod for pod, own in verdicts.items() if _is_common(verdict, own, share)]
        if not pods and _is_common(verdict, together, share):
            pods = [pod for pod, own in verdicts.items() if verdict in own]
        if pods:
            theirs = [each for pod in pods for each in verdicts[pod]]
            tally = f"in {theirs.count(verdict)} of {len(theirs)} recent reports"
            yield Finding(verdict, Severity.WARNING, f"{message}, {tally}.", cure).about(pods)


def _is_common(verdict: Verdict, verdicts: Sequence[Verdict], share: float) -> bool:
    return len(verdicts) >= _ENOUGH_REPORTS and verdicts.count(verdict) > share * len(verdicts)
