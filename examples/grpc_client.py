"""Ask for pod scores over llm-d's gRPC service, with messages made from its field numbers.

Usage: python grpc_client.py [HOST:PORT MODEL PROMPT]

With no arguments, it starts a kvindex of its own and plays an engine that has cached the prompt.
"""

import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc
import httpx
import msgspec
import zmq
from google.protobuf import descriptor_pb2, message_factory, text_format

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "A prefix that is cached need not be computed again. " * 4

# Classes that protoc generates from llm-d's indexer.proto work just as well.
_SCHEMA = """
name: "indexer.proto" syntax: "proto3"
message_type { name: "Request"
    field { number: 1 name: "prompt" type: TYPE_STRING }
    field { number: 2 name: "model_name" type: TYPE_STRING }
    field { number: 3 name: "pod_identifiers" type: TYPE_STRING label: LABEL_REPEATED } }
message_type { name: "Reply"
    field { number: 1 name: "scores" type_name: "PodScore" label: LABEL_REPEATED } }
message_type { name: "PodScore"
    field { number: 1 name: "pod" type: TYPE_STRING }
    field { number: 2 name: "score" type: TYPE_DOUBLE } }
"""
_FILE = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
_MESSAGES: dict[str, Any] = message_factory.GetMessages([_FILE])


def get_pod_scores(address: str, model: str, prompt: str, pods: Sequence[str] = ()) -> dict[str, float]:
    """A scheduler would keep the channel open, and set a far shorter deadline."""
    request = _MESSAGES["Request"](prompt=prompt, model_name=model, pod_identifiers=pods)
    with grpc.insecure_channel(address) as channel:
        call: grpc.UnaryUnaryMultiCallable[Any, Any] = channel.unary_unary(
            "/indexer.v1.IndexerService/GetPodScores",
            request_serializer=lambda message: message.SerializeToString(),
            response_deserializer=_MESSAGES["Reply"].FromString,
        )
        return {row.pod: row.score for row in call(request, timeout=90).scores}


@contextmanager
def service_with_one_pod() -> Iterator[str]:
    """Gives its gRPC address."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    with context, context.socket(zmq.XPUB) as engine:
        engine.setsockopt(zmq.LINGER, 0)
        events = f"tcp://127.0.0.1:{engine.bind_to_random_port('tcp://127.0.0.1')}"
        flags = "--port=0", "--grpc-port=0", f"--connect={events}", f"--tokenizer={MODEL}={MODEL}"
        command = [sys.executable, "-m", "kvindex", "serve", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
            try:
                log = iter(service.stderr or ())
                port, url = find(r"gRPC is on port (\d+)", log), find(r"serving on (\S+)", log)
                cache_two_blocks(engine, url)
                yield f"127.0.0.1:{port}"
            finally:
                service.terminate()


def find(pattern: str, log: Iterator[str]) -> str:
    line = ""
    for line in log:
        if match := re.search(pattern, line):
            return match[1]
    sys.exit(f"kvindex did not start: {line}")


def cache_two_blocks(engine: zmq.Socket[bytes], url: str) -> None:
    with httpx.Client(base_url=url, timeout=90, trust_env=False) as client:
        ids = client.post("/v1/tokenize", json={"prompt": PROMPT}).raise_for_status().json()["token_ids"]
        event = ["BlockStored", [101, 102], None, ids[:32], 16]
        engine.recv()  # kvindex's subscription. A message sent before it would be lost.
        batch = msgspec.msgpack.encode([time.time(), [event]])
        engine.send_multipart([f"kv@pod-a@{MODEL}".encode(), bytes(8), batch])
        while not client.get("/v1/pods").json()["pods"]:
            time.sleep(0.01)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        scores = get_pod_scores(sys.argv[1], sys.argv[2], sys.argv[3])
    elif len(sys.argv) == 1:
        with service_with_one_pod() as own_address:
            scores = get_pod_scores(own_address, MODEL, PROMPT)
    else:
        sys.exit(__doc__)
    for pod, score in scores.items():
        print(f"{pod} scores {score:g} blocks")
