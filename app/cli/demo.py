"""`kvindex demo`: a service, simulated engines and traffic, with no network."""

import argparse
import asyncio
import json
import os
import secrets
import shlex
import time
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from kvindex._client import AsyncClient
from kvindex.app.cli.client import TIMEOUT_SECONDS, print_ranking
from kvindex.app.cli.config import KEY_SETTINGS, add_setting_flags, gather_settings
from kvindex.app.cli.serve import run_server
from kvindex.app.process import on_stop_signals
from kvindex.app.settings import Settings
from kvindex.app.tools.captures.recorder import recording
from kvindex.app.tools.demo.traffic import MODEL, SYSTEM_PROMPTS, SimulatedPod, Traffic
from kvindex.app.tools.demo.vocabulary import write_tokenizer
from kvindex.errors import KvindexError, SettingError, UnreachableError
from kvindex.indexer import core
from kvindex.indexer.ingest.sources import parse_connect
from kvindex.masking import mask

_PODS = ("pod-a", "pod-b", "pod-c", "pod-d")
_WARM_UP_REQUESTS = 60
_PAUSE_SECONDS = 0.1
_REPORT_SECONDS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_setting_flags(parser, only=("host", "port"))
    add("--seconds", type=float, metavar="S", help="stop after this long (default: at Ctrl-C)")
    add("--url", help="start no service, but drive the one there; it needs a tokenizer for demo")
    add("--events", metavar="ENDPOINT", help="with --url: where that service listens for engines")
    add(
        "--record",
        dest="capture",
        metavar="FILE",
        type=Path,
        help="write the events and the requests to a new capture",
    )
    add("--copy-to", metavar="ENDPOINT", help="publish there too, from the start: to `kvindex record`, say")


def run(flags: argparse.Namespace) -> int:
    if bool(flags.url) != bool(flags.events):
        raise SettingError("--url and --events go together")
    if flags.capture and flags.capture.exists():
        raise SettingError(f"{flags.capture} exists; give --record a new name")
    flags.copy_to = flags.copy_to and parse_connect(flags.copy_to).endpoint
    given = gather_settings(flags, os.environ)
    with ExitStack() as stack:
        pods = [SimulatedPod(name, flags.events and parse_connect(flags.events).endpoint) for name in _PODS]
        for pod in pods:
            stack.enter_context(closing(pod.publisher))
        if flags.url:
            _drive_another(pods, flags, flags.url.rstrip("/"), next(iter(given.api_key), None))
            return 0
        folder = stack.enter_context(TemporaryDirectory(prefix="kvindex-demo-"))
        write_tokenizer(Path(folder))
        keys = {name: own for name in KEY_SETTINGS if (own := getattr(given, name))}
        if keys:  # The demo's own traffic needs every route.
            keys.setdefault("api_key", (secrets.token_hex(),))
        settings = Settings(
            **keys,
            host=given.host,
            port=given.port,
            connect=tuple(pod.publisher.endpoint for pod in pods),
            tokenizer=(f"{MODEL}={folder}",),
            log_level="warning",
        )
        run_server(settings, partial(_drive_own, pods, flags, next(iter(settings.api_key), None)))
    return 0


def _drive_another(
    pods: list[SimulatedPod], flags: argparse.Namespace, url: str, api_key: str | None
) -> None:
    async def drive() -> None:
        # A signal ends it between two steps, so that a recording can still be drained.
        on_stop_signals((asyncio.current_task() or asyncio.Future()).cancel)
        await _drive(pods, flags, url, api_key)

    try:
        with suppress(KeyboardInterrupt, asyncio.CancelledError):
            asyncio.run(drive())
    except TimeoutError as error:
        raise KvindexError(
            f"cannot drive the service at {url}: {str(error) or 'it applies no events'}"
        ) from None


async def _drive_own(
    pods: list[SimulatedPod], flags: argparse.Namespace, api_key: str | None, url: str
) -> None:
    print(f"kvindex ({core.NAME} core) is serving on {url}, with a dashboard at {url}/ and its API at /docs")
    with suppress(UnreachableError):  # The client fails only if the service is stopping.
        await _drive(pods, flags, url, api_key)


async def _drive(pods: list[SimulatedPod], flags: argparse.Namespace, url: str, api_key: str | None) -> None:
    async with AsyncClient(url, api_key, timeout=TIMEOUT_SECONDS) as client, AsyncExitStack() as exits:
        await client.pods()  # A wrong URL or key shows at once.
        for pod in pods:
            await asyncio.to_thread(pod.publisher.wait_for_subscriber, 10)
        if flags.copy_to:
            await _publish_also(pods, flags.copy_to)
        recorder = None
        if flags.capture:
            settings = Settings(zmq_bind=("tcp://127.0.0.1:*",))
            recorder, _, bound, _ = await exits.enter_async_context(recording(settings, flags.capture))
            await _publish_also(pods, bound[0])
        print(
            f"{len(pods)} simulated engines publish KV events to it over ZMQ. Ctrl-C stops them.", flush=True
        )
        traffic = Traffic(client, pods, recorder)
        for _ in range(_WARM_UP_REQUESTS):
            await traffic.serve_one()
        _report(traffic, url, has_key=bool(api_key))
        started = reported = time.monotonic()
        while flags.seconds is None or time.monotonic() - started < flags.seconds:
            await asyncio.sleep(_PAUSE_SECONDS)
            await traffic.serve_one()
            if time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                _report(traffic, url, has_key=bool(api_key))


async def _publish_also(pods: list[SimulatedPod], endpoint: str) -> None:
    for pod in pods:
        pod.publisher.also_connect(endpoint)
    try:
        for pod in pods:
            await asyncio.to_thread(pod.publisher.wait_for_subscriber, 10)
    except TimeoutError:
        raise KvindexError(f"nothing listens for events at {endpoint}") from None


def _report(traffic: Traffic, url: str, *, has_key: bool) -> None:
    print("\nA recent chat turn, for the model ", end="")
    print_ranking(traffic.telling_ranking())
    print(f"\n{traffic.summary()}")
    body = {"model": MODEL, "messages": [{"role": "system", "content": SYSTEM_PROMPTS[0]}]}
    target, data = shlex.quote(mask(f"{url}/v1/score")), shlex.quote(json.dumps(body))
    headers = "-H 'Content-Type: application/json'" + " -H 'Authorization: Bearer KEY'" * has_key
    print(f"\nAsk it yourself:\ncurl -s {target} {headers} -d {data}", flush=True)
