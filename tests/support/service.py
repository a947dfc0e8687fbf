"""The service on loopback, as a child process or on a thread, with the means to feed it and ask it."""

import argparse
import asyncio
import os
import re
import signal
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import httpx
import uvloop

from kvindex.app.cli.config import add_setting_flags, gather_settings
from kvindex.app.runtime import Runtime
from kvindex.app.tools.publisher import Publisher
from tests.support.closing import Closing
from tests.support.launcher import launch
from tests.support.ports import free_endpoint

_T = TypeVar("_T")


def wait_for(condition: Callable[[], _T | None], what: str, seconds: float = 60, pause: float = 0.002) -> _T:
    """Poll until the condition gives something true, and return that. A long wait polls less often."""
    started = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - started) > seconds:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(max(pause, min(waited / 4, 0.1)))
    return result


class Child(Closing):
    """A `kvindex` command, with its output in a file."""

    def __init__(self, *arguments: str, environment: Mapping[str, str] | None = None) -> None:
        self._folder = TemporaryDirectory(prefix="kvindex-")
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log, Path(os.devnull).open("rb") as nothing:
            self.process = launch(arguments, environment or {}, nothing, log, log)

    @property
    def log(self) -> str:
        return self._log.read_text()

    def wait_for_line(self, pattern: str) -> re.Match[str]:
        def search() -> re.Match[str] | None:
            has_ended = self.process.poll() is not None
            match = re.search(pattern, self.log, re.MULTILINE)
            if has_ended and not match:
                raise RuntimeError(f"kvindex ended with status {self.process.returncode}:\n{self.log}")
            return match

        try:
            return wait_for(search, f"a line like {pattern!r}", pause=0.02)
        except BaseException:
            self.process.kill()
            raise

    def close(self) -> None:
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.wait(20)
        finally:
            self.process.kill()
            self._folder.cleanup()


class RunningSidecar(Child):
    def __init__(self, socket: Path, *flags: str) -> None:
        super().__init__("tokenizer-server", "--socket", str(socket), *flags)
        self.wait_for_line("tokenizing on")


class ServiceClient(Closing):
    """A running service, as its engines and its callers reach it."""

    def _connect(self, url: str, endpoint: str, flags: Sequence[str]) -> None:
        self.url, self.endpoint = url, endpoint
        key = next((flag.partition("=")[2] for flag in flags if flag.startswith("--api-key=")), None)
        self.http = httpx.Client(
            base_url=url,
            timeout=120,
            trust_env=False,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            # Loading the system's certificates takes longer than many a test.
            verify=ssl.create_default_context()
            if "https" in url
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )
        self._publishers: list[Publisher] = []

    def publisher(self, topic: str, rank: int = 0) -> Publisher:
        """An engine's socket, connected and subscribed to."""
        publisher = Publisher(topic, connect=self.endpoint, rank=rank)
        self._publishers.append(publisher)
        publisher.wait_for_subscriber()
        return publisher

    def pods(self) -> list[dict[str, Any]]:
        pods: list[dict[str, Any]] = self.http.get("/v1/pods").raise_for_status().json()["pods"]
        return pods

    def wait_for_pod(self, pod: str, **expected: object) -> dict[str, Any]:
        """The pod's row, once its fields have the expected values."""
        wanted = {"pod": pod, **expected}.items()
        return wait_for(
            lambda: next((row for row in self.pods() if wanted <= row.items()), None), str(wanted)
        )

    def metric(self, name: str) -> float:
        """The sum over all its labels."""
        lines = self.http.get("/metrics").raise_for_status().text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{")))

    def score(self, **body: object) -> dict[str, Any]:
        reply: dict[str, Any] = self.http.post("/v1/score", json=body).raise_for_status().json()
        return reply

    def _disconnect(self) -> None:
        for publisher in self._publishers:
            publisher.close()
        self.http.close()


def _on_loopback(flags: Sequence[str]) -> list[str]:
    return ["--port=0", *[f"--zmq-bind={free_endpoint()}"] * ("--role=score" not in flags), *flags]


class RunningService(Child, ServiceClient):
    """`kvindex serve` as a child process, for tests of its signals, log, memory or exit status."""

    def __init__(
        self, *flags: str, core: str = "compiled", environment: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(
            "serve", *_on_loopback(flags), environment={"KVINDEX_CORE": core, **(environment or {})}
        )
        url = self.wait_for_line(rf"serving on (\S+) with the {core} core")[1]
        listens = "--role=score" not in flags
        self._connect(
            url, self.wait_for_line(r"engines can publish to ([^\s\"]+)")[1] if listens else "", flags
        )

    def close(self) -> None:
        self._disconnect()
        super().close()


class ThreadService(ServiceClient):
    """The service on a thread of this process, where patched constants and the chosen core apply to it.

    Its log goes to this process's, and a start that fails raises the service's own error. gRPC shares
    one poller among a process's event loops, so a test with `--grpc-port` or a sidecar needs RunningService.
    """

    def __init__(self, *flags: str) -> None:
        parser = argparse.ArgumentParser()
        add_setting_flags(parser)
        settings = gather_settings(parser.parse_args(_on_loopback(flags)), {})
        self._stop: Future[None] = Future()
        started: Future[Runtime] = Future()

        async def serve() -> None:
            async with Runtime(settings) as runtime:
                started.set_result(runtime)
                await asyncio.wrap_future(self._stop)

        thread = ThreadPoolExecutor(1, "service")
        self._ended = thread.submit(uvloop.run, serve())
        thread.shutdown(wait=False)
        either: list[Future[Any]] = [started, self._ended]
        wait(either, return_when=FIRST_COMPLETED)
        if not started.done():
            self._ended.result()
        runtime = started.result()
        self.grpc_port = runtime.grpc_port
        self._connect(runtime.url, next(iter(runtime.event_endpoints), ""), flags)

    def stop(self) -> None:
        """Stops the service but not its engines, and raises whatever ended it early."""
        if not self._stop.done():
            self._stop.set_result(None)
        self._ended.result(60)

    def close(self) -> None:
        self._disconnect()
        self.stop()
