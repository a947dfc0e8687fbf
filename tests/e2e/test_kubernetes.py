"""Pod discovery, against a real API server. Pods have loopback addresses."""

import asyncio
import json
import socket
import threading
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import uvloop
import zmq

from kvindex.app.discovery import cluster
from kvindex.app.discovery import watch as watch_module
from kvindex.app.discovery.follower import Followers
from kvindex.app.discovery.models import ServedModels
from kvindex.app.discovery.settings import DiscoverySettings
from kvindex.app.discovery.watch import PodWatch
from kvindex.app.lessons import Lessons
from kvindex.app.tools.publisher import Publisher
from kvindex.errors import SettingError, StoreError
from kvindex.indexer.ingest.sources import Connect
from kvindex.tokenization.engine_client import EngineClient
from tests.support.certificates import Authority, be_strict_by_default
from tests.support.kubernetes import SELECTOR, ApiServer, Namespace
from tests.support.mock_engines import MockSglang, MockVllm
from tests.support.model_folders import load
from tests.support.ports import free_port
from tests.support.recorded import SMOL
from tests.support.recorders import stop, wait_for_record
from tests.support.service import Child, RunningService, wait_for
from tests.support.wire import PROMPT, blocks, stored

A, B, C = "127.0.0.2", "127.0.0.3", "127.0.0.4"


def until(condition):
    return wait_for(condition, "the watch", seconds=20, pause=0.01)


class RecordedEngines:
    def __init__(self):
        self.sources = {}
        self.ready = {}
        self.calls = []
        self.refusals = {}

    def follow(self, source, on_change):
        if self.sources.get(source.endpoint) != source:
            self._call("follow", source.pod)
            self.sources = self.sources | {source.endpoint: source}

    def set_ready(self, pod, is_ready):
        self.ready[pod] = is_ready

    async def forget(self, pod):
        await asyncio.sleep(0.01)
        self._call("forget", pod)
        self.sources = {endpoint: each for endpoint, each in self.sources.items() if each.pod != pod}
        return self.ready.pop(pod, None) is not None

    def _call(self, verb, pod):
        if error := self.refusals.get((verb, pod)):
            self.calls.append(("refused", pod))
            raise error
        self.calls.append((verb, pod))

    def verbs(self, pod):
        return [verb for verb, subject in self.calls if subject == pod]

    def of(self, pod):
        return sorted(source for source in self.sources.values() if source.pod == pod)

    def pods(self):
        return {source.pod for source in self.sources.values()}


def followers_of(engines):
    """As on a replica that only ingests."""
    models = ServedModels({}, {}, None, print, Lessons({}, lambda *lesson: None))
    return Followers({}, engines, models, lambda url: EngineClient(url, None))


class EngineHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        reply = self.server.replies.get(self.path, 404)
        if callable(reply):
            with suppress(OSError):
                reply(self)
        elif isinstance(reply, int):
            self.send_error(reply)
        else:
            self.send_response(200)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    def log_message(self, *_):
        pass


class EngineServer(ThreadingHTTPServer):
    """An engine's HTTP port. A reply is JSON, bytes, a status, or a function of the handler."""

    def __init__(self, ip, port, sources, models):
        self.address_family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        self.replies = {"/kv_event_sources": sources, "/v1/models": models}
        self.asked = []
        super().__init__((ip, port), EngineHandler)

    def server_bind(self):
        """Without the base class's reverse lookup."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)


def publisher(endpoint, replay=None):
    """One rank in vLLM's reply."""
    sizes = {"buffer_steps": 10_000, "hwm": 100_000, "max_queue_size": 100_000}
    kind = {"enable_kv_cache_events": True, "publisher": "zmq"}
    return {**kind, "endpoint": endpoint, "replay_endpoint": replay, **sizes, "topic": ""}


def models(name):
    return {"object": "list", "data": [{"id": "adapter", "parent": name}, {"id": name, "parent": None}]}


class Relay:
    """The network between the watch and the API server."""

    def __init__(self, loop, target):
        self.port = free_port()
        self.is_open = True
        self._loop, self._target = loop, target
        self._writers, self._silenced = set(), set()
        opening = asyncio.start_server(self._carry, "127.0.0.1", self.port)
        self._server = asyncio.run_coroutine_threadsafe(opening, loop).result()

    def cut(self):
        self.is_open = False
        for writer in list(self._writers):
            self._loop.call_soon_threadsafe(writer.transport.abort)

    def silence(self):
        self._silenced |= self._writers

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut()

    async def _carry(self, reader, writer):
        if self.is_open:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
            self._writers |= {writer, far_writer}
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))
        writer.close()

    async def _copy(self, reader, writer):
        with suppress(OSError, RuntimeError):
            while data := await reader.read(2**16):
                if writer not in self._silenced:
                    writer.write(data)
        writer.close()


class Scene(Namespace):
    """A namespace, its engines, and a watch that runs in a thread."""

    def __init__(self, api, exits, folder, monkeypatch):
        super().__init__(api, {"pod-security.kubernetes.io/warn": "restricted"})
        self.exits, self.folder, self._monkeypatch = exits, folder, monkeypatch
        self.http_port = free_port(in_a_row=9)
        self.engines = RecordedEngines()
        self.loop = uvloop.new_event_loop()
        thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        thread.start()
        exits.callback(thread.join)
        exits.callback(self.loop.call_soon_threadsafe, self.loop.stop)
        self.reach_by()

    def reach_by(self, **route):
        for name, value in self.environment(self.folder, **route).items():
            self._monkeypatch.setenv(name, value)

    def relay(self):
        relay = Relay(self.loop, self.api.port)
        self.exits.callback(relay.close)
        self.reach_by(port=relay.port)
        return relay

    def engine(self, ip, sources=404, models=404, port=None):
        server = self.exits.enter_context(EngineServer(ip, port or self.http_port, sources, models))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        self.exits.callback(server.shutdown)
        return server

    def start(self, selector=SELECTOR, **settings):
        followers = followers_of(self.engines)
        watch = PodWatch(DiscoverySettings(selector, http_port=self.http_port, **settings), followers)

        async def run():
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(followers.run())
                tasks.create_task(watch.run())

        async def begin():
            return asyncio.create_task(run())

        async def end(task):
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

        task = asyncio.run_coroutine_threadsafe(begin(), self.loop).result()
        self.exits.callback(lambda: asyncio.run_coroutine_threadsafe(end(task), self.loop).result(20))
        return watch

    def watch(self, **settings):
        watch = self.start(**settings)
        until(lambda: watch.is_synced)
        return watch

    def publisher(self, host, port="*", rank=0):
        """With vLLM's default topic, which names nothing."""
        self._monkeypatch.setitem(zmq.Context.instance().sockopts, zmq.IPV6, host.startswith("["))
        return self.exits.enter_context(closing(Publisher("", bind=f"tcp://{host}:{port}", rank=rank)))

    def serve(self, *flags):
        ports = f"--k8s-http-port={self.http_port}", f"--k8s-events-port={free_port()}"
        return self.exits.enter_context(RunningService(f"--k8s-selector={SELECTOR}", *ports, *flags))

    def pod(self, ip):
        return f"{ip}:{self.http_port}"

    def source(self, ip, events=5557, replay=None, model=None, rank=0):
        return Connect(f"tcp://{ip}:{events}", replay and f"tcp://{ip}:{replay}", self.pod(ip), model, rank)

    def catch_up(self):
        """Events arrive in order, so the earlier ones have been seen once a new pod has come and gone."""
        self.add_pod("marker", "127.0.0.99")
        until(lambda: self.pod("127.0.0.99") in self.engines.pods())
        self.delete_pod("marker")
        until(lambda: self.pod("127.0.0.99") not in self.engines.pods())


@pytest.fixture(scope="module")
def api():
    with ApiServer() as server:
        yield server


@pytest.fixture
def scene(api, tmp_path, monkeypatch):
    with ExitStack() as exits:
        yield Scene(api, exits, tmp_path, monkeypatch)


def test_a_pod_is_followed_from_its_first_address_and_keeps_its_blocks_until_deleted(scene):
    engines, pod = scene.engines, scene.pod(A)
    scene.add_pod("a", None)
    scene.add_pod("other", B, labels={"app": "other"})
    watch = scene.watch()
    assert (watch.num_pods, watch.fault, engines.calls) == (0, None, [])
    scene.set_status("a", is_ready=False, podIP=A)
    until(lambda: engines.of(pod) == [scene.source(A)])
    assert (watch.num_pods, engines.ready) == (1, {pod: False})
    for is_ready in (True, False, True):
        scene.set_status("a", is_ready=is_ready)
        until(lambda is_ready=is_ready: engines.ready == {pod: is_ready})
    assert engines.verbs(pod) == ["follow"]
    scene.delete_pod("a")
    until(lambda: not engines.ready)
    assert (watch.num_pods, engines.verbs(pod)) == (0, ["follow", "forget"])


@pytest.mark.parametrize(
    "end",
    [
        lambda scene: scene.delete_pod("a", grace_seconds=600),
        lambda scene: scene.set_status("a", is_ready=False, phase="Succeeded"),
        lambda scene: scene.set_status("a", is_ready=False, phase="Failed"),
        lambda scene: scene.set_metadata("a", labels={"kvindex/engine": "false"}),
    ],
    ids=["terminating", "succeeded", "failed", "relabelled"],
)
def test_a_pod_that_is_done_is_forgotten_while_the_api_still_has_it(scene, end):
    scene.add_pod("a", A)
    scene.watch()
    end(scene)
    until(lambda: scene.engines.verbs(scene.pod(A)) == ["follow", "forget"])
    assert scene.api.ask("GET", f"{scene.path}/pods/a")["status"]["podIP"] == A


@pytest.mark.parametrize("is_delete_late", [False, True])
def test_a_reused_ip_starts_empty(scene, is_delete_late):
    engines, pod = scene.engines, scene.pod(A)
    scene.add_pod("old", A)
    scene.watch()
    if not is_delete_late:
        scene.delete_pod("old")
    scene.add_pod("new", A, annotations={"kvindex/model": "new"})
    until(lambda: engines.of(pod) == [scene.source(A, model="new")])
    if is_delete_late:
        scene.set_status("old", is_ready=False)
        scene.delete_pod("old")
    scene.catch_up()
    assert engines.verbs(pod) == ["follow", "forget", "follow"]
    assert engines.ready[pod] is True


def test_of_two_listed_pods_with_one_ip_the_ready_one_holds_it(scene, monkeypatch):
    monkeypatch.setattr(cluster, "PAGE_SIZE", 1)
    for name in "abc":
        scene.add_pod(name, A, is_ready=name == "b", annotations={"kvindex/model": name})
    assert scene.watch().num_pods == 1
    assert scene.engines.of(scene.pod(A)) == [scene.source(A, model="b")]


def test_a_successor_waits_until_the_store_has_forgotten_the_old_pod(scene):
    engines, pod = scene.engines, scene.pod(A)
    scene.add_pod("old", A)
    scene.watch()
    engines.refusals["forget", pod] = StoreError("Redis is away")
    scene.add_pod("new", A)
    scene.catch_up()
    until(lambda: engines.verbs(pod).count("refused") > 1)
    assert engines.verbs(pod).count("follow") == 1
    assert engines.ready[pod] is False
    engines.refusals.clear()
    until(lambda: engines.verbs(pod)[-2:] == ["forget", "follow"] and engines.ready.get(pod))


@pytest.mark.parametrize("error", [SettingError("too many streams"), OSError("too many streams")])
def test_a_refused_source_is_logged_once_and_tried_again(scene, caplog, error):
    scene.engines.refusals["follow", scene.pod(A)] = error
    scene.add_pod("a", A)
    scene.add_pod("b", B)
    scene.watch()
    until(lambda: len(scene.engines.verbs(scene.pod(A))) > 1)
    assert scene.engines.pods() == {scene.pod(B)}
    scene.engines.refusals.clear()
    until(lambda: scene.pod(A) in scene.engines.pods())
    assert sum("too many streams" in message for message in caplog.messages) == 1


SAID = {"0": publisher("tcp://*:6000", "tcp://*:6100"), "1": publisher("tcp://*:6001", "tcp://*:6101")}
FLAGGED = [(7000, 7100, "flag"), (7001, 7101, "flag"), (7002, 7102, "flag")]
CHOICES = {
    "flags": ({}, 404, 401, FLAGGED),
    "no publisher": ({}, {}, {"data": []}, FLAGGED),
    "other shapes": ({}, {"0": {"endpoint": 5}}, b"<html>\xff", FLAGGED),
    "deep or large": ({}, b'{"0":{"x":' + b"[" * 10**5, models("m") | {"x": " " * 2**21}, FLAGGED),
    "engine": ({}, SAID, models("m"), [(6000, 6100, "m"), (6001, 6101, "m")]),
    "model only": ({}, 404, models("m"), [(7000, 7100, "m"), (7001, 7101, "m"), (7002, 7102, "m")]),
    "no replay": ({}, {"0": publisher("tcp://[::]:6000")}, 404, [(6000, None, "flag")]),
    "later ranks": ({}, {"4": publisher("tcp://*:6004")}, 404, [(6004, None, "flag")]),
    "free ports": (
        {},
        {"0": publisher(f"tcp://{A}:40001", f"tcp://{A}:40500")},
        404,
        [(40001, 40500, "flag")],
    ),
    "connects": ({}, {"0": publisher(f"tcp://{B}:6000"), "1": publisher("tcp://0.0.0.0:6001")}, 404, []),
    "ipc": ({}, {"0": publisher("ipc:///tmp/kv")}, 404, []),
    "relayed ipc": ({"events-port": "9000"}, {"0": publisher("ipc:///tmp/kv")}, 404, [(9000, None, "flag")]),
    "events-port": ({"events-port": "9000"}, SAID, models("m"), [(9000, 6100, "m"), (9001, 6101, "m")]),
    "replay-port": ({"replay-port": "9100"}, SAID, models("m"), [(6000, 9100, "m"), (6001, 9101, "m")]),
    "fewer ranks": ({"ranks": "1", "model": "own"}, SAID, models("m"), [(6000, 6100, "own")]),
    "more ranks": ({"ranks": "3"}, SAID, 404, [(6000 + r, 6100 + r, "flag") for r in range(3)]),
    "last port": ({"events-port": "65535"}, SAID, 404, [(65535, 6100, "flag")]),
}


@pytest.mark.parametrize("case", CHOICES)
def test_each_value_comes_from_its_annotation_else_the_engine_else_its_flag(scene, case):
    annotations, sources, cards, expected = CHOICES[case]
    scene.engine(A, sources, cards)
    scene.add_pod("a", A, annotations={f"kvindex/{name}": value for name, value in annotations.items()})
    scene.watch(events_port=7000, replay_port=7100, ranks=3, model="flag")
    assert scene.engines.of(scene.pod(A)) == [
        scene.source(A, *each, rank) for rank, each in enumerate(expected, 4 * (case == "later ranks"))
    ]
    assert (len(scene.engines.calls), scene.engines.ready) == (len(expected), {scene.pod(A): True})


def test_a_fully_annotated_pod_is_not_asked(scene):
    engine = scene.engine(A, SAID)
    values = {"events-port": "9000", "replay-port": "9100", "ranks": "1", "model": "org/m"}
    scene.add_pod("a", A, annotations={f"kvindex/{name}": value for name, value in values.items()})
    scene.watch()
    assert (scene.engines.of(scene.pod(A)), engine.asked) == ([scene.source(A, 9000, 9100, "org/m")], [])


def test_an_ipv6_pod_is_written_in_brackets(scene):
    scene.engine("::1", {"0": publisher("tcp://[::1]:6000", "tcp://*:6100")}, models("m"))
    scene.add_pod("a", "::1")
    scene.watch()
    assert list(scene.engines.sources.values()) == [scene.source("[::1]", 6000, 6100, "m")]


def test_changed_annotations_drop_blocks_only_if_an_endpoint_or_the_name_goes(scene):
    engines, pod, port = scene.engines, scene.pod(A), free_port()
    scene.add_pod("a", A)
    scene.watch()
    scene.set_metadata("a", annotations={"kvindex/ranks": "2", "kvindex/replay-port": "6100"})
    until(lambda: engines.of(pod) == [scene.source(A, 5557, 6100), scene.source(A, 5558, 6101, rank=1)])
    assert "forget" not in engines.verbs(pod)
    scene.set_metadata("a", annotations={"kvindex/ranks": None})
    until(lambda: engines.of(pod) == [scene.source(A, 5557, 6100)])
    assert engines.verbs(pod)[-2:] == ["forget", "follow"]
    scene.engine(A, models=models("m"), port=port)
    scene.set_metadata("a", annotations={"kvindex/http-port": str(port)})
    until(lambda: engines.ready == {f"{A}:{port}": True} and engines.pods() == {f"{A}:{port}"})
    assert engines.sources[f"tcp://{A}:5557"].model == "m"


def test_a_bad_annotation_is_logged_once_and_the_next_source_decides(scene, caplog):
    bad = {"events-port": "70000", "http-port": "http", "ranks": "0", "model": "a\nb", "rank": "2"}
    scene.add_pod("a", A, annotations={f"kvindex/{name}": value for name, value in bad.items()})
    scene.watch()
    scene.set_status("a", is_ready=False)
    scene.catch_up()
    assert scene.engines.of(scene.pod(A)) == [scene.source(A)]
    assert [caplog.text.count(f"kvindex/{name}=") for name in bad] == [1] * len(bad)


def test_a_starting_engine_is_followed_by_the_flags_and_asked_until_it_answers(scene):
    engines, pod = scene.engines, scene.pod(A)
    scene.add_pod("a", A, is_ready=False)
    scene.watch(events_port=6000)
    until(lambda: engines.of(pod) == [scene.source(A, 6000)])
    engine = scene.engine(A, SAID, 503)
    until(lambda: len(engines.of(pod)) == 2)
    engine.replies["/v1/models"] = models("m")
    until(lambda: engines.of(pod) == [scene.source(A, 6000, 6100, "m"), scene.source(A, 6001, 6101, "m", 1)])
    assert "forget" not in engines.verbs(pod)


def test_a_restarted_engine_is_asked_again_and_its_last_answer_stands_meanwhile(scene):
    engines, pod = scene.engines, scene.pod(A)
    engine = scene.engine(A, {"0": publisher(f"tcp://{A}:40001")}, models("m"))
    scene.add_pod("a", A)
    scene.watch()
    engine.replies = dict.fromkeys(engine.replies, 503)
    container = {"name": "engine", "image": "engine", "imageID": "", "ready": True, "restartCount": 1}
    scene.set_status("a", is_ready=True, containerStatuses=[container])
    until(lambda: len(engine.asked) > 4)
    assert engines.verbs(pod) == ["follow"]
    engine.replies["/kv_event_sources"] = {"0": publisher(f"tcp://{A}:40002")}
    until(lambda: engines.of(pod) == [scene.source(A, 40002, model="m")])


def test_an_engine_that_dawdles_delays_only_itself_and_the_first_sync(scene, set_timing):
    def trickle(handler):
        handler.send_response(200)
        handler.end_headers()
        while True:
            handler.wfile.write(b" ")
            time.sleep(0.05)

    set_timing(inquiry=60)
    scene.engine(A, trickle, trickle)
    scene.add_pod("a", A)
    watch = scene.start()
    scene.catch_up()
    assert watch.is_synced is False
    assert scene.engines.pods() == set()
    set_timing(inquiry=0.2)
    scene.watch()
    assert scene.engines.of(scene.pod(A)) == [scene.source(A)]


def test_neither_a_redirect_nor_a_proxy_leads_away_from_the_pod(scene, monkeypatch):
    def redirect(handler):
        handler.send_response(307)
        handler.send_header("Location", f"http://{scene.pod(B)}{handler.path}")
        handler.end_headers()

    elsewhere = scene.engine(B, SAID, models("elsewhere"))
    scene.engine(A, redirect, models("m"))
    monkeypatch.setenv("http_proxy", f"http://{scene.pod(B)}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    scene.add_pod("a", A)
    scene.watch()
    assert (scene.engines.of(scene.pod(A)), elsewhere.asked) == ([scene.source(A, model="m")], [])


def test_pods_outlast_an_absent_api_and_what_was_missed_is_made_up(scene):
    engines, relay = scene.engines, scene.relay()
    for name, ip in {"stays": A, "goes": B, "replaced": C}.items():
        scene.add_pod(name, ip)
    watch = scene.watch()
    relay.cut()
    assert "cannot watch pods" in until(lambda: watch.fault)
    scene.delete_pod("goes")
    scene.delete_pod("replaced")
    scene.add_pod("replaced", C)
    assert watch.is_synced is True
    assert watch.num_pods == 3
    assert len(engines.calls) == 3
    relay.is_open = True
    until(lambda: watch.fault is None and len(engines.calls) == 6)
    assert [engines.verbs(scene.pod(ip)) for ip in (A, B, C)] == [
        ["follow"],
        ["follow", "forget"],
        ["follow", "forget", "follow"],
    ]


def test_the_clusters_authority_is_checked_but_needs_no_key_identifiers(scene, monkeypatch):
    be_strict_by_default(monkeypatch)
    scene.add_pod("a", A)
    watch = scene.start()
    until(lambda: watch.is_synced or watch.fault)
    assert (watch.fault, watch.num_pods) == (None, 1)
    monkeypatch.setattr(scene.api, "certificate", Authority(scene.folder).certificate)
    scene.reach_by()
    watch = scene.start()
    assert "CERTIFICATE_VERIFY_FAILED" in until(lambda: watch.fault)


def test_a_watch_that_died_in_silence_is_replaced(scene, set_timing):
    set_timing(relist=1)
    relay = scene.relay()
    watch = scene.watch()
    scene.catch_up()
    relay.silence()
    scene.add_pod("a", A)
    until(scene.engines.pods)
    assert watch.fault is None


def test_an_expired_watch_lists_again_and_is_no_fault(scene, monkeypatch, caplog):
    list_pods = cluster.Cluster.list_pods

    async def list_and_fall_behind(self):
        monkeypatch.setattr(cluster.Cluster, "list_pods", list_pods)
        listing = await list_pods(self)
        scene.delete_pod("a")
        scene.add_pod("b", B)
        scene.api.compact()
        return listing

    caplog.set_level("DEBUG", "kvindex")
    monkeypatch.setattr(cluster.Cluster, "list_pods", list_and_fall_behind)
    scene.add_pod("a", A)
    scene.watch()
    until(lambda: scene.engines.pods() == {scene.pod(B)})
    assert "has expired" in caplog.text
    assert "cannot watch" not in caplog.text


@pytest.mark.parametrize(
    "selector",
    [
        *("app", "!app", "app=a", "app == a", "app!=a,app!=b", "app=", "a.b/c-d=E_f.g", "size>2"),
        *("app in (a, b), tier notin (c)", "app in(a)", " app = a , ! b ", "app in ()"),
        *("app=a b", "=a", "app in a", "app in (a", "app=a,", "a/b/c", "A.b/c", "app=é", "!app=a", "app:a"),
        f"app={'a' * 64}",
    ],
)
def test_a_selector_is_refused_at_once_if_the_api_would_refuse_it(api, selector):
    is_accepted = api.http.get("/api/v1/pods", params={"labelSelector": selector, "limit": 1}).is_success
    with nullcontext() if is_accepted else pytest.raises(SettingError, match="--k8s-selector"):
        DiscoverySettings(selector).check()


def test_the_selector_and_namespace_reach_the_api(scene):
    other = Namespace(scene.api)
    scene.add_pod("a", A, labels={"app": "x"})
    other.add_pod("b", B, labels={"app": "x"})
    other.add_pod("c", C, labels={"app": "y", "canary": ""})
    scene.watch(selector="app in (x, y),!canary", namespace=other.name)
    assert scene.engines.pods() == {scene.pod(B)}


@pytest.mark.parametrize(
    ("settings", "kubeconfig", "cause"),
    [
        ({"selector": ""}, None, "not a label selector"),
        ({"namespace": "../nodes"}, None, "not the name of a namespace"),
        ({"ranks": 2, "events_port": 65_535}, None, "past 65535"),
        ({"ranks": 2000}, None, "from 1 to 1024"),
        ({"model": "a\nb"}, None, "printable"),
        ({}, None, "needs a service account or a kubeconfig"),
        ({}, "", "cannot use"),
        ({}, "users: [{token: secret", "cannot use"),
        ({}, "{clusters: [], contexts: []}", "No current context"),
    ],
)
def test_an_unusable_setting_is_one_line(tmp_path, monkeypatch, settings, kubeconfig, cause):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    if kubeconfig is not None:
        (tmp_path / "config").write_text(kubeconfig)
    with pytest.raises(SettingError, match=cause) as raised:
        PodWatch(DiscoverySettings(**{"selector": "app", **settings}), followers_of(RecordedEngines()))
    assert "\n" not in str(raised.value)
    assert "secret" not in str(raised.value)


def test_a_service_account_can_watch_and_needs_each_of_its_verbs(scene, monkeypatch, set_timing, caplog):
    named = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": "kvindex"}}
    rule = {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]}
    role = named | {"kind": "Role", "rules": [rule]}
    binding = {
        "kind": "RoleBinding",
        "roleRef": {"kind": "Role", "name": "kvindex"},
        "subjects": [{"kind": "ServiceAccount", "name": "kvindex"}],
    }
    scene.apply(named | {"apiVersion": "v1", "kind": "ServiceAccount"}).raise_for_status()
    scene.apply(named | binding).raise_for_status()
    account = scene.folder / "account"
    account.mkdir()
    (account / "token").write_text(scene.token_of("kvindex"))
    (account / "namespace").write_text(scene.name)
    (account / "ca.crt").write_text(scene.api.certificate.read_text())
    monkeypatch.setattr(cluster, "SERVICE_ACCOUNT", account)
    set_timing(watch_pause=0.25)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(scene.api.port))

    scene.apply(role | {"rules": [rule | {"verbs": ["watch"]}]}).raise_for_status()
    watch = scene.start()
    assert "403 Forbidden" in until(lambda: watch.fault)
    assert not watch.is_synced
    scene.apply(role | {"rules": [rule | {"verbs": ["list"]}]}).raise_for_status()
    until(lambda: watch.is_synced)
    time.sleep(1.5 * watch_module.STEADY_SECONDS)
    assert "403 Forbidden" in watch.fault
    scene.apply(role).raise_for_status()
    until(lambda: watch.fault is None)
    scene.catch_up()
    assert caplog.text.count("403 Forbidden") == 1


def test_a_line_break_that_json_leaves_unescaped_does_not_hide_a_pod(scene):
    watch = scene.watch()
    scene.add_pod("a", A, annotations={"note": "one\x85two"})
    until(lambda: scene.engines.pods() == {scene.pod(A)} and watch.fault is None)
    assert scene.engines.verbs(scene.pod(A)) == ["follow"]


def cached_tokens(service, pod):
    rows = service.score(model="m", token_ids=PROMPT, pods=[pod])["pods"]
    return {row["dp_rank"]: row["cached_tokens"] for row in rows}


@pytest.mark.parametrize("host", [A, "[::1]"])
def test_the_service_scores_a_pod_from_its_start_to_its_successor(scene, host):
    ip, pod = host.strip("[]"), scene.pod(host)
    ranks = [scene.publisher(host, rank=rank) for rank in range(2)]
    scene.engine(ip, {rank.rank: publisher(rank.endpoint) for rank in ranks}, models("m"))
    service = scene.serve()
    until(lambda: service.http.get("/readyz").is_success)
    scene.add_pod("old", ip, is_ready=False)
    for rank in ranks:
        rank.wait_for_subscriber(10)
        rank.publish([blocks(0, 2 + rank.rank)])
        service.wait_for_pod(pod, dp_rank=rank.rank, model="m", last_seq=0, state="down")
    assert cached_tokens(service, pod) == {0: 0, 1: 0}
    scene.set_status("old", is_ready=True)
    until(lambda: cached_tokens(service, pod) == {0: 8, 1: 12})
    assert [row["state"] for row in service.pods()] == ["live", "live"]
    assert "kvindex_discovery_pods 1.0" in service.http.get("/metrics").text

    scene.add_pod("new", ip)
    ranks[0].wait_for_subscriber(10)
    assert not any(cached_tokens(service, pod).values())
    scene.delete_pod("old")
    ranks[0].next_seq = 0
    ranks[0].publish([blocks(0, 1)])
    until(lambda: cached_tokens(service, pod)[0] == 4)
    scene.delete_pod("new")
    until(lambda: not service.pods())


def test_sglang_is_found_opened_by_the_key_and_probed(scene, smol_folder):
    engine = scene.exits.enter_context(
        MockSglang(load(smol_folder), host=A, port=scene.http_port, key="sesame")
    )
    unselected = scene.exits.enter_context(MockVllm(host=B, port=scene.http_port))
    scene.add_pod("other", B, labels={"app": "other"})
    scene.add_pod("a", A)
    service = scene.serve("--engine-key=sesame")
    chat = {"messages": [{"role": "user", "content": "Weigh it."}]}
    ids = engine.ids(chat)
    engine.publisher.wait_for_subscriber()
    service.wait_for_pod(engine.pod, model="m", last_seq=engine.cache(ids))
    assert service.score(**chat)["pods"][0]["cached_tokens"] == (len(ids) - 1) // 4 * 4
    assert {route for route, _ in engine.posts()} >= {"/tokenize"}
    assert unselected.calls == []


def test_record_finds_pods_as_the_service_does(scene, tmp_path):
    engine, path = scene.exits.enter_context(MockVllm(host=A, port=scene.http_port)), tmp_path / "capture"
    scene.add_pod("a", A)
    flags = f"--k8s-selector={SELECTOR}", f"--k8s-http-port={scene.http_port}"
    with Child("record", f"--out={path}", *flags) as recorder:
        engine.publisher.wait_for_subscriber()
        wait_for_record(path, seq=engine.cache(PROMPT))
        scene.delete_pod("a")
        wait_for_record(path, type="dropped", pod=engine.pod)
        assert stop(recorder) == 0


def test_a_found_engine_is_named_while_it_is_locked_and_followed_to_its_new_sockets(scene):
    engine = scene.exits.enter_context(MockVllm(host=A, port=scene.http_port, key="sesame"))
    scene.add_pod("a", A)
    service = scene.serve()

    def locked():
        findings = service.http.get("/v1/overview").json()["findings"]
        return [each["names"] for each in findings if each["code"] == "engine_locked"]

    assert until(locked) == [[engine.pod]]
    engine.publisher.wait_for_subscriber()
    engine.key = None
    engine.restart()
    engine.publisher.wait_for_subscriber()
    service.wait_for_pod(engine.pod, model=SMOL, last_seq=engine.cache(PROMPT))
    assert not locked()


def test_blocks_outlast_a_new_rank_and_a_late_answer_about_the_model(scene):
    pod, first = scene.pod(A), scene.publisher(A)
    engine = scene.engine(A, {0: publisher(first.endpoint)}, 503)
    service = scene.serve("--k8s-model=m")
    scene.add_pod("a", A)
    first.wait_for_subscriber(10)
    first.publish([blocks(0, 2)])
    until(lambda: cached_tokens(service, pod) == {0: 8})
    second = scene.publisher(A, rank=1)
    engine.replies = {
        "/kv_event_sources": {0: publisher(first.endpoint), 1: publisher(second.endpoint)},
        "/v1/models": models("m"),
    }
    second.wait_for_subscriber(10)
    second.publish([blocks(0, 1)])
    first.publish([blocks(2, 3)])
    until(lambda: cached_tokens(service, pod) == {0: 12, 1: 4})


def test_the_service_is_not_ready_until_the_api_answers(scene):
    relay = scene.relay()
    relay.cut()
    service = scene.serve()
    until(lambda: "cannot watch pods" in service.http.get("/readyz").text)
    assert [service.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    assert "kvindex_discovery_up 0.0" in service.http.get("/metrics").text
    assert "discovery_failing" in service.http.get("/v1/overview").text
    relay.is_open = True
    until(lambda: service.http.get("/readyz").is_success)
    until(lambda: "no_pods_selected" in service.http.get("/v1/overview").text)


def test_the_service_exits_in_one_line_without_a_cluster(tmp_path):
    environment = {"KUBECONFIG": str(tmp_path / "absent"), "KUBERNETES_SERVICE_HOST": ""}
    with Child("serve", "--port=0", f"--k8s-selector={SELECTOR}", environment=environment) as child:
        assert child.process.wait(60) == 2
        (line,) = child.log.splitlines()
    assert "needs a service account or a kubeconfig" in line


def test_a_ready_pod_is_picked_before_its_first_event_in_the_group_of_its_label(scene):
    pod, ranks = scene.pod(A), [scene.publisher(A, rank=rank) for rank in (4, 5)]
    scene.engine(A, {each.rank: publisher(each.endpoint) for each in ranks}, models("m"))
    service = scene.serve()
    scene.add_pod("a", A, is_ready=False)
    scene.set_metadata("a", labels={"kvindex/group": "red"})
    for each in ranks:
        service.wait_for_pod(pod, dp_rank=each.rank, state="down", routing_group="red")

    def route(group, token=1):
        body = {"token_ids": [token] * 17, "routing_group": group, "hold_seconds": 60}
        return service.http.post("/v1/route", json=body)

    assert route("red").status_code == 503
    scene.set_status("a", is_ready=True)
    for each in ranks:
        service.wait_for_pod(pod, dp_rank=each.rank, state="unknown")
    assert {route("red", token).json()["dp_rank"] for token in (1, 2)} == {4, 5}
    scene.set_metadata("a", labels={"kvindex/group": "blue"})
    until(lambda: route("blue").is_success)
    assert route("red").status_code == 503


def rank_servers(scene, offsets, first_rank=8):
    """As in llm-d's wide expert parallelism: ranks have global numbers, and event ports start at 5557."""
    return [
        scene.engine(A, {first_rank + i: publisher(f"tcp://*:{5557 + i}")}, models("m"), scene.http_port + i)
        for i in offsets
    ]


def rank_sources(scene, count, first_rank=8):
    return [
        Connect(f"tcp://{A}:{5557 + i}", None, f"{A}:{scene.http_port + i}", "m", first_rank + i)
        for i in range(count)
    ]


def followed(scene):
    return sorted(scene.engines.sources.values())


@pytest.mark.parametrize("told_by", ["ports", "sidecar_ports", "annotations", "flag"])
@pytest.mark.parametrize("first_rank", [0, 8])
def test_each_rank_with_a_port_is_a_pod_that_lives_and_goes_with_its_own(scene, told_by, first_rank):
    rank_servers(scene, range(3), first_rank)
    scene.engine(A, port=scene.http_port + 3)  # vLLM's supervisor, which has only health routes.
    ports = range(scene.http_port, scene.http_port + 4)
    told = {"ports": ports, "sidecar_ports": ports, "annotations": {"kvindex/ranks": "3"}}
    scene.add_pod("a", A, **{key: value for key, value in told.items() if key == told_by})
    watch = scene.watch(ranks=3 if told_by == "flag" else 1)
    assert followed(scene) == rank_sources(scene, 3, first_rank)
    assert (len(scene.engines.calls), watch.num_pods) == (3, 1)
    scene.set_status("a", is_ready=False)
    until(lambda: list(scene.engines.ready.values()) == [False] * 3)
    scene.delete_pod("a")
    until(lambda: not scene.engines.sources and not scene.engines.ready)


@pytest.mark.parametrize("next_ranks", [[8], [10], [9, 10], []], ids=str)
def test_a_port_that_does_not_serve_just_the_next_rank_is_left_alone(scene, next_ranks):
    rank_servers(scene, [0])
    sources = {rank: publisher(f"tcp://*:{5549 + rank}") for rank in next_ranks}
    scene.engine(A, sources, models("m"), scene.http_port + 1)
    scene.add_pod("a", A, ports=[scene.http_port, scene.http_port + 1])
    scene.watch()
    assert followed(scene) == rank_sources(scene, 1)


def test_a_port_that_nobody_has_named_is_not_asked(scene):
    _, undeclared = rank_servers(scene, range(2))
    scene.add_pod("a", A, ports=[scene.http_port, scene.http_port + 2])
    scene.watch()
    assert undeclared.asked == []


def test_ranks_that_start_one_by_one_are_found(scene):
    rank_servers(scene, [0])
    scene.add_pod("a", A, ports=range(scene.http_port, scene.http_port + 3))
    scene.watch()
    rank_servers(scene, [2])
    until(lambda: followed(scene) == rank_sources(scene, 3)[::2])
    rank_servers(scene, [1])
    until(lambda: followed(scene) == rank_sources(scene, 3))
    assert {verb for verb, _ in scene.engines.calls} == {"follow"}


def test_ranks_that_were_followed_by_the_flags_pass_to_their_ports_and_a_successor_has_none(scene):
    scene.add_pod("a", A, is_ready=False)
    scene.watch(ranks=3)
    until(lambda: len(scene.engines.of(scene.pod(A))) == 3)
    first, *_ = rank_servers(scene, range(3))
    until(lambda: followed(scene) == rank_sources(scene, 3))
    first.replies["/kv_event_sources"] = SAID
    scene.add_pod("new", A)
    until(lambda: scene.engines.pods() == {scene.pod(A)} and len(followed(scene)) == 2)


def test_the_service_scores_and_picks_each_port_of_a_wide_pod(scene):
    ranks = {scene.http_port + i: scene.publisher(A, rank=8 + i) for i in range(8)}
    for port, each in ranks.items():
        scene.engine(A, {each.rank: publisher(each.endpoint)}, models("m"), port)
    scene.add_pod("a", A, ports=[*ranks, silent := scene.http_port + 8])
    service = scene.serve()
    for port, each in ranks.items():
        each.wait_for_subscriber(10)
        service.wait_for_pod(f"{A}:{port}", last_seq=each.publish([stored([1, 2], [port] * 8)]))
    for port, each in ranks.items():
        pick = service.http.post("/v1/route", json={"token_ids": [port] * 9}).json()
        assert (pick["pod"], pick["dp_rank"], pick["cached_tokens"]) == (f"{A}:{port}", each.rank, 8)
    assert len(service.pods()) == 8
    findings = {each["code"]: each for each in service.http.get("/v1/overview").json()["findings"]}
    assert f"no answer at its port {silent}." in findings["rank_port_silent"]["message"]
