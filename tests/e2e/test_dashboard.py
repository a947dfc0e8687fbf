"""The dashboard and `/docs` in Chromium, on real services."""

import json
import re
import shlex
from urllib.parse import urlsplit

import httpx
import pytest
from playwright.sync_api import expect

from kvindex.app.tools.demo.traffic import SYSTEM_PROMPTS
from tests.support.ports import free_port
from tests.support.redis_servers import Server
from tests.support.refusal import SECRET
from tests.support.service import Child, RunningService
from tests.support.storage import TOPIC, kept, storage_payload
from tests.support.wire import HASHES, PROMPT, blocks, stored

expect.set_options(timeout=30_000)
NO_FIGURE = "\N{EN DASH}"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def demo_url():
    with Child("demo", "--port=0") as demo:
        demo.wait_for_line("predictions equalled")
        yield demo.wait_for_line(r"serving on (http://[\d.:]+)")[1]


@pytest.fixture(scope="module")
def keyed():
    with RunningService(f"--api-key={SECRET}", "--read-key=reader", "--score-key=scheduler") as service:
        add_pod(service, "private-pod")
        yield service


def add_pod(service, pod="a", model="m", events=None):
    engine = service.publisher(f"kv@{pod}@{model}")
    service.wait_for_pod(pod, last_seq=engine.publish(events or [stored()]))
    return engine


def match(page, prompt):
    page.get_by_label("Try a prompt").and_(page.locator("textarea")).fill(prompt)
    page.keyboard.press("Control+Enter")


def best_match(page, prompt):
    match(page, prompt)
    return int(page.locator("#matches b").first.inner_text().split()[0])


def figure(page, card):
    return page.locator(f"#{card} .figure b")


def overflows(page):
    page.set_viewport_size({"width": 360, "height": 700})
    return page.evaluate("() => document.documentElement.scrollWidth > innerWidth")


def test_the_demo_is_live_and_needs_nothing_from_elsewhere(page, demo_url):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    policy = page.goto(demo_url).headers["content-security-policy"]
    expect(page.locator("#status")).to_have_text("Healthy")
    expect(page.locator("tbody .name")).to_have_text(["pod-a", "pod-b", "pod-c", "pod-d"])
    for card, pattern in {"events": "[1-9]", "hits": r"[1-9]\d%", "latency": r"\d ms"}.items():
        expect(figure(page, card)).to_have_text(re.compile(pattern))
    expect(page.locator("#latency .line")).not_to_have_count(0)

    chats = [json.dumps([{"role": "system", "content": text}]) for text in SYSTEM_PROMPTS]
    assert any(best_match(page, chat) >= 80 for chat in chats)
    expect(page.locator("#matches li")).to_have_count(4)
    expect(page.locator("#matches mark").first).not_to_be_empty()
    match(page, f"plain text {MARKUP}")
    expect(page.locator("#verdict")).to_have_text(
        "Read as plain text. 39 tokens for the model demo, with a match on 0 of 4 pods."
    )
    page.get_by_label("Read it as").select_option("system")
    assert any(best_match(page, text) >= 80 for text in SYSTEM_PROMPTS)
    assert {urlsplit(each).path for each in asked if each.startswith(demo_url)} == {
        "/",
        "/v1/overview",
        "/v1/explain",
    }
    assert [each for each in asked if not each.startswith(demo_url)] == []
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


def test_an_empty_service_says_why_and_then_shows_its_first_pod(page, service):
    page.goto(service.url)
    expect(page.locator("#doctor")).to_contain_text("No KV event has arrived")
    expect(page.get_by_text("No engine has published an event yet.")).to_be_visible()
    expect(figure(page, "hits")).to_have_text(NO_FIGURE)
    add_pod(service, events=[stored(), blocks(0, 2, medium="CPU")])
    expect(page.locator("tbody .tiers > span")).to_have_text(["gpu 4", "cpu 2"])
    expect(page.locator("#status")).to_have_text("Healthy")


def test_each_pods_match_is_a_bar_of_its_length(page, service):
    add_pod(service, "short", events=[blocks(0, 1)])
    add_pod(service, "long")
    page.goto(service.url)
    for prompt in (json.dumps(PROMPT), " ".join(map(str, PROMPT)), json.dumps({"prompt": PROMPT})):
        match(page, prompt)
        expect(page.locator("#matches .name")).to_have_text(["long", "short"])
        track = page.locator("#matches .bar").first.bounding_box()["width"]
        widths = [bar.bounding_box()["width"] / track for bar in page.locator("#matches .bar span").all()]
        assert widths == pytest.approx([16 / 17, 4 / 17], abs=0.01)
    expect(page.locator("#matches .amount").last).to_contain_text("4 of 17 tokens")
    expect(page.locator("#bar-scale")).to_contain_text("the most that any pod holds, which is 4.")
    for prompt, named in {
        "": "Paste a prompt",
        '{"prompt": [1': "Read as JSON",
        "[1, -2]": "token_ids",
    }.items():
        match(page, prompt)
        expect(page.locator("#verdict .problem")).to_contain_text(named)
        expect(page.locator("#matches")).to_be_hidden()
    assert service.metric("kvindex_prompt_tokens_total") == 0


CHAT = [{"role": "user", "content": "It's $5, ]"}]
BODY = json.dumps({"messages": CHAT})
QUOTED = shlex.quote(BODY)
CURL = "curl -s http://engine:8000/v1/chat/completions \\\n  -H 'Content-Type: application/json'"
FORMS = {
    f"{CURL} -d {QUOTED} | jq .": ("a request in a curl line", {"messages": CHAT}),
    f"$ {CURL} --json {json.dumps(BODY).replace('$', chr(92) + '$')}": (
        "a request in a curl line",
        {"messages": CHAT},
    ),
    f"{CURL} -d @- <<'END'\n{BODY}\nEND": ("a request in a curl line", {"messages": CHAT}),
    r"""curl 'http://e/' --data-raw $'{"prompt": "it\'s\u0021"}'""": (
        "a request in a curl line",
        {"prompt": "it's!"},
    ),
    """curl e:1/ -sd'{"prompt": "a"}'""": ("a request in a curl line", {"prompt": "a"}),
    QUOTED: ("a request in quoted JSON", {"messages": CHAT}),
    json.dumps(BODY): ("a request in quoted JSON", {"messages": CHAT}),
    f"```json\n{json.dumps(CHAT)}\n```": ("a list of messages in quoted JSON", {"messages": CHAT}),
    f"\N{BYTE ORDER MARK}{BODY}": ("a request in JSON, ignoring a byte order mark", {"messages": CHAT}),
    f"{BODY[:-2]},],}}": ("a request in JSON, ignoring a trailing comma", {"messages": CHAT}),
    json.dumps(CHAT[0]): ("one message in JSON", {"messages": CHAT}),
    '["a", "b"]': ("a list of prompts in JSON", {"prompt": ["a", "b"]}),
    "[[1], [2]]": ("a list of prompts in JSON", {"prompt": [[1], [2]]}),
    "1, 2 3": ("token ids", {"token_ids": [1, 2, 3]}),
    '"Hello"': ("plain text, with its quotes", {"prompt": '"Hello"'}),
    """curl.exe engine --data='{"prompt": "b"}'""": ("a request in a curl line", {"prompt": "b"}),
    "curl is a tool": ("plain text", {"prompt": "curl is a tool"}),
    "[INST] Hello": ("plain text", {"prompt": "[INST] Hello"}),
}
UNREADABLE = {
    "[]": "Read as JSON. The list is empty",
    "{}": "Read as a request in JSON. body: needs exactly one",
    "{'prompt': 'a'}": "Read as JSON. Expected",
    CURL: "Read as a curl line. It has no body",
    f"{CURL} -d @body.json": "Its body is in @body.json",
    f"{CURL} -d '{{}}' -d '{{}}'": "It has several bodies",
    f"""{CURL} -d '{{"prompt": "'$TEXT'"}}'""": "a shell variable",
    f"{CURL} -d '{{": "never closed",
}


def test_the_prompt_box_says_which_form_it_read(page, demo_url):
    page.goto(demo_url)
    for pasted, (form, body) in FORMS.items():
        with page.expect_request(re.compile("/v1/explain")) as sent:
            match(page, pasted)
        assert sent.value.post_data_json == {"model": "demo", **body}
        assert sent.value.url.endswith("?api=chat") == (CURL in pasted)
        expect(page.locator("#verdict .muted")).to_contain_text(f"Read as {form}. ")
    for pasted, problem in UNREADABLE.items():
        match(page, pasted)
        expect(page.locator("#verdict .problem")).to_contain_text(problem)


def test_a_match_is_dated_and_says_what_has_changed_since(page, own):
    port = f"--port={free_port()}"
    service = own(RunningService(port))
    engine = add_pod(service)
    page.clock.install()
    page.goto(service.url)
    age = page.locator("#match-age")

    def match_afresh():
        match(page, json.dumps(PROMPT))
        expect(age).to_have_text(re.compile(r"Matched at .*, \d s ago\.$"))
        expect(page.locator("#matches")).to_have_css("opacity", "1")

    match_afresh()
    page.clock.fast_forward("02:00")
    expect(age).to_contain_text("2 min ago. Since then, the caches may have changed.")
    expect(page.locator("#matches")).to_have_css("opacity", "0.5")
    match_afresh()
    page.keyboard.type(" ")
    expect(age).to_contain_text("the prompt has been edited")
    match_afresh()
    engine.close()
    add_pod(service, model="other")
    expect(age).to_contain_text(re.compile("a has (changed its model|gone down)"))
    expect(page.locator("tbody").first).to_contain_text("other")
    match_afresh()
    service.process.kill()
    service.process.wait()
    own(RunningService(port))
    expect(age).to_contain_text("kvindex has restarted")


def test_the_hit_rate_holds_between_rare_scores_and_after_a_reload(page, service):
    add_pod(service)
    service.score(token_ids=PROMPT)
    for load in (lambda: page.goto(service.url), page.reload):
        load()
        expect(figure(page, "hits")).to_have_text("94%")
    expect(figure(page, "events")).to_have_text("0")  # So a later overview has come, with no score between.
    expect(figure(page, "hits")).to_have_text("94%")


def test_200_pods_can_be_sorted_and_filtered_by_keyboard(page, service):
    engine = service.publisher("")
    for number in range(200):
        engine.topic, engine.next_seq = f"kv@pod-{number}@m", 5 * (number == 77)
        engine.publish([blocks(0, 4 if number == 150 else 1)])
    service.wait_for_pod("pod-199")
    page.goto(service.url)
    names = page.locator("tbody .name")
    expect(names).to_have_count(200)
    expect(names.first).to_have_text("pod-77")
    expect(page.locator("#pod-counts")).to_have_text("199 live · 1 partial")
    assert not overflows(page)

    page.get_by_role("link", name="API").press("Tab")
    page.keyboard.type("pod-15 live")
    expect(names).to_have_count(11)
    for key in ("Tab", "Tab", "Enter", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("th[aria-sort=descending]")).to_have_text("Pod")
    expect(names.first).to_have_text("pod-159")
    for key in ("Tab", "Tab", "Space"):
        page.keyboard.press(key)
    expect(names.first).to_have_text("pod-150")


def test_names_stay_text_and_each_model_can_be_chosen(page, service):
    add_pod(service, MARKUP + "x" * 300, f"</option>{MARKUP}")
    add_pod(service, "b", "other")
    service.score(model=f"{MARKUP}?", token_ids=PROMPT)
    page.goto(service.url)
    expect(page.locator("#doctor .name")).to_have_text(f"{MARKUP}?")
    expect(page.get_by_role("group", name="Pods").locator("tbody")).to_contain_text(f"</option>{MARKUP}")
    match(page, json.dumps(PROMPT))
    expect(page.locator("#matches .name")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0
    assert not overflows(page)
    page.get_by_label("Model", exact=True).select_option("other")
    expect(page.locator("#matches")).to_be_hidden()
    match(page, json.dumps(PROMPT))
    expect(page.locator("#matches .name")).to_have_text("b")


def test_the_page_asks_for_the_key_and_keeps_it_out_of_urls(page, keyed):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    response = page.goto(keyed.url)
    assert response.status == 401
    assert "private-pod" not in response.text()
    for key, problem in {
        "wrong": "not the key",
        "clé": "ASCII",
        "scheduler": "--score-key does not open this page",
    }.items():
        expect(page.locator("#key")).to_be_focused()
        page.keyboard.type(f"{key}\n")
        expect(page.locator("#login-error")).to_contain_text(problem)
    page.keyboard.type(f"{SECRET}\n")
    expect(page.locator("tbody .name")).to_have_text("private-pod")
    page.reload()
    match(page, json.dumps(PROMPT))
    expect(page.locator("#matches")).to_contain_text("16 of 17 tokens")
    assert SECRET not in "".join([*asked, page.url, page.content(), keyed.log])


def test_a_read_key_shows_all_but_matches_which_take_a_second_key(page, keyed):
    page.goto(keyed.url)
    page.locator("#key").fill("reader")
    page.keyboard.press("Enter")
    match(page, json.dumps(PROMPT))
    expect(page.locator("#verdict")).to_contain_text("Matches need a --score-key or an --api-key")
    expect(page.locator("tbody .name")).to_have_text("private-pod")
    page.get_by_label("A score key or an API key").fill("scheduler")
    page.keyboard.press("Enter")
    expect(page.locator("#matches")).to_contain_text("16 of 17 tokens")
    page.reload()
    expect(page.locator("#status")).to_have_text("Healthy")


def try_it_out(page, operation_id):
    """Run an operation's example at `/docs`, and return the reply."""
    block = page.locator(f".opblock[id$='-{operation_id}']")
    for button in (".opblock-summary-control", ".try-out__btn"):
        block.locator(button).dispatch_event("click")  # A real click first waits for scrolling to settle.
    with page.expect_response(lambda response: response.request.resource_type == "fetch") as caught:
        block.locator(".execute").dispatch_event("click")
    assert caught.value.status == 200, caught.value.text()
    expect(block.locator(".live-responses-table tbody .response-col_status")).to_have_text("200")
    return caught.value.json()


def test_docs_runs_its_examples_and_needs_nothing_from_elsewhere(page, demo_url):
    asked = []
    page.on("request", lambda request: asked.append(request.url.removeprefix("blob:")))
    page.goto(demo_url)
    page.get_by_role("link", name="API").click()
    assert try_it_out(page, "describe_model")["model"] == "demo"
    assert [each for each in asked if not each.startswith(demo_url)] == []


def example_replies(url):
    """Send each example as `/docs` would, which takes it seconds, and yield the operation's id and reply."""
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        for path, operations in http.get("/openapi.json").json()["paths"].items():
            for method, operation in operations.items():
                body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
                parts = {
                    each["name"]: each["example"]
                    for each in operation.get("parameters", ())
                    if "example" in each
                }
                if parts or "example" in body:
                    reply = http.request(method, path.format(**parts), json=body.get("example"))
                    yield operation["operationId"], reply.raise_for_status().json()


def test_every_example_gets_a_real_answer_from_the_demo(demo_url):
    replies = dict(example_replies(demo_url))
    for name in ("score", "explain", "route"):
        assert replies.pop(name)["pods"][0]["cached_tokens"] >= 80
    for name in ("llmd_score_completions", "llmd_score_chat_completions"):
        assert max(replies.pop(name).values()) >= 5
    assert replies.pop("claim")["pod"] == "pod-a"
    assert replies.pop("tokenize")["count"] == 136
    assert replies.pop("describe_model")["model"] == "demo"
    assert replies == {
        "release": {"claim_id": "the-claim_id-of-a-reply"},
        "detokenize": {"text": "Hi"},
        "feedback": {"verdict": "agrees"},
    }


def test_docs_asks_for_the_key_and_sends_it_without_showing_it(page, keyed):
    response = page.goto(f"{keyed.url}/docs")
    assert response.status == 401
    assert "private-pod" not in response.text()
    page.locator("#key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#login-error")).to_have_text("That is not the key.")
    page.keyboard.type("scheduler\n")
    assert try_it_out(page, "feedback") == {"verdict": "agrees"}
    expect(page.locator(".curl-command")).to_contain_text("Authorization: Bearer KEY")


def test_a_store_or_a_service_that_is_away_is_never_zeros(page, own):
    server = own(Server())
    service = own(RunningService(f"--store={server.url}"))
    add_pod(service)
    page.goto(service.url)
    expect(figure(page, "events")).to_have_text("0")

    server.kill()
    expect(page.locator("#status")).to_have_text("Store away")
    expect(page.get_by_text("The pods are unknown while the store is away.")).to_be_visible()
    expect(page.locator(".figure b")).to_have_text([NO_FIGURE] * 4)
    match(page, json.dumps(PROMPT))
    expect(page.locator("#verdict .problem")).to_contain_text(str(server.port))
    server.start()
    expect(figure(page, "events")).to_have_text("0")

    service.process.kill()
    expect(page.locator("#status")).to_have_text("Unreachable")
    expect(page.locator("#banner")).to_contain_text("kvindex does not answer. What you see is from")
    expect(page.locator(".figure b")).to_have_text([NO_FIGURE] * 4)


def test_the_colours_follow_the_system(page, service):
    page.goto(service.url)
    for scheme, colour in {"light": "rgb(244, 245, 248)", "dark": "rgb(15, 19, 26)"}.items():
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_the_replicas_are_listed_and_a_difference_is_named(page, own):
    store = f"--store={own(Server()).url}"
    writer = own(RunningService(store, "--role=ingest"))
    scorer = own(RunningService(store, "--role=score", "--model-setting=m:eagle_drop=true"))
    add_pod(writer)
    page.goto(scorer.url)
    rows = page.locator("#replicas tbody tr")
    expect(rows).to_have_text(
        [
            re.compile(rf":{writer.process.pid}ingest.+1$"),
            re.compile(rf":{scorer.process.pid}score.+{NO_FIGURE}$"),
        ]
    )
    expect(page.locator("#doctor")).to_contain_text("--model-setting m:eagle_drop")
    assert not overflows(page)
    writer.process.terminate()
    expect(rows).to_have_count(1)


def test_a_shared_tier_is_listed_after_the_pods_and_counts_for_them(page):
    with RunningService() as service:
        add_pod(service, "x")
        add_pod(service, "y", events=[blocks(0, 1)])
        service.publisher(TOPIC).publish_payload(storage_payload(kept(*HASHES)))
        page.goto(service.url)
        expect(page.locator("tbody .name")).to_have_text(["x", "y", "SHARED_STORAGE"])
        expect(page.locator("#pod-counts")).to_have_text("2 live")
        match(page, json.dumps(PROMPT))
        expect(page.locator("#matches li").last).to_contain_text("shared_storage 12")
