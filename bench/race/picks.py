"""Held picks and their releases, against the reservations of Dynamo's selection service."""

import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import count

import msgspec

from bench.meter import Connection, Meter
from bench.race import floor
from bench.race.contenders import Dynamo, Kvindex
from bench.race.rounds import FLOOR, Figures, no_figures
from bench.workloads import MODEL, Workload, pod_names
from kvindex.app.tools.publisher import Publisher
from tests.support.dynamo import RunningDynamo
from tests.support.service import RunningService, wait_for

PICK = "a pick and its release, µs"
FLEETS = 8, 256, 1000
SYSTEM_TOKENS, PROMPT_TOKENS = 2048, 8192
RUNNING_A_POD, MOST_RUNNING = 2, 400

_TURNS, _TURN_SECONDS = 6, 0.15
_OUR_BODY = b'{"model":"%b","token_ids":%%b,"hold_seconds":600,"limit":0}' % MODEL.encode()


class Picker:
    """One server, and the requests that are running on its fleet."""

    name: str
    path: str

    def __init__(self, url: str, meter: Meter, prompt: Sequence[int]) -> None:
        self.meter = meter
        self.connection = Connection(url + self.path)
        self.running: deque[tuple[object, str]] = deque()
        """Each request's pod, and the path that ends it."""
        self._numbers = count()
        parts = prompt[:SYSTEM_TOKENS], prompt[SYSTEM_TOKENS + 1 :]
        self._system, self._rest = (msgspec.json.encode(part)[1:-1] for part in parts)

    @classmethod
    def launch(cls, engines: Mapping[str, Publisher], block_size: int) -> RunningService | RunningDynamo:
        raise NotImplementedError

    def pick(self, number: int, ids: bytes) -> tuple[object, str, int]:
        """Return the pod, the path that ends the request, and the pod's cached tokens."""
        raise NotImplementedError

    def start_request(self) -> int:
        """Route a prompt that is new after the system prompt, and return the picked pod's cached tokens."""
        number = next(self._numbers)
        pod, path, cached_tokens = self.pick(number, b"[%b,%d,%b]" % (self._system, number, self._rest))
        self.running.append((pod, path))
        return cached_tokens

    def end_request(self) -> None:
        self.connection.delete(self.running.popleft()[1])

    def seconds_a_pick(self) -> float:
        picks, before = 0, self.meter.cpu_seconds()
        while (spent := self.meter.cpu_seconds() - before) < _TURN_SECONDS:
            for _ in range(10):
                if self.start_request() != SYSTEM_TOKENS:
                    sys.exit(f"{self.name} does not count the system prompt")
                self.end_request()
                picks += 1
        return spent / picks


class OurPicker(Picker):
    name, path = Kvindex.name, "/v1/route"

    @classmethod
    def launch(cls, engines: Mapping[str, Publisher], block_size: int) -> RunningService:
        return RunningService(*(f"--connect={engine.endpoint}" for engine in engines.values()))

    def pick(self, number: int, ids: bytes) -> tuple[object, str, int]:
        reply = msgspec.json.decode(self.connection.ask(_OUR_BODY % ids))
        return reply["pod"], f"/v1/claims/{reply['claim_id']}", reply["cached_tokens"]


class _NoPicker(Picker):
    """Sends kvindex's requests to a server that drops them."""

    name, path = FLOOR, ""

    def pick(self, number: int, ids: bytes) -> tuple[object, str, int]:
        self.connection.ask(_OUR_BODY % ids)
        return number, f"/v1/claims/{number:022}", SYSTEM_TOKENS


class DynamosPicker(Picker):
    name, path = Dynamo.name, "/select_and_reserve"

    @classmethod
    def launch(cls, engines: Mapping[str, Publisher], block_size: int) -> RunningDynamo:
        server = RunningDynamo(module="select_service")
        for number, (pod, engine) in enumerate(engines.items()):
            worker = {"worker_id": number, "model_name": MODEL, "endpoint": f"http://{pod}"}
            events = {"block_size": block_size, "kv_events_endpoints": {"0": engine.endpoint}}
            server.http.post("/workers", json=worker | events).raise_for_status()
        return server

    def pick(self, number: int, ids: bytes) -> tuple[object, str, int]:
        body = b'{"model_name":"%b","token_ids":%b,"selection_id":"s%d"}' % (MODEL.encode(), ids, number)
        reply = msgspec.json.decode(self.connection.ask(body))
        return reply["worker_id"], f"/reservations/s{number}", reply["overlap"]["longest_matched"]


def race_picks(num_pods: int, rounds: int) -> Figures:
    figures, load = no_figures(), Workload(16)
    prompt = load.tokens(PROMPT_TOKENS)
    for pod in pod_names(num_pods):
        load.store(pod, prompt[:SYSTEM_TOKENS])
    for number in range(rounds):
        with ExitStack() as exits:
            kinds = (OurPicker, DynamosPicker)[:: -1 if number % 2 else 1]
            pickers = [exits.enter_context(_busy(kind, load, prompt)) for kind in kinds]
            pickers.append(idle := _NoPicker(*exits.enter_context(floor.sink()), prompt))
            exits.enter_context(idle.connection)
            seconds = [[picker.seconds_a_pick() for picker in pickers] for _ in range(_TURNS)]
            for picker, own in zip(pickers, zip(*seconds, strict=True), strict=True):
                _check_spread(picker, num_pods)
                figures[PICK][picker.name].append(1e6 * sum(own) / _TURNS)
    return figures


@contextmanager
def _busy(kind: type[Picker], load: Workload, prompt: Sequence[int]) -> Iterator[Picker]:
    """A new process whose pods all hold the system prompt, and have their requests running."""
    with ExitStack() as exits:
        engines = {pod: exits.enter_context(closing(Publisher(""))) for pod in load.last_seq}
        server = exits.enter_context(closing(kind.launch(engines, load.block_size)))
        for engine in engines.values():
            engine.wait_for_subscriber()
        for message in load.messages:
            engines[message.pod].socket.send_multipart(message.frames)
        meter = Meter(server.process.pid)
        wait_for(meter.is_idle, "the events to be applied", 120)
        picker = kind(server.url, meter, prompt)
        exits.enter_context(picker.connection)
        for _ in range(min(RUNNING_A_POD * len(engines), MOST_RUNNING)):
            picker.start_request()
        yield picker


def _check_spread(picker: Picker, num_pods: int) -> None:
    most = max(Counter(pod for pod, _ in picker.running).values(), default=0)
    if most > len(picker.running) / num_pods + 3:
        sys.exit(f"{picker.name} has put {most} of {len(picker.running)} requests on one of {num_pods} pods")
