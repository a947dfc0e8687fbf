"""Finds the HTTP ports of a pod that has a vLLM server for each data-parallel rank.

With `--data-parallel-multi-port-external-lb`, a pod with the ranks 8 to 15 has servers on the ports 8000 to
8007. Each lists only its own rank, and none tells of the others.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from kvindex.app.discovery.inquiry import EngineReport, ask_of_ranks
from kvindex.app.discovery.pods import EnginePod
from kvindex.app.discovery.settings import MAX_PORT, DiscoverySettings
from kvindex.tokenization.engine_client import EngineClient


class RankPorts(NamedTuple):
    """The ports in a row, from a pod's HTTP port on, that each serve one rank."""

    first_rank: int | None = None
    num_ports: int = 1
    silent: tuple[int, ...] = ()
    """Later ports that have not answered, and so may yet turn out to serve ranks."""


async def find_rank_ports(
    pod: EnginePod,
    report: EngineReport,
    known: RankPorts,
    settings: DiscoverySettings,
    connect: Callable[[str], EngineClient],
) -> RankPorts:
    """Ask the ports after the `known` ones, as far as the pod declares ports or is said to have ranks."""
    if pod.has_rank_port or report.served.kind != "vllm" or not report.ranks or len(report.ranks) > 1:
        return RankPorts()
    (first_rank,) = report.ranks
    most = pod.annotations.ranks or max(pod.num_declared_ports, settings.ranks)
    most = min(most, MAX_PORT + 1 - pod.http_port)
    num_ports = min(known.num_ports, most) if known.first_rank == first_rank else 1

    async def serves_its_rank(offset: int) -> bool | None:
        client = connect(f"http://{pod.at_port(offset).name}")
        try:
            ranks, away = await ask_of_ranks(client)
        finally:
            await client.close()
        return None if away else list(ranks or ()) == [first_rank + offset]

    offsets = range(num_ports, most)
    answers = dict(zip(offsets, await asyncio.gather(*map(serves_its_rank, offsets)), strict=True))
    if found := [offset for offset in offsets if answers[offset]]:
        num_ports = most if pod.annotations.ranks else found[-1] + 1
    silent = [pod.http_port + offset for offset in range(num_ports, most) if answers[offset] is None]
    return RankPorts(first_rank, num_ports, tuple(silent))
