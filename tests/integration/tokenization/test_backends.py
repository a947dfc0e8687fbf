"""One behaviour suite for every backend. A real engine's replies are the reference."""

from contextlib import ExitStack

import pytest

from tests.support.chats import CHATS
from tests.support.recorded import SMOL
from tests.support.recorded_engine import engine_server, reply_to, without_render
from tests.support.service import RunningService, RunningSidecar
from tests.support.wire import stored

TEXT = "Größe: 12 crates <|im_end|> 重さ 🙂"
USER = {"role": "user", "content": TEXT}
REQUESTS = CHATS | {
    "prompt": {"prompt": TEXT},
    "batch of one": {"prompt": [TEXT], "add_special_tokens": False},
    "developer": {"messages": [USER, {"role": "developer", "content": "Be brief."}, USER]},
    "last tokens": {"messages": [USER], "truncate_prompt_tokens": 5},
    "first tokens": {"prompt": TEXT, "truncate_prompt_tokens": 5, "truncation_side": "right"},
}


@pytest.fixture(scope="module", params=["in-process", "sidecar", "engine", "engine without render"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def service(backend, tmp_path_factory):
    with ExitStack() as stack:
        flags = [f"--alias=smol={SMOL}"]
        if backend == "sidecar":
            socket = tmp_path_factory.mktemp("s") / "socket"
            stack.enter_context(RunningSidecar(socket))
            flags.append(f"--tokenizer-socket={socket}")
        elif backend.startswith("engine"):
            url = stack.enter_context(engine_server(reply_to if backend == "engine" else without_render))
            flags.append(f"--tokenizer-url=smol={url}")
        yield stack.enter_context(RunningService(*flags))


def engines_ids(body):
    status, reply = reply_to(
        f"/v1/{'chat/' if 'messages' in body else ''}completions/render", body | {"model": SMOL}
    )
    assert status == 200, reply
    return (reply if "messages" in body else reply[0])["token_ids"]


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_gets_the_engines_ids(service, name):
    reply = service.score(**REQUESTS[name], model="smol", pods=["a"], return_token_ids=True, stream=True)
    assert reply["token_ids"] == engines_ids(REQUESTS[name])


def test_ids_decode_to_their_text(service):
    body = {"model": "smol", "token_ids": engines_ids({"prompt": TEXT})}
    assert service.http.post("/v1/detokenize", json=body).json() == {"text": TEXT}


def test_the_model_is_described(service, backend):
    info = service.http.get(f"/v1/models/{SMOL}").json()
    assert len(info.pop("fingerprint")) == 32
    assert info == {"model": SMOL, "eos_token_ids": [2], "bos_token_id": 1, "backend": backend.split()[0]}


@pytest.mark.parametrize(
    "body", [{"messages": [{"content": "x"}]}, {"messages": [USER], "continue_final_message": True}]
)
def test_a_bad_request_is_a_400_that_names_the_model(service, body):
    response = service.http.post("/v1/tokenize", json=body | {"model": "smol"})
    assert response.status_code == 400
    assert SMOL in response.json()["error"]["message"]


def test_a_model_that_nobody_named_is_never_loaded(service, smol_folder):
    model = str(smol_folder)
    responses = [
        service.http.post("/v1/tokenize", json={"model": model, "prompt": "x"}),
        service.http.post("/v1/detokenize", json={"model": model, "token_ids": [1]}),
        service.http.get(f"/v1/models/{model}"),
    ]
    assert [(each.status_code, each.json()["error"]["code"]) for each in responses] == [
        (404, "no_tokenizer")
    ] * 3


IMAGE = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,x"}}]}]}


def test_the_engines_media_hashes_enter_the_score():
    """SmolLM2 takes no images, so this reply is written from vLLM's schema and not recorded."""
    features = {"mm_hashes": {"image": ["cat"]}, "mm_placeholders": {"image": [{"offset": 6, "length": 4}]}}
    with (
        engine_server(lambda *_: (200, {"token_ids": list(range(100, 117)), "features": features})) as url,
        RunningService(f"--tokenizer-url=m={url}") as service,
    ):
        for pod in ("cat", "dog"):
            event = stored(extra_keys=[None, [[pod, 2]], [[pod, -2]], None])
            service.wait_for_pod(pod, last_seq=service.publisher(f"kv@{pod}@m").publish([event]))
        assert [(row["pod"], row["cached_tokens"]) for row in service.score(**IMAGE)["pods"]] == [
            ("cat", 16),
            ("dog", 4),
        ]


def test_images_name_the_backend_that_can_take_them(smol_folder):
    with (
        engine_server(without_render) as url,
        RunningService(f"--tokenizer-url=remote={url}", f"--tokenizer=local={smol_folder}") as service,
    ):
        for model, cure in (("local", "--tokenizer-url"), ("remote", "--enable-scale-out")):
            response = service.http.post("/v1/score", json=IMAGE | {"model": model})
            assert response.status_code == 400
            assert cure in response.json()["error"]["message"]


def test_an_engine_that_fails_is_never_answered_with_zeros():
    with ExitStack() as engine:
        url = engine.enter_context(engine_server(lambda *_: (200, {"hello": 1})))
        with RunningService(f"--tokenizer-url=m={url.replace('//', '//user:secret@')}") as service:
            for cause in ("does not answer as vLLM does", "did not answer"):
                response = service.http.post("/v1/score", json={"prompt": "x"})
                assert response.status_code == 503
                assert cause in response.text
                assert "secret" not in response.text
                engine.close()
