"""Asks an engine over HTTP what it is, which model it serves, and where it publishes events."""

import asyncio
from collections.abc import Mapping
from typing import Annotated, NamedTuple, TypeVar

import msgspec
from msgspec import UNSET, Meta, UnsetType

from kvindex.app.discovery.settings import MAX_PORT, MAX_RANKS
from kvindex.errors import UnavailableError
from kvindex.indexer.events.decode import MAX_RANK
from kvindex.indexer.events.topics import is_name
from kvindex.indexer.hosts import with_port
from kvindex.indexer.index.learned import Learned
from kvindex.tokenization.engine_client import EngineClient
from kvindex.tokenization.served import EngineKind, Served

TIMEOUT_SECONDS = 3.0
MAX_REPLY_BYTES = 2**20
MAX_SERVER_INFO_BYTES = 2**24
"""SGLang repeats all its settings for each rank."""
MAX_METRICS_BYTES = 2**24

_KEEPS_LAST_BLOCK_SINCE = 0, 35
_DRAFTS_METRIC = b"vllm:spec_decode_num_drafts"

_T = TypeVar("_T")
_Port = Annotated[int, Meta(ge=1, le=MAX_PORT)]


class Sockets(msgspec.Struct, frozen=True):
    """One rank's sockets, as the engine spells them. It is also one entry of `/kv_event_sources`."""

    endpoint: str
    replay_endpoint: str | None = None


class EngineReport(NamedTuple):
    """What an engine has said of itself."""

    ranks: Mapping[int, Sockets] | None = None
    """None if it has no route that tells."""
    served: Served = Served()


class _ModelCard(msgspec.Struct):
    """One model in the reply of `/v1/models`."""

    id: str
    parent: str | None = None
    """Only LoRA adapters have one."""
    root: str | None = None
    owned_by: str | None = None
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    """The reply of `/v1/models`."""

    data: list[_ModelCard]


class _Version(msgspec.Struct):
    """The reply of vLLM's `/version`."""

    version: str


class _KvEvents(msgspec.Struct):
    """SGLang's sockets. Rank r adds r to each port."""

    endpoint_host: str
    endpoint_port_base: _Port
    replay_endpoint_port_base: _Port | None = None
    dp_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1

    def of_rank(self, rank: int) -> Sockets:
        host = self.endpoint_host.strip("[]").replace("0.0.0.0", "*")
        events, replay = (
            f"tcp://{with_port(host, port + rank)}" if port else ""
            for port in (self.endpoint_port_base, self.replay_endpoint_port_base)
        )
        return Sockets(events, replay or None)


class _ServerInfo(msgspec.Struct):
    """The reply of SGLang's `/server_info`."""

    kv_events: _KvEvents | UnsetType | None = UNSET
    version: str | None = None
    served_model_name: str | None = None
    tokenizer_path: str | None = None
    model_path: str | None = None
    reasoning_parser: str | UnsetType | None = UNSET
    hicache_storage_backend: str | None = None


_Publishers = Annotated[dict[Annotated[int, Meta(ge=0, le=MAX_RANK)], Sockets], Meta(max_length=MAX_RANKS)]
_PUBLISHERS: msgspec.json.Decoder[dict[int, Sockets]] = msgspec.json.Decoder(_Publishers)
_MODELS = msgspec.json.Decoder(_ModelList)
_VERSION = msgspec.json.Decoder(_Version)
_SERVER_INFO = msgspec.json.Decoder(_ServerInfo)


async def inquire(client: EngineClient, known: EngineReport) -> tuple[EngineReport, str | None]:
    """Return the engine's report, and why it is not whole. `known` stands in for a route that is away."""
    (ranks, ranks_away), (models, models_away), (version, version_away) = await asyncio.gather(
        ask_of_ranks(client),
        _ask(client, "/v1/models", _MODELS),
        _ask(client, "/version", _VERSION),
    )
    served = _read_cards(models.data if models else [])
    if ranks is not None or (version and served.kind == "vllm"):
        served = served._replace(kind="vllm", version=version.version if version else None)
    elif not ranks_away:
        info, ranks_away = await _ask(client, "/server_info", _SERVER_INFO, MAX_SERVER_INFO_BYTES)
        if info and (served.kind == "sglang" or info.kv_events is not UNSET):
            ranks, served = _read_server_info(info, served)
    if models_away or ((ranks_away or version_away) and known.served.names):
        served = known.served
    return EngineReport(known.ranks if ranks_away else ranks, served), ranks_away or models_away


async def ask_of_ranks(client: EngineClient) -> tuple[dict[int, Sockets] | None, str | None]:
    """Return the sockets of a vLLM server's ranks, or why it has not answered."""
    return await _ask(client, "/kv_event_sources", _PUBLISHERS)


async def ask_of_speculation(client: EngineClient, served: Served) -> Learned:
    """Find out whether an engine drafts tokens, and whether that can cost a hit its last block.

    vLLM has counters of drafts only if it drafts. SGLang has already told what bears on its hits.
    """
    if served.kind != "vllm":
        return Learned(keeps_last_block=served.kind == "sglang", has_storage=served.has_storage)
    keeps = served.release >= _KEEPS_LAST_BLOCK_SINCE
    metrics = await client.glance("/metrics", TIMEOUT_SECONDS, MAX_METRICS_BYTES)
    return Learned(keeps_last_block=keeps, speculates=_DRAFTS_METRIC in metrics if metrics else None)


async def _ask(
    client: EngineClient, route: str, decoder: msgspec.json.Decoder[_T], max_bytes: int = MAX_REPLY_BYTES
) -> tuple[_T | None, str | None]:
    """Return the reply, or why there is none yet. Neither, if the engine lacks the route or wants a key."""
    try:
        status, body = await client.ask(route, None, TIMEOUT_SECONDS, max_bytes)
        if status in (429, 500):
            return None, f"it gives the status {status}"
        return decoder.decode(body) if status == 200 else None, None
    except UnavailableError:
        return None, client.away
    except (ValueError, RecursionError):
        return None, None


def _read_cards(cards: list[_ModelCard]) -> Served:
    """Read the cards. Those with the first one's `root` are its aliases; a gateway may list other models."""
    cards = [card for card in cards if is_name(card.id)]
    if (first := next((card for card in cards if card.parent is None), None)) is None:
        return Served()
    kinds: dict[str | None, EngineKind] = {"vllm": "vllm", "sglang": "sglang"}
    aliases = [card.id for card in cards if card.parent is None and card.root and card.root == first.root]
    return Served(
        kind=kinds.get(first.owned_by),
        names=tuple(dict.fromkeys([first.id, *aliases])),
        adapters=tuple(card.id for card in cards if card.parent is not None),
        source=_as_name(first.root),
        max_model_len=max(first.max_model_len or 0, 0) or None,
    )


def _read_server_info(info: _ServerInfo, served: Served) -> tuple[dict[int, Sockets] | None, Served]:
    name = _as_name(info.served_model_name)
    served = served._replace(
        kind="sglang",
        version=info.version,
        names=served.names or ((name,) if name else ()),
        # Its cards repeat the served name as their root.
        source=_as_name(info.tokenizer_path or info.model_path),
        has_reasoning_parser=None if info.reasoning_parser is UNSET else bool(info.reasoning_parser),
        has_storage=bool(info.hicache_storage_backend),
    )
    if (events := info.kv_events) is UNSET:
        return None, served
    return {rank: events.of_rank(rank) for rank in range(events.dp_size)} if events else {}, served


def _as_name(text: str | None) -> str | None:
    return text if text and is_name(text) else None
