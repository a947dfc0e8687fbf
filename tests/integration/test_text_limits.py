"""Texts past the limit on tokens, templates that loop, and work whose caller has gone, on each backend."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest

from kvindex.errors import InvalidTextError, SlowTemplateError, UnavailableError
from kvindex.tokenization import work
from kvindex.tokenization.backend import Job
from kvindex.tokenization.rendering import render
from tests.support.model_folders import BOS, bytes_with_bos, load
from tests.support.recorded_engine import engine_server
from tests.support.service import RunningService, RunningSidecar, ThreadService, wait_for

LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
CHAT = [{"role": "user", "content": "hi"}]
TRUST = "--model-setting=m:trust_request_chat_template=true"


@pytest.fixture(params=["in-process", "sidecar"])
def start(request, own, tmp_path, socket_path):
    """Starts a service, and gives it with the process that tokenizes for it."""

    def with_flags(*flags):
        flags = (f"--tokenizer=m={bytes_with_bos(tmp_path)}", TRUST, *flags)
        if request.param == "in-process":
            service = worker = own(RunningService(*flags))
        else:
            worker = own(RunningSidecar(socket_path))
            service = own(RunningService(*flags, f"--tokenizer-socket={socket_path}"))
        assert service.score(prompt="a")["prompt_tokens"] == 2
        return service, worker

    return with_flags


def cpu_seconds(child):
    process = psutil.Process(child.process.pid)
    return sum(each.cpu_times().user for each in (process, *process.children()))


def send(service, **fields):
    body = json.dumps(fields).encode()
    client = socket.create_connection(("127.0.0.1", urlsplit(service.url).port))
    client.sendall(b"POST /v1/score HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    return client


def test_the_limit_is_exact_and_for_a_whole_batch(start):
    service, _ = start("--max-prompt-tokens=100")
    assert service.score(prompt="x" * 99, return_token_ids=True)["token_ids"] == [BOS, *b"x" * 99]
    assert service.score(prompt=["x" * 49] * 2)["prompt_tokens"] == 100
    for field, body in [
        ("prompt", {"prompt": "x" * 100}),
        ("prompt", {"prompt": ["x" * 49, "x" * 50]}),
        ("prompt", {"prompt": "x" * 100, "truncate_prompt_tokens": 5}),
        ("prompt", {"prompt": "1" * 3_000_000}),
        ("messages", {"messages": [{"role": "user", "content": "\x01" * 2_000_000}]}),
    ]:
        response = service.http.post("/v1/score", json=body)
        assert response.status_code == 413
        assert response.json()["error"]["message"] == f"{field}: more than 100 tokens (--max-prompt-tokens)"


@pytest.mark.parametrize("size", [10, 2_000_000], ids=["in a thread", "in the child"])
def test_running_work_ends_with_its_caller(start, size):
    """The last request needs the same lane, which the loop would keep until its deadline."""
    service, worker = start()
    slow = {"messages": [{"role": "user", "content": "x" * size}], "pad": " " * size * 20}
    service.score(**slow)
    before = cpu_seconds(worker)
    with send(service, **slow, chat_template=LOOP):
        wait_for(lambda: cpu_seconds(worker) > before + 0.6, "the loop")
        assert service.score(prompt="hi")["prompt_tokens"] == 3
    wait_for(lambda: service.metric("kvindex_buffered_bytes") == 0, "the drop")
    assert service.score(**slow, chat_template=LOOP.replace("99999", "999") + "a")["prompt_tokens"] == 1
    assert cpu_seconds(worker) < before + work.template_seconds(20 * size)


def test_a_template_that_loops_is_refused_and_keeps_nobody_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr(work, "TEMPLATE_SECONDS", 0.3)
    with ThreadService(f"--tokenizer=m={bytes_with_bos(tmp_path)}", TRUST) as service:
        body = {"messages": CHAT, "chat_template": LOOP}
        with ThreadPoolExecutor(4) as threads:
            loops = [threads.submit(service.http.post, "/v1/score", json=body) for _ in range(4)]
            wait_for(lambda: any(each.done() for each in loops), "the first refusal")
            assert service.score(messages=CHAT)["prompt_tokens"]
        for response in (each.result() for each in loops):
            assert response.status_code == 400
            assert "the chat template ran for over" in response.text


@pytest.mark.parametrize(
    "source",
    [
        LOOP,
        "{% set x = range(99999) | list %}{% for a in x %}{% for b in x %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_every_kind_of_loop_meets_the_deadline(tmp_path, source):
    tokenizer = load(bytes_with_bos(tmp_path), trust_request_chat_template=True)
    job = Job(json.dumps({"messages": CHAT, "chat_template": source}).encode())
    with pytest.raises(SlowTemplateError):
        work.Work(lambda: render(tokenizer, job), 0.01).run()


@pytest.mark.parametrize("huge", ["9 ** (9 ** 9)", "'a' * 10 ** 10", "10 ** 10 * [1]"])
def test_a_template_may_not_make_a_huge_value_in_one_step(tmp_path, huge):
    with ThreadService(f"--tokenizer=m={bytes_with_bos(tmp_path)}", TRUST) as service:
        body = {"messages": CHAT, "chat_template": "{{ 2 ** 3 * 2 }}{{ '-' * 2 }}"}
        assert service.score(**body, return_token_ids=True)["token_ids"] == list(b"16--")
        response = service.http.post("/v1/score", json=body | {"chat_template": f"{{{{ {huge} }}}}"})
        assert (response.status_code, "too large" in response.text) == (400, True)


def test_a_template_may_not_print_without_end(tmp_path):
    tokenizer = load(bytes_with_bos(tmp_path), trust_request_chat_template=True)
    source = "{% set x = 'a' * 10 ** 6 %}{% for _ in range(1000) %}{{ x }}{% endfor %}"
    with pytest.raises(InvalidTextError, match="prints too much"):
        render(tokenizer, Job(json.dumps({"messages": CHAT, "chat_template": source}).encode()))


def test_work_that_is_dropped_in_the_queue_never_starts():
    started = []
    queued = work.Work(lambda: started.append(True))
    queued.drop()
    with pytest.raises(UnavailableError):
        queued.run()
    assert not started


@pytest.mark.parametrize("has_render", [True, False])
def test_an_engines_reply_past_the_limit_is_a_413_and_no_other_engine_is_asked(own, has_render):
    asked = []

    def reply_to(route, body):
        if body and (route == "/tokenize" or has_render):
            ids = [1000] * int(body["prompt"])
            asked.append(len(ids))
            return 200, {"tokens": ids} if route == "/tokenize" else [{"token_ids": ids}]
        return 404, {}

    urls = [f"--tokenizer-url=m={own(engine_server(reply_to))}" for _ in range(2)]
    service = own(ThreadService(*urls, "--max-prompt-tokens=300000"))
    assert service.score(model="m", prompt="300000")["prompt_tokens"] == 300_000
    for count in (300_001, 400_000):
        assert service.http.post("/v1/score", json={"model": "m", "prompt": str(count)}).status_code == 413
    assert asked == [300_000, 300_001, 400_000]
