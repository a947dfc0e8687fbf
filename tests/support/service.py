"""`kvindex serve` as a child process on loopback, with the means to feed it and ask it."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import httpx

from kvindex.app.http_client import client_options
from kvindex.app.tools.publisher import Publisher
from tests.support.closing import Closing

_T = TypeVar("_T")


def wait_for(condition: Callable[[], _T | None], what: str, seconds: float = 60, pause: float = 0.002) -> _T:
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(pause)
    return result


class Child(Closing):
    """A `kvindex` command, with its output in a file."""

    def __init__(self, *arguments: str, environment: Mapping[str, str] | None = None) -> None:
        self._folder = TemporaryDirectory(prefix="kvindex-")
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "kvindex", *arguments],
                env={**os.environ, **(environment or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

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


class RunningService(Child):
    def __init__(
        self, *flags: str, core: str = "compiled", environment: Mapping[str, str] | None = None
    ) -> None:
        listens = "--role=score" not in flags
        super().__init__(
            *("serve", "--port", "0", *["--zmq-bind=tcp://127.0.0.1:*"] * listens, *flags),
            environment={"KVINDEX_CORE": core, **(environment or {})},
        )
        self.url = self.wait_for_line(rf"serving on (\S+) with the {core} core")[1]
        self.endpoint = self.wait_for_line(r"engines can publish to ([^\s\"]+)")[1] if listens else ""
        key = next((flag.partition("=")[2] for flag in flags if flag.startswith("--api-key=")), None)
        self.http = httpx.Client(base_url=self.url, timeout=120, **client_options(key))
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

    def close(self) -> None:
        for publisher in self._publishers:
            publisher.close()
        self.http.close()
        super().close()
