"""The sidecar's life: absent, killed, restarted and full."""

import os
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from tests.support.commands import assert_refused, kvindex
from tests.support.model_folders import BOS, bytes_with_bos
from tests.support.service import RunningService, RunningSidecar


def test_a_dead_sidecar_is_a_503_and_a_restarted_one_is_picked_up(socket_path, tmp_path):
    with RunningService(
        f"--tokenizer-socket={socket_path}", f"--tokenizer=m={bytes_with_bos(tmp_path)}"
    ) as service:
        for _ in range(2):
            response = service.http.post("/v1/score", json={"prompt": "hi"})
            assert response.status_code == 503
            assert all(name in response.json()["error"]["message"] for name in (str(socket_path), "'m'"))
            assert service.score(token_ids=[1, 2])["prompt_tokens"] == 2
            with RunningSidecar(socket_path) as sidecar:
                assert service.score(prompt="hi", return_token_ids=True)["token_ids"] == [BOS, *b"hi"]
                sidecar.process.kill()
                sidecar.process.wait()
            assert socket_path.is_socket()


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_a_restart_between_two_requests_fails_neither(socket_path, tmp_path, stop):
    flags = (f"--tokenizer-socket={socket_path}", f"--tokenizer=m={bytes_with_bos(tmp_path)}")
    with RunningService(*flags) as service, ThreadPoolExecutor(8) as threads:
        for _ in range(3):
            with RunningSidecar(socket_path) as sidecar:
                counts = threads.map(lambda n: service.score(prompt="x" * n)["prompt_tokens"], range(1, 41))
                assert list(counts) == list(range(2, 42))
                getattr(sidecar.process, stop)()
                sidecar.process.wait()


def test_a_live_sidecars_socket_is_not_taken_and_it_stops_cleanly(socket_path):
    with RunningSidecar(socket_path) as first:
        assert_refused(kvindex("tokenizer-server", "--socket", socket_path), "already in use")
        first.process.terminate()
        assert first.process.wait(20) == 0


def test_the_services_settings_and_the_sidecars_sources_both_count(socket_path, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text("T")
    settings = ("--model-setting=m:add_bos_token=false", f"--model-setting=m:chat_template={template}")
    with (
        RunningSidecar(socket_path, f"--tokenizer=m={bytes_with_bos(tmp_path)}"),
        RunningService(f"--tokenizer-socket={socket_path}", "--tokenizer=m=/elsewhere", *settings) as service,
    ):
        assert service.score(prompt="hi", return_token_ids=True)["token_ids"] == list(b"hi")
        assert service.score(messages=[{"role": "user"}], return_token_ids=True)["token_ids"] == list(b"T")


@pytest.mark.parametrize("full", ["service", "sidecar"])
def test_a_full_queue_is_a_429(socket_path, tmp_path, full):
    folder = bytes_with_bos(tmp_path)
    os.mkfifo(folder / "special_tokens_map.json")  # The load blocks until the test writes to it.
    limits = {name: f"--max-tokenizer-queue={2 if name == full else 9}" for name in ("service", "sidecar")}
    with (
        RunningSidecar(socket_path, limits["sidecar"]),
        RunningService(
            f"--tokenizer-socket={socket_path}", f"--tokenizer=m={folder}", limits["service"]
        ) as service,
        ThreadPoolExecutor(3) as threads,
    ):
        requests = [threads.submit(service.http.post, "/v1/score", json={"prompt": "hi"}) for _ in range(3)]
        refused = next(as_completed(requests)).result()
        (folder / "special_tokens_map.json").write_text("{}")
        assert refused.json()["error"]["code"] == "queue_full"
        assert "'m'" in refused.text
        assert sorted(request.result().status_code for request in requests) == [200, 200, 429]


def test_errors_cross_the_socket_with_their_status_and_no_prompt_reaches_a_log(socket_path, tmp_path):
    (bytes_with_bos(tmp_path) / "chat_template.jinja").write_text(
        "{{ raise_exception('no ' + messages[0].content) }}"
    )
    with (
        RunningSidecar(socket_path) as sidecar,
        RunningService(
            f"--tokenizer-socket={socket_path}", f"--tokenizer=m={tmp_path}", "--tokenizer=gone=/gone"
        ) as service,
    ):
        service.wait_for_pod("a", last_seq=service.publisher("kv@a@gone").publish([]))
        for route, body, status, cause in [
            (
                "score",
                {"model": "m", "messages": [{"role": "user", "content": "private"}]},
                400,
                "no private",
            ),
            ("score", {"model": "gone", "prompt": "private"}, 404, "/gone is not a folder"),
            ("detokenize", {"model": "m", "token_ids": [258]}, 400, "token_ids"),
            ("detokenize", {"model": "m", "prompt": "private"}, 400, "token_ids"),
        ]:
            response = service.http.post(f"/v1/{route}", json=body)
            assert response.status_code == status
            assert cause in response.text
        assert "private" not in sidecar.log + service.log
