"""Play both sides of a running `kvindex serve`: publish as an engine does, then ask as a scheduler does.

Usage: python publish_and_score.py [URL [ZMQ_ENDPOINT]]
"""

import sys
import time

import msgspec
import zmq

import kvindex

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"
endpoint = sys.argv[2] if len(sys.argv) > 2 else "tcp://127.0.0.1:5557"
prompt = list(range(40))
event = {
    "type": "BlockStored",
    "block_hashes": [101, 102],
    "parent_block_hash": None,
    "token_ids": prompt[:32],
    "block_size": 16,
}

context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
with context, context.socket(zmq.XPUB) as engine, kvindex.Client(url) as client:
    engine.setsockopt(zmq.LINGER, 0)
    engine.connect(endpoint)
    # A message sent before kvindex's subscription arrives would be lost.
    if not engine.poll(5000):
        sys.exit(f"nothing listens on {endpoint}; start `kvindex serve` first")
    engine.send_multipart([b"kv@pod-a@my-model", bytes(8), msgspec.msgpack.encode([time.time(), [event]])])

    for _ in range(500):
        ranking = client.score({"model": "my-model", "token_ids": prompt})
        if ranking.pods:
            break
        time.sleep(0.01)

for row in ranking.pods:
    print(f"{row.pod} holds {row.cached_tokens} of {ranking.prompt_tokens} tokens")
