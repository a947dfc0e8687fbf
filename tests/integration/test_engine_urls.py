"""`--engine URL`: following, probing and asking an engine, and what is said of one that fails."""

import json
import threading
from uuid import uuid4

import pytest

from kvindex.app.discovery import follower
from kvindex.app.settings import Settings
from kvindex.errors import SettingError
from kvindex.tokenization.pool import TokenizerPool
from tests.support.mock_engines import NOT_FOUND, MockSglang, MockVllm
from tests.support.model_folders import load
from tests.support.recorded import SMOL
from tests.support.recorded_engine import EngineServer, reply_to
from tests.support.service import ThreadService, wait_for
from tests.support.wire import PROMPT, B, stored

CHAT = {"messages": [{"role": "user", "content": "What does the crate on shelf 4 weigh?"}]}
IMAGE = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,x"}}]}]}
CHAT_RENDER = "/v1/chat/completions/render"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(follower, "MAX_PAUSE_SECONDS", 0.25)


@pytest.fixture
def vllm(own):
    return own(MockVllm())


@pytest.fixture
def sglang(own, smol_folder):
    return own(MockSglang(load(smol_folder)))


@pytest.fixture
def serve(own):
    def start(*engines, flags=()):
        return own(ThreadService(*(f"--engine={engine.url}" for engine in engines), *flags))

    return start


def vllms_ids(body):
    return reply_to(CHAT_RENDER, body | {"model": SMOL})[1]["token_ids"]


def cache(service, engine, ids):
    engine.publisher.wait_for_subscriber()
    service.wait_for_pod(engine.pod, last_seq=engine.cache(ids), state="live")
    return (len(ids) - 1) // B * B


def hits(service, **body):
    return {row["pod"]: row["cached_tokens"] for row in service.score(**body)["pods"]}


def findings(service):
    found = service.http.get("/v1/overview").raise_for_status().json()["findings"]
    return {each["code"]: each for each in found if each["code"].startswith("engine_")}


def wait_for_finding(service, code):
    return wait_for(lambda: findings(service).get(code), code, pause=0.02)


def wait_for_backend(service, model, backend):
    wait_for(lambda: service.http.get(f"/v1/models/{model}").json().get("backend") == backend, backend)


def test_vllm_is_followed_by_its_url_alone(serve, vllm):
    service = serve(vllm)
    cached = cache(service, vllm, vllms_ids(CHAT))
    assert service.pods()[0]["model"] == SMOL
    assert hits(service, **CHAT) == {vllm.pod: cached}
    wait_for(lambda: not findings(service), "no finding")


def assert_exact(service, engine, body, cached):
    reply = service.score(**body, pods=[engine.pod])
    assert [(row["cached_tokens"], row["exact"]) for row in reply["pods"]] == [(cached, True)]
    assert reply["warnings"] == []


@pytest.mark.parametrize("roles", [["all"], ["ingest", "score"]])
def test_the_probe_settles_the_pipeline_before_any_block_shows_it(serve, vllm, valkey, roles):
    """vLLM does not split digits as SmolLM2's `tokenizer.json` does."""
    chat = {"messages": [{"role": "system", "content": "Rules:\n\n1. Be brief."}, *CHAT["messages"]]}
    store = [f"--store={valkey.url}", f"--store-prefix={uuid4().hex}"] if len(roles) > 1 else []
    services = [serve(vllm, flags=[*store, f"--role={role}"]) for role in roles]
    cache(services[0], vllm, PROMPT)
    scorer = services[-1]
    wait_for(lambda: scorer.http.get("/readyz").is_success, "readiness")
    scorer.wait_for_pod(vllm.pod, state="live")
    wait_for_backend(scorer, SMOL, "in-process")
    assert scorer.score(**chat, return_token_ids=True)["token_ids"] == vllms_ids(chat)
    assert_exact(scorer, vllm, chat, 0)


def test_vllm_and_sglang_of_one_model_are_each_scored_by_their_own_ids(serve, vllm, sglang):
    sglang.routes["/v1/models"] = lambda _: (200, {"data": [{"id": SMOL, "owned_by": "sglang"}]})
    parts = [{"type": "text", "text": text} for text in ("One.", "Two, and some more words after it.")]
    chat = {"messages": [{"role": "user", "content": parts}]}
    service = serve(vllm, sglang)
    cached = {vllm: cache(service, vllm, vllms_ids(chat)), sglang: cache(service, sglang, sglang.ids(chat))}
    wait_for_backend(service, SMOL, "in-process")
    for engine, count in cached.items():
        assert_exact(service, engine, chat, count)


def test_sglang_is_followed_by_its_url_alone(serve, sglang):
    service = serve(sglang)
    cached = cache(service, sglang, sglang.ids(CHAT))
    assert hits(service, **CHAT, model="m") == {sglang.pod: cached}
    wait_for_backend(service, "m", "in-process")


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_what_was_cached_before_the_start_is_replayed(serve, request, kind):
    engine = request.getfixturevalue(kind)
    engine.publisher.lose([stored()])
    service = serve(engine)
    service.wait_for_pod(engine.pod, state="live")
    assert hits(service, token_ids=PROMPT) == {engine.pod: 16}


def test_the_engines_other_names_and_adapters_are_known(serve, vllm):
    cards = [{"id": SMOL, "root": SMOL}, {"id": "smol", "root": SMOL}, {"id": "sql", "parent": SMOL}]
    vllm.routes["/v1/models"] = lambda _: (200, {"data": cards})
    service = serve(vllm)
    cache(service, vllm, PROMPT)
    assert hits(service, token_ids=PROMPT, model="smol") == {vllm.pod: 16}
    assert service.score(token_ids=PROMPT, model="sql")["warnings"][0]["code"] == "unknown_adapter"
    adapted = stored([21, 22], PROMPT[:8], lora_name="sql", extra_keys=[["sql"]] * 2)
    service.wait_for_pod(vllm.pod, last_seq=vllm.publisher.publish([adapted]))
    assert hits(service, token_ids=PROMPT, model="sql") == {vllm.pod: 8}


def test_an_engine_that_tokenizes_as_we_do_is_asked_only_for_what_we_cannot_render(serve, vllm):
    service = serve(vllm)
    wait_for_backend(service, SMOL, "in-process")
    wait_for(lambda: vllm.posts() and not findings(service), "the probe")
    vllm.calls.clear()
    vllm.routes[CHAT_RENDER] = lambda _: (200, {"token_ids": [5, 6, 7]})
    assert service.score(**CHAT, return_token_ids=True)["token_ids"] == vllms_ids(CHAT)
    assert vllm.posts() == []
    assert service.score(**IMAGE, return_token_ids=True)["token_ids"] == [5, 6, 7]


def test_the_engine_settles_what_we_are_unsure_of(serve, sglang):
    """SGLang moves a schema's inner `$defs`, by rules that kvindex does not follow."""
    service = serve(sglang)
    cache(service, sglang, PROMPT)
    wait_for_backend(service, "m", "in-process")
    schema = {"properties": {"a": {"$defs": {"b": {}}}}}
    tools = [{"type": "function", "function": {"name": "f", "description": "Does it.", "parameters": schema}}]
    sglang.routes["/tokenize"] = lambda _: (200, {"tokens": PROMPT})
    assert hits(service, **CHAT, tools=tools) == {sglang.pod: 16}
    sglang.routes["/tokenize"] = lambda _: (500, {})
    assert hits(service, **CHAT, tools=tools, pods=[sglang.pod]) == {sglang.pod: 0}


def with_another_template(body):
    return 200, {"token_ids": [9, *json.dumps(body["messages"]).encode()]}


def test_an_engine_that_fits_no_profile_tokenizes_for_us(serve, vllm):
    vllm.routes[CHAT_RENDER] = with_another_template
    service = serve(vllm)
    cached = cache(service, vllm, with_another_template(CHAT)[1]["token_ids"])
    assert hits(service, **CHAT) == {vllm.pod: cached}
    wait_for(lambda: "other ids" in findings(service).get("engine_tokenizes", {}).get("message", ""), "it")
    assert_exact(service, vllm, CHAT, cached)

    del vllm.routes[CHAT_RENDER]
    vllm.restart()
    wait_for_backend(service, SMOL, "in-process")


def test_an_engine_whose_files_we_lack_tokenizes_for_us(serve, sglang, tmp_path):
    service = serve(sglang, flags=[f"--tokenizer=m={tmp_path}"])
    cached = cache(service, sglang, sglang.ids(CHAT))
    assert hits(service, **CHAT) == {sglang.pod: cached}
    assert wait_for_finding(service, "engine_tokenizes")["names"] == ["m"]


def test_the_engine_tokenizes_while_our_tokenizer_loads(serve, sglang, monkeypatch):
    read, may_load = TokenizerPool._read, threading.Event()
    monkeypatch.setattr(TokenizerPool, "_read", lambda *given: may_load.wait(60) and read(*given))
    service = serve(sglang)
    cached = cache(service, sglang, sglang.ids(CHAT))
    assert hits(service, **CHAT) == {sglang.pod: cached}
    may_load.set()
    wait_for_backend(service, "m", "in-process")


def test_another_engine_of_the_model_renders_while_one_is_away(serve, own):
    engines = [own(MockVllm()), own(MockVllm())]
    for engine in engines:
        engine.routes[CHAT_RENDER] = with_another_template
    service = serve(*engines)
    cached = [cache(service, engine, with_another_template(CHAT)[1]["token_ids"]) for engine in engines]
    engines[0].close()
    assert [hits(service, **CHAT)[engines[1].pod] for _ in range(4)] == cached[1:] * 4
    assert wait_for_finding(service, "engine_unreachable")["names"] == [engines[0].pod]


def test_sockets_are_asked_for_again_after_a_restart(serve, vllm):
    service = serve(vllm)
    cache(service, vllm, PROMPT)
    vllm.restart()
    vllm.publisher.wait_for_subscriber()
    vllm.cache(PROMPT[:9])
    wait_for(lambda: hits(service, token_ids=PROMPT, model=SMOL) == {vllm.pod: 8}, "the new cache")


def test_an_engine_that_is_away_at_the_start_is_named_and_then_followed(serve, vllm):
    vllm.close()
    service = serve(vllm)
    assert wait_for_finding(service, "engine_unreachable")["names"] == [vllm.pod]
    assert service.http.get("/readyz").status_code == 200
    vllm.restart()
    cache(service, vllm, PROMPT)
    wait_for(lambda: not findings(service), "no finding")


@pytest.mark.parametrize(
    ("kind", "route", "reply", "code"),
    [
        ("vllm", "/kv_event_sources", NOT_FOUND, "engine_too_old"),
        ("vllm", "/kv_event_sources", (200, {}), "engine_without_events"),
        (
            "vllm",
            "/kv_event_sources",
            (200, {"0": {"endpoint": "tcp://localhost:5"}}),
            "engine_without_events",
        ),
        ("vllm", "/kv_event_sources", (200, "<html>"), "engine_too_old"),
        ("vllm", "/v1/models", (503, {}), "engine_unreachable"),
        ("sglang", "/server_info", (200, {"version": "0.5.9"}), "engine_too_old"),
        ("sglang", "/server_info", (200, {"kv_events": None}), "engine_without_events"),
        ("sglang", "/server_info", (401, {}), "engine_locked"),
    ],
)
def test_a_fault_is_named_until_the_engine_is_cured(serve, request, kind, route, reply, code):
    engine = request.getfixturevalue(kind)
    engine.routes[route] = lambda _: reply
    service = serve(engine)
    assert wait_for_finding(service, code)["names"] == [engine.pod]
    engine.routes.clear()
    cache(service, engine, PROMPT)
    wait_for(lambda: not findings(service), "no finding")


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_key_is_asked_for_and_then_opens_the_engine(serve, request, kind):
    engine = request.getfixturevalue(kind)
    engine.key = "sesame"
    for flags, cause in ((), "there is no --engine-key"), (["--engine-key=barley"], "does not take"):
        locked = serve(engine, flags=flags)
        assert cause in wait_for_finding(locked, "engine_locked")["message"]
        locked.stop()
    service = serve(engine, flags=["--engine-key=sesame"])
    engine.publisher.lose([stored()])
    engine.cache([1] * B)
    service.wait_for_pod(engine.pod, model=SMOL if kind == "vllm" else "m")
    wait_for(lambda: not findings(service), "no finding")


def test_a_private_authority_is_trusted_only_when_it_is_named(serve, own, certificate, monkeypatch):
    engine = own(MockVllm(certificate=certificate))
    assert "CERTIFICATE_VERIFY_FAILED" in wait_for_finding(serve(engine), "engine_unreachable")["message"]
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    service = serve(engine)
    cache(service, engine, PROMPT)
    assert service.pods()[0]["model"] == SMOL


def test_an_address_that_only_a_topic_or_a_request_names_is_never_called(serve, own, vllm):
    stranger = own(EngineServer())
    service = serve(vllm, flags=["--engine-key=sesame"])
    cache(service, vllm, PROMPT)
    service.wait_for_pod(
        stranger.pod, last_seq=service.publisher(f"kv@{stranger.pod}@{SMOL}").publish([stored()])
    )
    vllm.close()
    assert service.http.post("/v1/score", json=IMAGE | {"pods": [stranger.pod]}).status_code == 503
    wait_for_finding(service, "engine_unreachable")
    assert stranger.calls == []


def test_with_split_roles_one_replica_follows_and_the_other_probes(serve, vllm, valkey, request):
    store = [f"--store={valkey.url}", f"--store-prefix={request.node.name}"]
    vllm.routes[CHAT_RENDER] = with_another_template
    writer = serve(vllm, flags=[*store, "--role=ingest"])
    cached = cache(writer, vllm, with_another_template(CHAT)[1]["token_ids"])
    assert vllm.posts() == []
    scorer = serve(vllm, flags=[*store, "--role=score"])
    wait_for(lambda: scorer.http.get("/readyz").is_success, "readiness")
    scorer.wait_for_pod(vllm.pod, state="live")
    assert hits(scorer, **CHAT) == {vllm.pod: cached}
    assert not vllm.publisher.socket.poll(0), "the scorer has subscribed"


@pytest.mark.parametrize(
    "urls",
    [["ftp://a"], ["http://a:99999"], ["8000"], ["http://a:1,http://b:1"], ["a:1/x", "a:1/y"], ["a:1?k=v"]],
)
def test_a_bad_url_is_refused_by_its_flag(urls):
    with pytest.raises(SettingError, match="--engine"):
        Settings(engine=urls).check()
