"""`kvindex demo`."""

import argparse
import asyncio
import json
import os
import shlex
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from app.client import print_ranking
from app.config import add_setting_flags, gather_settings
from app.demo.chats import SYSTEM_PROMPTS
from app.demo.traffic import MODEL, SimulatedPod, Traffic
from app.demo.vocabulary import write_tokenizer
from app.server import run_server
from app.settings import Settings
from indexer import core

_PODS = ("pod-a", "pod-b", "pod-c", "pod-d")
_WARM_UP_REQUESTS = 60
_PAUSE_SECONDS = 0.1
_REPORT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_flags(parser, only=("host", "port"))
    parser.add_argument(
        "--seconds", type=float, metavar="S", help="stop after this long (default: at Ctrl-C)"
    )


def run(flags: argparse.Namespace) -> int:
    given = gather_settings(flags, os.environ)
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="kvindex-demo-"))
        write_tokenizer(Path(folder))
        pods = [SimulatedPod(name) for name in _PODS]
        for pod in pods:
            stack.enter_context(closing(pod.publisher))
        settings = Settings(
            host=given.host,
            port=given.port,
            connect=tuple(pod.publisher.endpoint for pod in pods),
            tokenizer=(f"{MODEL}={folder}",),
            log_level="warning",
        )
        run_server(settings, partial(_drive, pods, flags.seconds))
    return 0


async def _drive(pods: list[SimulatedPod], seconds: float | None, url: str) -> None:
    for pod in pods:
        await asyncio.to_thread(pod.publisher.wait_for_subscriber)
    print(f"kvindex ({core.NAME} core) is serving on {url}, with its API described at {url}/docs")
    print(f"{len(pods)} simulated engines publish KV events to it over ZMQ. Ctrl-C stops it all.", flush=True)
    # The client fails only if the service is stopping.
    with suppress(httpx.TransportError):
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
            traffic = Traffic(client, pods)
            for _ in range(_WARM_UP_REQUESTS):
                await traffic.serve_one()
            _report(traffic, url)
            started = reported = time.monotonic()
            while seconds is None or time.monotonic() - started < seconds:
                await asyncio.sleep(_PAUSE_SECONDS)
                await traffic.serve_one()
                if time.monotonic() - reported > _REPORT_SECONDS:
                    reported = time.monotonic()
                    _report(traffic, url)


def _report(traffic: Traffic, url: str) -> None:
    tally = traffic.tally
    print("\nA recent chat turn, for the model ", end="")
    print_ranking(traffic.telling_ranking())
    print(
        f"\n{tally.exact} of {tally.requests} predictions equalled the engine's own count. "
        f"{tally.cached_tokens / tally.prompt_tokens:.0%} of prompt tokens were cached, "
        f"and {tally.evicted_blocks} blocks evicted."
    )
    body = {"model": MODEL, "messages": [{"role": "system", "content": SYSTEM_PROMPTS[0]}]}
    target, data = shlex.quote(f"{url}/v1/score"), shlex.quote(json.dumps(body))
    print(f"\nAsk it yourself:\ncurl -s {target} -H 'Content-Type: application/json' -d {data}", flush=True)
