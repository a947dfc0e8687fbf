"""The two servers behind one interface. Each gets the same messages, and is asked in its own words."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import httpx
import msgspec

from bench.meter import Meter
from bench.workloads import MODEL, Message, Workload
from kvindex._bodies import PACKED
from kvindex.app.tools.publisher import Publisher
from tests.support.dynamo import RunningDynamo
from tests.support.service import RunningService, wait_for

_POLL_SECONDS = 0.1


class Contender:
    name: str
    path: str
    _model_field: str

    def __init__(self, server: RunningService | RunningDynamo, engines: Mapping[str, Publisher]) -> None:
        self.url = server.url + self.path
        self.meter = Meter(server.process.pid)
        self._http: httpx.Client = server.http
        self._engines = engines

    @classmethod
    def launch(cls, endpoints: Sequence[str], block_size: int) -> RunningService | RunningDynamo:
        raise NotImplementedError

    def holders(self, prompt: Sequence[int]) -> dict[str, int]:
        """Each pod's match."""
        raise NotImplementedError

    def body(self, prompt: Sequence[int]) -> bytes:
        return msgspec.json.encode({self._model_field: MODEL, "token_ids": prompt})

    def send(self, message: Message) -> None:
        self._engines[message.pod].socket.send_multipart(message.frames)

    def wait_for_all(self, marker: Sequence[int]) -> None:
        """Until every pod holds the prompt that its last message stores."""
        wait_for(lambda: len(self.holders(marker)) == len(self._engines), "ingest", 900, _POLL_SECONDS)

    def _ask(self, prompt: Sequence[int]) -> Any:
        headers = {"Content-Type": "application/json"}
        return (
            self._http.post(self.path, content=self.body(prompt), headers=headers).raise_for_status().json()
        )


class Kvindex(Contender):
    name, path, _model_field = "kvindex", "/v1/score", "model"

    @classmethod
    def launch(cls, endpoints: Sequence[str], block_size: int) -> RunningService:
        return RunningService(*(f"--connect={endpoint}" for endpoint in endpoints))

    def holders(self, prompt: Sequence[int]) -> dict[str, int]:
        return {row["pod"]: row["cached_tokens"] for row in self._ask(prompt)["pods"]}

    def holders_of_packed(self, body: bytes) -> dict[str, int]:
        reply = self._http.post(self.path, content=body, headers={"Content-Type": PACKED})
        return {row["pod"]: row["cached_tokens"] for row in reply.raise_for_status().json()["pods"]}


class Dynamo(Contender):
    name, path, _model_field = "Dynamo", "/query", "model_name"

    @classmethod
    def launch(cls, endpoints: Sequence[str], block_size: int) -> RunningDynamo:
        workers = ",".join(f"{number}={endpoint}" for number, endpoint in enumerate(endpoints))
        return RunningDynamo(f"--block-size={block_size}", f"--model-name={MODEL}", f"--workers={workers}")

    def holders(self, prompt: Sequence[int]) -> dict[str, int]:
        pods = list(self._engines)
        return {pods[int(number)]: ranks["0"] for number, ranks in self._ask(prompt)["scores"].items()}


@contextmanager
def running(kind: type[Contender], load: Workload) -> Iterator[Contender]:
    """A new process with default settings, subscribed to a socket for each of the workload's pods."""
    with ExitStack() as exits:
        engines = {pod: exits.enter_context(closing(Publisher(""))) for pod in load.last_seq}
        server = kind.launch([engine.endpoint for engine in engines.values()], load.block_size)
        exits.callback(server.close)
        for engine in engines.values():
            engine.wait_for_subscriber()
        yield kind(server, engines)
