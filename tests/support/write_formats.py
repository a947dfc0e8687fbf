"""Has a release write `tests/formats/0.1.0`: `python -m tests.support.write_formats CHECKOUT`.

The checkout needs its own `.venv`. The files must never be written by today's code, which they test.
"""

import gzip
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, chdir, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from kvindex.app.tools.publisher import Publisher
from kvindex.tokenization.hub import find_folder
from tests.support import released
from tests.support.commands import kvindex
from tests.support.engine import ReplayingPublisher
from tests.support.model_folders import deepseek_style, encoder_with
from tests.support.prose import prose
from tests.support.recorded import SMOL
from tests.support.recorders import ANYWHERE, stop, wait_for_record
from tests.support.redis_servers import Server
from tests.support.released import FORMATS, KEEP_PODS, MODEL_SETTINGS, batch, send
from tests.support.service import Child, RunningService, wait_for
from tests.support.wire import CLEARED, PROMPT, blocks, removed, stored, tokenless

FULL = stored(group_idx=0, kv_cache_spec_kind="full_attention")
WINDOW = stored(group_idx=1, kv_cache_spec_kind="sliding_window", kv_cache_spec_sliding_window=8)
MAMBA = {"group_idx": 1, "kv_cache_spec_kind": "mamba"}
UNREADABLE = stored() | {"token_ids": "text"}
STREAMS = {
    "whole@m": {0: [stored()], 1: [blocks(3, 4), tokenless(12), removed(13)]},
    "adapter@m": {0: [stored([61, 62, 63, 64], lora_name="sql", lora_id=1, extra_keys=[["sql"]] * 4)]},
    "salted@m": {0: [stored([71, 72, 73, 74], extra_keys=[["pepper"], None, None, None])]},
    "late@m": {7: [stored([23, 24], PROMPT[8:16], parent=22)]},
    "gap@m": {0: [blocks(0, 2)], 3: [blocks(2, 4)]},
    "cleared@m": {5: [blocks(0, 2)], 6: [CLEARED, stored()]},
    "unreadable@m": {0: [stored(), UNREADABLE]},
    "lookalikes@m": {0: [stored(), stored([31, 32])]},
    "novel-kind@m": {0: [stored(kv_cache_spec_kind="novel")]},
    "mamba-tails@m": {0: [FULL, stored(**MAMBA), stored([41], PROMPT[:2], size=2, **MAMBA)]},
    "hybrid-offload@m": {0: [FULL, WINDOW, tokenless(11, group_idx=0)]},
    "hybrid@tuned": {0: [FULL, WINDOW]},
    "offload@tuned": {0: [stored(), tokenless(11)]},
    "two-ranks@m": {0: [stored()]},
    "down@m": {0: [stored()]},
    "lost@m": {0: [stored()]},
}
"""Topic → number → events. Between them they provoke the sentences that a release stores."""
PAST_THE_LIMIT = stored(range(1000, 4000), list(range(4 * 3000)))
LIMIT = "--max-blocks=2000"


def save(name, answers):
    (FORMATS / f"{name}.json").write_text(json.dumps(answers, indent=1) + "\n")


def send_streams(connect, wait):
    """Returns the engines by pod."""
    engines = {}
    for topic, messages in STREAMS.items():
        pod = topic.partition("@")[0]
        engines[pod] = engine = connect(f"kv@{topic}")
        for engine.next_seq, events in messages.items():
            wait(pod, 0, send(engine, *events))
    wait("two-ranks", 1, send(connect("kv@two-ranks@m", 1), blocks(0, 2)))
    engines["two-ranks"].publish_payload(b"junk")
    engines["down"].close()
    return engines


def fill(service, store, exits):
    def wait(pod, rank, seq):
        service.wait_for_pod(pod, dp_rank=rank, last_seq=seq)

    engines = send_streams(service.publisher, wait)
    for port in (released.BY_HAND, released.BY_DYNAMO):
        engine = exits.enter_context(closing(released.added_engine(store, port)))
        if port == released.BY_HAND:
            engine.answers = False
            path, body = "/v1/pods", {"replay": engine.replay, "pod": "by-hand", "model": "other"}
        else:
            path, body = "/register", {"instance_id": 7, "model_name": "dynamo", "block_size": 4}
            body |= {"routing_group": "g", "replay_endpoint": engine.replay}
        service.http.post(path, json={"endpoint": engine.endpoint, **body}).raise_for_status()
        engine.wait_for_subscriber()
        send(engine, blocks(0, 2))
    wait_for(lambda: {"other", "dynamo"} <= {row["model"] for row in service.pods()}, "the added engines")
    service.wait_for_pod("down", state="down")
    wait("limit", 0, send(service.publisher("kv@limit@m"), stored(), PAST_THE_LIMIT))
    return engines


def write_snapshot():
    path = Path("snapshot").absolute()
    with RunningService(f"--snapshot={path}") as first:
        first.wait_for_pod("restored", last_seq=send(first.publisher("kv@restored@m"), stored()))
    with RunningService(f"--snapshot={path}", LIMIT, *MODEL_SETTINGS) as service, ExitStack() as exits:
        fill(service, "snapshot", exits)["lost"].close()
        service.wait_for_pod("lost", state="partial")
        (FORMATS / "snapshot").write_bytes(service.http.get("/v1/snapshot").content)
    path.write_bytes((FORMATS / "snapshot").read_bytes())
    save("snapshot", released.answers_of_snapshot(path))


def provoke_drift(service, smol):
    rng, hashes = random.Random(0), iter(range(1, 10**6))
    plain = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    for model, encode, text in (
        ("pieces", encoder_with(smol, pre_tokenizer={"type": "Whitespace"}), "{1}"),
        ("quirk", encoder_with(smol, pre_tokenizer=plain), "{0}\n\n1. {1}"),
        ("bos", encoder_with(smol), "{1}"),
    ):
        engine = service.publisher(f"kv@drifting-{model}@{model}")
        for _ in range(14):
            ids = encode(text.format(prose(rng, 50), prose(rng, 600)))[:64]
            send(engine, stored([next(hashes) for _ in range(4)], ids, size=16))
        service.wait_for_line(f"drifting-{model} rank 0: tokenizer drift")


def write_redis(server):
    smol, store = find_folder(SMOL), (f"--store={server.url}", "--store-prefix=kvindex", KEEP_PODS)
    tokenizers = {"pieces": smol, "quirk": smol, "bos": deepseek_style(Path("bos").absolute(), smol)}
    flags = [f"--tokenizer={model}={folder}" for model, folder in tokenizers.items()]
    with ExitStack() as exits:
        unheard = exits.enter_context(closing(Publisher("kv@unheard@m")))
        store += (f"--connect={unheard.endpoint}",)
        with RunningService(*store) as first:
            unheard.wait_for_subscriber()
            first.wait_for_pod("unheard", last_seq=send(unheard, stored()))
            first.wait_for_pod("ledgerless", last_seq=send(first.publisher("kv@ledgerless@m"), stored()))
        for key in server.client.keys("kvindex:*:ledger"):
            if b"ledgerless" in server.client.hget(key, "head"):
                server.client.delete(key)
        service = exits.enter_context(
            RunningService(*store, LIMIT, "--claim-seconds=3600", *flags, *MODEL_SETTINGS)
        )
        engine = service.publisher("kv@ledgerless@m")
        engine.next_seq = 1
        service.wait_for_pod("ledgerless", last_seq=send(engine, stored([51], [1, 2, 3, 4])))
        provoke_drift(service, smol)
        engines = fill(service, "redis", exits)
        for claim in ({"pod": "late"}, {"pod": "late", "cache_salt": "pepper"}):
            body = {"model": "m", "token_ids": released.LONGER, **claim}
            service.http.post("/v1/claims", json=body).raise_for_status()
        engines["lost"].close()
        service.wait_for_pod("lost", state="partial")
        service.process.kill()  # Its lease stays in the table.
    keys = {
        key.decode().removeprefix("kvindex"): server.client.hgetall(key)
        for key in server.client.keys("kvindex:*")
    }
    (FORMATS / "redis.msgpack").write_bytes(msgspec.msgpack.encode(keys))
    time.sleep(5)  # The lease must have run out, as it has for every later reader.
    save("redis", released.answers_of_redis(server, "copy"))


def write_captures():
    path = Path("events.jsonl")
    with ExitStack() as exits:
        replaying = exits.enter_context(closing(ReplayingPublisher("kv@replayed@m")))
        replaying.buffer.append((0, batch(0, [stored()])))
        flags = ANYWHERE, replaying.flag, "--forget-seconds=6", "--max-frame-bytes=10000"
        recorder = exits.enter_context(Child("record", f"--out={path}", *flags))
        endpoint = recorder.wait_for_line(r"publish to (\S+)")[1]

        def connect(topic, rank=0):
            engine = exits.enter_context(closing(Publisher(topic, connect=endpoint, rank=rank)))
            engine.wait_for_subscriber()
            return engine

        engines = send_streams(connect, lambda *_: time.sleep(0.05))
        wait_for_record(path, type="dropped", pod="down")
        engines["lost"].close()
        engines["cleared"].close()
        wait_for_record(path, type="stream", pod="cleared", event="down")
        wait_for_record(path, type="stream", pod="lost", event="down")
        send(connect("kv@large@m"), PAST_THE_LIMIT)
        send(connect("no topic of ours"), stored())
        engines["whole"].socket.send_multipart([b"kv@whole@m", b"two frames"])
        send(connect("kv@salted@other"), stored())
        back = connect("kv@cleared@m")
        back.next_seq = 7
        send(back)
        wait_for_record(path, type="message", topic="kv@cleared@m", seq=7)
        stop(recorder, signal.SIGTERM)
    (FORMATS / "events.jsonl").write_bytes(path.read_bytes())
    kvindex("demo", "--port=0", "--seconds=0", "--record=queries.jsonl.gz").check_returncode()
    lines = gzip.decompress(Path("queries.jsonl.gz").read_bytes()).splitlines(keepends=True)
    (FORMATS / "queries.jsonl.gz").write_bytes(gzip.compress(b"".join([*lines[:30], lines[-1]])))
    for source in ("events.jsonl", "queries.jsonl.gz"):
        out = f"anonymized-{source}"
        kvindex("record", "--anonymize", f"--from={FORMATS / source}", f"--out={out}").check_returncode()
        (FORMATS / out).write_bytes(Path(out).read_bytes())
    save(
        "captures",
        {path.name: released.answers_of_capture(path) for path in sorted(FORMATS.glob("*.jsonl*"))},
    )


def write_interface(checkout, server):
    with RunningService() as service:
        described = released.described_routes(service)
        paths = {route.split()[1] for route in described} | {"/", "/docs", "/openapi.json", "/metrics"}
        routes = released.routes(service, sorted(paths))
    save(
        "interface",
        {
            "routes": routes,
            "described routes": described,
            "flags": released.flags(),
            "errors": released.errors(),
            "documented names": released.documented_names(checkout),
            "metrics in memory": released.metrics(f"--snapshot={Path('metrics').absolute()}"),
            "metrics on Redis": released.metrics(f"--store={server.url}", "--store-prefix=metrics"),
            "library": json.loads(subprocess.check_output([sys.executable, "-c", released.LIBRARY])),
        },
    )


def main(checkout):
    os.environ.pop("PYTHONPATH", None)
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    sys.executable = str(checkout / ".venv" / "bin" / "python")
    with TemporaryDirectory() as folder, chdir(folder), Server() as server:
        write_interface(checkout, server)
        save("block-keys", released.block_keys(server, "keys"))
        save("config", released.answers_of_config())
        write_snapshot()
        write_redis(server)
        write_captures()


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
