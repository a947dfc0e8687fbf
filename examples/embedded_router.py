"""A router with the whole service inside it: kvindex reads the engines' events on this program's own loop.

With real engines, pass `engine=[URL, ...]` in place of `zmq_bind`, and send each request to `pick.pod`.
"""

import asyncio
import time

import msgspec
import zmq
import zmq.asyncio

import kvindex

PROMPT = list(range(40))


async def serve(engine: zmq.asyncio.Socket, pod: str, seq: int) -> None:
    """Stand in for an engine, which caches the prompt's full blocks and says so."""
    event = ["BlockStored", [101, 102], None, PROMPT[:32], 16]
    batch = msgspec.msgpack.encode([time.time(), [event]])
    await engine.send_multipart([f"kv@{pod}@my-model".encode(), seq.to_bytes(8, "big"), batch])
    await asyncio.sleep(1)  # It generates its answer.


async def main(engine: zmq.asyncio.Socket) -> None:
    async with kvindex.Embedded(zmq_bind="tcp://127.0.0.1:*") as index:
        engine.connect(index.event_endpoints[0])
        await engine.recv()  # kvindex has subscribed.

        body = {"model": "my-model", "token_ids": PROMPT, "pods": ["pod-a", "pod-b"], "hold_seconds": 600}
        for seq in range(2):
            pick = await index.route(body)
            print(f"request {seq + 1} goes to {pick.pod}, which holds {pick.cached_tokens} of 40 tokens")
            try:
                await serve(engine, pick.pod, seq)
            finally:
                await index.release(pick.claim_id)


with zmq.asyncio.Context() as context, context.socket(zmq.XPUB) as socket:
    asyncio.run(main(socket))
