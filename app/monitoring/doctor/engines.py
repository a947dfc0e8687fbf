"""The doctor's check of the engines that are asked over HTTP."""

from collections import defaultdict
from collections.abc import Sequence

from kvindex.app.discovery.follower import EngineFault, FaultKind, Followers
from kvindex.app.monitoring.doctor.finding import Finding, Severity
from kvindex.indexer.index.status import StreamReport
from kvindex.tokenization.router import Tokenizers

_WORDING = {
    FaultKind.AWAY: (
        "engine_unreachable",
        "An engine does not answer over HTTP",
        "kvindex keeps trying. If the engine has started, check its address and any firewall or network "
        "policy. For a private certificate authority, set SSL_CERT_FILE or SSL_CERT_DIR.",
    ),
    FaultKind.LOCKED: (
        "engine_locked",
        "An engine is locked by a key",
        "Give the engines' API key as --engine-key or KVINDEX_ENGINE_KEY.",
    ),
    FaultKind.TOO_OLD: (
        "engine_too_old",
        "An engine does not tell where it publishes events",
        "Check that --engine is the engine's own address, and not a gateway's. vLLM tells since 0.31, and "
        "SGLang since 0.5.13. For an older one, add --connect ENDPOINT,pod=HOST:PORT,model=MODEL.",
    ),
    FaultKind.NO_EVENTS: (
        "engine_without_events",
        "An engine's events are not followed",
        'Start it with --kv-events-config \'{"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": '
        '"tcp://*:5557", "replay_endpoint": "tcp://*:5657"}\', with other ports for each engine on a host. '
        "For SGLang, leave out enable_kv_cache_events.",
    ),
    FaultKind.SILENT_PORTS: (
        "rank_port_silent",
        "Some of an engine's ranks may be missed",
        "If each rank has an HTTP port, check those servers, and that no network policy is in the way. If "
        "the pod has one rank, and these ports serve something else, annotate it with kvindex/ranks=1.",
    ),
}
_MISFIT_CURE = (
    "Scores are right, but each costs a call to an engine. To spare it, give the engine's tokenizer files "
    "with --tokenizer MODEL=FOLDER_OR_HUB_ID, and its --chat-template with --model-setting "
    "MODEL:chat_template=FILE."
)


class EngineCheck:
    """Names the engines that are away, locked, too old or silent, and the models that only they tokenize."""

    def __init__(self, followers: Followers, tokenizers: Tokenizers) -> None:
        self._followers = followers
        self._tokenizers = tokenizers

    def findings(self, reports: Sequence[StreamReport]) -> list[Finding]:
        heard = {report.status.pod for report in reports}
        pods_with: defaultdict[Finding, list[str]] = defaultdict(list)
        for pod, kind, cause in self._faults():
            code, message, cure = _WORDING[kind]
            if not (kind is FaultKind.TOO_OLD and pod in heard):
                severity = Severity.WARNING if pod in heard else Severity.ERROR
                pods_with[Finding(code, severity, f"{message}: {cause}.", cure)].append(pod)
        for model, cause in self._tokenizers.misfits.items():
            message = f"A model's requests are tokenized by its engines: {cause}."
            pods_with[Finding("engine_tokenizes", Severity.WARNING, message, _MISFIT_CURE)].append(model)
        return [finding.about(names) for finding, names in pods_with.items()]

    def _faults(self) -> list[EngineFault]:
        """Return one fault of each kind for each engine, as its inquiry or a request has found it."""
        faults = [
            EngineFault(client.name, kind, cause)
            for client in self._tokenizers.engines_by_flag
            for kind, cause in ((FaultKind.AWAY, client.away), (FaultKind.LOCKED, client.locked))
            if cause
        ]
        return list({fault[:2]: fault for fault in (*faults, *self._followers.faults)}.values())
