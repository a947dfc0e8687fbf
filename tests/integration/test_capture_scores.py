"""Every capture, sent over ZMQ and asked over HTTP."""

import base64
from contextlib import nullcontext
from functools import partial

import pytest

from tests.support.recorded import COMPLETE, EXACT_GIVEN_SETTINGS, SMOL, lines_of
from tests.support.redis_servers import Cluster, Server
from tests.support.service import RunningService, RunningSidecar, ThreadService

slow = partial(pytest.param, marks=pytest.mark.slow)

SAMPLE = "hybrid_swa", "lora_salt_mm", "offload_tokenless", "sglang_bigram", "v0_35_hybrid_swa_offload"
CAPTURES = [name if name in SAMPLE else slow(name) for name in COMPLETE + EXACT_GIVEN_SETTINGS]


def play(service, lines, scorer=None):
    """Yields each query line once scores can see all the messages before it."""
    socket, unapplied = service.publisher("").socket, {}
    for line in lines:
        if line["type"] == "message":
            socket.send_multipart(
                [line["topic"].encode(), line["seq"].to_bytes(8, "big"), base64.b64decode(line["payload"])]
            )
            unapplied[line["topic"].split("@")[1]] = line["seq"]
        elif line["type"] == "query":
            while unapplied:
                pod, seq = unapplied.popitem()
                (scorer or service).wait_for_pod(pod, last_seq=seq)
            yield line


def assert_exact_by_token_ids(name, start_service, scorer=None):
    meta, *lines = lines_of(name)
    flags = [
        f"--model-setting={meta['model']}:{key}={value}" for key, value in meta.get("settings", {}).items()
    ]
    with start_service(*flags) as service:
        for line in play(service, lines, scorer):
            body = line["request"] | {"prompt": None, "messages": None, "token_ids": line["token_ids"]}
            reply = (scorer or service).score(**body, pods=[line["pod"]])
            (row,) = reply["pods"]
            assert row["cached_tokens"] == line["cached_tokens"]
            assert row["exact"] or row["state"] == "unknown", reply["warnings"]


@pytest.mark.parametrize("core", ["compiled", slow("python")])
@pytest.mark.parametrize("name", CAPTURES)
def test_a_capture_is_exact_by_token_ids(name, core):
    assert_exact_by_token_ids(name, partial(RunningService, core=core))


@pytest.fixture(scope="module", params=["valkey", slow("redis"), slow("cluster")])
def store_url(request):
    with Cluster() if request.param == "cluster" else Server(name=f"{request.param}-server") as store:
        yield store.url


@pytest.mark.parametrize("name", CAPTURES)
def test_a_capture_is_exact_when_one_replica_writes_and_another_scores(name, store_url):
    store = f"--store={store_url}", f"--store-prefix={name}"
    with ThreadService(*store, "--role=score") as scorer:
        assert_exact_by_token_ids(name, partial(ThreadService, *store, "--role=ingest"), scorer)


@pytest.mark.parametrize(
    ("core", "in_sidecar"), [("compiled", False), slow("python", False), ("compiled", True)]
)
@pytest.mark.parametrize("name", [slow("vllm-server-main"), slow("vllm-server-bytes"), "vllm-server-restart"])
def test_a_real_servers_requests_are_exact_as_they_were_sent(name, core, in_sidecar, tmp_path, socket_path):
    meta, *lines = lines_of(name)
    flags = [f"--lora=lora-a={SMOL}", f"--lora=lora-b={SMOL}"]
    flags += [f"--tokenizer-socket={socket_path}"] * in_sidecar
    if "chat_template" in meta:
        (tmp_path / "t.jinja").write_text(meta["chat_template"])
        flags.append(f"--model-setting={SMOL}:chat_template={tmp_path / 't.jinja'}")
    sidecar = RunningSidecar(socket_path) if in_sidecar else nullcontext()
    with sidecar, RunningService(*flags, core=core) as service:
        for line in play(service, lines):
            reply = service.score(**line["request"], pods=[line["pod"]])
            assert reply["token_ids"] == line["token_ids"]
            assert reply["pods"][0]["cached_tokens"] == line["cached_tokens"]
