"""The service's settings. Each field is a flag, a `KVINDEX_*` variable and a key in the config file."""

from collections.abc import Sequence
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta

from kvindex.app.capacity import default_max_blocks
from kvindex.app.setting_values import (
    check_engine,
    check_url,
    read_model_setting,
    read_pairs,
    read_weights,
    with_template_text,
)
from kvindex.errors import SettingError
from kvindex.indexer.ingest.follower import DEFAULT_MAX_FRAME_BYTES, IngestSettings
from kvindex.indexer.ingest.held import DEFAULT_MAX_HELD_BYTES
from kvindex.indexer.ingest.liveness import DEFAULT_FORGET_SECONDS
from kvindex.indexer.ingest.sources import Bind, Connect, parse_bind, parse_connect
from kvindex.indexer.routing.picker import RouteSettings
from kvindex.indexer.settings import (
    DEFAULT_LEASE_SECONDS,
    DEFAULT_MAX_CLAIM_BYTES,
    DEFAULT_MAX_STREAMS,
    DEFAULT_PREFIX,
    IndexSettings,
    ModelSettings,
)
from kvindex.tokenization.settings import (
    DEFAULT_CACHE_BYTES,
    DEFAULT_MAX_LOADED,
    DEFAULT_MAX_WAITING,
    TextSettings,
    TokenizerSettings,
)

MEMORY = "memory"
DEFAULT_BIND = "tcp://127.0.0.1:5557"

_S = TypeVar("_S", ModelSettings, TextSettings)
_Several = tuple[str, ...]
_Port = Annotated[int, Meta(ge=1, le=65_535)]
_Text = Annotated[str, Meta(min_length=1)]
_Seconds = Annotated[float, Meta(gt=0, le=1e9)]
_Weight = Annotated[float, Meta(ge=0, le=1e9)]
_Positive = Annotated[int, Meta(ge=1, le=2**62)]


def _about(metavar: str, description: str) -> Meta:
    return Meta(title=metavar, description=description)


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    host: Annotated[str, Meta(min_length=1), _about("HOST", "address of the HTTP listener")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535), _about("PORT", "its port; 0 picks a free one")] = 8080
    grpc_port: Annotated[
        Annotated[int, Meta(ge=0, le=65_535)] | None, _about("PORT", "llm-d's gRPC service")
    ] = None
    api_key: Annotated[
        Annotated[str, Meta(pattern=r"\A[!-~]+\Z")] | None,
        _about("KEY", "the bearer token that callers must send"),
    ] = None
    allowed_host: Annotated[
        _Several, _about("HOST[:PORT]", "a public name by which a service without a key is reached")
    ] = ()
    tls_cert: Annotated[_Text | None, _about("FILE", "serve HTTP and gRPC over TLS, with this chain")] = None
    tls_key: Annotated[_Text | None, _about("FILE", "its private key")] = None
    zmq_bind: Annotated[
        _Several,
        _about("ENDPOINT[,ranks=N]", f"engines connect to us; {DEFAULT_BIND} if there is no other source"),
    ] = ()
    connect: Annotated[
        _Several, _about("ENDPOINT[,replay=ENDPOINT][,pod=NAME][,model=NAME]", "we connect to an engine")
    ] = ()
    replay_port: Annotated[
        _Port | None,
        _about("PORT", "the replay socket's port on engines that connect to us or are discovered"),
    ] = None
    forget_seconds: Annotated[_Seconds, _about("S", "how long a pod may be away before it is dropped")] = (
        DEFAULT_FORGET_SECONDS
    )
    k8s_selector: Annotated[_Text | None, _about("LABELS", "find engines by watching these pods")] = None
    k8s_namespace: Annotated[_Text | None, _about("NS", "where; otherwise our own namespace")] = None
    k8s_http_port: Annotated[_Port, _about("PORT", "such a pod's HTTP port, if nothing else tells")] = 8000
    k8s_events_port: Annotated[_Port, _about("PORT", "its event port")] = 5557
    k8s_ranks: Annotated[int, Meta(ge=1, le=1024), _about("N", "its data-parallel ranks")] = 1
    k8s_model: Annotated[_Text | None, _about("MODEL", "its model")] = None
    snapshot: Annotated[_Text | None, _about("FILE", "keep the memory index across restarts")] = None
    snapshot_seconds: Annotated[_Seconds, _about("S", "the time between two saves")] = 60.0
    snapshot_peer: Annotated[
        _Several, _about("URL", "start from the first of these replicas that answers")
    ] = ()
    store: Annotated[str, _about("URL", "memory, or the URL of a Redis or Valkey")] = MEMORY
    store_prefix: Annotated[str, _about("PREFIX", "the start of this index's keys there")] = DEFAULT_PREFIX
    role: Annotated[
        Literal["all", "ingest", "score"], _about("ROLE", "all, or on a shared store ingest or score")
    ] = "all"
    lease_seconds: Annotated[
        float, Meta(ge=1, le=3600), _about("S", "how long a silent writer keeps its streams")
    ] = DEFAULT_LEASE_SECONDS
    tokenizer: Annotated[
        _Several, _about("MODEL=FOLDER_OR_HUB_ID", "a model's tokenizer, if its name is not its source")
    ] = ()
    tokenizer_socket: Annotated[str | None, _about("PATH", "tokenize in the sidecar at this Unix socket")] = (
        None
    )
    tokenizer_url: Annotated[_Several, _about("MODEL=URL", "tokenize with the engine's own routes")] = ()
    tokenizer_cache_bytes: Annotated[int, Meta(ge=0), _about("N", "size of the segment cache")] = (
        DEFAULT_CACHE_BYTES
    )
    alias: Annotated[_Several, _about("NAME=MODEL", "another served name")] = ()
    lora: Annotated[
        _Several, _about("NAME=MODEL", "an adapter's base model; otherwise learned from events")
    ] = ()
    model_setting: Annotated[_Several, _about("MODEL:KEY=VALUE", "what neither events nor files tell")] = ()
    tier_weight: Annotated[_Several, _about("TIER=W", "a tier's worth: gpu=1, cpu=0.8, any other 0.5")] = ()
    claim_seconds: Annotated[float, Meta(ge=0.001, le=3600), _about("S", "how long a claim lasts")] = (
        RouteSettings.claim_seconds
    )
    route_affinity: Annotated[
        _Weight, _about("W", "queued tokens worth waiting for, to save computing one")
    ] = RouteSettings.affinity
    route_request_tokens: Annotated[
        _Weight, _about("N", "queued tokens that a running request counts as")
    ] = RouteSettings.request_tokens
    route_max_imbalance: Annotated[
        _Weight, _about("N", "most requests that a pick may have over the idlest pod")
    ] = RouteSettings.max_imbalance
    max_claim_bytes: Annotated[_Positive, _about("N", "size of all live claims")] = DEFAULT_MAX_CLAIM_BYTES
    max_blocks: Annotated[_Positive, _about("N", "most index entries; by default, what fits in memory")] = (
        default_max_blocks()
    )
    max_streams: Annotated[_Positive, _about("N", "most pods, counting each rank")] = DEFAULT_MAX_STREAMS
    max_body_bytes: Annotated[_Positive, _about("N", "largest request body")] = 64 * 2**20
    max_frame_bytes: Annotated[_Positive, _about("N", "largest event batch")] = DEFAULT_MAX_FRAME_BYTES
    max_held_bytes: Annotated[_Positive, _about("N", "most live events held during replays")] = (
        DEFAULT_MAX_HELD_BYTES
    )
    max_prompt_tokens: Annotated[_Positive, _about("N", "longest prompt")] = 4 * 2**20
    max_nesting: Annotated[int, Meta(ge=2, le=500), _about("N", "deepest JSON in a request")] = 200
    max_tokenizers: Annotated[_Positive, _about("N", "most tokenizers kept loaded")] = DEFAULT_MAX_LOADED
    max_tokenizer_queue: Annotated[_Positive, _about("N", "most texts waiting for one model")] = (
        DEFAULT_MAX_WAITING
    )
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], _about("LEVEL", "debug, info, warning or error")
    ] = "info"
    log_format: Annotated[Literal["text", "json"], _about("FORMAT", "text or json")] = "text"
    otel_endpoint: Annotated[_Text | None, _about("URL", "send spans to this OTLP/HTTP collector")] = None

    def check(self) -> None:
        """Raises SettingError for settings that do not go together."""
        if self.store == MEMORY and self.role != "all":
            raise SettingError(f"--role {self.role} needs a shared --store, such as redis://HOST:6379")
        if self.store != MEMORY and (self.snapshot or self.snapshot_peer):
            raise SettingError(
                "snapshots are for the memory store; a shared store outlives the service by itself"
            )
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SettingError("--tls-cert and --tls-key go together")
        if self.k8s_namespace and not self.k8s_selector:
            raise SettingError("--k8s-namespace needs --k8s-selector")
        for url in self.snapshot_peer:
            check_url("--snapshot-peer", url)
        if self.otel_endpoint:
            check_url("--otel-endpoint", self.otel_endpoint)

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
        binds = self.zmq_bind or (() if self.connect or self.k8s_selector else (DEFAULT_BIND,))
        connects = dict.fromkeys(map(parse_connect, self.connect))
        return [*(bind for text in binds for bind in parse_bind(text)), *connects]

    def for_index(self) -> IndexSettings:
        return IndexSettings(
            aliases=read_pairs("alias", self.alias),
            adapters=read_pairs("lora", self.lora),
            models=self._of_models(ModelSettings),
            tier_weights=read_weights(self.tier_weight),
            max_blocks=self.max_blocks,
            max_streams=self.max_streams,
            max_claim_bytes=self.max_claim_bytes,
        )

    def for_routing(self) -> RouteSettings:
        return RouteSettings(
            self.route_affinity, self.route_request_tokens, self.claim_seconds, self.route_max_imbalance
        )

    def for_tokenizers(self) -> TokenizerSettings:
        urls = self._by_model("tokenizer-url", self.tokenizer_url)
        models = {model: with_template_text(own) for model, own in self._of_models(TextSettings).items()}
        for model, url in urls.items():
            check_engine(model, url, models.get(model, TextSettings()))
        return TokenizerSettings(
            sources=self._by_model("tokenizer", self.tokenizer),
            urls=urls,
            socket=self.tokenizer_socket,
            models=models,
            cache_bytes=self.tokenizer_cache_bytes,
            max_loaded=self.max_tokenizers,
            max_waiting=self.max_tokenizer_queue,
        )

    def _by_model(self, flag: str, texts: Sequence[str]) -> dict[str, str]:
        aliases = read_pairs("alias", self.alias)
        return {aliases.get(model, model): value for model, value in read_pairs(flag, texts).items()}

    def _of_models(self, kind: type[_S]) -> dict[str, _S]:
        aliases = read_pairs("alias", self.alias)
        given: dict[str, dict[str, str]] = {}
        for model, key, value in map(read_model_setting, self.model_setting):
            given.setdefault(aliases.get(model, model), {})[key] = value
        try:
            return {model: msgspec.convert(values, kind, strict=False) for model, values in given.items()}
        except msgspec.ValidationError as error:
            raise SettingError(f"--model-setting: {error}") from None
