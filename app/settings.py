"""The service's settings. Each field is a flag, a `KVINDEX_*` variable and a key in the config file."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import httpx
import msgspec
from pydantic import Field

from kvindex.app.capacity import blocks_that_fit, memory_limit
from kvindex.app.options import Options, option
from kvindex.budget import BodyBudget
from kvindex.errors import SettingError, TokenizationError
from kvindex.indexer.events.topics import MAX_NAME_LENGTH, is_name
from kvindex.indexer.ingest.sources import Bind, Connect, parse_bind, parse_connect
from kvindex.indexer.routing.picker import RouteSettings
from kvindex.indexer.settings import (
    DEFAULT_FORGET_SECONDS,
    DEFAULT_LEASE_SECONDS,
    DEFAULT_MAX_CLAIM_BYTES,
    DEFAULT_MAX_FRAME_BYTES,
    DEFAULT_MAX_HELD_BYTES,
    DEFAULT_MAX_STREAMS,
    DEFAULT_PREFIX,
    IndexSettings,
    IngestSettings,
    ModelSettings,
)
from kvindex.tokenization.engine_client import name_of
from kvindex.tokenization.files import read_text
from kvindex.tokenization.settings import (
    DEFAULT_CACHE_BYTES,
    DEFAULT_MAX_LOADED,
    DEFAULT_MAX_WAITING,
    DEFAULT_SIDECAR_SECONDS,
    TextSettings,
    TokenizerSettings,
)

MEMORY = "memory"
DEFAULT_BIND = "tcp://127.0.0.1:5557"

_T = TypeVar("_T")
_S = TypeVar("_S", ModelSettings, TextSettings)
_Several = tuple[str, ...]
_Port = Annotated[int, Field(ge=1, le=65_535)]
_Key = Annotated[str, Field(pattern="^[!-~]+$")]
_Keys = Annotated[tuple[_Key, ...], Field(min_length=1)]
_Text = Annotated[str, Field(min_length=1)]
_Seconds = Annotated[float, Field(gt=0, le=1e9)]
_Weight = Annotated[float, Field(ge=0, le=1e9)]
_Positive = Annotated[int, Field(ge=1, le=2**62)]


class Settings(Options):
    """All that the service can be told. Each `for_*` method returns the share of one part of it."""

    host: _Text = option("127.0.0.1", "HOST", "address of the HTTP listener")
    port: int = option(8080, "PORT", "its port; 0 picks a free one", ge=0, le=65_535)
    grpc_port: int | None = option(None, "PORT", "llm-d's gRPC service", ge=0, le=65_535)
    api_key: _Keys = option((), "KEY", "a bearer token that opens every route", repr=False)
    read_key: _Keys = option((), "KEY", "one that opens only metrics, pods and the dashboard", repr=False)
    score_key: _Keys = option((), "KEY", "one that opens only what a scheduler needs", repr=False)
    allowed_host: _Several = option(
        (), "HOST[:PORT]", "a public name by which a service without a key is reached"
    )
    tls_cert: _Text | None = option(None, "FILE", "serve HTTP and gRPC over TLS, with this chain")
    tls_key: _Text | None = option(None, "FILE", "its private key")

    engine: _Several = option(
        (),
        "URL[,group=NAME]",
        "an engine's HTTP address; it is asked for its model and sockets, followed and probed",
    )
    engine_key: _Key | None = option(None, "KEY", "the engines' API key", repr=False)
    zmq_bind: _Several = option(
        (), "ENDPOINT[,ranks=N]", f"engines connect to us; {DEFAULT_BIND} if there is no other source"
    )
    connect: _Several = option(
        (),
        "ENDPOINT[,replay=ENDPOINT][,pod=NAME][,model=NAME][,rank=N][,group=NAME]",
        "we connect to an engine",
    )
    replay_port: _Port | None = option(
        None, "PORT", "the replay socket's port on engines that connect to us or are discovered"
    )
    forget_seconds: _Seconds = option(
        DEFAULT_FORGET_SECONDS, "S", "how long a pod may be away before it is dropped"
    )

    k8s_selector: _Text | None = option(None, "LABELS", "find engines by watching these pods")
    k8s_namespace: _Text | None = option(None, "NS", "where; otherwise our own namespace")
    k8s_http_port: _Port = option(8000, "PORT", "such a pod's HTTP port, if nothing else tells")
    k8s_events_port: _Port = option(5557, "PORT", "its event port")
    k8s_ranks: int = option(1, "N", "its data-parallel ranks", ge=1, le=1024)
    k8s_model: _Text | None = option(None, "MODEL", "its model")

    drain_seconds: float = option(
        0.0, "S", "after SIGTERM, serve for this long while not ready", ge=0, le=3600
    )
    snapshot: _Text | None = option(None, "FILE", "keep the memory index across restarts")
    snapshot_seconds: _Seconds = option(60.0, "S", "the time between two saves")
    snapshot_peer: _Several = option((), "URL", "start from the first of these replicas that answers")
    snapshot_peer_ca: _Text | None = option(None, "FILE", "the authority that has signed their certificates")
    record: _Text | None = option(None, "FOLDER", "also write events and picks there, as rotating captures")
    record_max_bytes: int = option(2**30, "N", "size of all captures in that folder", ge=2**16, le=2**62)
    record_as: Literal["raw", "anonymized"] = option("raw", "FORM", "raw or anonymized")
    store: str = option(MEMORY, "URL", "memory, or the URL of a Redis or Valkey", repr=False)
    store_prefix: str = option(DEFAULT_PREFIX, "PREFIX", "the start of this index's keys there")
    role: Literal["all", "ingest", "score"] = option(
        "all", "ROLE", "all, or on a shared store ingest or score"
    )
    lease_seconds: float = option(
        DEFAULT_LEASE_SECONDS, "S", "how long a silent writer keeps its streams", ge=1, le=3600
    )

    tokenizer: _Several = option(
        (), "MODEL=FOLDER_OR_HUB_ID", "a model's tokenizer, if its name is not its source"
    )
    tokenizer_socket: str | None = option(None, "PATH", "tokenize in the sidecar at this Unix socket")
    sidecar_seconds: _Seconds = option(DEFAULT_SIDECAR_SECONDS, "S", "how long it may show no sign of life")
    tokenizer_url: _Several = option((), "MODEL=URL", "tokenize with the engine's own routes")
    tokenizer_cache_bytes: int = option(DEFAULT_CACHE_BYTES, "N", "size of the segment cache", ge=0)
    alias: _Several = option((), "NAME=MODEL", "another served name")
    lora: _Several = option((), "NAME=MODEL", "an adapter's base model; otherwise learned from events")
    model_setting: _Several = option((), "MODEL:KEY=VALUE", "what neither events nor files tell")

    tier_weight: _Several = option((), "TIER=W", "a tier's worth: gpu=1, cpu=0.8, any other 0.5")
    claim_seconds: float = option(
        RouteSettings.claim_seconds, "S", "how long a claim lasts", ge=0.001, le=3600
    )
    route_affinity: _Weight = option(
        RouteSettings.affinity, "W", "queued tokens worth waiting for, to save computing one"
    )
    route_request_tokens: _Weight = option(
        RouteSettings.request_tokens, "N", "queued tokens that a running request counts as"
    )
    route_max_imbalance: _Weight = option(
        RouteSettings.max_imbalance, "N", "most requests that a pick may have over the idlest pod"
    )
    route_memory_weight: _Weight = option(
        RouteSettings.memory_weight, "W", "queued tokens that a running token counts as, in a full cache"
    )

    max_claim_bytes: _Positive = option(DEFAULT_MAX_CLAIM_BYTES, "N", "size of all live claims")
    max_blocks: _Positive = option(
        blocks_that_fit(memory_limit()), "N", "most index entries; by default, what fits in memory"
    )
    max_streams: _Positive = option(DEFAULT_MAX_STREAMS, "N", "most pods, counting each rank")
    max_body_bytes: _Positive = option(64 * 2**20, "N", "largest request body")
    max_buffered_bytes: _Positive = option(256 * 2**20, "N", "all request bodies in memory together")
    max_frame_bytes: _Positive = option(DEFAULT_MAX_FRAME_BYTES, "N", "largest event batch")
    max_held_bytes: _Positive = option(DEFAULT_MAX_HELD_BYTES, "N", "most live events held during replays")
    max_prompt_tokens: _Positive = option(4 * 2**20, "N", "longest prompt")
    max_nesting: int = option(200, "N", "deepest JSON in a request", ge=2, le=500)
    max_tokenizers: _Positive = option(DEFAULT_MAX_LOADED, "N", "most tokenizers kept loaded")
    max_tokenizer_queue: _Positive = option(DEFAULT_MAX_WAITING, "N", "most texts waiting for one model")

    log_level: Literal["debug", "info", "warning", "error"] = option(
        "info", "LEVEL", "debug, info, warning or error"
    )
    log_format: Literal["text", "json"] = option("text", "FORMAT", "text or json")
    otel_endpoint: _Text | None = option(None, "URL", "send spans to this OTLP/HTTP collector")

    def check(self) -> None:
        """Refuse settings that do not go together, with a SettingError."""
        if self.store == MEMORY and self.role != "all":
            raise SettingError(f"--role {self.role} needs a shared --store, such as redis://HOST:6379")
        if self.store != MEMORY and (self.snapshot or self.snapshot_peer):
            raise SettingError(
                "snapshots are for the memory store; a shared store outlives the service by itself"
            )
        if self.snapshot_peer_ca and not self.snapshot_peer:
            raise SettingError("--snapshot-peer-ca needs --snapshot-peer")
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SettingError("--tls-cert and --tls-key go together")
        if self.k8s_namespace and not self.k8s_selector:
            raise SettingError("--k8s-namespace needs --k8s-selector")
        if self.record_as != "raw" and not self.record:
            raise SettingError("--record-as needs --record")
        self.body_budget()
        self.engine_urls()
        self.engine_groups()
        for url in self.snapshot_peer:
            check_url("--snapshot-peer", url)
        if self.otel_endpoint:
            check_url("--otel-endpoint", self.otel_endpoint)

    def body_budget(self) -> BodyBudget:
        """Make an empty budget. Unless its size is given, it grows to leave room beside the largest body."""
        total, largest = self.max_buffered_bytes, self.max_body_bytes
        if "max_buffered_bytes" not in self.model_fields_set:
            total = max(total, largest + largest // 4)
        if total < largest:
            raise SettingError(
                f"--max-buffered-bytes {total} has no room for one body of --max-body-bytes {largest}; "
                "raise the first or lower the second"
            )
        return BodyBudget(total, largest)

    def for_ingest(self) -> IngestSettings:
        return IngestSettings(
            max_frame_bytes=self.max_frame_bytes,
            max_held_bytes=self.max_held_bytes,
            forget_seconds=self.forget_seconds,
            replay_port=self.replay_port,
        )

    def sources(self) -> list[Bind | Connect]:
        if self.role == "score":
            return []
        # The default port is also the one that an engine binds by default.
        binds = self.zmq_bind or (() if self.engine or self.connect or self.k8s_selector else (DEFAULT_BIND,))
        connects = dict.fromkeys(_read_each("connect", parse_connect, self.connect))
        return [*(bind for ranks in _read_each("zmq-bind", parse_bind, binds) for bind in ranks), *connects]

    def engine_urls(self) -> dict[str, str]:
        """Return the URL of each `--engine`, by its pod's name."""
        urls: dict[str, str] = {}
        for url in map(_read_engine, self.engine):
            if urls.setdefault(name := name_of(url), url) != url:
                raise SettingError(f"--engine gives two URLs for the pod {name}")
        return urls

    def engine_groups(self) -> dict[str, str | None]:
        """Return the routing group of each `--engine`, by its pod's name."""
        groups: dict[str, str | None] = {}
        for text in self.engine:
            name, group = name_of(_read_engine(text)), _split_engine(text)[1]
            if groups.setdefault(name, group) != group:
                raise SettingError(f"--engine gives two groups for the pod {name}")
        return groups

    def for_index(self) -> IndexSettings:
        return IndexSettings(
            aliases=_read_pairs("alias", self.alias),
            adapters=_read_pairs("lora", self.lora),
            models=self._of_models(ModelSettings),
            tier_weights=_read_weights(self.tier_weight),
            max_blocks=self.max_blocks,
            max_streams=self.max_streams,
            max_claim_bytes=self.max_claim_bytes,
        )

    def for_routing(self) -> RouteSettings:
        return RouteSettings(
            self.route_affinity,
            self.route_request_tokens,
            self.claim_seconds,
            self.route_max_imbalance,
            self.route_memory_weight,
        )

    def for_tokenizers(self) -> TokenizerSettings:
        urls: dict[str, list[str]] = {}
        models = {model: _with_template_text(own) for model, own in self._of_models(TextSettings).items()}
        for text in dict.fromkeys(self.tokenizer_url):
            for model, url in self._by_model("tokenizer-url", [text]).items():
                _check_engine(model, url, models.get(model, TextSettings()))
                urls.setdefault(model, []).append(url)
        return TokenizerSettings(
            sources=self._by_model("tokenizer", self.tokenizer),
            urls=urls,
            engine_key=self.engine_key,
            socket=self.tokenizer_socket,
            sidecar_seconds=self.sidecar_seconds,
            models=models,
            cache_bytes=self.tokenizer_cache_bytes,
            max_loaded=self.max_tokenizers,
            max_waiting=self.max_tokenizer_queue,
        )

    def given_model_settings(self) -> list[tuple[str, str]]:
        """Return the model and the key of each `--model-setting`."""
        aliases = _read_pairs("alias", self.alias)
        return [
            (aliases.get(name, name), key) for name, key, _ in map(_read_model_setting, self.model_setting)
        ]

    def _by_model(self, flag: str, texts: Sequence[str]) -> dict[str, str]:
        aliases = _read_pairs("alias", self.alias)
        return {aliases.get(model, model): value for model, value in _read_pairs(flag, texts).items()}

    def _of_models(self, kind: type[_S]) -> dict[str, _S]:
        aliases = _read_pairs("alias", self.alias)
        given: dict[str, dict[str, str]] = {}
        for model, key, value in map(_read_model_setting, self.model_setting):
            given.setdefault(aliases.get(model, model), {})[key] = value
        try:
            return {model: msgspec.convert(values, kind, strict=False) for model, values in given.items()}
        except msgspec.ValidationError as error:
            raise SettingError(f"--model-setting: {error}") from None


def _with_template_text(settings: TextSettings) -> TextSettings:
    """Put the template's text in place of its file's name, since a sidecar may not see our disk."""
    if settings.chat_template is None:
        return settings
    try:
        return msgspec.structs.replace(
            settings, chat_template=read_text(Path(settings.chat_template).expanduser())
        )
    except TokenizationError as error:
        raise SettingError(f"--model-setting chat_template: {error}") from None


def check_url(name: str, url: str) -> None:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host or (address.port or 0) >= 2**16:
        raise SettingError(f"{name} is not of the form http://HOST:PORT")


def _split_engine(text: str) -> tuple[str, str | None]:
    """Split an `--engine` into its address and its group."""
    url, *options = (part.strip() for part in text.split(","))
    if not options:
        return url, None
    name, _, group = (part.strip() for part in options[0].partition("="))
    if name != "group" or options[1:]:
        raise SettingError(
            "--engine takes one URL, and after a comma only group=NAME; repeat the flag for each engine"
        )
    if not is_name(group):
        raise SettingError(f"--engine: group needs 1 to {MAX_NAME_LENGTH} printable characters")
    return url, group


def _read_engine(text: str) -> str:
    """Return an engine's base URL, from any of the ways in which its clients are given it.

    >>> [_read_engine(text) for text in ("vllm-0:8000/v1/", "HTTPS://[::1]/llm/v1/chat/completions")]
    ['http://vllm-0:8000', 'https://[::1]/llm']
    """
    url = _split_engine(text)[0]
    url = url if "://" in url else f"http://{url}"
    shown = f"--engine {url!r:.200}"
    check_url(shown, url)
    address = httpx.URL(url)
    is_host = re.fullmatch(rb"[\w.:-]+", address.raw_host) and not address.host.isdecimal()
    if not is_host or address.port == 0 or re.search("[?#]", url):
        raise SettingError(f"{shown} is not of the form http://HOST:PORT")
    prefix = re.sub(
        r"/v1(/(chat/completions|completions|responses|messages|models))?$", "", address.path.rstrip("/")
    )
    return str(address.copy_with(path=prefix))


def _check_engine(model: str, url: str, settings: TextSettings) -> None:
    check_url(f"--tokenizer-url for {model!r}", url)
    if (settings.add_bos_token, settings.add_eos_token, settings.chat_template) != (None, None, None):
        raise SettingError(
            f"with --tokenizer-url, the engine decides BOS, EOS and the template for {model!r}"
        )


def _read_model_setting(text: str) -> tuple[str, str, str]:
    """Split MODEL:KEY=VALUE. A model's name may hold colons, and a value anything.

    >>> _read_model_setting("llama3:8b:chat_template=/a:b=c.jinja")
    ('llama3:8b', 'chat_template', '/a:b=c.jinja')
    """
    match = re.fullmatch(r"([^=]+):(\w+)=(.+)", text)
    if not match:
        raise SettingError(f"--model-setting {text!r} is not of the form MODEL:KEY=VALUE")
    known = (*ModelSettings.__struct_fields__, *TextSettings.__struct_fields__)
    if match[2] not in known:
        raise SettingError(f"--model-setting {text!r} has an unknown key; there are {', '.join(known)}")
    return match[1], match[2], match[3]


def _read_each(flag: str, parse: Callable[[str], _T], texts: Sequence[str]) -> list[_T]:
    try:
        return list(map(parse, texts))
    except SettingError as error:
        raise SettingError(f"--{flag}: {error}") from None


def _read_pairs(flag: str, texts: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value:
            raise SettingError(f"--{flag} {text!r} is not of the form NAME=VALUE")
        if pairs.setdefault(name, value) != value:
            raise SettingError(f"--{flag} gives {name!r} two values")
    return pairs


def _read_weights(texts: Sequence[str]) -> dict[str, float]:
    try:
        return {tier: float(weight) for tier, weight in _read_pairs("tier-weight", texts).items()}
    except ValueError as error:
        raise SettingError(f"--tier-weight: {error}") from None
