"""Measures tokenizing beside `transformers`, the sidecar's cost, and scores during a huge text.

Exits with status 1 if ids differ or a target is missed.
"""

import argparse
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import msgspec
import uvloop

from bench.meter import Connection, Meter
from kvindex.app.allocator import keep_large_buffers
from kvindex.tokenization.backend import Api, Job, ModelSpec
from kvindex.tokenization.hub import find_folder
from kvindex.tokenization.profiles import FILE_PIPELINE, VLLM_0_36, Choices
from kvindex.tokenization.rendering import render
from kvindex.tokenization.request import parse_request
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.segments import SegmentCache
from kvindex.tokenization.settings import DEFAULT_CACHE_BYTES, TokenizerSettings
from kvindex.tokenization.tokenizer import ModelTokenizer
from tests.support.prose import chat, prose
from tests.support.recorded import SMOL
from tests.support.reference import ask_transformers
from tests.support.service import RunningService, RunningSidecar

MODEL = SMOL
CHATS = 40
TURN_CHARACTERS = 1250
"""About 320 tokens, so that 25 turns make 8k tokens and 101 make 32k."""
SETTLED = VLLM_0_36 & FILE_PIPELINE
"""The profiles that are left once the engines have shown their way."""
SYSTEM = "You are a careful agent."

Chat = list[dict[str, str]]


def _body(messages: Chat) -> bytes:
    return msgspec.json.encode({"model": MODEL, "messages": messages})


def _time_tokenizer(folder: Path, chats: list[Chat], seen_turns: int) -> list[tuple[float, list[int]]]:
    """From parsed messages to ids, as `apply_chat_template` goes, after the earlier turns have been seen."""
    tokenizer, results = ModelTokenizer(folder, ModelSpec(MODEL), SegmentCache(DEFAULT_CACHE_BYTES)), []
    for messages in chats:
        if seen_turns:
            tokenizer.encode(parse_request(_body(messages[:seen_turns])), Choices(SETTLED))
        request, before = parse_request(_body(messages)), time.process_time()
        ids = tokenizer.encode(request, Choices(SETTLED))
        results.append((time.process_time() - before, ids.tolist()))
    return results


async def _time_pool(folder: Path, chats: list[Chat], seen_turns: int) -> float:
    """The same, but from the JSON body, and by way of the pool's thread."""
    tokenizers, seconds = Tokenizers(TokenizerSettings(sources={MODEL: str(folder)})), []
    await tokenizers.describe(MODEL)
    for messages in chats:
        if seen_turns:
            await tokenizers.encode(MODEL, Job(_body(messages[:seen_turns]), None, SETTLED))
        body, before = _body(messages), time.process_time()
        await tokenizers.encode(MODEL, Job(body, None, SETTLED))
        seconds.append(time.process_time() - before)
    await tokenizers.close()
    return median(seconds)


def against_transformers(name: str, folder: Path, turns: int, seen_turns: int, target: int) -> bool:
    """The target for a new chat counts from parsed messages, and that for a next turn from the body."""
    rng = random.Random(turns)
    chats = [chat(rng, turns, TURN_CHARACTERS) for _ in range(CHATS)]
    rounds = []
    for _ in range(3):
        theirs, ours = (
            ask_transformers("time_chat", folder, chats),
            _time_tokenizer(folder, chats, seen_turns),
        )
        if [ids for _, ids in theirs] != [ids for _, ids in ours]:
            sys.exit(f"{name}: our ids differ from those of transformers")
        medians = [median(seconds for seconds, _ in results) for results in (theirs, ours)]
        rounds.append([*medians, uvloop.run(_time_pool(folder, chats, seen_turns))])
    slow, fast, pooled = (1e3 * median(seconds) for seconds in zip(*rounds, strict=True))
    figure = f"{fast:.2f} ms against {slow:.1f}: {slow / fast:.0f} times less"
    figure += f". With JSON decoding and the thread, {pooled:.2f} ms: {slow / pooled:.0f} times"
    tokens = median(len(ids) for _, ids in ours)
    holds = slow / (pooled if seen_turns else fast) >= target
    return _report(f"{name} ({tokens:,.0f} tokens)", figure, f"{target} times", holds)


def _as_kind(api: Api, messages: Chat) -> bytes:
    """The chat as an agent would send it on this route."""
    if api is Api.RESPONSES:
        kinds = {"assistant": "output_text"}
        items = [
            {"type": "message", "role": m["role"]}
            | {"content": [{"type": kinds.get(m["role"], "input_text"), "text": m["content"]}]}
            for m in messages
        ]
        return msgspec.json.encode({"model": MODEL, "instructions": SYSTEM, "input": items})
    if api is Api.MESSAGES:
        blocks = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return msgspec.json.encode({"model": MODEL, "max_tokens": 64, "system": SYSTEM, "messages": blocks})
    return _body([{"role": "system", "content": SYSTEM}, *messages])


def against_a_chat(folder: Path, api: Api) -> bool:
    """From JSON to ids, for a model whose profile is settled. The two kinds take turns."""
    rng = random.Random(0)
    chats = [chat(rng, 101, TURN_CHARACTERS) for _ in range(CHATS)]
    seconds: dict[Api, list[float]] = {Api.CHAT: [], api: []}
    for _ in range(3):
        spec = ModelSpec(MODEL)
        tokenizers = {
            kind: ModelTokenizer(folder, spec, SegmentCache(DEFAULT_CACHE_BYTES)) for kind in seconds
        }
        for messages in chats:
            ids = []
            for kind, tokenizer in tokenizers.items():
                render(tokenizer, Job(_as_kind(kind, messages[:-2]), kind, SETTLED))
                job, before = Job(_as_kind(kind, messages), kind, SETTLED), time.process_time()
                ids.append(render(tokenizer, job).ids)
                seconds[kind].append(time.process_time() - before)
            if ids[0] != ids[1]:
                sys.exit(f"{api}: the ids differ from those of the chat")
    plain, other = (1e3 * median(each) for each in seconds.values())
    figure = f"{other:.2f} ms against {plain:.2f} as a chat: {other / plain:.2f} times"
    return _report(f"The next turn as a {api.title()} request", figure, "1.3 times", other <= 1.3 * plain)


def sidecar_cost(folder: Path, socket: Path) -> bool:
    """The segment cache is off on both sides, so that every request is tokenized in full."""
    flags = (f"--tokenizer={MODEL}={folder}", "--tokenizer-cache-bytes=0")
    bodies = [_body(chat(random.Random(seed), 25, TURN_CHARACTERS)) for seed in range(CHATS)]
    with (
        RunningService(*flags) as alone,
        RunningSidecar(socket, *flags) as sidecar,
        RunningService(f"--tokenizer={MODEL}={folder}", f"--tokenizer-socket={socket}") as paired,
    ):
        sides = [(alone, Meter(alone.process.pid)), (paired, Meter(paired.process.pid, sidecar.process.pid))]
        rounds = [
            [meter.seconds_per_request(f"{each.url}/v1/score", bodies) for each, meter in sides]
            for _ in range(6)
        ]
    without, through = (1e3 * median(seconds) for seconds in zip(*rounds[1:], strict=True))
    figure = f"{through - without:.2f} ms ({through:.2f} against {without:.2f})"
    return _report(
        "CPU that the sidecar adds to an 8k-token score", figure, "under 1 ms", through - without < 1
    )


def sidecar_memory(folder: Path, socket: Path) -> bool:
    """Enough new prompts to fill the segment cache several times, from four clients at once."""
    rng = random.Random(0)
    bodies = [_body(chat(rng, 313, TURN_CHARACTERS)) for _ in range(150)]
    bodies += [msgspec.json.encode({"prompt": prose(rng, 440_000)}) for _ in range(150)]
    with (
        RunningSidecar(socket) as sidecar,
        RunningService(f"--tokenizer={MODEL}={folder}", f"--tokenizer-socket={socket}") as service,
        ThreadPoolExecutor(4) as clients,
    ):
        replies = list(clients.map(lambda body: service.http.post("/v1/score", content=body).json(), bodies))
        peak = Meter(sidecar.process.pid).peak_resident_bytes() / 2**20
    tokens = median(reply["prompt_tokens"] for reply in replies)
    name = f"The sidecar's peak memory ({tokens:,.0f} tokens a prompt)"
    return _report(name, f"{peak:.0f} MiB", "under 300 MiB", peak < 300)


def scores_beside_a_huge_text(folder: Path) -> bool:
    """If scores waited for the huge text, the slowest would take about as long as that does."""
    rng = random.Random(0)
    small = _body(chat(rng, 3, TURN_CHARACTERS))
    huge = [msgspec.json.encode({"prompt": prose(rng, 4_400_000)}) for _ in range(10)]
    with RunningService(f"--tokenizer={MODEL}={folder}") as service, ThreadPoolExecutor(1) as thread:
        with Connection(f"{service.url}/v1/score") as quick, Connection(f"{service.url}/v1/score") as slow:
            quiet = [quick.time_request(small) for _ in range(1000)]
            running, busy = thread.submit(lambda: [slow.time_request(body) for body in huge]), []
            while not running.done():
                busy.append(quick.time_request(small))
        tokens = service.http.post("/v1/score", content=huge[0]).json()["prompt_tokens"]
    text, p99 = 1e3 * median(running.result()), 1e3 * quantiles(busy, n=100)[98]
    figure = f"median {1e3 * median(busy):.2f} ms ({1e3 * median(quiet):.2f} when idle)"
    figure += f", p99 {p99:.1f}, worst {1e3 * max(busy):.1f}"
    name = f"Latency of a 1k-token chat while {tokens:,} tokens take {text:.0f} ms"
    return _report(name, figure, "p99 under a tenth of that", p99 < text / 10)


def _report(name: str, figure: str, target: str, holds: bool) -> bool:
    print(f"| {name} | {figure} | {target}{'' if holds else ': MISSED'} |", flush=True)
    return holds


def main() -> int:
    keep_large_buffers()  # As the service does.
    folder = find_folder(MODEL)
    with TemporaryDirectory() as scratch:
        rows = {
            "new-chat": partial(against_transformers, "A new chat", folder, 25, seen_turns=0, target=20),
            "next-turn": partial(
                against_transformers, "The next turn of a chat", folder, 101, seen_turns=99, target=100
            ),
            "responses": partial(against_a_chat, folder, Api.RESPONSES),
            "messages": partial(against_a_chat, folder, Api.MESSAGES),
            "sidecar-cost": partial(sidecar_cost, folder, Path(scratch, "socket")),
            "sidecar-memory": partial(sidecar_memory, folder, Path(scratch, "socket")),
            "huge-text": partial(scores_beside_a_huge_text, folder),
        }
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument(
            "--only", nargs="+", choices=list(rows), default=list(rows), help="the rows to run"
        )
        chosen = parser.parse_args().only
        print("| what | measured | target |\n|---|---|---|")
        results = [rows[name]() for name in chosen]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
