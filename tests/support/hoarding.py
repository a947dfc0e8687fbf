"""Callers that would take all of a service's memory, at once, beside one that asks for small scores."""

import json
import random
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from tests.support.prose import prose
from tests.support.service import RunningService, wait_for


class Pressure(NamedTuple):
    """How many callers of each kind there are, and their sizes."""

    num_uploads: int
    upload_bytes: int
    """Also the size of the one text, which is all digits."""
    num_chats: int
    chat_bytes: int


class Outcome(NamedTuple):
    """What the service did under that pressure."""

    peak_bytes: int
    """The sum of the most that each of its processes has had resident, whenever that was."""
    most_buffered_bytes: float
    small_statuses: Counter[int]
    slowest_small_seconds: float
    text_statuses: list[int]
    """It is sent again after each 503."""
    next_chat_status: int
    next_chat_seconds: float
    """For a chat like the abandoned ones, sent just after the last of them."""


def press(service: RunningService, pressure: Pressure) -> Outcome:
    """The service must have one model, with a chat template and a token for each digit."""
    address, http = ("127.0.0.1", urlsplit(service.url).port or 0), service.http
    spaces, words = b" " * (pressure.upload_bytes - 1), prose(random.Random(0), pressure.chat_bytes)

    def chat(number: int) -> bytes:
        return json.dumps({"messages": [{"role": "user", "content": f"{number} {words}"}]}).encode()

    def post(client: socket.socket, length: int, sent: bytes) -> None:
        client.sendall(b"POST /v1/score HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % length)
        client.sendall(sent)

    def abandon(number: int) -> None:
        with socket.create_connection(address, 60) as client, suppress(ConnectionError):
            post(client, len(body := chat(number)), body)
            time.sleep(0.2)

    def until_admitted(body: bytes) -> list[int]:
        statuses: list[int] = []
        while len(statuses) < 20:
            statuses.append((response := http.post("/v1/score", content=body)).status_code)
            if "retry-after" not in response.headers:
                break
            time.sleep(int(response.headers["retry-after"]))
        return statuses

    def abandon_all() -> tuple[int, float]:
        with ThreadPoolExecutor(pressure.num_chats) as callers:
            list(callers.map(abandon, range(pressure.num_chats)))
        started = time.monotonic()
        return until_admitted(chat(-1))[-1], time.monotonic() - started

    service.score(prompt="Hello")
    statuses, slowest, most_buffered = Counter[int](), 0.0, 0.0
    peaks: dict[int, int] = {}
    with ExitStack() as exits, ThreadPoolExecutor(pressure.num_uploads + 2) as threads:
        clients = [
            exits.enter_context(socket.create_connection(address, 60)) for _ in range(pressure.num_uploads)
        ]
        uploads = [threads.submit(post, client, pressure.upload_bytes, spaces) for client in clients]
        text = threads.submit(until_admitted, b'{"prompt": "%b"}' % (b"1" * pressure.upload_bytes))
        chats = threads.submit(abandon_all)
        while not (statuses and text.done() and chats.done() and all(each.done() for each in uploads)):
            for body in ({"token_ids": [1] * 100}, {"prompt": "A small text"}):
                started = time.monotonic()
                statuses[http.post("/v1/score", json=body).status_code] += 1
                slowest = max(slowest, time.monotonic() - started)
            most_buffered = max(most_buffered, service.metric("kvindex_buffered_bytes"))
            peaks |= peak_bytes(service.process.pid)
            time.sleep(0.02)
        for upload in uploads:
            upload.result()
    wait_for(lambda: service.metric("kvindex_buffered_bytes") == 0, "an empty budget")
    peaks |= peak_bytes(service.process.pid)
    return Outcome(sum(peaks.values()), most_buffered, statuses, slowest, text.result(), *chats.result())


def peak_bytes(pid: int) -> dict[int, int]:
    """The kernel's own mark of the most resident memory, for a process and each of its descendants."""
    peaks = {}
    for process in (parent := psutil.Process(pid), *parent.children(recursive=True)):
        with suppress(OSError):
            if mark := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peaks[process.pid] = 1024 * int(mark[1])
    return peaks
