"""`kvindex demo`: a service, simulated engines and traffic, with no network."""

import argparse
import asyncio
import json
import os
import shlex
import time
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx

from kvindex.app.cli.client import print_ranking
from kvindex.app.cli.config import add_setting_flags, gather_settings
from kvindex.app.cli.serve import run_server
from kvindex.app.http_client import client_options
from kvindex.app.process import on_stop_signals
from kvindex.app.settings import Settings
from kvindex.app.tools.captures.recorder import Recorder, recording
from kvindex.app.tools.demo.chats import SYSTEM_PROMPTS
from kvindex.app.tools.demo.traffic import MODEL, SimulatedPod, Traffic
from kvindex.app.tools.demo.vocabulary import write_tokenizer
from kvindex.errors import KvindexError, SettingError
from kvindex.indexer import core
from kvindex.indexer.ingest.sources import parse_connect
from kvindex.masking import mask

_PODS = ("pod-a", "pod-b", "pod-c", "pod-d")
_WARM_UP_REQUESTS = 60
_PAUSE_SECONDS = 0.1
_REPORT_SECONDS = 10


class _DemoOptions(NamedTuple):
    """How long the demo runs, and where else its events go."""

    seconds: float | None
    capture: Path | None
    copy_to: str | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_setting_flags(parser, only=("host", "port"))
    parser.add_argument(
        "--seconds", type=float, metavar="S", help="stop after this long (default: at Ctrl-C)"
    )
    parser.add_argument(
        "--url", help="start no service, but drive the one there; it needs a tokenizer for demo"
    )
    parser.add_argument(
        "--events", metavar="ENDPOINT", help="with --url: where that service listens for engines"
    )
    parser.add_argument(
        "--record", metavar="FILE", type=Path, help="write the events and the requests to a new capture"
    )
    parser.add_argument(
        "--copy-to", metavar="ENDPOINT", help="publish there too, from the start: to `kvindex record`, say"
    )


def run(flags: argparse.Namespace) -> int:
    if bool(flags.url) != bool(flags.events):
        raise SettingError("--url and --events go together")
    if flags.record and flags.record.exists():
        raise SettingError(f"{flags.record} exists; give --record a new name")
    copy_to = flags.copy_to and parse_connect(flags.copy_to).endpoint
    options = _DemoOptions(flags.seconds, flags.record, copy_to)
    given = gather_settings(flags, os.environ)
    with ExitStack() as stack:
        pods = [SimulatedPod(name, flags.events and parse_connect(flags.events).endpoint) for name in _PODS]
        for pod in pods:
            stack.enter_context(closing(pod.publisher))
        if flags.url:
            _drive_another(pods, options, flags.url.rstrip("/"), given.api_key)
            return 0
        folder = stack.enter_context(TemporaryDirectory(prefix="kvindex-demo-"))
        write_tokenizer(Path(folder))
        settings = Settings(
            host=given.host,
            port=given.port,
            connect=tuple(pod.publisher.endpoint for pod in pods),
            tokenizer=(f"{MODEL}={folder}",),
            log_level="warning",
        )
        run_server(settings, partial(_drive_own, pods, options))
    return 0


def _drive_another(pods: list[SimulatedPod], options: _DemoOptions, url: str, api_key: str | None) -> None:
    async def drive() -> None:
        # A signal ends it between two steps, so that a recording can still be drained.
        on_stop_signals((asyncio.current_task() or asyncio.Future()).cancel)
        await _drive(pods, options, url, api_key)

    try:
        with suppress(KeyboardInterrupt, asyncio.CancelledError):
            asyncio.run(drive())
    except httpx.HTTPStatusError as error:
        raise KvindexError(
            f"{url} answered {error.response.status_code}: {error.response.text:.300}"
        ) from None
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        raise KvindexError(
            f"cannot drive the service at {url}: {str(error) or 'it applies no events'}"
        ) from None


async def _drive_own(pods: list[SimulatedPod], options: _DemoOptions, url: str) -> None:
    print(f"kvindex ({core.NAME} core) is serving on {url}, with a dashboard at {url}/ and its API at /docs")
    with suppress(httpx.TransportError):  # The client fails only if the service is stopping.
        await _drive(pods, options, url, None)


async def _drive(pods: list[SimulatedPod], options: _DemoOptions, url: str, api_key: str | None) -> None:
    access = client_options(api_key)
    async with httpx.AsyncClient(base_url=url, timeout=90, **access) as client, AsyncExitStack() as exits:
        (await client.get("/readyz")).raise_for_status()
        for pod in pods:
            await asyncio.to_thread(pod.publisher.wait_for_subscriber, 10)
        if options.copy_to:
            await _publish_also(pods, options.copy_to)
        recorder = await _start_recording(pods, options.capture, exits) if options.capture else None
        print(
            f"{len(pods)} simulated engines publish KV events to it over ZMQ. Ctrl-C stops them.", flush=True
        )
        traffic = Traffic(client, pods, recorder)
        for _ in range(_WARM_UP_REQUESTS):
            await traffic.serve_one()
        _report(traffic, url)
        started = reported = time.monotonic()
        while options.seconds is None or time.monotonic() - started < options.seconds:
            await asyncio.sleep(_PAUSE_SECONDS)
            await traffic.serve_one()
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                _report(traffic, url)


async def _start_recording(pods: list[SimulatedPod], capture: Path, exits: AsyncExitStack) -> Recorder:
    live = await exits.enter_async_context(recording(Settings(zmq_bind=("tcp://127.0.0.1:*",)), capture))
    await _publish_also(pods, live.bound[0])
    return live.recorder


async def _publish_also(pods: list[SimulatedPod], endpoint: str) -> None:
    for pod in pods:
        pod.publisher.also_connect(endpoint)
    try:
        for pod in pods:
            await asyncio.to_thread(pod.publisher.wait_for_subscriber, 10)
    except TimeoutError:
        raise KvindexError(f"nothing listens for events at {endpoint}") from None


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
    target, data = shlex.quote(mask(f"{url}/v1/score")), shlex.quote(json.dumps(body))
    print(f"\nAsk it yourself:\ncurl -s {target} -H 'Content-Type: application/json' -d {data}", flush=True)
