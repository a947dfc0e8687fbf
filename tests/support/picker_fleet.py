"""Simulated engines for a picker to choose from: they publish to kvindex, and serve vLLM's load metrics."""

import json
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from kvindex.app.tools.engine import SimulatedEngine, WireEvent
from tests.support.closing import Closing
from tests.support.picker import RunningPicker
from tests.support.recorded import SMOL
from tests.support.service import RunningService, wait_for

MODEL = SMOL
_NUM_BLOCKS = 16_384


class Turn(NamedTuple):
    pod: str
    prefill_pod: str | None
    prompt_tokens: int
    cached_tokens: int
    """On the pod that prefilled."""


class _LoadServer(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _LoadHandler)
        self.waiting_requests = 0
        self.readers = 0
        """Connections that have come back for more, and so have taken in their first answer."""


class _LoadHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: _LoadServer
    _reads = 0

    def do_GET(self) -> None:
        self._reads += 1
        self.server.readers += self._reads == 2
        waiting = self.server.waiting_requests
        gauges = {"num_requests_waiting": waiting, "num_requests_running": 0, "kv_cache_usage_perc": 0}
        text = "".join(f"# TYPE vllm:{name} gauge\nvllm:{name} {value}\n" for name, value in gauges.items())
        self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())


class SimulatedPod:
    def __init__(self, service: RunningService, role: str) -> None:
        self.load = _LoadServer()
        threading.Thread(target=self.load.serve_forever, args=(0.05,), daemon=True).start()
        port = str(self.load.server_port)
        self.name = f"127.0.0.1:{port}"
        self.listing = {"name": port, "address": "127.0.0.1", "port": port, "labels": {"llm-d.ai/role": role}}
        self.engine = SimulatedEngine(_NUM_BLOCKS)
        self._service = service
        self._publisher = service.publisher(f"kv@{self.name}@{MODEL}")
        self.serve(range(self.engine.block_size))  # Its first event makes it known.

    def serve(self, prompt: Sequence[int]) -> int:
        """Returns the cached tokens, once kvindex has the events."""
        cached_tokens, events = self.engine.serve(prompt)
        self.publish(events)
        return cached_tokens

    def publish(self, events: Sequence[WireEvent]) -> None:
        self._service.wait_for_pod(self.name, last_seq=self._publisher.publish(events))

    def close(self) -> None:
        self.load.shutdown()
        self.load.server_close()


class Fleet(Closing):
    """A kvindex, and a pod for each role."""

    def __init__(self, roles: Sequence[str], *flags: str) -> None:
        with ExitStack() as exits:
            self.service = exits.enter_context(RunningService(*flags))
            self.pods: dict[str, SimulatedPod] = {}
            for role in roles:
                pod = SimulatedPod(self.service, role)
                exits.callback(pod.close)
                self.pods[pod.name] = pod
            self._exits = exits.pop_all()

    @property
    def endpoints(self) -> list[Mapping[str, object]]:
        return [pod.listing for pod in self.pods.values()]

    @contextmanager
    def picker(
        self, config: Mapping[str, Any], environment: Mapping[str, str] | None = None
    ) -> Iterator[RunningPicker]:
        """One that has read every pod's load. Until then, it prefers the pods that it has read."""
        before = {pod.load: pod.load.readers for pod in self.pods.values()}
        with RunningPicker(config, self.endpoints, environment) as picker:
            wait_for(lambda: all(load.readers > count for load, count in before.items()), "the loads")
            yield picker

    def token_ids(self, body: Mapping[str, Any]) -> list[int]:
        """Simulated engines have no tokenizer, so they borrow kvindex's."""
        ids: list[int] = (
            self.service.http.post("/v1/tokenize", json=body).raise_for_status().json()["token_ids"]
        )
        return ids

    def complete(self, picker: RunningPicker, body: Mapping[str, Any], reports_cache: bool = True) -> Turn:
        """A request's whole way: picked, served, and answered back through the picker."""
        ids = self.token_ids(body)
        with picker.gateway.route(body) as exchange:
            cached_tokens = self.pods[exchange.pod].serve(ids)
            if exchange.prefill_pod:
                cached_tokens = self.pods[exchange.prefill_pod].serve(ids)
            details = {"cached_tokens": cached_tokens} if reports_cache else None
            usage = {"prompt_tokens": len(ids), "completion_tokens": 1, "prompt_tokens_details": details}
            reply = json.dumps({"choices": [], "usage": usage}).encode()
            if body.get("stream"):
                events = b'{"choices": [{"text": "Yes"}], "usage": null}', reply, b"[DONE]"
                exchange.respond("text/event-stream", [b"data: %s\n\n" % event for event in events])
            else:
                exchange.respond("application/json", [reply])
        return Turn(exchange.pod, exchange.prefill_pod, len(ids), cached_tokens)
