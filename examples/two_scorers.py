"""One writer and two stateless scorers over one Valkey: python two_scorers.py valkey://127.0.0.1:6379"""

import re
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack

import msgspec
import zmq

import kvindex

STORE = sys.argv[1] if len(sys.argv) > 1 else "valkey://127.0.0.1:6379"
PREFIX = f"example-{secrets.token_hex(4)}"
PROMPT = list(range(1000, 1040))


def start_replica(exits: ExitStack, *flags: str) -> str:
    """Runs `kvindex serve` on a free port. Returns its URL."""
    command = [
        sys.executable,
        "-m",
        "kvindex",
        "serve",
        "--port=0",
        f"--store={STORE}",
        f"--store-prefix={PREFIX}",
    ]
    process = exits.enter_context(subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True))
    exits.callback(process.terminate)
    line = ""
    for line in process.stderr or ():
        if serving := re.search(r"serving on (\S+)", line):
            return serving[1]
        if "cannot be reached" in line:
            break
    sys.exit(line)


with ExitStack() as exits:
    # This socket stands in for an engine. Unlike PUB, XPUB tells us when the writer has subscribed.
    engine = exits.enter_context(zmq.Context[zmq.Socket[bytes]]()).socket(zmq.XPUB)
    exits.enter_context(engine)
    port = engine.bind_to_random_port("tcp://127.0.0.1")
    start_replica(exits, "--role=ingest", f"--connect=tcp://127.0.0.1:{port}")
    scorers = [start_replica(exits, "--role=score") for _ in range(2)]

    engine.recv()
    event = ["BlockStored", [1, 2], None, PROMPT[:32], 16]
    engine.send_multipart([b"kv@pod-a@my-model", bytes(8), msgspec.msgpack.encode([time.time(), [event], 0])])

    clients = [exits.enter_context(kvindex.Client(url)) for url in scorers]
    while not clients[0].pods():
        time.sleep(0.05)
    for number, client in enumerate(clients, 1):
        for row in client.score({"token_ids": PROMPT}).pods:
            print(f"scorer {number}: {row.pod} holds {row.cached_tokens} of {len(PROMPT)} tokens")
