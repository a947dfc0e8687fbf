"""Credentials reach no reply, finding or log line, and an empty key is no key."""

import subprocess
import sys

import pytest

from kvindex.masking import mask
from tests.support.recorded import ROOT
from tests.support.refusal import SECRET
from tests.support.service import Child, RunningService
from tests.support.wire import stored


@pytest.mark.parametrize(
    "text",
    [
        f"for url 'http://ops:{SECRET}@hub/api/models'",
        f"for url 'https://{SECRET}@hub'",
        f"redis://me:a/{SECRET}@host",
        f"redis://host?db=1&sentinel_password={SECRET}",
        f"http://host/v1?api_key={SECRET}&x=1",
        f"https://cdn/file?X-Amz-Signature={SECRET}",
        f"Illegal header value b'Bearer {SECRET}\\n'",
    ],
)
def test_a_credential_is_masked_wherever_it_stands(text):
    assert SECRET not in mask(text)
    assert mask(mask(text)) == mask(text)


@pytest.mark.parametrize("text", ["kv@pod@model", "tcp://10.0.0.1:5557", "Authorization: Bearer KEY, with"])
def test_other_text_is_left_alone(text):
    assert mask(text) == text


@pytest.mark.parametrize("password", [SECRET, f"{SECRET}/x", f"x {SECRET}"])
@pytest.mark.parametrize("through", ["hub", "engine"])
def test_a_password_in_a_url_reaches_no_reply_finding_or_log(own, tmp_path, through, password):
    other = own(RunningService())  # It answers 404, as a hub without the model does.
    url = other.url.replace("//", f"//ops:{password}@")
    if through == "hub":
        environment = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path)}
        service = own(RunningService("--log-level=debug", environment=environment))
    else:
        service = own(
            RunningService(f"--tokenizer-url=org/m={url.replace('/x', '%2Fx').replace(' ', '%20')}")
        )
    service.wait_for_pod("a", last_seq=service.publisher("kv@a@org/m").publish([stored()]))
    replies = [
        service.http.post(route, json={"prompt": "a"}) for route in ("/v1/score", "/score_completions")
    ]
    assert all(reply.is_error for reply in replies)
    overview = service.http.get("/v1/overview")
    assert "no_tokenizer" in overview.text
    assert SECRET not in "".join(reply.text for reply in (*replies, overview)) + service.log


def test_a_librarys_own_log_lines_and_traces_are_masked():
    program = f"""
import logging
from kvindex.app.monitoring.logs import mask_log_records
mask_log_records()
logging.getLogger("library").addHandler(logging.StreamHandler())
try:
    raise OSError("http://ops:" + "{SECRET[:3]}" + "{SECRET[3:]}@hub")
except OSError as error:
    logging.getLogger("library").exception("retrying %s", error)
"""
    log = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert log.count("http://***@hub") == 2


@pytest.mark.parametrize(
    "arguments",
    [
        ["score", f"--url=me:{SECRET}@127.0.0.1:1", "text"],
        ["doctor", f"--url=http://me:{SECRET}/x@127.0.0.1"],
        ["serve", f"--connect=tcp://me:{SECRET}@127.0.0.1:1"],
        ["serve", "--apikey", SECRET],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_command_that_fails_shows_no_password(arguments):
    with Child(*arguments) as child:
        assert child.process.wait(30) == 2
        assert SECRET not in child.log


@pytest.mark.parametrize(
    ("arguments", "environment"),
    [
        (["serve", "--port=0"], {"KVINDEX_API_KEY": ""}),
        (["serve", "--port=0"], {"KVINDEX_API_KEY": " \n"}),
        (["serve", "--port=0"], {"KVINDEX_TLS_CERT": "", "KVINDEX_TLS_KEY": ""}),
        (
            ["replay", "--serve", "--port=0", str(ROOT / "tests/captures/dense.jsonl.gz")],
            {"KVINDEX_API_KEY": ""},
        ),
        (["score", "text"], {"KVINDEX_API_KEY": ""}),
        (["doctor", "--api-key="], {"KVINDEX_API_KEY": SECRET}),
    ],
    ids=str,
)
def test_an_empty_key_is_refused(arguments, environment):
    with Child(*arguments, environment=environment) as child:
        assert child.process.wait(30) == 2
        assert "is empty" in child.log


def test_the_example_proxy_refuses_an_empty_key(monkeypatch):
    monkeypatch.setenv("KVINDEX_API_KEY", "")
    command = [sys.executable, ROOT / "examples/openai_proxy.py", "127.0.0.1:1"]
    assert "KVINDEX_API_KEY is empty" in subprocess.run(command, capture_output=True, text=True).stderr
