"""Every kind of request, through an engine's routes and through our sidecar."""

import asyncio
import json
import threading
from contextlib import ExitStack, contextmanager

import pytest

from kvindex.errors import InvalidTextError, UnavailableError
from kvindex.tokenization import engine_pool
from kvindex.tokenization.backend import Api, Job
from kvindex.tokenization.engine_requests import RENDER_ROUTES
from kvindex.tokenization.profiles import ALL, SGLANG, VLLM_0_32
from kvindex.tokenization.rendering import render
from kvindex.tokenization.router import Tokenizers
from kvindex.tokenization.settings import TokenizerSettings
from tests.support.mock_engines import MockSglang
from tests.support.model_folders import load
from tests.support.recorded import SMOL
from tests.support.recorded_engine import EngineServer, reply_to, without_render
from tests.support.service import RunningSidecar

USER = {"role": "user", "content": "Weigh the crate."}
SYSTEM = {"role": "system", "content": "Be brief."}
SCHEMA = {"type": "object", "properties": {"shelf": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weigh", "parameters": SCHEMA}}]
PARTS = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
REQUESTS = {
    "batch": (Api.COMPLETIONS, {"prompt": ["One crate.", "Two crates."]}),
    "chat": (Api.CHAT, {"messages": [SYSTEM, USER], "tools": TOOLS, "tool_choice": "none"}),
    "responses": (
        Api.RESPONSES,
        {
            "instructions": "Be brief.",
            "tools": [{"type": "function", "name": "weigh", "parameters": SCHEMA}],
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Weigh it."}]},
                {"type": "function_call", "call_id": "c1", "name": "weigh", "arguments": '{"shelf": 4}'},
                {
                    "type": "function_call_output",
                    "call_id": "c1",
                    "output": [{"type": "input_text", "text": "9"}],
                },
            ],
        },
    ),
    "messages": (
        Api.MESSAGES,
        {
            "system": PARTS,
            "max_tokens": 8,
            "tools": [{"name": "weigh", "input_schema": SCHEMA}],
            "messages": [
                USER,
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "c1", "name": "weigh", "input": {}}],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "9"}]},
            ],
        },
    ),
    "system in the middle": (
        Api.MESSAGES,
        {"system": "Hm.", "max_tokens": 8, "messages": [USER, SYSTEM, USER]},
    ),
    "embeddings": (Api.EMBEDDINGS, {"input": ["One crate.", "Two crates."], "encoding_format": "float"}),
}
UNTHINKING = {"messages": [USER], "max_tokens": 8, "thinking": {"type": "disabled"}}


@contextmanager
def tokenizing(model=SMOL, *engines, **settings):
    """Yields a function that tokenizes a body. With engines, they do as for `--tokenizer-url`."""

    async def start():
        urls = {model: [engine.url for engine in engines]} if engines else {}
        return Tokenizers(TokenizerSettings(urls=urls, **settings))

    def encode(body, api=None, profiles=ALL):
        return runner.run(tokenizers.encode(model, Job(json.dumps(body).encode(), api, profiles)))

    with asyncio.Runner() as runner:
        tokenizers = runner.run(start())
        encode.decode = lambda ids: runner.run(tokenizers.decode(model, ids))
        try:
            yield encode
        finally:
            runner.run(tokenizers.close())


def prompts_of(encoded):
    (rendering,) = encoded.renderings
    return [ids.tolist() for ids in rendering.prompts]


def vllms_prompts(api, body):
    if api is Api.EMBEDDINGS:  # No route renders these, and texts are tokenized as a completion's are.
        api, body = Api.COMPLETIONS, {"prompt": body["input"]}
    status, reply = reply_to(RENDER_ROUTES[api], body | {"model": SMOL})
    assert status == 200, reply
    return [prompt["token_ids"] for prompt in (reply if isinstance(reply, list) else [reply])]


@pytest.fixture(scope="module", params=["render routes", "/tokenize", "sidecar"])
def as_vllm(request, tmp_path_factory):
    with ExitStack() as exits:
        if request.param == "sidecar":
            socket = tmp_path_factory.mktemp("s") / "socket"
            exits.enter_context(RunningSidecar(socket))
            yield exits.enter_context(tokenizing(socket=str(socket)))
        else:
            answer = reply_to if request.param == "render routes" else without_render
            yield exits.enter_context(tokenizing(SMOL, exits.enter_context(EngineServer(answer))))


@pytest.mark.parametrize(
    ("name", "is_named"),
    [(name, True) for name in REQUESTS]
    + [(name, False) for name in REQUESTS if name != "system in the middle"],  # The chat route takes it too.
)
def test_each_kind_gets_vllms_ids(as_vllm, name, is_named):
    api, body = REQUESTS[name]
    encoded = as_vllm(body, api if is_named else None, VLLM_0_32)
    assert prompts_of(encoded) == vllms_prompts(api, body)
    assert encoded.api is api
    assert encoded.doubt is None


def test_a_body_that_two_routes_read_differently_is_in_doubt_until_its_kind_is_named(as_vllm):
    body = {"messages": [{"role": "system", "content": PARTS}, USER], "max_tokens": 8}
    assert "?api=messages" in as_vllm(body, None, VLLM_0_32).doubt
    assert as_vllm(body, Api.MESSAGES, VLLM_0_32).doubt is None


def test_a_history_in_the_engine_is_refused_as_such(as_vllm):
    with pytest.raises(InvalidTextError, match="previous_response_id: the history is in the engine"):
        as_vllm({"input": "Go on.", "previous_response_id": "resp_1"})


def test_the_sidecar_gives_each_profiles_ids(socket_path, smol_folder):
    body = {"messages": [{"role": "user", "content": PARTS}]}
    with RunningSidecar(socket_path), tokenizing(socket=str(socket_path)) as encode:
        encoded = encode(body)
    assert len(encoded.renderings) == 2
    expected = render(load(smol_folder), Job(json.dumps(body).encode()))
    assert [(each.profiles, each.prompts) for each in encoded.renderings] == [
        (each.profiles, each.prompts) for each in expected.renderings
    ]


def test_the_render_route_is_told_the_effort_that_the_live_route_takes_for_disabled_thinking(own):
    """SmolLM2's template ignores the effort, so the live route takes `low`."""
    engine = own(EngineServer())
    own(tokenizing(SMOL, engine))(UNTHINKING, Api.MESSAGES)
    route, sent = engine.calls[-1]
    assert route == "/v1/messages/render"
    assert sent["thinking"] is None
    assert sent["output_config"] == {"effort": "low"}


def test_the_engines_own_count_decides_the_effort_where_it_can(own):
    """This engine heeds `none`, but was started so that disabled thinking is `low`."""

    def answer(route, body):
        if route.endswith("count_tokens"):
            return 200, {"input_tokens": 3}
        if route.endswith("/render"):
            return 200, {"token_ids": [7] * (5 if body.get("reasoning_effort") == "none" else 3)}
        return reply_to(route, body)

    engine = own(EngineServer(answer))
    own(tokenizing(SMOL, engine))(UNTHINKING, Api.MESSAGES)
    assert engine.calls[-1][1]["output_config"] == {"effort": "low"}


@pytest.mark.parametrize(("count_with_tools", "are_sent"), [(20, False), (90, True)])
def test_unused_tools_go_to_tokenize_only_if_the_engine_keeps_them(own, count_with_tools, are_sent):
    def answer(route, body):
        if route.endswith("count_tokens"):
            return 200, {"input_tokens": count_with_tools if "tools" in body else 20}
        return (200, {"tokens": [1, 2]}) if route == "/tokenize" else without_render(route, body)

    engine = own(EngineServer(answer))
    own(tokenizing(SMOL, engine))(REQUESTS["chat"][1])
    (sent,) = (
        body for route, body in engine.calls if route == "/tokenize" and SYSTEM in body.get("messages", ())
    )
    assert bool(sent["tools"]) is are_sent


def test_a_field_that_tokenize_is_not_told_is_a_doubt_unless_the_template_renders(own):
    def by_code(route, body):
        return (200, {"tokens": [1, 2]}) if route == "/tokenize" else without_render(route, body)

    body = {"messages": [USER], "tools": TOOLS, "tool_choice": "required"}
    assert own(tokenizing(SMOL, own(EngineServer(without_render))))(body).doubt is None
    doubt = own(tokenizing(SMOL, own(EngineServer(by_code))))(body).doubt
    assert doubt.startswith("tool_choice:")
    assert "--enable-scale-out" in doubt


def test_our_own_fields_do_not_reach_the_engine(own):
    engine = own(EngineServer(lambda *_: (200, {"token_ids": [1]})))
    ours = {"pods": ["a"], "pod": "a", "loads": {"a": 1}, "limit": 1, "stream": True, "routing_group": "g"}
    theirs = {"messages": [USER], "a_field_of_next_year": 1}
    own(tokenizing("m", engine))(theirs | ours)
    assert engine.calls == [("/v1/chat/completions/render", theirs | {"model": "m"})]


@pytest.fixture
def sglang(own, smol_folder):
    return own(MockSglang(load(smol_folder)))


@pytest.mark.parametrize("name", ["batch", "chat", "responses", "messages", "embeddings"])
def test_each_kind_gets_sglangs_ids(sglang, name):
    api, body = REQUESTS[name]
    with tokenizing("m", sglang) as encode:
        encoded = encode(body)
    expected = render(sglang.tokenizer, Job(json.dumps(body).encode(), api, SGLANG))
    assert prompts_of(encoded) == prompts_of(expected)


def test_sglang_gets_a_chat_as_it_is_but_for_what_its_tokenize_would_misread(sglang):
    body = {"messages": [{"role": "user", "content": PARTS}], "separate_reasoning": False}
    with tokenizing("m", sglang) as encode:
        encoded = encode(body | {"add_generation_prompt": True})
    assert sglang.calls[-1] == ("/tokenize", body | {"model": "m"})
    assert encoded.doubt is None


def test_sglang_is_asked_to_keep_special_tokens_when_it_decodes(sglang):
    with tokenizing("m", sglang) as encode:
        assert encode.decode(encode({"prompt": "a"}).ids) == "special tokens skipped: False"


def test_media_are_in_doubt_on_sglang(sglang):
    sglang.routes["/tokenize"] = lambda _: (200, {"tokens": [1, 2]})
    image = {"type": "image_url", "image_url": {"url": "data:,x"}}
    with tokenizing("m", sglang) as encode:
        assert "media" in encode({"messages": [{"role": "user", "content": [image]}]}).doubt


def says(*ids):
    return lambda *_: (200, [{"token_ids": ids}])


def test_another_engine_is_asked_while_one_is_away(own):
    first, second = own(EngineServer(says(1))), own(EngineServer(says(1)))
    encode = own(tokenizing("m", first, second))
    for away in (first, second):
        away.close()
        assert [prompts_of(encode({"prompt": "a"})) for _ in range(3)] == [[[1]]] * 3
        away.open()


@pytest.mark.parametrize("status", [401, 404, 429, 500, 503])
def test_another_engine_is_asked_when_one_fails(own, status):
    encode = own(tokenizing("m", own(EngineServer(lambda *_: (status, {}))), own(EngineServer(says(1)))))
    assert [prompts_of(encode({"prompt": "a"})) for _ in range(3)] == [[[1]]] * 3


def test_an_engine_that_hangs_is_passed_over(own, monkeypatch):
    monkeypatch.setattr(engine_pool, "PATIENCE_SECONDS", 0.5)
    released = threading.Event()
    hanging = own(EngineServer(lambda *_: (released.wait(60), (500, {}))[1]))
    with tokenizing("m", hanging, own(EngineServer(says(1)))) as encode:
        try:
            assert [prompts_of(encode({"prompt": "mine"})) for _ in range(4)] == [[[1]]] * 4
        finally:
            released.set()
    assert sum(body == {"prompt": "mine", "model": "m"} for _, body in hanging.calls) == 1


def test_a_refused_request_does_not_go_round_the_engines(own):
    engines = [own(EngineServer(lambda *_: (400, {"error": {"message": "too long"}}))) for _ in range(2)]
    with pytest.raises(InvalidTextError, match="too long"):
        own(tokenizing("m", *engines))({"prompt": "a"})
    assert sum(len(engine.calls) for engine in engines) == 1


def test_the_key_follows_no_redirect_and_no_proxy(own, monkeypatch):
    elsewhere = own(EngineServer(says(1)))
    monkeypatch.setenv("http_proxy", elsewhere.url)
    monkeypatch.setenv("no_proxy", "")
    engine = own(EngineServer(lambda route, _: (307, elsewhere.url + route)))
    with pytest.raises(UnavailableError, match="307"):
        own(tokenizing("m", engine, engine_key="sesame"))({"prompt": "a"})
    assert engine.authorizations == {"Bearer sesame"}
    assert elsewhere.calls == []


def test_an_engine_that_quotes_the_key_does_not_give_it_away(own):
    engine = own(EngineServer(lambda *_: (500, {"message": "sesame is odd"})))
    with pytest.raises(UnavailableError, match=r"\*\*\* is odd"):
        own(tokenizing("m", engine, engine_key="sesame"))({"prompt": "a"})
