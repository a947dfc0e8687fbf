"""Scoring text through the running service."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvindex.app.tools.demo.vocabulary import write_tokenizer
from tests.support.recorded import SMOL
from tests.support.service import RunningService, wait_for
from tests.support.wire import PROMPT, stored

TEXT = "The quick brown fox jumps over the lazy dog."
SMOL_IDS = [504, 2365, 6354, 16438, 27003, 690, 260, 23790, 2767, 30]


def announce(service, pod, model, tokens):
    seq = service.publisher(f"kv@{pod}@{model}").publish(
        [stored(range(len(tokens) // 4), tokens[: len(tokens) // 4 * 4])]
    )
    service.wait_for_pod(pod, last_seq=seq)


def test_two_models_each_use_their_own_tokenizer(tmp_path):
    write_tokenizer(tmp_path)
    with RunningService(f"--tokenizer=bytes={tmp_path}") as service:
        announce(service, "a", SMOL, SMOL_IDS)
        announce(service, "b", "bytes", list(TEXT.encode()))
        announce(service, "c", "bytes", SMOL_IDS)
        for model, ids, hit in [(SMOL, SMOL_IDS, ("a", 8)), ("bytes", list(TEXT.encode()), ("b", 40))] * 2:
            reply = service.score(model=model, prompt=TEXT, return_token_ids=True)
            assert reply["token_ids"] == ids
            assert [(row["pod"], row["cached_tokens"]) for row in reply["pods"]] == [hit]
        assert TEXT[4:15] not in service.log


def test_nothing_waits_for_a_tokenizer_that_is_slow_to_load(tmp_path, smol_folder):
    write_tokenizer(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    os.mkfifo(config)  # The load blocks until the test writes to it.
    flags = (f"--tokenizer=slow={tmp_path}", f"--tokenizer=quick={smol_folder}")
    with RunningService(*flags) as service, ThreadPoolExecutor(8) as threads:
        announce(service, "a", "slow", PROMPT)
        waiting = [threads.submit(service.score, model="slow", prompt="abc") for _ in range(8)]
        assert service.http.get("/healthz").status_code == 200
        assert service.score(model="slow", token_ids=PROMPT)["pods"][0]["cached_tokens"] == 16
        assert service.score(model="quick", prompt=TEXT)["prompt_tokens"] == len(SMOL_IDS)
        assert not any(request.done() for request in waiting)
        config.write_text("{}")
        assert [request.result()["prompt_tokens"] for request in waiting] == [3] * 8


@pytest.mark.slow
def test_nothing_waits_for_a_huge_prompt(smol_folder):
    with RunningService(f"--tokenizer=m={smol_folder}") as service, ThreadPoolExecutor(2) as threads:
        assert service.score(prompt=TEXT)["prompt_tokens"] == len(SMOL_IDS)
        body = b'{"prompt": "%s"}' % (TEXT.encode() * 300_000)
        huge = [threads.submit(service.http.post, "/v1/score", content=body) for _ in range(2)]
        answered_meanwhile = 0
        while not all(request.done() for request in huge):
            service.http.get("/healthz").raise_for_status()
            answered_meanwhile += service.score(prompt=TEXT)["prompt_tokens"] == len(SMOL_IDS)
        assert [request.result().json()["prompt_tokens"] for request in huge] == [3_000_000] * 2
        assert answered_meanwhile > 5


def test_the_process_for_long_texts_reports_errors_is_replaced_and_ends_with_the_service(smol_folder):
    with RunningService(f"--tokenizer=m={smol_folder}") as service:
        long = TEXT * 30_000
        response = service.http.post("/v1/score", json={"messages": [{"content": long}]})
        assert response.status_code == 400
        assert "messages[0]" in response.text
        (worker,) = psutil.Process(service.process.pid).children()
        worker.kill()
        wait_for(lambda: worker.status() == psutil.STATUS_ZOMBIE and worker.num_threads() == 1, "its end")
        assert service.score(prompt=long, return_token_ids=True)["token_ids"] == SMOL_IDS * 30_000
        (worker,) = psutil.Process(service.process.pid).children()
        service.process.kill()
        assert wait_for(lambda: has_ended(worker), "the worker's end")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_missing_tokenizer_is_a_404_until_it_appears(tmp_path, smol_folder):
    with RunningService(f"--tokenizer=m={tmp_path / 'late'}") as service:
        announce(service, "a", "m", SMOL_IDS)
        response = service.http.post("/v1/score", json={"prompt": TEXT})
        assert (response.status_code, response.json()["error"]["code"]) == (404, "no_tokenizer")
        assert f"{tmp_path / 'late'} is not a folder (model 'm')" in response.json()["error"]["message"]
        shutil.copytree(smol_folder, tmp_path / "late")
        assert service.score(prompt=TEXT)["pods"][0]["cached_tokens"] == 8


def test_text_is_limited_in_tokens_too(smol_folder):
    with RunningService(f"--tokenizer=m={smol_folder}", "--max-prompt-tokens=9") as service:
        assert service.http.post("/v1/tokenize", json={"prompt": TEXT}).status_code == 413
