"""The interface that every way of tokenizing offers, and the values that cross it."""

from array import array
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple, Protocol, TypeAlias

import msgspec

from kvindex.tokenization.attention import Attention
from kvindex.tokenization.profiles import ALL, Profiles

Ids: TypeAlias = "array[int]"
"""Token ids, typecode `I`."""

ANY_LENGTH = 2**62
ENGINE_CAN = "--engine URL or --tokenizer-url MODEL=URL lets the engine do it"


class ModelSpec(msgspec.Struct, frozen=True, gc=False):
    """All that decides a model's tokenizer. It goes with each call, so no setting is lost on the way."""

    model: str
    source: str | None = None
    """A folder or a hub id, if that is not the model's name."""
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    chat_template: str | None = None
    """The template's text."""
    trust_request_chat_template: bool | None = None


class Media(NamedTuple):
    """The place of an image or other item among a prompt's tokens."""

    id: str
    offset: int
    length: int


class Api(StrEnum):
    """The engine's route that a body is meant for."""

    CHAT = auto()
    COMPLETIONS = auto()
    RESPONSES = auto()
    MESSAGES = auto()
    EMBEDDINGS = auto()


class Job(msgspec.Struct, frozen=True, gc=False):
    """A request to tokenize."""

    body: bytes
    """The whole request, as JSON."""
    api: Api | None = None
    """None leaves it to the body's fields."""
    profiles: Profiles = ALL
    """Those that the model's engines may have."""
    max_tokens: int = ANY_LENGTH
    """For all its prompts together. A backend stops soon after that, and so may return a few more."""


class Rendering(msgspec.Struct, gc=False):
    """The token ids that engines of some profiles make of a request."""

    profiles: Profiles
    prompts: list[Ids]
    """One, unless the request is a batch."""
    media: Sequence[Media] = ()


class Encoded(msgspec.Struct, gc=False):
    """A tokenized request."""

    renderings: list[Rendering]
    """Each differs from the others, and the first guess is first. Profiles that refuse it have none."""
    api: Api
    """The kind of request that it was read as."""
    doubt: str | None = None
    """Why no rendering may be the engine's, whatever its profile."""
    turn_token: int | None = None
    """The token that frames the turns of the model's chats, if that is known."""
    max_model_len: int | None = None
    """The engine's, if the backend knows it."""
    is_truncated: bool = False
    """Whether the backend has applied the request's truncation."""

    @property
    def is_from_engine(self) -> bool:
        return self.is_truncated or self.max_model_len is not None

    @property
    def ids(self) -> Ids:
        """The first guess at the first prompt."""
        return self.renderings[0].prompts[0]


class ModelInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """A model's special ids, and a fingerprint of its vocabulary, added BOS and EOS, and chat template."""

    model: str
    eos_token_ids: list[int]
    bos_token_id: int | None
    fingerprint: str
    backend: str
    attention: Attention | None = None
    """None if its files have no `config.json` that tells."""


class SampleVerdict(msgspec.Struct, frozen=True):
    """Whether a sample of an engine's ids is what we would have made. None where it cannot tell."""

    pieces_agree: bool | None = None
    start_agrees: bool | None = None
    quirks: frozenset[tuple[int, ...]] = frozenset()
    """The engine's ids wherever it cut spaces, digits or punctuation otherwise than we do."""


class Backend(Protocol):
    """A way of tokenizing: in process, in a sidecar or in the engine. Its calls raise TokenizationError."""

    name: str

    async def encode(self, spec: ModelSpec, job: Job) -> Encoded: ...

    async def decode(self, spec: ModelSpec, ids: Ids) -> str:
        """Return the text of these ids, with its special tokens."""

    async def describe(self, spec: ModelSpec) -> ModelInfo: ...

    async def audit(self, spec: ModelSpec, ids: Ids, at_start: bool) -> SampleVerdict:
        """Judge ids from a prompt that an engine tokenized. They are `at_start` if they begin it."""

    async def close(self) -> None: ...
