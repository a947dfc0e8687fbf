"""The commands, as a shell runs them."""

import json
import shlex
import signal
import socket
from functools import partial

import httpx
import pytest

from tests.support.commands import assert_refused, kvindex
from tests.support.recorded import capture
from tests.support.service import Child, RunningService


@pytest.mark.parametrize("core", ["compiled", "python"])
def test_version_names_the_core(core):
    assert kvindex("--version", KVINDEX_CORE=core).stdout.endswith(f"({core} core)\n")


def test_an_unknown_core_is_refused():
    assert_refused(kvindex("--version", KVINDEX_CORE="rust"), "KVINDEX_CORE")


@pytest.mark.parametrize("core", ["compiled", "python"])
def test_replay_check_ends_with_the_count(core):
    result = kvindex("replay", "--check", capture("dense"), KVINDEX_CORE=core)
    assert (result.returncode, result.stdout.splitlines()[-1], result.stderr) == (0, "300 of 300 exact", "")


def test_replay_check_fails_on_a_mismatch_and_shows_it():
    result = kvindex("replay", "--check", capture("hybrid_mamba_fine"))
    assert (result.returncode, result.stdout.splitlines()[-1]) == (1, "113 of 200 exact")
    assert (
        "line 5, pod 10.0.0.1:8000: predicted 128, engine 160; hits can end inside a block" in result.stdout
    )
    report = json.loads(kvindex("replay", "--check", "--json", capture("hybrid_mamba_fine")).stdout)
    assert (report["exact"], len(report["mismatches"]), len(report["pods"])) == (113, 87, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "COMMAND"),
        ("nonsense", "invalid choice"),
        ("serve --nonsense", "--nonsense"),
        ("serve --port http", "--port"),
        ("serve --port 0 --connect localhost:5557", "tcp://HOST:PORT"),
        ("serve --port 0 --zmq-bind ipc://{folder}/file", "not a socket"),
        ("serve --port 0 --zmq-bind ipc://{folder}/no/folder", "No such file"),
        ("serve --port 0 --zmq-bind ipc://{folder}/" + "x" * 300, "too long"),
        ("serve --port 0 --tokenizer-url m=localhost:8000", "http://HOST:PORT"),
        ("serve --port 0 --model-setting m:chat_template={folder}/none", "No such file"),
        ("tokenizer-server", "--socket"),
        ("tokenizer-server --socket {folder}/file", "not a socket"),
        ("tokenizer-server --socket {folder}/no/folder", "No such file"),
        ("tokenizer-server --socket {folder}/" + "x" * 200, "too long"),
        ("serve --config {folder}/none.toml", "No such file"),
        ("serve --config {folder}/file", "line 1"),
        ("replay {folder}/none", "No such file"),
        ("replay {folder}", "directory"),
        ("replay --check {folder}/file", "no query lines"),
        ("replay {folder}/file --until noon", "neither seconds"),
        ("replay {folder}/file --until 2026-01-31T12:00", "time zone"),
        ("replay {folder}/file --until 2026-01-31T12:00Z", "when it started"),
        ("replay {folder}/file --store http://x", "store"),
        ("replay {folder}/file --store unix://{folder}/none", "none"),
        ("record", "--out"),
        ("record --out {folder}/file", "--force"),
        ("record --out {folder}/file --force --connect localhost:5557", "tcp://HOST:PORT"),
        ("record --out {folder}/no/folder --zmq-bind tcp://127.0.0.1:*", "No such file"),
        ("record --out {folder} --zmq-bind tcp://127.0.0.1:*", "directory"),
        ("record --out {folder}/new --seconds nan", "--seconds"),
        ("record --out {folder}/new --from {folder}/file", "--anonymize"),
        ("record --out {folder}/file --force --anonymize --from {folder}/file", "both read and written"),
        ("record --out {folder}/file --force --anonymize --from {folder}/none", "No such file"),
        ("demo --record {folder}/file", "exists"),
    ],
)
def test_bad_input_is_one_line_and_status_2(tmp_path, arguments, cause):
    (tmp_path / "file").write_text('{"type": "meta"}')
    assert_refused(kvindex(*arguments.format(folder=tmp_path).split()), cause)
    assert (tmp_path / "file").read_text() == '{"type": "meta"}'


@pytest.mark.parametrize(
    "arguments", ["serve --port {}", "demo --port {}", "serve --port 0 --zmq-bind tcp://127.0.0.1:{}"]
)
def test_a_taken_port_is_one_line_and_status_2(arguments):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = kvindex(*arguments.format(port).split())
    assert_refused(result, "Address already in use")
    assert str(port) in result.stderr


def test_another_services_ipc_socket_is_not_stolen(tmp_path):
    with RunningService(f"--zmq-bind=ipc://{tmp_path}/events"):
        assert_refused(kvindex("serve", "--port=0", f"--zmq-bind=ipc://{tmp_path}/events"), "already in use")


def test_score_says_when_there_is_no_service():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert_refused(kvindex("score", f"--url=127.0.0.1:{unused.getsockname()[1]}", "hi"), "cannot ask")


@pytest.mark.parametrize("variable", ["KVINDEX_API_KEY", "KVINDEX_SCORE_KEY"])
def test_the_demo_asks_for_a_key_if_it_is_given_one(variable):
    with Child("demo", "--port", "0", environment={variable: "sesame"}) as demo:
        words = shlex.split(demo.wait_for_line("^curl .*\n")[0])
        ask = partial(httpx.post, words[2], content=words[-1], trust_env=False)
        assert ask().status_code == 401
        assert ask(headers={"Authorization": "Bearer sesame"}).json()["pods"]
        assert "Authorization: Bearer KEY" in words
        assert "sesame" not in demo.log


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_demo_ranks_pods_prints_a_working_curl_line_and_stops_cleanly(stop):
    with Child("demo", "--port", "0", environment={"HF_HUB_OFFLINE": "1"}) as demo:
        words = shlex.split(demo.wait_for_line("^curl .*\n")[0])
        assert "60 of 60 predictions" in demo.log
        reply = httpx.post(words[2], content=words[words.index("-d") + 1], trust_env=False).json()
        assert reply["pods"][0]["cached_tokens"] > 0
        assert reply["warnings"] == []

        url = words[2].removesuffix("/v1/score")
        system_prompt = json.loads(words[-1])["messages"][0]["content"]
        table = kvindex("score", "--url", url, "-", stdin=f"<|turn|>system: {system_prompt}").stdout
        assert "gpu 80" in table
        assert json.loads(kvindex("score", "--url", url, "--json", "hi").stdout)["prompt_tokens"] == 2
        for api, count in (("messages", 22), ("responses", 22), ("embeddings", 2)):
            reply = kvindex("score", "--url", url, "--json", "--api", api, "hi").stdout
            assert json.loads(reply)["prompt_tokens"] == count
        assert (
            "warning: unknown_model"
            in kvindex("score", "--url", url, "--model", "[red]x", "--chat", "hi").stdout
        )

        demo.process.send_signal(stop)
        assert demo.process.wait(20) == 0
        assert "Traceback" not in demo.log
