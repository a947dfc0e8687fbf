"""Where each model's tokenizer is, and what its files do not say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

import msgspec


class TextSettings(msgspec.Struct, frozen=True):
    """One model's overrides, to match how its engines were started."""

    add_bos_token: bool | None = None
    chat_template: str | None = None
    """The path of a template file."""
    max_model_len: Annotated[int, msgspec.Meta(ge=1)] | None = None


@dataclass(frozen=True)
class TokenizerSettings:
    sources: Mapping[str, str] = field(default_factory=dict)
    """Model → folder or hub id. Any other model's source is its own name."""
    models: Mapping[str, TextSettings] = field(default_factory=dict)

    def source_of(self, model: str) -> str:
        return self.sources.get(model, model)

    def of_model(self, model: str) -> TextSettings:
        return self.models.get(model, _DEFAULTS)


_DEFAULTS = TextSettings()
