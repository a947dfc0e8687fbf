"""The dashboard in Chromium, on real services."""

import json
import re
from contextlib import closing
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from kvindex.app.tools.demo.traffic import SYSTEM_PROMPTS
from tests.support.browser import browser
from tests.support.redis_servers import Server
from tests.support.refusal import SECRET
from tests.support.service import Child, RunningService
from tests.support.storage import TOPIC, kept, storage_payload
from tests.support.wire import HASHES, PROMPT, blocks, stored

expect.set_options(timeout=30_000)
NO_FIGURE = "\N{EN DASH}"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def chromium():
    with browser() as opened:
        yield opened


@pytest.fixture
def page(chromium):
    """A script error or a breach of the page's policy fails the test."""
    with closing(chromium.new_context()) as context:
        opened, faults = context.new_page(), []
        opened.on("pageerror", faults.append)
        opened.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        yield opened
    assert faults == []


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


def test_the_demo_is_live_and_needs_nothing_from_elsewhere(page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with Child("demo", "--port=0") as demo:
        url = demo.wait_for_line(r"serving on (http://[\d.:]+)")[1]
        demo.wait_for_line("predictions equalled")
        policy = page.goto(url).headers["content-security-policy"]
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
        expect(page.locator("#verdict")).to_have_text("39 tokens, with a match on 0 of 4 pods.")
        page.get_by_label("Read it as").select_option("system")
        assert any(best_match(page, text) >= 80 for text in SYSTEM_PROMPTS)
    assert {urlsplit(each).path for each in asked if each.startswith(url)} == {
        "/",
        "/v1/overview",
        "/v1/explain",
    }
    assert [each for each in asked if not each.startswith(url)] == []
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
    for prompt, named in {
        "": "Paste a prompt",
        '{"prompt": [1': "starts as JSON",
        "[1, -2]": "token_ids",
    }.items():
        match(page, prompt)
        expect(page.locator("#verdict .problem")).to_contain_text(named)
        expect(page.locator("#matches")).to_be_hidden()
    assert service.metric("kvindex_prompt_tokens_total") == 0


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

    page.keyboard.press("Tab")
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
    match(page, json.dumps(PROMPT))
    expect(page.locator("#matches .name")).to_have_text("b")


def test_the_page_asks_for_the_key_and_keeps_it_out_of_urls(page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with RunningService(f"--api-key={SECRET}") as service:
        add_pod(service, "private-pod")
        response = page.goto(service.url)
        assert response.status == 401
        assert "private-pod" not in response.text()
        for key, problem in {"wrong": "not the key", "clé": "ASCII"}.items():
            expect(page.locator("#key")).to_be_focused()
            page.keyboard.type(f"{key}\n")
            expect(page.locator("#login-error")).to_contain_text(problem)
        page.keyboard.type(f"{SECRET}\n")
        expect(page.locator("tbody .name")).to_have_text("private-pod")
        page.reload()
        match(page, json.dumps(PROMPT))
        expect(page.locator("#matches")).to_contain_text("16 tokens")
        assert SECRET not in "".join([*asked, page.url, page.content(), service.log])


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
