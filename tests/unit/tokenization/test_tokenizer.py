"""Mistakes that other projects made with tokenizers."""

import json
import tracemalloc
from array import array
from contextlib import ExitStack

import pytest

from kvindex.tokenization.apis.fields import ChatMessage, TextRequest
from tests.support import model_folders as folders
from tests.support.model_folders import BOS, DEEPSEEK_BOS_ID, KIMI_SPECIAL, load
from tests.support.recorded_engine import engine_server
from tests.support.service import RunningService, RunningSidecar


@pytest.fixture
def serve(socket_path):
    with ExitStack() as stack:

        def serve(backend, folder):
            flags = [f"--tokenizer=org/m={folder}"]
            if backend == "sidecar":
                stack.enter_context(RunningSidecar(socket_path))
                flags.append(f"--tokenizer-socket={socket_path}")
            elif backend == "engine":
                flags.append(f"--tokenizer-url=org/m={stack.enter_context(engine_server())}")
            return stack.enter_context(RunningService(*flags))

        yield serve


@pytest.mark.parametrize("backend", ["in-process", "sidecar"])
def test_add_special_tokens_is_not_lost_and_the_caller_gets_the_ids(serve, tmp_path, backend):
    service = serve(backend, folders.bytes_with_bos(tmp_path))

    def ids(**body):
        return service.score(**body, return_token_ids=True)["token_ids"]

    chat = [{"role": "user", "content": "hi"}]
    assert (ids(prompt="hi"), ids(prompt="hi", add_special_tokens=False)) == ([BOS, *b"hi"], list(b"hi"))
    assert ids(prompt="abcdef", truncate_prompt_tokens=3) == [BOS, *b"ef"]
    assert ids(prompt="abcdef", truncate_prompt_tokens=3, truncation_side="left") == list(b"def")
    assert ids(prompt=[BOS, *b"abcdef"], truncate_prompt_tokens=3) == list(b"def")
    assert ids(messages=chat, add_special_tokens=True) == [BOS, *ids(messages=chat)]


def test_both_local_backends_stay_and_agree(serve, smol_folder):
    answers = []
    for backend in ("in-process", "sidecar"):
        service = serve(backend, smol_folder)
        info = service.http.get("/v1/models/org/m").json()
        assert info.pop("backend") == backend
        answers.append((info, service.score(prompt="What is the capital of France?", return_token_ids=True)))
    assert answers[0] == answers[1]


def test_ids_stay_in_buffers(smol_folder):
    """A list would take 8 bytes for each id, and 32 more for each id's object."""
    tokenizer, text = load(smol_folder, cache_bytes=0), " fox" * 100_000
    tokenizer.encode(TextRequest(prompt="a"))
    tracemalloc.start()
    ids = tokenizer.encode(TextRequest(prompt=text))
    encoding_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.reset_peak()
    decoded = tokenizer.decode(ids)
    decoding_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (type(ids), len(ids), decoded) == (array, 100_000, text)
    assert max(encoding_peak, decoding_peak) < 12 * len(ids)


@pytest.mark.parametrize("backend", ["in-process", "sidecar", "engine"])
def test_eos_ids_are_the_union_of_three_files_through_every_backend(serve, tmp_path, backend):
    info = serve(backend, folders.kimi_style(tmp_path)).http.get("/v1/models/org/m").json()
    assert (info["eos_token_ids"], info["bos_token_id"]) == ([266, 267, 270], 265)
    assert not (tmp_path / "ran").exists()


def test_the_download_holds_the_files_that_list_eos_ids(smol_folder):
    assert json.loads((smol_folder / "generation_config.json").read_text())["eos_token_id"] == 2
    assert json.loads((smol_folder / "config.json").read_text())["eos_token_id"] == 2


def test_a_tiktoken_vocabulary_splits_as_kimis_does(tmp_path):
    tokenizer = load(folders.kimi_style(tmp_path))
    ids = tokenizer.encode(TextRequest(messages=[ChatMessage("user", "helloWe w1234")]))
    assert list(ids) == [
        KIMI_SPECIAL["<|im_user|>"],
        259,
        *b"We",
        260,
        262,
        *b"4",
        KIMI_SPECIAL["<|im_end|>"],
    ]
    assert tokenizer.decode(ids) == "<|im_user|>helloWe w1234<|im_end|>"


def test_a_class_name_never_decides_the_pipeline_and_bos_is_added_once(tmp_path, smol_folder):
    text = "Two words,\n\n12 and 重さ."
    tokenizer, as_in_the_file = (
        load(folders.deepseek_style(tmp_path, smol_folder)),
        folders.encoder_with(smol_folder),
    )
    assert list(tokenizer.encode(TextRequest(prompt=text))) == [DEEPSEEK_BOS_ID, *as_in_the_file(text)]
    ids = tokenizer.encode(TextRequest(messages=[ChatMessage("user", text)]))
    assert list(ids) == [DEEPSEEK_BOS_ID, 1, *as_in_the_file(text)]
    assert tokenizer.decode(ids[2:]) == text
