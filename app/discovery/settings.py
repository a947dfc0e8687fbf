"""Which pods to watch, and what to assume of a pod that says nothing itself."""

import re
from dataclasses import dataclass

from kvindex.errors import SettingError
from kvindex.indexer.events.topics import MAX_NAME_LENGTH, is_name

MAX_PORT = 65_535
MAX_RANKS = 1024

_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]{0,61}[a-z0-9])?"
_WORD = r"[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:{_DNS_LABEL}(?:\.{_DNS_LABEL})*/)?{_WORD}"
_VALUE = rf" *(?:{_WORD} *)?"
_TEST = rf" *(?:==?|!=){_VALUE}| *[<>] *\d+ *| +(?:in|notin) *\({_VALUE}(?:,{_VALUE})*\) *"
_REQUIREMENT = rf" *(?:! *{_KEY} *|{_KEY}(?:{_TEST}| *))"
_SELECTOR = re.compile(rf"{_REQUIREMENT}(?:,{_REQUIREMENT})*", re.ASCII)


@dataclass(frozen=True)
class DiscoverySettings:
    """The `--k8s-*` flags, and the replay port."""

    selector: str
    namespace: str | None = None
    """None is our own pod's namespace, or the kubeconfig's."""
    http_port: int = 8000
    events_port: int = 5557
    replay_port: int | None = None
    ranks: int = 1
    model: str | None = None
    """None leaves it to the topic."""

    def check(self) -> None:
        if not _SELECTOR.fullmatch(self.selector):
            raise SettingError(
                f"--k8s-selector {self.selector!r} is not a label selector like 'app=vllm,tier in (a,b)'"
            )
        if self.namespace is not None and not re.fullmatch(_DNS_LABEL, self.namespace):
            raise SettingError(f"--k8s-namespace {self.namespace!r} is not the name of a namespace")
        if self.model is not None and not is_name(self.model):
            raise SettingError(f"--k8s-model needs 1 to {MAX_NAME_LENGTH} printable characters")
        if not 1 <= self.ranks <= MAX_RANKS:
            raise SettingError(f"--k8s-ranks must be from 1 to {MAX_RANKS}")
        if max(self.events_port, self.replay_port or 0) + self.ranks - 1 > MAX_PORT:
            raise SettingError(f"--k8s-ranks {self.ranks} takes the engines' ports past {MAX_PORT}")
