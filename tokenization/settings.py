"""Where each model is tokenized, and what its files do not say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal

import msgspec

from kvindex.tokenization.backend import ModelSpec

DEFAULT_CACHE_BYTES = 32 * 2**20
DEFAULT_MAX_LOADED = 16
DEFAULT_MAX_WAITING = 1024
DEFAULT_SIDECAR_SECONDS = 3.0


class TextSettings(msgspec.Struct, frozen=True):
    """One model's overrides, to match how its engines were started."""

    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    chat_template: str | None = None
    """The template's text."""
    trust_request_chat_template: bool | None = None
    max_model_len: Annotated[int, msgspec.Meta(ge=1)] | None = None
    engine: Literal["vllm", "sglang"] | None = None
    """Whose way of rendering applies. None leaves it to be learned."""


_DEFAULTS = TextSettings()


@dataclass(frozen=True, kw_only=True)
class TokenizerSettings:
    """The tokenizers' flags: each model's source or engine, the sidecar, and the limits."""

    sources: Mapping[str, str] = field(default_factory=dict)
    urls: Mapping[str, Sequence[str]] = field(default_factory=dict)
    engine_key: str | None = field(default=None, repr=False)
    socket: str | None = None
    sidecar_seconds: float = DEFAULT_SIDECAR_SECONDS
    models: Mapping[str, TextSettings] = field(default_factory=dict)
    cache_bytes: int = DEFAULT_CACHE_BYTES
    max_loaded: int = DEFAULT_MAX_LOADED
    max_waiting: int = DEFAULT_MAX_WAITING

    @cached_property
    def named_models(self) -> frozenset[str]:
        """The models that were given a tokenizer by name."""
        return frozenset([*self.sources, *self.urls])

    def of_model(self, model: str) -> TextSettings:
        return self.models.get(model, _DEFAULTS)

    def spec(self, model: str, told_source: str | None = None) -> ModelSpec:
        """Return a model's spec. `told_source` is its engine's, and stands in for a flag."""
        own = self.of_model(model)
        source = self.sources.get(model, None if told_source == model else told_source)
        return ModelSpec(
            model,
            source,
            own.add_bos_token,
            own.add_eos_token,
            own.chat_template,
            own.trust_request_chat_template,
        )
