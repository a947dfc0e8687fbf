"""What a version of kvindex shows to its users, read only through its commands, HTTP and Redis.

`write_formats.py` asks a release with these functions, and the tests ask today's code with them.
"""

import json
import re
from contextlib import ExitStack, closing

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import kvindex
from tests.support.engine import ReplayingPublisher
from tests.support.recorded import ROOT
from tests.support.service import Child, RunningService, wait_for
from tests.support.wire import PROMPT, as_sglang, blocks, stored, tokenless

FORMATS = ROOT / "tests" / "formats" / "0.1.0"
COMMANDS = "serve", "demo", "score", "doctor", "tokenizer-server", "record", "replay", "simulate"
MODEL_SETTINGS = "--model-setting=tuned:eagle_drop=true", "--model-setting=tuned:full_reports=true"
KEEP_PODS = "--forget-seconds=1e9"
LONGER = [*PROMPT[:16], 1, 2, 3, 4, 5]

ADDRESSES = {"snapshot": "127.77.0.1", "redis": "127.77.0.2"}
"""A file names the addresses of its engines, so each store has a loopback address that no other test uses."""
BY_HAND, BY_DYNAMO = 15557, 15558

_ERRORS = {
    "a body that is no JSON": ("POST", "/v1/score", {"content": "{"}),
    "a claim on an unknown pod": ("POST", "/v1/claims", {"json": {"token_ids": PROMPT, "pod": "nobody"}}),
    "a wrong key": ("GET", "/v1/pods", {"headers": {"Authorization": "Bearer wrong"}}),
    "text without a tokenizer": ("POST", "/v1/tokenize", {"json": {"model": "unknown", "prompt": "hi"}}),
    "an unknown path": ("GET", "/v1/nothing", {}),
    "a wrong method": ("PUT", "/v1/pods", {}),
    "a long prompt": ("POST", "/v1/score", {"json": {"token_ids": [1] * 101}}),
    "a pick among no pods": ("POST", "/v1/route", {"json": {"model": "unknown", "token_ids": PROMPT}}),
}
_KEYED_STORES = {
    "plain": stored(),
    "blocks of 1": stored(range(16), size=1),
    "blocks of 16": stored([1], size=16),
    "adapter": stored(lora_name="sql", lora_id=1, extra_keys=[["sql"]] * 4),
    "salt": stored(extra_keys=[["pepper"], None, None, None]),
    "media": stored(extra_keys=[None, [["cat", 2]], [["cat", -2]], None]),
    "lookahead": stored(lookahead_token_ids=[[PROMPT[i]] for i in (4, 8, 12, 16)]),
    "token pairs": as_sglang(stored(tokens=[PROMPT[i : i + 2] for i in range(16)])),
}


def released(name):
    """What the release answered."""
    return json.loads((FORMATS / f"{name}.json").read_text())


def batch(seq, events, rank=0):
    """A payload whose time follows from its number, so that a stream can go on at any later date."""
    return msgspec.msgpack.encode([1_700_000_000.0 + seq, events, rank])


def send(engine, *events):
    return engine.publish_payload(batch(engine.next_seq, events, engine.rank))


def flags():
    return {
        command: sorted(set(re.findall(r"^  (?:-h, )?(--[\w-]+)", kvindex(command, "--help").stdout, re.M)))
        for command in COMMANDS
    }


def routes(service, paths):
    """The status of an empty request, for each method that each path takes."""
    statuses = {
        f"{method} {path}": service.http.request(method, re.sub(r"{.*}", "x", path)).status_code
        for path in paths
        for method in ("GET", "HEAD", "POST", "DELETE")
    }
    return {route: status for route, status in statuses.items() if status != 405}


def described_routes(service):
    paths = service.http.get("/openapi.json").json()["paths"]
    return sorted(f"{method.upper()} {path}" for path, methods in paths.items() for method in methods)


def errors():
    with RunningService("--api-key=a-key", "--max-prompt-tokens=100") as service:
        service.wait_for_pod("a", last_seq=send(service.publisher("kv@a@m"), stored()))
        replies = {
            case: service.http.request(method, path, **options)
            for case, (method, path, options) in _ERRORS.items()
        }
    return {case: [reply.status_code, reply.json()["error"]["code"]] for case, reply in replies.items()}


def documented_names(root):
    """The fields, and the codes of warnings, causes and errors, in the tables of the API's page."""
    rows = re.findall(r"^\|(?: [\d, ]+ \|)? (`.*?`) \|", (root / "docs" / "api.md").read_text(), re.M)
    return sorted({code for row in rows for code in re.findall(r"`([a-z_]+)`", row)})


def metrics(*flags):
    """The type and the labels of each sample, once there has been some of every kind of traffic."""
    with RunningService(*flags) as service:
        service.wait_for_pod("a", last_seq=send(service.publisher("kv@a@m"), stored(), {"type": "Novel"}))
        service.score(token_ids=PROMPT, pods=["a", "unknown"])
        counts = {"prompt_tokens": 17, "cached_tokens": 16}
        predicted = {f"predicted_{name}": count for name, count in counts.items()}
        service.http.post("/v1/feedback", json={"pod": "a", **counts, **predicted}).raise_for_status()
        families = text_string_to_metric_families(service.http.get("/metrics").text)
    return {
        sample.name: [family.type, *sorted(sample.labels)] for family in families for sample in family.samples
    }


def block_keys(server, prefix):
    """The keys that each kind of store adds to the shards."""
    keys, seen = {}, set()
    with RunningService(f"--store={server.url}", f"--store-prefix={prefix}") as service:
        for i, (case, event) in enumerate(_KEYED_STORES.items()):
            service.wait_for_pod(str(i), last_seq=send(service.publisher(f"kv@{i}@model{i}"), event))
            shards = server.client.scan_iter(f"{prefix}:*:shard")
            held = {field.hex() for key in shards for field in server.client.hkeys(key) if len(field) == 8}
            keys[case], seen = sorted(held - seen), held
    return keys


def answers(http):
    """The pods and the scores of every model. A writer's name is its process id, so it is left out."""
    pods = [row | {"writer": bool(row["writer"])} for row in http.get("/v1/pods").json()["pods"]]
    bodies = {model: {"model": model} for model in sorted({row["model"] for row in pods})}
    bodies["an adapter"] = {"model": "sql"}
    bodies["a salt"] = {"model": "m", "cache_salt": "pepper", "pods": ["salted", "late"]}
    scores = {
        case: http.post("/v1/score", json={"token_ids": LONGER, **body}).json()
        for case, body in bodies.items()
    }
    return {"pods": pods, "scores": scores}


def answers_of_stored(service):
    """Adds what Dynamo's routes and the doctor make of a saved fleet."""
    findings = service.http.get("/v1/overview").json()["findings"]
    query = {"model_name": "dynamo", "token_ids": LONGER, "routing_group": "g"}
    return answers(service.http) | {
        "dynamo": service.http.post("/query", json=query).json(),
        "findings": sorted([finding["code"], *sorted(finding["names"])] for finding in findings),
    }


def go_on(service, pods):
    """Sends each pod's next message. Those that must borrow its parent from a peer come last."""
    borrowers = [row for row in pods if row["pod"] in ("late", "ledgerless") or row["dp_rank"]]
    for rows in ([row for row in pods if row not in borrowers], borrowers):
        for row in rows:
            engine = service.publisher(f"kv@{row['pod']}@{row['model']}", row["dp_rank"])
            engine.next_seq = row["last_seq"] + 1
            send(engine, *[stored([15], LONGER[16:20], parent=14)] * (row["model"] == "m"))
        for row in rows:
            service.wait_for_pod(row["pod"], dp_rank=row["dp_rank"], last_seq=row["last_seq"] + 1)


def added_engine(store, port):
    address = f"tcp://{ADDRESSES[store]}"
    return ReplayingPublisher("", bind=f"{address}:{port}", replay=f"{address}:{port + 1000}")


def answers_of_snapshot(path):
    """The added engines are dialled again. The others go down, and are back with their next message."""
    with ExitStack() as exits:
        ports = {"by-hand": BY_HAND, "dynamo/g/7/0": BY_DYNAMO}
        added = {pod: exits.enter_context(closing(added_engine("snapshot", ports[pod]))) for pod in ports}
        for engine in added.values():
            send(engine, blocks(0, 2))
        service = exits.enter_context(RunningService(f"--snapshot={path}", *MODEL_SETTINGS))
        for pod, engine in added.items():
            engine.wait_for_subscriber()
            service.wait_for_pod(pod, last_seq=send(engine, blocks(2, 4)), state="live")
        others = [row for row in service.pods() if row["pod"] not in added]
        for row in others:
            service.wait_for_pod(row["pod"], dp_rank=row["dp_rank"], state="down")
        loaded = answers(service.http) | {"workers": service.http.get("/workers").json()}
        go_on(service, others)
        return {"loaded": loaded, "later": answers_of_stored(service)}


def answers_of_redis(server, prefix):
    """Puts the saved keys under the prefix. A scorer reads them, and then a writer takes them over."""
    now = server.client.time()[0] * 1000
    for name, fields in msgspec.msgpack.decode((FORMATS / "redis.msgpack").read_bytes()).items():
        for field in fields if name.endswith(":claims") else ():
            if field.isdigit():  # A claim starts with the time of its end, which is long past.
                fields[field] = b"%d %s" % (now + 3_600_000, fields[field].partition(b" ")[2])
        server.client.hset(prefix + name, mapping=fields)
    store = f"--store={server.url}", f"--store-prefix={prefix}"
    with RunningService(*store, "--role=score") as scorer:
        loaded = answers_of_stored(scorer)
        with RunningService(*store, "--role=ingest", KEEP_PODS, *MODEL_SETTINGS) as writer:
            pods = [row for row in loaded["pods"] if row["model"] in ("m", "tuned")]
            go_on(writer, pods)
            names = {row["pod"] for row in pods}
            wait_for(
                lambda: not any(_is_settling(row) for row in scorer.pods() if row["pod"] in names), "all"
            )
            return {"loaded": loaded, "later": answers(scorer.http)}


def _is_settling(row):
    return not row["writer"] or any("brought level" in doubt or "behind" in doubt for doubt in row["doubts"])


def answers_of_capture(path):
    checks = ["--check"] * ("queries" in path.name)
    report = kvindex("replay", "--json", *checks, path, *MODEL_SETTINGS).stdout
    with Child("replay", "--serve", "--port=0", str(path), *MODEL_SETTINGS) as child:
        url = child.wait_for_line(r"serving on (\S+)")[1]
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
            return {"report": json.loads(report.replace(f"{FORMATS}/", "")), "served": answers(http)}


def answers_of_config():
    with RunningService(f"--config={FORMATS / 'config.toml'}") as service:
        without_key = service.http.get("/v1/pods").status_code
        service.http.headers["Authorization"] = "Bearer a-key"
        service.wait_for_pod("a", last_seq=send(service.publisher("kv@a@short"), blocks(0, 4, medium="CPU")))
        service.wait_for_pod("b", last_seq=send(service.publisher("kv@b@tuned"), stored(), tokenless(11)))
        claim = {"model": "m", "token_ids": PROMPT, "pod": "a"}
        return answers(service.http) | {
            "without a key": without_key,
            "claim": service.http.post("/v1/claims", json=claim).json(),
            "a long prompt": service.http.post("/v1/score", json={"token_ids": [1] * 101}).status_code,
            "most entries": service.metric("kvindex_max_entries"),
        }


LIBRARY = """
import dataclasses, inspect, json, kvindex

def members(kind):
    fields = getattr(kind, "__struct_fields__", None) or getattr(kind, "_fields", None)
    if fields or dataclasses.is_dataclass(kind):
        return list(fields or (field.name for field in dataclasses.fields(kind)))
    methods = [(name, f) for name, f in vars(kind).items() if name == "__init__" or name[0] != "_"]
    if issubclass(kind, Exception):
        return []
    return [f"{name}({each})" for name, f in methods for each in inspect.signature(f).parameters]

print(json.dumps({name: members(getattr(kvindex, name)) for name in kvindex.__all__}))
"""
"""A program that prints each public name with its fields, or with its methods' parameters."""
