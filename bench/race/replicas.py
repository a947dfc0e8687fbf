"""How many scores a second one replica answers, and two."""

import select
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack
from urllib.parse import urlsplit

from bench.race.contenders import Contender, Kvindex, running
from bench.race.rounds import fill
from bench.workloads import Workload

_CONNECTIONS = 8
_SECONDS = 2.0


def throughputs(load: Workload, rounds: int) -> dict[int, list[float]]:
    """For 8k-token JSON prompts, by the number of replicas. Each follows every pod."""
    marker = load.mark()
    with running(Kvindex, load) as first, running(Kvindex, load) as second:
        for replica in (first, second):
            fill(replica, load, marker)
        rates: dict[int, list[float]] = {1: [], 2: []}
        for count in [1, 2] * rounds:
            rates[count].append(_rate([first, second][:count], first.body(load.probes["8k"].prompts[0])))
    return rates


def _rate(replicas: Sequence[Contender], body: bytes) -> float:
    """A reply is small enough to come in one piece, so this client need not parse it."""
    request = b"POST /v1/score HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    ports = [urlsplit(replica.url).port for replica in replicas for _ in range(_CONNECTIONS)]
    with ExitStack() as exits:
        ready = connections = [exits.enter_context(socket.create_connection(("127.0.0.1", p))) for p in ports]
        count, started = 0, time.perf_counter()
        while (spent := time.perf_counter() - started) < _SECONDS:
            for connection in ready:
                connection.sendall(request)
            ready = select.select(connections, [], [])[0]
            for connection in ready:
                reply = connection.recv(65_536)
                if not (reply.startswith(b"HTTP/1.1 200") and reply.endswith(b'"warnings":[]}')):
                    raise RuntimeError(f"kvindex answered {reply[:200]!r}")
            count += len(ready)
    return count / spent
