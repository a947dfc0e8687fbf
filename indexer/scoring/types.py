"""A question for the scorer, and its answer."""

from collections.abc import Sequence
from enum import Enum, StrEnum, auto
from typing import Annotated, Any, NamedTuple

import msgspec

from kvindex.indexer.buffers import Tokens
from kvindex.indexer.index.doubts import Doubt
from kvindex.indexer.index.status import State


class MediaItem(msgspec.Struct, frozen=True):
    """An image or other media item: the engine's id for it, and where its placeholder tokens lie."""

    id: Annotated[str, msgspec.Meta(min_length=1, max_length=1024)]
    offset: Annotated[int, msgspec.Meta(ge=0)]
    length: Annotated[int, msgspec.Meta(ge=1)]


class Target(msgspec.Struct, frozen=True, gc=False):
    """What a request's `model` and `lora` come to. Both names are None while no model is known."""

    name: str | None
    """As the caller spelt it."""
    model: str | None
    adapter: str | None


class Rule(Enum):
    """What counts as cached: what the engine would reuse, or a plain prefix as in `prefix_rules`."""

    ENGINE = auto()
    ANY_TIER = auto()
    TIER_BY_TIER = auto()


class WarningCode(StrEnum):
    """The codes of the warnings in a reply."""

    NO_EVENTS = auto()
    UNKNOWN_MODEL = auto()
    UNKNOWN_POD = auto()
    UNKNOWN_GROUP = auto()
    UNKNOWN_ADAPTER = auto()
    APPROXIMATE = auto()
    POD_DOWN = auto()
    NO_WRITER = auto()
    NO_TOKENIZER = auto()
    TOKENIZER_DRIFT = auto()
    TOKENIZER_UNVERIFIED = auto()
    FEEDBACK_DISAGREES = auto()
    CLAIM_NOT_SHARED = auto()
    CACHE_BYPASSED = auto()


class Query(msgspec.Struct, gc=False):
    """A prompt, with all else that decides which pods hold it."""

    target: Target
    tokens: "Tokens | None"
    """None if the model is unknown and its text could not be tokenized."""
    salt: str | None = None
    media: Sequence[MediaItem] = ()
    pods: Sequence[str] | None = None
    bypasses_cache: bool = False
    doubts: tuple[Doubt, ...] = ()
    """Why the answer may not be the engine's, whatever the pod holds."""
    rule: Rule = Rule.ENGINE
    repeats: int = 0
    """How many of its first tokens another part of the same request may compute before it."""
    skips_zeros: bool = False
    """Leave out the candidates that surely hold nothing."""
    skips_shared: bool = False
    """Count only what each pod has announced itself."""
    group: str | None = None
    """Only the pods of this routing group are candidates."""
    skips_rows: bool = False
    """The caller wants only a pick, so the answer may be a `BriefRanking`."""


class Share(NamedTuple):
    """The queries for those of a request's candidates that read it alike: one for each of its prompts."""

    queries: Sequence[Query]
    pods: Sequence[str]


class PodScore(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """What one data-parallel rank of one pod would reuse. `state` is `unknown` if it has sent nothing."""

    pod: str
    dp_rank: int
    score: float
    cached_tokens: int
    tiers: dict[str, int]
    state: State
    exact: bool
    claimed_tokens: int = 0
    """Tokens after the cached ones that a request just sent there is about to cache."""


class Caveat(msgspec.Struct, frozen=True, gc=False):
    """A warning: why an answer may mislead. Its code is a `WarningCode`, or one of a later release."""

    code: str
    message: str


class Ranking(msgspec.Struct, omit_defaults=True):
    """Pods, best first."""

    model: str | None
    prompt_tokens: int | None
    pods: list[PodScore]
    warnings: list[Caveat]
    token_ids: Any = None
    mm_items: Sequence[MediaItem] = ()
    """These two are filled in only for a request with `return_token_ids`. A batch has a list of lists."""


def bypasses_cache(prompt_logprobs: int | None, echo: bool | None, logprobs: int | None) -> bool:
    """Tell whether the engine computes the whole prompt, as it must to give its log-probabilities."""
    return prompt_logprobs is not None or (bool(echo) and logprobs is not None and logprobs is not False)
