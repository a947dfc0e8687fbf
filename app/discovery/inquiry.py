"""Asks an engine over HTTP where it publishes events, and which model it serves."""

import asyncio
import ssl
from collections.abc import Mapping
from ipaddress import ip_address
from typing import Annotated, NamedTuple, TypeVar
from urllib.parse import urlsplit

import httpx
import msgspec

from kvindex.app.discovery.pods import EnginePod
from kvindex.app.discovery.settings import MAX_RANKS
from kvindex.indexer.events.topics import is_name

TIMEOUT_SECONDS = 3.0
MAX_REPLY_BYTES = 2**20

_T = TypeVar("_T")
# Nothing here uses TLS, and httpx would load every root certificate for each client.
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Ports(NamedTuple):
    """One rank's ports. Each is None if the rank does not listen at the pod's IP."""

    events: int | None
    replay: int | None


class EngineReport(NamedTuple):
    """What an engine has said of itself."""

    ranks: Mapping[int, Ports] = {}
    model: str | None = None
    complaints: tuple[str, ...] = ()


class _RankEndpoints(msgspec.Struct):
    """One rank in the reply of `/kv_event_sources`."""

    endpoint: str
    replay_endpoint: str | None = None


class _ModelCard(msgspec.Struct):
    """One model in the reply of `/v1/models`."""

    id: str
    parent: str | None = None
    """Only LoRA adapters have one."""


class _ModelList(msgspec.Struct):
    """The reply of `/v1/models`."""

    data: list[_ModelCard]


_Publishers = Annotated[
    dict[Annotated[int, msgspec.Meta(ge=0)], _RankEndpoints], msgspec.Meta(max_length=MAX_RANKS)
]
_PUBLISHERS: msgspec.json.Decoder[dict[int, _RankEndpoints]] = msgspec.json.Decoder(_Publishers)
_MODELS = msgspec.json.Decoder(_ModelList)


async def inquire(pod: EnginePod, known: EngineReport) -> tuple[EngineReport, str | None]:
    """Return the engine's report, and any reason to ask again. `known` stands in for a route that is away."""
    async with httpx.AsyncClient(
        base_url=f"http://{pod.name}",
        headers={"Accept-Encoding": "identity"},
        trust_env=False,
        verify=_NO_TLS,
    ) as http:
        (publishers, publishers_away), (models, models_away) = await asyncio.gather(
            _ask(http, "/kv_event_sources", _PUBLISHERS), _ask(http, "/v1/models", _MODELS)
        )
    report = known if publishers_away else _read_publishers(publishers, pod.host)
    model = known.model if models_away else _base_model(models)
    return report._replace(model=model), publishers_away or models_away


async def _ask(
    http: httpx.AsyncClient, route: str, decoder: msgspec.json.Decoder[_T]
) -> tuple[_T | None, str | None]:
    """Return the reply, or why there is none yet. Neither, if the engine lacks the route or wants a key."""
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS), http.stream("GET", route) as response:
            if response.is_server_error or response.status_code in (408, 429):
                return None, f"{route} answers {response.status_code}"
            if response.status_code != 200:
                return None, None
            body = bytearray()
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    return None, None
        return decoder.decode(body), None
    except (httpx.HTTPError, TimeoutError) as error:
        return None, f"{route} does not answer ({type(error).__name__})"
    except (ValueError, RecursionError):
        return None, None


def _base_model(models: _ModelList | None) -> str | None:
    cards = models.data if models else []
    return next((card.id for card in cards if card.parent is None and is_name(card.id)), None)


def _read_publishers(publishers: Mapping[int, _RankEndpoints] | None, host: str) -> EngineReport:
    if publishers == {}:
        return EngineReport(complaints=("its engine reports no event publisher; see --kv-events-config",))
    ranks = {}
    complaints = []
    for rank, publisher in sorted((publishers or {}).items()):
        # vLLM connects to 0.0.0.0 to publish, but always binds its replay socket.
        events = _own_port(publisher.endpoint, host, ("*", "::"))
        ranks[rank] = Ports(events, _own_port(publisher.replay_endpoint or "", host, ("*", "::", "0.0.0.0")))
        if events is None:
            complaints.append(f"rank {rank} publishes to {publisher.endpoint[:80]!r}, not at the pod's IP")
    return EngineReport(ranks, complaints=tuple(complaints))


def _own_port(endpoint: str, host: str, wildcards: tuple[str, ...]) -> int | None:
    """Return the endpoint's port, if it is at the pod's IP.

    The engine has added the rank already, and reports `tcp://*:0` as its IP and the port that it got.

    >>> endpoints = "tcp://*:5558", "tcp://10.0.0.1:40123", "tcp://kvindex:5557", "ipc:///tmp/kv"
    >>> [_own_port(endpoint, "10.0.0.1", ("*",)) for endpoint in endpoints]
    [5558, 40123, None, None]
    """
    try:
        url = urlsplit(endpoint)
        is_own = url.hostname in wildcards or ip_address(url.hostname or "") == ip_address(host.strip("[]"))
        return url.port if url.scheme == "tcp" and url.port and is_own else None
    except ValueError:
        return None
