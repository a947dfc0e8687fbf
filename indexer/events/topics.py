"""The topic of a message, which names its pod and model."""

import re
from typing import NamedTuple

from kvindex.indexer.events.shared_names import shared_tier_of
from kvindex.indexer.events.types import Rejection, RejectReason

MAX_NAME_LENGTH = 512
MAX_TOPIC_BYTES = 8192
MAX_REMEMBERED_TOPICS = 16_384

_OWNER = re.compile(r"/owner/[0-9a-f]{64}\Z")
"""SGLang appends this for some storage backends, with other digits at each start."""

WORKER_NAME = re.compile(r"dynamo/(.*)/(0|[1-9][0-9]*)/(0|[1-9][0-9]*)")
"""The pod name of a worker of Dynamo's: its routing group, its instance id and its rank."""

BAD_TOPIC = Rejection(RejectReason.TOPIC, "a message whose topic is not kv@POD@MODEL")


class Origin(NamedTuple):
    """Whom a message speaks for, and where it came from."""

    pod: str
    model: str
    endpoint: str | None = None
    """The engine's address, if it is we who connect."""
    host: str | None = None
    """The engine's host, if it connects to us."""
    rank: int = 0
    """That of a batch which names none."""
    topic: str | None = None

    @property
    def address(self) -> str:
        return self.endpoint or self.host or ""


def is_name(text: str) -> bool:
    """Tell whether a name is short and printable, as it must be to reach logs and metric labels."""
    return 0 < len(text) <= MAX_NAME_LENGTH and text.isprintable()


def group_of(pod: str, given: str | None) -> str | None:
    """Return a pod's routing group: the one that its name spells, or else the one that it was given.

    >>> group_of("dynamo/team/a/7/1", None), group_of("10.0.0.1:8000", "b")
    ('team/a', 'b')
    """
    return worker[1] if (worker := WORKER_NAME.fullmatch(pod)) else given


def read_topic(topic: str, pod: str | None = None, model: str | None = None) -> Origin | None:
    """Read `kv@POD@MODEL`. `pod` and `model` override it. None if either name is then missing.

    >>> read_topic("kv@10.0.0.1:8000@org/model@v2")[:2]
    ('10.0.0.1:8000', 'org/model@v2')
    """
    named = _OWNER.sub("", topic).split("@", 2)
    if len(named) == 3 and named[0] == "kv":
        pod, model = pod or named[1], model or named[2]
        if shared_tier_of(named[1]):  # It is no pod, whoever publishes it, and each model has its own.
            pod = f"{named[1]}@{model}"
    return Origin(pod, model, topic=topic) if pod and model and is_name(pod) and is_name(model) else None
