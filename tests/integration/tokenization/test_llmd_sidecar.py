"""llm-d's sidecar protocol, in both directions."""

import asyncio
import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.json_format import MessageToDict, ParseDict

from kvindex.errors import EngineNeededError
from kvindex.tokenization.backend import Api, Job, ModelSpec
from kvindex.tokenization.profiles import ALL, SGLANG
from kvindex.tokenization.rendering import render
from kvindex.tokenization.sidecar.client import SidecarClient
from kvindex.tokenization.sidecar.protocol import pack_encoded
from tests.support.agent_requests import AgentRequests
from tests.support.engine_prompts import write_model
from tests.support.model_folders import BOS, bytes_with_bos, load
from tests.support.service import RunningService, RunningSidecar

SERVICE = "tokenization.TokenizationService"
USER = {"role": "user", "content": "hi"}


@pytest.fixture(scope="module")
def proto(tmp_path_factory):
    out = tmp_path_factory.mktemp("proto")
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{Path(__file__).parent}", f"--python_out={out}"]
    subprocess.run([*command, "llmd.proto"], check=True)
    return runpy.run_path(str(out / "llmd_pb2.py"))


@pytest.fixture
def call(proto, socket_path):
    def call(method, **fields):
        with grpc.insecure_channel(f"unix://{socket_path}") as channel:
            reply = channel.unary_unary(f"/{SERVICE}/{method}")(
                proto[f"{method}Request"](**fields).SerializeToString()
            )
        return proto[f"{method}Response"].FromString(reply)

    return call


def test_its_client_can_use_our_sidecar(call, socket_path, tmp_path):
    with RunningSidecar(socket_path, f"--tokenizer=m={bytes_with_bos(tmp_path)}"):
        assert call("InitializeTokenizer", model_name="m").success
        assert call("RenderCompletion", model_name="m", prompt="hi").token_ids == [BOS, *b"hi"]
        assert call("Tokenize", model_name="m", input="hi").input_ids == list(b"hi")
        reply = call("Tokenize", model_name="m", input="aéb", add_special_tokens=True)
        assert reply.success is True
        assert reply.input_ids == [BOS, *"aéb".encode()]
        assert reply.offset_pairs == [0, 0, 0, 1, 1, 2, 1, 2, 2, 3]

        chat = call("RenderChatCompletion", model_name="m", messages=[USER])
        assert chat.success is True
        assert bytes(chat.token_ids[-11:]) == b"assistant: "
        calls = json.dumps([{"function": {"name": "f", "arguments": '{"a": 1}'}}])
        chat = call(
            "RenderChatCompletion",
            model_name="m",
            messages=[
                {
                    "role": "assistant",
                    "content_parts": [{"type": "text", "text": "so"}],
                    "tool_calls_json": calls,
                }
            ],
            tools_json='[{"function": {"name": "f"}}]',
            chat_template_kwargs='{"x": 7}',
            add_generation_prompt=False,
            continue_final_message=True,
            chat_template="{{ x }}{{ tools[0].function.name }}"
            "{{ messages[0].tool_calls[0].function.arguments.a }}"
            "{{ messages[0].content }}.",
        )
        assert bytes(chat.token_ids) == b"7f1so"

        with pytest.raises(grpc.RpcError) as refused:
            call("RenderChatCompletion", model_name="m", messages=[USER], tools_json="[")
        assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert "tools_json" in refused.value.details()
        assert call("InitializeTokenizer", model_name=str(tmp_path)).success
        assert not call("InitializeTokenizer", model_name=str(bytes_with_bos(tmp_path / "other"))).success


def test_a_model_named_by_its_source_keeps_its_settings(call, socket_path, tmp_path):
    source = str(bytes_with_bos(tmp_path))
    with RunningSidecar(socket_path, f"--tokenizer=m={source}", "--model-setting=m:add_bos_token=false"):
        assert call("RenderCompletion", model_name=source, prompt="hi").token_ids == list(b"hi")


def test_an_unconfigured_sidecar_serves_only_what_the_client_initializes(call, socket_path, tmp_path):
    model = str(bytes_with_bos(tmp_path))
    with RunningSidecar(socket_path):
        with pytest.raises(grpc.RpcError) as refused:
            call("Tokenize", model_name=model, input="hi")
        assert refused.value.code() is grpc.StatusCode.NOT_FOUND
        assert call("InitializeTokenizer", model_name=model).success
        assert call("Tokenize", model_name=model, input="hi").input_ids == list(b"hi")


@pytest.fixture
def theirs(proto, socket_path, tmp_path):
    """A service on a stand-in for llm-d's sidecar, which notes each request, and fails as that one does."""
    seen, initialized = [], set()
    image = {
        "mm_hashes": {"image": {"values": ["cat"]}},
        "mm_placeholders": {"image": {"ranges": [{"offset": 1, "length": 2}]}},
    }
    answers = {
        "InitializeTokenizer": {},
        "Tokenize": {"input_ids": [1]},
        "RenderCompletion": {"token_ids": [2]},
        "RenderChatCompletion": {"token_ids": [3, 4, 5], "features": image},
    }

    def handler(method):
        def handle(data, context):
            request = proto[f"{method}Request"].FromString(data)
            if method == "InitializeTokenizer" and request.model_name != "missing":
                initialized.add(request.model_name)
            if request.model_name not in initialized or b"refuse" in data:
                context.abort(grpc.StatusCode.INTERNAL, "it went wrong")
            seen.append(MessageToDict(request, preserving_proto_field_name=True))
            return ParseDict(answers[method], proto[f"{method}Response"](success=True)).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle)

    handlers = grpc.method_handlers_generic_handler(SERVICE, {method: handler(method) for method in answers})
    server = grpc.server(ThreadPoolExecutor(1), [handlers])
    server.add_insecure_port(f"unix://{socket_path}")
    server.start()
    flags = (f"--tokenizer=m={bytes_with_bos(tmp_path)}", "--tokenizer=other=missing")
    with RunningService(f"--tokenizer-socket={socket_path}", *flags) as service:

        def ask(**body):
            return service.http.post("/v1/tokenize", json={"model": "m"} | body)

        yield SimpleNamespace(ask=ask, seen=seen, service=service, source=str(tmp_path))
    server.stop(None).wait()


def test_we_can_use_its_sidecar(theirs):
    assert theirs.ask(prompt="hi").json()["token_ids"] == [2]
    assert theirs.ask(prompt="hi", add_special_tokens=False).json()["token_ids"] == [1]
    parts = [{"type": "text", "text": "see"}, {"type": "image_url", "image_url": {"url": "data:,x"}}]
    reply = theirs.ask(
        messages=[
            {"role": "user", "content": parts},
            {"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]},
        ],
        tools=[{"function": {"name": "f"}}],
        reasoning_effort="low",
        add_generation_prompt=False,
    )
    assert reply.json() == {
        "token_ids": [3, 4, 5],
        "count": 3,
        "mm_items": [{"id": "cat", "offset": 1, "length": 2}],
    }
    assert theirs.seen[-1] == {
        "model_name": theirs.source,
        "messages": [
            {"role": "user", "content_parts": parts},
            {"role": "assistant", "content": "", "tool_calls_json": '[{"id":"1"}]'},
        ],
        "tools_json": '[{"type":"function","function":{"name":"f","description":null,"parameters":null}}]',
        "add_generation_prompt": False,
        "chat_template_kwargs": '{"reasoning_effort":"low","enable_thinking":true}',
    }
    assert theirs.service.http.get("/v1/models/m").json()["eos_token_ids"] == [257]


def test_what_its_sidecar_cannot_be_told_or_refuses_is_an_error(theirs):
    for body, status, cause in [
        ({"messages": [{"role": "tool", "content": "1", "tool_call_id": "c"}]}, 400, "tokenizer-server"),
        ({"messages": [USER], "add_special_tokens": True}, 400, "tokenizer-server"),
        ({"prompt": "refuse"}, 400, "it went wrong"),
        ({"prompt": "hi", "model": "other"}, 404, "'other'"),
    ]:
        response = theirs.ask(**body)
        assert response.status_code == status
        assert cause in response.json()["error"]["message"]


def test_its_sidecar_is_recognized_at_every_first_call(theirs, socket_path):
    async def first_call():
        client = SidecarClient(str(socket_path), None)
        try:
            return await client.encode(ModelSpec("m"), Job(b'{"prompt": "hi"}'))
        finally:
            await client.close()

    async def many():
        return [(await first_call()).ids.tolist() for _ in range(60)]

    assert asyncio.run(many()) == [[2]] * 60


def test_what_cannot_be_known_through_its_sidecar_is_in_doubt_or_left_to_an_engine(theirs, socket_path):
    async def encode(body, api=None, profiles=ALL):
        client = SidecarClient(str(socket_path), None)
        try:
            return await client.encode(ModelSpec("m"), Job(json.dumps(body).encode(), api, profiles))
        finally:
            await client.close()

    async def check():
        assert (await encode({"input": "hi"}, Api.RESPONSES)).api is Api.RESPONSES
        assert "?api=" in (await encode({"input": "hi"})).doubt
        unthinking = {"messages": [USER], "max_tokens": 1, "thinking": {"type": "disabled"}}
        assert (await encode(unthinking, Api.MESSAGES)).doubt.startswith("thinking:")
        with pytest.raises(EngineNeededError, match="only as vLLM"):
            await encode({"prompt": "hi"}, profiles=SGLANG)

    asyncio.run(check())


def encode_through(socket_path, body, api=None):
    async def encode():
        client = SidecarClient(str(socket_path), None)
        try:
            return await client.encode(ModelSpec("m"), Job(json.dumps(body).encode(), api))
        finally:
            await client.close()

    return asyncio.run(encode())


def test_its_sidecar_gets_each_prompt_of_a_batch(theirs, socket_path):
    for body in ({"prompt": ["a", "b"]}, {"input": ["a", "b"]}):
        (rendering,) = encode_through(socket_path, body).renderings
        assert [ids.tolist() for ids in rendering.prompts] == [[2], [2]]
        assert [each["prompt"] for each in theirs.seen[-2:]] == ["a", "b"]
    with pytest.raises(EngineNeededError, match="more than 1024 prompts"):
        encode_through(socket_path, {"prompt": ["a"] * 1025})


@pytest.mark.parametrize(
    ("api", "body"),
    [
        (
            Api.RESPONSES,
            {"instructions": "a", "input": [USER | {"content": [{"type": "input_text", "text": "hi"}]}]},
        ),
        (Api.MESSAGES, {"system": "a", "messages": [USER], "max_tokens": 1}),
    ],
)
def test_its_sidecar_gets_other_kinds_as_a_chat(theirs, socket_path, api, body):
    encoded = encode_through(socket_path, body, api)
    assert (encoded.api, encoded.doubt) == (api, None)
    assert theirs.seen[-1]["messages"] == [{"role": "system", "content": "a"}, USER]


def test_its_sidecar_leaves_a_doubt_only_if_kinds_or_versions_give_other_chats(theirs, socket_path):
    same = {"messages": [USER], "max_tokens": 1, "stop_sequences": ["a"]}
    assert encode_through(socket_path, same).doubt is None
    assert "?api=" in encode_through(socket_path, same | {"system": "a"}).doubt
    custom = {"input": "hi", "tools": [{"type": "custom", "name": "patch"}]}
    assert "versions of vLLM" in encode_through(socket_path, custom).doubt


def test_what_its_sidecar_cannot_be_told_is_named_as_the_caller_knows_it(theirs, socket_path):
    body = {"input": [{"type": "function_call_output", "call_id": "c", "output": "1"}]}
    with pytest.raises(EngineNeededError, match=r"^the ids of tool results in input: "):
        encode_through(socket_path, body)


def test_our_sidecar_renders_every_kind_as_the_service_would(socket_path, tmp_path):
    tokenizer = load(write_model(tmp_path))
    requests = [*AgentRequests("sidecar", oddness=0).some(20), (Api.EMBEDDINGS, {"input": ["a", "b"]})]
    with RunningSidecar(socket_path, f"--tokenizer=m={tmp_path}"):
        for api, body in requests:
            for named in (api, None):
                expected = render(tokenizer, Job(json.dumps(body).encode(), named))
                assert pack_encoded(encode_through(socket_path, body, named)) == pack_encoded(expected)
