"""One script of registrations, events and queries. As a module, it prints each indexer's replies to it."""

import json
from contextlib import ExitStack, closing
from itertools import count

from tests.support.dynamo import RunningDynamo
from tests.support.engine import ReplayingPublisher
from tests.support.redis_servers import Server
from tests.support.service import RunningService, wait_for
from tests.support.wire import CLEARED, PROMPT, B, as_array, blocks, removed, stored

JSON = {"content-type": "application/json"}
MIB = 2**20
_QUERY = {"model_name": "m", "token_ids": PROMPT[:4]}
_LOWER_MEDIA = ("CPU", "CPU_PINNED", "DISK", "STORAGE")


def address(number):
    """The network is private, so every indexer's run can use the same ports."""
    return f"tcp://127.0.0.1:{10_000 + number}"


class Script:
    def __init__(self, http, exits):
        self.replies = {}
        self._http = http
        self._exits = exits
        self._numbers = count(1)
        self._markers = count(1_000_000, 100)

    def call(self, step, path, method="POST", **request):
        """Of a plain-text error, only the form is compared, and not the wording."""
        reply = self._http.request(method, path, **request)
        form = reply.headers.get("content-type")
        body = reply.json() if form == "application/json" and reply.content else form
        if path.startswith("/workers") and reply.is_success:
            body.sort(key=lambda worker: worker["instance_id"])
        assert step not in self.replies
        self.replies[step] = [reply.status_code, body]

    def query(self, step, model, tokens=PROMPT, **fields):
        self.call(step, "/query", json={"model_name": model, "token_ids": tokens, **fields})

    def scores(self, model):
        return self._http.post("/query", json={"model_name": model, "token_ids": PROMPT}).json()["scores"]

    def workers(self, step, **filters):
        def are_active():
            return all(worker["status"] == "active" for worker in self._http.get("/workers").json())

        wait_for(are_active, "the listeners to start")
        self.call(step, "/workers", "GET", params=filters)

    def engine(self, model, instance_id=None, replays=False, before=(), **fields):
        """A registered engine. It has published the batches `before` to nobody."""
        number = next(self._numbers)
        engine = ReplayingPublisher(
            "", bind=address(number), replay=address(5000 + number), rank=fields.get("dp_rank", 0)
        )
        self._exits.enter_context(closing(engine))
        for events in before:
            engine.lose(events)
        engine.registration = {
            "instance_id": instance_id or 100 + number,
            "endpoint": engine.endpoint,
            "model_name": model,
            "block_size": B,
            **({"replay_endpoint": engine.replay} if replays else {}),
            **fields,
        }
        self.register(engine)
        return engine

    def register(self, engine):
        assert self._http.post("/register", json=engine.registration).status_code == 201
        engine.wait_for_subscriber()

    def send(self, engine, *events):
        """Returns when later blocks show, on every tier that these events touch."""
        engine.publish(events)
        lower = [e for e in events if isinstance(e, dict) and e.get("medium") in _LOWER_MEDIA]
        for medium, size in {"GPU": 1, **{e["medium"]: len(e["block_hashes"]) for e in lower}}.items():
            first = next(self._markers)
            tokens = list(range(first, first + size * B))
            engine.publish([stored(tokens[:size], tokens, medium=medium)])
            self.wait_to_see(engine, tokens)

    def case(self, step, *events, tokens=PROMPT, **fields):
        """The answer about one engine of its own, after one batch."""
        self.send(self.engine(step), *events)
        self.query(step, step, tokens, **fields)

    def wait_to_see(self, engine, tokens):
        body = {**engine.registration, "token_ids": tokens}
        wait_for(lambda: self._http.post("/query", json=body).json().get("instances"), f"a marker: {body}")


def empty_service(s):
    s.call("health", "/health", "GET")
    s.call("health by HEAD", "/health", "HEAD")
    s.workers("no workers")
    s.query("query before any worker", "m")


def two_workers_and_a_group(s):
    first, second = s.engine("m", 1), s.engine("m", 2, dp_rank=1)
    s.query("query before any event", "m")
    s.send(first, blocks(0, 2))
    s.send(second, blocks(0, 1), blocks(1, 2, medium="CPU"))
    other_rank, grouped = s.engine("m", 1, dp_rank=1), s.engine("m", 2**64 - 1, routing_group="a/b")
    s.send(other_rank, blocks(0, 3))
    s.send(grouped, blocks(0, 4))
    for length in (0, 3, 4, 7, 8, 9, 12, 16):
        s.query(f"{length} tokens", "m", PROMPT[:length])
    s.query("no match", "m", [7] * 9)
    s.query("another group", "m", routing_group="a/b")
    s.query("unknown group", "m", routing_group="c")
    s.query("unknown model", "n")
    s.query("ignored fields", "m", tenant_id="a/b", instance_id=2, block_size=8, pods=["x"], prompt="x")
    s.query("null options", "m", lora_name=None, cache_salt=None)
    s.query("empty salt", "m", cache_salt="")
    s.query("empty adapter", "m", lora_name="")
    s.call("ids in a field of no meaning", "/query", json={"a": {"token_ids": PROMPT}, **_QUERY})
    s.workers("workers")
    s.workers("workers of a model", model_name="m")
    s.workers("workers of a group", routing_group="a/b")
    s.workers("workers of neither", model_name="n", routing_group="a/b")

    fresh = first.registration | {"instance_id": 9, "endpoint": address(999)}
    s.call("register twice", "/register", json=first.registration)
    s.call("register for another model", "/register", json=fresh | {"instance_id": 1, "model_name": "n"})
    s.call("register in another group", "/register", json=fresh | {"instance_id": 1, "routing_group": "c"})
    s.call("register another block size", "/register", json=fresh | {"block_size": 8})

    for step, fields in {
        "an unknown instance": {"instance_id": 9},
        "from another model": {"model_name": "n"},
        "from another group": {"routing_group": "c"},
        "an unknown rank": {"dp_rank": 5, "routing_group": "default"},
        "one rank": {"dp_rank": 1, "routing_group": "default"},
        "a worker": {"instance_id": 2},
        "a rank, with no group named": {"instance_id": 2**64 - 1, "dp_rank": 5},
    }.items():
        s.call(f"unregister {step}", "/unregister", json={"instance_id": 1, "model_name": "m", **fields})
    s.workers("workers that are left")
    wait_for(lambda: s.scores("m") == {"1": {"0": 8}}, "the others' blocks to go")
    s.query("the worker that is left", "m")
    s.query("a group that has gone", "m", routing_group="a/b")
    s.call("unregister the last", "/unregister", json={"instance_id": 1, "model_name": "m"})
    s.query("a model that has gone", "m")
    s.register(first)
    s.send(first, stored([21], [1, 2, 3, 4]))
    s.query("old blocks after registering again", "m")
    s.query("new blocks after registering again", "m", [1, 2, 3, 4])


def bad_requests(s):
    text = json.dumps(_QUERY).encode()
    for path in ("/query", "/register", "/unregister"):
        s.call(f"{path}: not JSON", path, content=b"{nonsense", headers=JSON)
        s.call(f"{path}: no body", path, content=b"", headers=JSON)
        s.call(f"{path}: no fields", path, json={})
        s.call(f"{path}: a number", path, json=5)
        s.call(f"{path}: no content type", path, content=text)
        s.call(f"{path}: another content type", path, content=text, headers={"content-type": "text/plain"})
        s.call(f"{path}: GET", path, "GET")
    s.call("POST /workers", "/workers")
    s.call("POST /health", "/health")
    s.call("a charset", "/query", content=text, headers={"content-type": "application/json; charset=utf-8"})
    s.call("cut short", "/query", content=text[:-5], headers=JSON)
    s.call("text after the object", "/query", content=text + b"x", headers=JSON)
    s.call("8 MiB", "/query", content=text.ljust(8 * MIB), headers=JSON)
    s.call("over 8 MiB", "/query", content=text.ljust(8 * MIB + 1), headers=JSON)
    s.call("a registration over 2 MiB", "/register", content=b"{}".ljust(2 * MIB + 1), headers=JSON)
    for ids in ([-1], [2**32], [2**32 - 1], [1.5], ["1"], [[1]], [None], "text", None):
        s.query(f"token_ids {ids}", "m", ids)
    s.query("a number for a model", 5)
    s.query("a null group", "m", routing_group=None)
    s.query("a number for a salt", "m", cache_salt=5)
    sound = {"instance_id": 9, "endpoint": address(999), "model_name": "other", "block_size": B}
    for name, value in [
        *(("instance_id", value) for value in ("pod-a", -1, 2**64, None)),
        *(("block_size", value) for value in (-1, 2**32, "4")),
        ("dp_rank", -1),
        ("endpoint", 5),
        ("endpoint", "nonsense"),
        ("replay_endpoint", "nonsense"),
    ]:
        s.call(f"register with {name} {value}", "/register", json=sound | {name: value})
    ignored = {"block_size": 0, "dp_rank": None, "tenant_id": "t", "additional_salt": "s"}
    s.call("register where nothing listens", "/register", json=sound | ignored)
    s.workers("a worker where nothing listens", model_name="other")
    sound |= {"instance_id": 10, "model_name": "third"}
    s.call("register an endpoint twice", "/register", json=sound)
    sound |= {"instance_id": 11, "endpoint": address(998)}
    s.call("register a rank past 65535", "/register", json=sound | {"dp_rank": 2**16})


def other_routes(s):
    s.call("/query_by_hash", "/query_by_hash", json={"model_name": "m", "block_hashes": [1]})
    s.call("/register_peer", "/register_peer", json={"url": "http://127.0.0.1:1"})
    s.call("/peers", "/peers", "GET")
    s.call("/deregister_peer", "/deregister_peer", json={"url": "http://127.0.0.1:1"})
    s.call("/reopen_logs", "/reopen_logs")
    s.call("/dump", "/dump", "GET")
    s.call("an unknown path", "/nonsense", "GET")


def tiers(s):
    for medium in (None, *_LOWER_MEDIA, "cpu"):
        s.case(f"only on {medium}", blocks(0, 1, medium=medium), blocks(1, 2, medium=medium))
    for media in ("GPU CPU DISK", "GPU CPU GPU", "CPU GPU GPU", "GPU DISK CPU", "DISK CPU GPU"):
        s.case(f"tiers {media}", *(blocks(i, i + 1, medium=medium) for i, medium in enumerate(media.split())))
    offloaded = [blocks(i, i + 1, medium="CPU") for i in range(3)]
    s.case("offloaded, then evicted", blocks(0, 4), *offloaded, removed(14, 13, 12))
    s.case("evicted from the CPU", blocks(0, 1), *offloaded, removed(13, medium="CPU"))
    s.case("a whole offloaded chunk", blocks(0, 2, medium="CPU"))
    s.case("half an offloaded chunk", blocks(0, 2, medium="CPU"), tokens=PROMPT[:B])
    ranks = [s.engine("ranks", 3, dp_rank=rank) for rank in range(3)]
    for engine, held in zip(ranks, ([blocks(0, 1)], offloaded, []), strict=True):
        s.send(engine, *held)
    s.query("ranks on different tiers", "ranks")
    s.case("cleared", blocks(0, 2), CLEARED)
    s.case("cleared, with copies on the CPU", blocks(0, 2), *offloaded, CLEARED)


def namespaces(s):
    salted = {
        "a salt with Dynamo's prefix": blocks(0, 2, extra_keys=[["dynamo-cache-salt:s"], None]),
        "a salt in an array event": as_array(blocks(0, 2, extra_keys=[["dynamo-cache-salt:s"], None])),
        "a salt as a key": blocks(0, 2, cache_salt="s"),
        "a plain salt": blocks(0, 2, extra_keys=[["s"], None]),
    }
    for step, event in salted.items():
        s.case(step, event, cache_salt="s")
        s.query(f"{step}, asked without", step)
        s.query(f"{step}, asked with another", step, cache_salt="t")
    first = blocks(0, 1, extra_keys=[["dynamo-cache-salt:s"]])
    s.case("a salted block's child", first, blocks(1, 2, extra_keys=[None]), cache_salt="s")
    s.case("an adapter", blocks(0, 2, lora_name="a", extra_keys=[["a"], ["a"]]), lora_name="a")
    s.query("an adapter, asked without", "an adapter")
    s.query("an adapter, asked with another", "an adapter", lora_name="b")
    both = blocks(0, 2, lora_name="a", extra_keys=[["a", "dynamo-cache-salt:s"], ["a"]])
    s.case("an adapter and a salt", both, lora_name="a", cache_salt="s")
    s.case("an image", blocks(0, 2, extra_keys=[None, [["ab" * 32, 0]]]))


def events(s):
    s.case("array events", as_array(blocks(0, 3)), as_array(removed(13)))
    s.case("signed hashes", stored([-5, 2**63 + 5]), removed(2**63 + 5))
    s.case("a middle block removed", blocks(0, 3), removed(12))
    s.case("a middle block stored again", blocks(0, 3), removed(12), blocks(1, 2))
    s.case("stored twice, removed once", blocks(0, 1), blocks(0, 1), removed(11))
    s.case("a child before its parent", blocks(1, 2), blocks(0, 1))
    s.case("32-byte hashes", stored([b"a" * 32, b"b" * 32]))
    s.case("an unknown event type", blocks(0, 2), {"type": "Novel"})
    for step, registered, sent in [("no rank", 2, None), ("rank 0", 2, 0), ("rank 3", 0, 3)]:
        engine = s.engine(step, dp_rank=registered)
        engine.rank = sent
        s.send(engine, blocks(0, 2))
        s.query(f"a batch with {step}", step)
    engine = s.engine("size", block_size=8)
    engine.publish([blocks(0, 2)])
    engine.publish([stored([21], [7] * 8, size=8)])
    s.wait_to_see(engine, [7] * 8)
    s.query("blocks of another size than registered", "size")
    engine = s.engine("junk")
    engine.publish_payload(b"\xc1")
    s.send(engine, blocks(0, 2))
    s.query("after an unreadable batch", "junk")


def losses(s):
    for step, replays in {"a gap": False, "a gap, replayed": True}.items():
        engine = s.engine(step, replays=replays)
        s.send(engine, blocks(0, 1))
        engine.lose([blocks(1, 2)])
        s.send(engine)
        s.query(step, step)
    s.send(s.engine("late", replays=True, before=[[blocks(0, 1)], [blocks(1, 3)]]))
    s.query("joining late, replayed", "late")

    engine = s.engine("restart")
    s.send(engine, blocks(0, 2))
    engine.next_seq = 0
    for _ in range(2):
        engine.publish([])
    s.send(engine)
    s.query("after a restart", "restart")


PARTS = empty_service, two_workers_and_a_group, bad_requests, other_routes, tiers, namespaces, events, losses


def run(http):
    with ExitStack() as exits:
        script = Script(http, exits)
        for part in PARTS:
            part(script)
        return script.replies


def main():
    replies = {}
    with RunningDynamo() as dynamo:
        replies["dynamo"] = run(dynamo.http)
    with RunningService() as service:
        replies["memory"] = run(service.http)
    with Server() as valkey, RunningService(f"--store={valkey.url}") as service:
        replies["valkey"] = run(service.http)
    print(json.dumps(replies))


if __name__ == "__main__":
    main()
