"""Seeded fleets of several tenants, steady or with an incident, as their engines' messages show them."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvindex.app.captures.capture import Line, MessageLine, Meta, PickLine, encode_line
from kvindex.app.tools.engine import SimulatedEngine, WireEvent

STARTED = 1_769_860_800.0
_LETTERS = b"abcdefghijklmnopqrstuvwxyz    "


@dataclass(frozen=True)
class Scene:
    """A fleet and what befalls it. Times are in seconds, and a token is a byte of text."""

    seed: int = 0
    model: str = "m"
    seconds: float = 360
    rate: float = 3
    swell: float = 0
    """How far the rate swings, in one wave over the whole time."""
    pods: int = 3
    blocks: int = 1500
    block_size: int = 16
    tenants: int = 4
    preamble: int = 0
    """Tokens that all tenants' prompts start with."""
    follow_ups: float = 0.5
    one_offs: float = 0.1
    """The share of prompts that have nothing but the preamble in common with any other."""
    chunk_blocks: int = 16
    has_window: bool = False
    offloads: bool = False
    own_hashes: bool = False
    recorded_from: float = 0
    restart: float = math.inf
    reset: float = math.inf
    flood: float = math.inf
    """When a batch job of long prompts begins."""
    growth: float = math.inf
    """When the requests spread over thirty times as many tenants."""
    shrink: float = math.inf
    """When the pods begin to restart, one every 10 s, with a quarter of their blocks."""
    stamp: float = math.inf
    """When the first tenant puts the time into its system prompt."""
    stamp_token: int = 40
    stamp_lead: bytes = b""
    stamp_seconds: float = 0.001
    unstamp: float = math.inf
    edit: float = math.inf
    """When the first tenant changes its system prompt once, at the same token."""
    departure: float = math.inf
    """When a new tenant takes the place of the first."""


class Request(NamedTuple):
    """One request, with the batches of events that it caused."""

    t: float
    pod: int
    prompt_tokens: int
    cached_tokens: int
    batches: list[list[WireEvent]]
    is_after_restart: bool


def requests(scene: Scene) -> Iterator[Request]:
    rng = random.Random(scene.seed)

    def text(least: int, most: int) -> bytes:
        return bytes(rng.choices(_LETTERS, k=rng.randint(least, most)))

    def engine(pod: int, num_blocks: int = scene.blocks) -> SimulatedEngine:
        return SimulatedEngine(num_blocks, scene.block_size, bytes([pod]) * scene.own_hashes)

    preamble = text(scene.preamble, scene.preamble)
    systems = [preamble + text(400, 900) for _ in range(30 * scene.tenants)]
    engines = [engine(pod) for pod in range(scene.pods)]
    chats: list[tuple[int, int, bytes]] = []
    num_shrunk, restart, reset, t = 0, scene.restart, scene.reset, 0.0
    while (t := t + rng.expovariate(_rate(scene, t))) < scene.seconds:
        pod, tenant, history = rng.randrange(scene.pods), None, b""
        if t > scene.flood and rng.random() < 1 / 3:
            prompt = preamble + text(1200, 2400)
        elif rng.random() < scene.one_offs:
            prompt = preamble + text(50, 400)
        else:
            tenant = rng.randrange(len(systems) if t > scene.growth else scene.tenants)
            if chats and rng.random() < scene.follow_ups:
                tenant, pod, history = chats.pop(rng.randrange(len(chats)))
            history += text(20, 120)
            prompt = (systems[tenant] if tenant else _first_system(scene, t, systems)) + history
        batches, is_after_restart = [], t > restart
        if is_after_restart:
            pod, restart, engines[0] = 0, math.inf, engine(0)
        elif t > scene.shrink + 10 * num_shrunk and num_shrunk < scene.pods:
            pod, is_after_restart, num_shrunk = num_shrunk, True, num_shrunk + 1
            engines[pod] = engine(pod, scene.blocks // 4)
        elif t > reset:
            pod, reset, batches = scene.pods - 1, math.inf, [engines[-1].reset()]
        output = text(10, 50)
        reply = engines[pod].serve(list(prompt), list(output))
        if tenant is not None and len(history) < 600:
            chats = [*chats[-20:], (tenant, pod, history + output)]
        batches += _steps(scene, reply.events, (len(prompt) - reply.cached_tokens) // scene.block_size)
        yield Request(t, pod, len(prompt), reply.cached_tokens, batches, is_after_restart)


def lines(scene: Scene) -> Iterator[MessageLine | PickLine]:
    numbers = [0] * scene.pods
    for request in requests(scene):
        t, pod = request.t, f"{scene.model}-{request.pod}"
        if request.is_after_restart:
            numbers[request.pod] = 0
        if t >= scene.recorded_from:
            yield PickLine(pod, scene.model, request.prompt_tokens, request.cached_tokens, t=t)
        for events in request.batches:
            if t >= scene.recorded_from:
                payload = msgspec.msgpack.encode([STARTED + t, events, 0])
                yield MessageLine(numbers[request.pod], payload, f"kv@{pod}@{scene.model}", t=t)
            numbers[request.pod] += 1


def write_capture(path: Path, *scenes: Scene) -> Path:
    records: list[Line] = [Meta(started=STARTED)]
    records += sorted((line for scene in scenes for line in lines(scene)), key=lambda line: line.t)
    path.write_bytes(b"".join(map(encode_line, records)))
    return path


def _rate(scene: Scene, t: float) -> float:
    wave = 1 + scene.swell * math.sin(2 * math.pi * t / scene.seconds + scene.seed)
    return scene.rate * wave * (1.5 if t > scene.flood else 1)


def _first_system(scene: Scene, t: float, systems: list[bytes]) -> bytes:
    system, extra = systems[-1 if t > scene.departure else 0], b"version 2" * (t > scene.edit)
    if scene.stamp < t < scene.unstamp:
        extra = scene.stamp_lead + b"%d " % (t / scene.stamp_seconds)
    return system[: scene.stamp_token] + extra + system[scene.stamp_token :]


def _steps(scene: Scene, events: list[WireEvent], prefill_blocks: int) -> list[list[WireEvent]]:
    """Cut a request's one store into the chunks of its prefill, and a step for each block of its reply."""
    if not events:
        return []
    *removals, store = events
    hashes, size = store["block_hashes"], scene.block_size
    starts = [*range(0, prefill_blocks, scene.chunk_blocks), *range(prefill_blocks, len(hashes))]
    batches = []
    for start, stop in zip(starts, [*starts[1:], len(hashes)], strict=True):
        part: dict[str, Any] = {
            "block_hashes": hashes[start:stop],
            "parent_block_hash": hashes[start - 1] if start else store["parent_block_hash"],
            "token_ids": store["token_ids"][start * size : stop * size],
            "extra_keys": [None] * (stop - start),
        }
        own = [*removals[start:stop], store | part]
        batch = list(own)
        if scene.has_window:
            window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 128}
            batch += [event | {"group_idx": 1} for event in own[:-1]] + [own[-1] | window | {"group_idx": 1}]
        if scene.offloads:
            batch += [event | {"medium": "CPU"} for event in own]
        batches.append(batch)
    return batches
