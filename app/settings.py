"""The service's settings. Each field is a flag, a `KVINDEX_*` variable and a key in the config file."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta

from indexer.errors import SettingError
from indexer.ingest.sources import Bind, Connect, parse_bind, parse_connect
from indexer.ingest.subscriber import DEFAULT_MAX_FRAME_BYTES
from indexer.settings import DEFAULT_MAX_BLOCKS, DEFAULT_MAX_STREAMS, IndexSettings, ModelSettings
from tokenization.settings import TextSettings, TokenizerSettings

DEFAULT_BIND = "tcp://127.0.0.1:5557"

_S = TypeVar("_S", ModelSettings, TextSettings)
_Several = tuple[str, ...]
_Positive = Annotated[int, Meta(ge=1, le=2**62)]


def _about(metavar: str, description: str) -> Meta:
    return Meta(title=metavar, description=description)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    host: Annotated[str, Meta(min_length=1), _about("HOST", "address of the HTTP listener")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535), _about("PORT", "its port; 0 picks a free one")] = 8080
    zmq_bind: Annotated[
        _Several,
        _about("ENDPOINT[,ranks=N]", f"engines connect to us; {DEFAULT_BIND} if there is no other source"),
    ] = ()
    connect: Annotated[_Several, _about("ENDPOINT[,pod=NAME][,model=NAME]", "we connect to an engine")] = ()
    store: Annotated[Literal["memory"], _about("STORE", "where the index is kept")] = "memory"
    tokenizer: Annotated[
        _Several, _about("MODEL=FOLDER_OR_HUB_ID", "a model's tokenizer, if its name is not its source")
    ] = ()
    alias: Annotated[_Several, _about("NAME=MODEL", "another served name")] = ()
    lora: Annotated[
        _Several, _about("NAME=MODEL", "an adapter's base model; otherwise learned from events")
    ] = ()
    model_setting: Annotated[_Several, _about("MODEL:KEY=VALUE", "what neither events nor files tell")] = ()
    tier_weight: Annotated[_Several, _about("TIER=W", "a tier's worth: gpu=1, cpu=0.8, any other 0.5")] = ()
    max_blocks: Annotated[_Positive, _about("N", "most index entries")] = DEFAULT_MAX_BLOCKS
    max_streams: Annotated[_Positive, _about("N", "most pods, counting each rank")] = DEFAULT_MAX_STREAMS
    max_body_bytes: Annotated[_Positive, _about("N", "largest request body")] = 64 * 2**20
    max_frame_bytes: Annotated[_Positive, _about("N", "largest event batch")] = DEFAULT_MAX_FRAME_BYTES
    max_prompt_tokens: Annotated[_Positive, _about("N", "longest prompt")] = 4 * 2**20
    max_nesting: Annotated[int, Meta(ge=2, le=500), _about("N", "deepest JSON in a request")] = 200
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], _about("LEVEL", "debug, info, warning or error")
    ] = "info"

    def sources(self) -> list[Bind | Connect]:
        binds = self.zmq_bind or (() if self.connect else (DEFAULT_BIND,))
        connects = dict.fromkeys(map(parse_connect, self.connect))
        return [*(bind for text in binds for bind in parse_bind(text)), *connects]

    def for_index(self) -> IndexSettings:
        return IndexSettings(
            aliases=_pairs("alias", self.alias),
            adapters=_pairs("lora", self.lora),
            models=self._of_models(ModelSettings),
            tier_weights=_weights(self.tier_weight),
            max_blocks=self.max_blocks,
            max_streams=self.max_streams,
        )

    def for_tokenizers(self) -> TokenizerSettings:
        aliases = _pairs("alias", self.alias)
        sources = {
            aliases.get(model, model): source for model, source in _pairs("tokenizer", self.tokenizer).items()
        }
        return TokenizerSettings(sources, self._of_models(TextSettings))

    def _of_models(self, kind: type[_S]) -> dict[str, _S]:
        aliases = _pairs("alias", self.alias)
        given: dict[str, dict[str, str]] = {}
        for model, key, value in map(_model_setting, self.model_setting):
            given.setdefault(aliases.get(model, model), {})[key] = value
        try:
            return {model: msgspec.convert(values, kind, strict=False) for model, values in given.items()}
        except msgspec.ValidationError as error:
            raise SettingError(f"--model-setting: {error}") from None


def _model_setting(text: str) -> tuple[str, str, str]:
    """A model's name may hold colons, and a value anything.

    >>> _model_setting("llama3:8b:chat_template=/a:b=c.jinja")
    ('llama3:8b', 'chat_template', '/a:b=c.jinja')
    """
    match = re.fullmatch(r"([^=]+):(\w+)=(.+)", text)
    if not match:
        raise SettingError(f"--model-setting {text!r} is not of the form MODEL:KEY=VALUE")
    known = (*ModelSettings.__struct_fields__, *TextSettings.__struct_fields__)
    if match[2] not in known:
        raise SettingError(f"--model-setting {text!r} has an unknown key; there are {', '.join(known)}")
    return match[1], match[2], match[3]


def _pairs(flag: str, texts: Sequence[str]) -> Mapping[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise SettingError(f"--{flag} {text!r} is not of the form NAME=VALUE")
        if pairs.setdefault(name, value) != value:
            raise SettingError(f"--{flag} gives {name!r} two values")
    return pairs


def _weights(texts: Sequence[str]) -> dict[str, float]:
    try:
        return {tier: float(weight) for tier, weight in _pairs("tier-weight", texts).items()}
    except ValueError as error:
        raise SettingError(f"--tier-weight: {error}") from None
