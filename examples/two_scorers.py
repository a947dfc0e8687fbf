"""One writer and two stateless scorers over one Valkey: python two_scorers.py valkey://127.0.0.1:6379"""

import re
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack

import httpx
import msgspec
import zmq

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

    http = exits.enter_context(httpx.Client(trust_env=False))
    while not http.get(f"{scorers[0]}/v1/pods").raise_for_status().json()["pods"]:
        time.sleep(0.05)
    for number, url in enumerate(scorers, 1):
        reply = http.post(f"{url}/v1/score", json={"token_ids": PROMPT}).raise_for_status().json()
        for row in reply["pods"]:
            print(f"scorer {number}: {row['pod']} holds {row['cached_tokens']} of {len(PROMPT)} tokens")
