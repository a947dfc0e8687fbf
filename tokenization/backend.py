"""The interface that every way of tokenizing offers, and the values that cross it."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

import msgspec

Ids: TypeAlias = "array[int]"
"""Token ids, typecode `I`."""

ENGINE_CAN = "--tokenizer-url MODEL=URL lets the engine do it"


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


class Encoded(NamedTuple):
    """A request's token ids and media."""

    ids: Ids
    media: Sequence[Media] = ()
    max_model_len: int | None = None
    """If the backend knows a length to which truncating these ids is right."""


class ModelInfo(msgspec.Struct, frozen=True):
    """A model's special ids, and a fingerprint of its vocabulary, added BOS and EOS, and chat template."""

    model: str
    eos_token_ids: list[int]
    bos_token_id: int | None
    fingerprint: str
    backend: str


class SampleVerdict(msgspec.Struct, frozen=True):
    """Whether a sample of an engine's ids is what we would have made. None where it cannot tell."""

    pieces_agree: bool | None = None
    start_agrees: bool | None = None
    quirks: frozenset[tuple[int, ...]] = frozenset()
    """The engine's ids wherever it cut spaces, digits or punctuation otherwise than we do."""


class Backend(Protocol):
    """A way of tokenizing: in process, in a sidecar or in the engine. Its calls raise TokenizationError."""

    name: str

    async def encode(self, spec: ModelSpec, body: bytes) -> Encoded:
        """Tokenize a whole OpenAI request, which is given as JSON."""

    async def decode(self, spec: ModelSpec, ids: Ids) -> str:
        """Return the text of these ids, with its special tokens."""

    async def describe(self, spec: ModelSpec) -> ModelInfo: ...

    async def audit(self, spec: ModelSpec, ids: Ids, at_start: bool) -> SampleVerdict:
        """Judge ids from a prompt that an engine tokenized. They are `at_start` if they begin it."""

    async def close(self) -> None: ...
