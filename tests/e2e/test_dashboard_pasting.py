"""What the dashboard's prompt box sends for a pasted text, and what it says of a refusal, in Chromium."""

import json
import random
import re
import shlex
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from kvindex.app.tools.demo.vocabulary import write_tokenizer
from tests.support.browser import browser
from tests.support.ports import free_port
from tests.support.service import ThreadService
from tests.support.wire import stored

expect.set_options(timeout=30_000)
PUBLIC_NAME = "dashboard.test"


@pytest.fixture(scope="module")
def chromium():
    with browser("--no-proxy-server", f"--host-resolver-rules=MAP {PUBLIC_NAME} 127.0.0.1") as opened:
        yield opened


def match(page, pasted):
    page.locator("#prompt").fill(pasted)
    page.keyboard.press("Control+Enter")


def request_for(page, pasted):
    with page.expect_request(re.compile("/v1/explain")) as sent:
        match(page, pasted)
    return sent.value


SCHEMA = '{"minimum":0.0,"2":1e2,"1":-0.0,"maximum":9223372036854775807}'
MESSAGE = f'{{"role":"assistant","tool_calls":[{{"function":{{"name":"f","arguments":{SCHEMA}}}}}]}}'
TOOLS = f'[{{"type":"function","function":{{"name":"f","parameters":{SCHEMA}}}}}]'
BODY = f'{{"messages":[{{"role":"user","content":"Hi"}}],"tools":{TOOLS}}}'


def test_a_cached_prompt_with_a_tool_schema_matches_whole(page, own, tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ tools[0].function.parameters | tojson }}....")
    service = own(ThreadService(f"--tokenizer=m={tmp_path}"))
    ids = list(f"{json.dumps(json.loads(SCHEMA))}....".encode())
    count = (len(ids) - 1) // 4
    seq = service.publisher("kv@a@m").publish([stored(list(range(1, count + 1)), ids[: 4 * count], size=4)])
    service.wait_for_pod("a", last_seq=seq)
    page.goto(service.url)
    match(page, BODY)
    assert page.locator("#matches .amount").inner_text().startswith(f"{4 * count} of {len(ids)} tokens")


def as_written(text):
    """JSON with the order of its keys, and the spelling of its numbers."""
    return json.loads(text, object_pairs_hook=list, parse_float=str, parse_int=str)


def test_json_is_sent_as_written_in_every_form(page, service):
    service.wait_for_pod("a", last_seq=service.publisher("kv@a@m").publish([stored()]))
    page.goto(service.url)
    whole, chat = f'{{"model":"m",{BODY[1:]}', f'{{"model":"m","messages":[{MESSAGE}]}}'
    for pasted, body in {
        BODY: whole,
        f"{BODY[:-1]},}},": whole,
        json.dumps(BODY): whole,
        f"```json\n{BODY}\n```": whole,
        f"curl http://h/ -d ' {BODY}'": whole,
        f"curl http://h/ -d @- <<'END'\n{BODY}\nEND": whole,
        f"[{MESSAGE}]": chat,
        MESSAGE: chat,
        "{ }": '{"model":"m"}',
        '{"prompt":"a","model":"other"}': '{"prompt":"a","model":"other"}',
        "[1.0, 9007199254740993]": '{"model":"m","token_ids":[1.0,9007199254740993]}',
        "[[1.0]]": '{"model":"m","prompt":[[1.0]]}',
        "007 9007199254740993": '{"model":"m","token_ids":[7,9007199254740993]}',
        r'"[\"\ud800\"]"': r'{"model":"m","prompt":["\ud800"]}',
    }.items():
        assert as_written(request_for(page, pasted).post_data) == as_written(body), pasted


def from_bash(word):
    command = ["bash", "-c", f"printf %s {word}"]
    return subprocess.run(command, env={"LC_ALL": "C.UTF-8"}, capture_output=True, check=True).stdout


ESCAPES = [
    *(r"It\'s done\041", r"caf\xc3\xa9", r"caf\303\251", r"\xc3'$'\xa9", r"\xf0\x9f\x98\x80", "é😀\xa0"),
    *(r"\u00e9", r"\ue9 ", r"\u20aca", r"\U0001F600", r"\U21 ", r"\41 ", r"\0411", r"\441", r"\x414"),
    *(r"\x{41}", r"\x{141}", r"\?", r"\\\"", r"\\\\", r"\/", r"\\n", r"\c?", r"\\u00e9", r"\0 lost'$'"),
    *(r"\x00\xff'$'", r"\u0 lost'$'", r"\c@ lost'$'", r"'\😀$'", "'$\"a\"$'", "<img src=x>"),
]
"""Each stands within `$'…'`, in a JSON string."""


def test_ansi_quotes_are_read_as_bash_reads_them(page, service):
    page.goto(service.url)
    rng = random.Random(0)
    for text in [*ESCAPES, *("".join(rng.choices(ESCAPES, k=8)) for _ in range(10))]:
        word = f"""$'{{"prompt":\\n\\t\\r\\cJ\\ci\\x9\\12"{text}"}}'"""
        sent = request_for(page, f"curl http://h/ -H $'A: \\xff' --data-raw {word}")
        assert sent.post_data_json == json.loads(from_bash(word)), text


def test_escapes_that_json_cannot_hold_are_also_bashs(page, service):
    """The page quotes the name of a body's file, which shows any character."""
    page.goto(service.url)
    word = r"$'@\a\b\e\E\f\v\cA\c\\\q\8\xg\ug\N\X41\é\😀" + "\\\n.\\c'"
    match(page, f"curl http://h/ -d {word}")
    assert f"is in {from_bash(word).decode()}, so" in page.locator("#verdict .problem").text_content()


@pytest.mark.parametrize("text", [r"caf\xe9", r"\ud83d\ude00", r"\U00110000"])
def test_a_body_that_is_no_utf8_is_refused(page, service, text):
    word = f"""$'{{"prompt":"{text}"}}'"""
    with pytest.raises(UnicodeDecodeError):
        from_bash(word).decode()
    page.goto(service.url)
    match(page, f"curl http://h/ -d {word}")
    assert re.match(r"Read as a curl line\. .*not valid", page.locator("#verdict .problem").inner_text())


def test_only_the_url_gives_the_kind_of_request(page, service):
    page.goto(service.url)
    url, data = "http://h/v1/chat/completions", f"-d {shlex.quote(BODY)}"
    for options in (
        "-H 'Referer: http://h/messages'",
        "-e http://h/messages",
        "-sSe http://h/messages",
        "-ehttp://h/messages",
        "--referer http://h/?api=messages",
        "--referer=http://h/messages",
        "--proxy http://h/messages -o out/responses",
        "--an-option-of-tomorrow http://h/messages",
        "-A '' -XPOST",
        "-A -d",
        "--silent \\\n  --location --no-buffer --http1.1 --compressed",
        "-e http://h/messages --url",
        "-s --",
    ):
        assert urlsplit(request_for(page, f"curl {data} {options} {url}").url).query == "api=chat", options
    for rest, query in {
        "http://h/ -e http://h/messages": "",
        f"--url={url}": "api=chat",
        "h/v1/messages?from=/completions": "api=messages",
        "h/v1/score?api=responses": "api=responses",
    }.items():
        assert urlsplit(request_for(page, f"curl {data} {rest}").url).query == query, rest
    match(page, f"curl {data} --a-switch-of-tomorrow {url}")
    expect(page.locator("#verdict .problem")).to_contain_text("put the URL first")


@pytest.fixture
def proxy_url(service):
    """The service under a public name, behind a proxy that rewrites `Host`."""

    class Forwarder(BaseHTTPRequestHandler):
        def forward(self):
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = httpx.request(
                self.command, service.url + self.path, headers=headers, content=body, trust_env=False
            )
            self.send_response(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Forwarder) as proxy:
        Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://{PUBLIC_NAME}:{proxy.server_port}"
        proxy.shutdown()


@pytest.mark.parametrize("kept_key", ["", "from-an-earlier-run"])
def test_a_service_without_keys_gives_its_own_cause(page, proxy_url, kept_key):
    page.add_init_script(f"sessionStorage.setItem('kvindex-api-key', '{kept_key}')")
    page.goto(proxy_url)
    match(page, "1 2 3")
    assert page.locator("#verdict .problem").inner_text() == (
        "Read as token ids. without --api-key, this service answers no web page but its own."
    )
    expect(page.locator("#unlock-matches")).to_be_hidden()


def test_a_service_that_has_gained_a_key_asks_for_it(page, own):
    port = f"--port={free_port()}"
    with ThreadService(port) as keyless:
        page.goto(keyless.url)
        expect(page.locator("#main")).to_be_visible()
        page.route(
            "**/v1/overview", lambda route: route.abort()
        )  # The next poll would ask for the key first.
    own(ThreadService(port, "--api-key=right"))
    match(page, "1 2 3")
    assert "with the service's --api-key or --score-key" in page.locator("#verdict .problem").inner_text()
    for key, verdict in {"wrong": "That is not the key.", "right": "Read as token ids."}.items():
        page.locator("#score-key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#verdict")).to_contain_text(verdict)
    expect(page.locator("#unlock-matches")).to_be_hidden()
