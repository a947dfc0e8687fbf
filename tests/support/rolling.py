"""A rolling restart of two replicas, under callers that keep their connections and follow `/readyz`."""

import http.client
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

from tests.support.ports import free_port
from tests.support.service import RunningService, wait_for
from tests.support.wire import PROMPT, stored

_BODY = json.dumps({"token_ids": PROMPT})


def _status(
    connection: http.client.HTTPConnection, method: str, path: str, body: str | None = None
) -> tuple[int, bytes]:
    """It connects if the last reply said to close, and never tries again."""
    connection.request(method, path, body)
    response = connection.getresponse()
    return response.status, response.read()


class _Balancer:
    """Knows which ports are ready, a little late, as a real one does."""

    def __init__(self, ports: list[int]) -> None:
        self.ports, self.ready = ports, list[int]()
        self.stopped = threading.Event()

    def probe(self) -> None:
        while not self.stopped.wait(0.1):
            self.ready = [port for port in self.ports if self._is_ready(port)]

    def _is_ready(self, port: int) -> bool:
        with (
            closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection,
            suppress(OSError),
        ):
            return _status(connection, "GET", "/readyz")[0] == 200
        return False

    def call(self, number: int, outcomes: Counter[str]) -> None:
        """One caller. Only a new connection goes by readiness; an open one stays where it is."""
        while not self.stopped.is_set():
            ready = self.ready or self.ports
            with closing(
                http.client.HTTPConnection("127.0.0.1", ready[number % len(ready)], timeout=30)
            ) as connection:
                while not self.stopped.is_set():
                    try:
                        status, reply = _status(connection, "POST", "/v1/score", _BODY)
                    except (OSError, http.client.HTTPException) as error:
                        outcomes[type(error).__name__] += 1
                        break
                    outcomes[
                        "answered" if b'"cached_tokens":16' in reply else f"{status} without the hit"
                    ] += 1
                    if connection.sock is None:
                        break


def roll(store: str, num_callers: int, drain_seconds: float) -> tuple[Counter[str], list[int]]:
    """Restart each replica in turn. Returns the requests' outcomes, and the old replicas' exit statuses."""
    ports, statuses = [free_port(), free_port()], []
    balancer, outcomes = _Balancer(ports), [Counter[str]() for _ in range(num_callers)]
    with ExitStack() as exits, ThreadPoolExecutor(num_callers + 1) as threads:

        def start(number: int, has_peer: bool = True) -> RunningService:
            peer = [f"--snapshot-peer=http://127.0.0.1:{ports[1 - number]}"] * (
                has_peer and store == "memory"
            )
            flags = f"--port={ports[number]}", f"--store={store}", f"--drain-seconds={drain_seconds}", *peer
            replica = exits.enter_context(RunningService(*flags))
            wait_for(lambda: ports[number] in balancer.ready, "the new replica")
            return replica

        def answers_more() -> None:
            before = sum(each["answered"] for each in outcomes)
            wait_for(
                lambda: sum(each["answered"] for each in outcomes) > before + 20 * num_callers, "answers"
            )

        try:
            work = [threads.submit(balancer.probe)]
            first = start(0, has_peer=False)
            first.wait_for_pod("a", last_seq=first.publisher("kv@a@m").publish([stored()]))
            replicas = [first, start(1)]
            work += [threads.submit(balancer.call, *each) for each in enumerate(outcomes)]
            for number, old in enumerate(replicas):
                answers_more()
                old.process.terminate()
                statuses.append(old.process.wait(60))
                start(number)
            answers_more()
        finally:
            balancer.stopped.set()
        for each in work:
            each.result()
    return sum(outcomes, Counter()), statuses
