"""What an index must be told, because no event says it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from kvindex.errors import SettingError
from kvindex.indexer.events.topics import MAX_NAME_LENGTH, is_name

DEFAULT_TIER_WEIGHTS = {"gpu": 1.0, "cpu": 0.8}
OTHER_TIER_WEIGHT = 0.5
DEFAULT_MAX_BLOCKS = 100_000_000
DEFAULT_MAX_STREAMS = 16_384
DEFAULT_MAX_CLAIM_BYTES = 64 * 2**20
DEFAULT_MAX_FRAME_BYTES = 64 * 2**20
DEFAULT_MAX_HELD_BYTES = 256 * 2**20
DEFAULT_FORGET_SECONDS = 600.0
DEFAULT_PREFIX = "kvindex"
DEFAULT_LEASE_SECONDS = 3.0

_TokenCount = Annotated[int, msgspec.Meta(ge=1, le=2**20)]


class ModelSettings(msgspec.Struct, frozen=True):
    """How a model's engines were started."""

    eagle_drop: bool = False
    full_reports: bool = False
    offload_chunk_tokens: _TokenCount | None = None
    prefix_match_unit: _TokenCount | None = None
    attention_chunk_tokens: _TokenCount | None = None


MODEL_SETTING_NAMES = ModelSettings.__struct_fields__


def parse_model_settings(model: str, values: Mapping[str, object]) -> ModelSettings:
    """Read a model's settings, whose values may be spelt as text: "true", "32"."""
    for name in values:
        if name not in MODEL_SETTING_NAMES:
            known = ", ".join(MODEL_SETTING_NAMES)
            raise SettingError(f"model {model!r} has the unknown setting {name!r}; there are {known}")
    try:
        return msgspec.convert(dict(values), ModelSettings, strict=False)
    except msgspec.ValidationError as error:
        raise SettingError(f"a setting of model {model!r} is wrong: {error}") from None


@dataclass(frozen=True, kw_only=True)
class IndexSettings:
    """The names, weights and limits of an index."""

    aliases: Mapping[str, str] = field(default_factory=dict)
    adapters: Mapping[str, str] = field(default_factory=dict)
    models: Mapping[str, ModelSettings] = field(default_factory=dict)
    tier_weights: Mapping[str, float] = field(default_factory=dict)
    max_blocks: int = DEFAULT_MAX_BLOCKS
    max_streams: int = DEFAULT_MAX_STREAMS
    max_claim_bytes: int = DEFAULT_MAX_CLAIM_BYTES

    def __post_init__(self) -> None:
        for tier, weight in self.tier_weights.items():
            if not 0 <= weight <= 1:
                raise SettingError(f"the tier_weight of {tier!r} must be between 0 and 1, not {weight}")
        for name, model in self.aliases.items():
            if not is_name(model):
                raise SettingError(
                    f"alias {name!r} needs a model of 1 to {MAX_NAME_LENGTH} printable characters"
                )
            if self.canonical(model) != model:
                raise SettingError(f"alias {name!r} points to {model!r}, which is itself an alias")

    def canonical(self, name: str) -> str:
        return self.aliases.get(name, name)

    def of_model(self, model: str) -> ModelSettings:
        return self.models.get(model, ModelSettings())


@dataclass(frozen=True, kw_only=True)
class IngestSettings:
    """The limits and times by which engines are followed."""

    max_frame_bytes: int = DEFAULT_MAX_FRAME_BYTES
    max_held_bytes: int = DEFAULT_MAX_HELD_BYTES
    forget_seconds: float = DEFAULT_FORGET_SECONDS
    replay_port: int | None = None
    """Where the engines that connect to us have their replay socket, for rank 0."""
