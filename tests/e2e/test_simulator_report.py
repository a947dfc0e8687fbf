"""The report, in Chromium."""

import json

import pytest

from tests.support.commands import kvindex
from tests.support.traces import chats, write

NAME = "<img src=x onerror=alert(1)>&amp;.jsonl"
OUTSIDE_THEIR_SECTION = """[...document.querySelectorAll("section :is(path, rect, text)")].filter(shape => {
    const own = shape.getBoundingClientRect(), section = shape.closest("section").getBoundingClientRect();
    return own.left < section.left - 5 || own.right > section.right + 5 || own.bottom > section.bottom + 5;
}).map(shape => shape.outerHTML)"""


@pytest.fixture
def write_report(tmp_path):
    def write_report(lines, *flags):
        trace, report = write(tmp_path / NAME, lines), tmp_path / "report.html"
        result = kvindex("simulate", trace, "--json", f"--report={report}", *flags)
        assert (result.returncode, result.stderr) == (0, "")
        return report.as_uri(), json.loads(result.stdout)

    return write_report


@pytest.mark.parametrize(("num_requests", "pods"), [(1, 1), (120, 200)])
def test_the_page_shows_the_figures_and_fits_wide_and_narrow(chromium, write_report, num_requests, pods):
    url, reply = write_report(chats(num_requests), f"--pods={pods}", "--policy=all")
    with chromium.new_page() as page:
        fetched, complaints = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(url)
        assert (fetched, complaints) == ([url], [])
        assert (page.inner_text("#file"), page.locator("img, script").count()) == (NAME, 0)
        rows = [row.split("\t")[:3] for row in page.locator("tbody tr").all_inner_texts()]
        assert [[cell.strip() for cell in row] for row in rows] == [
            [one["policy"], f"{one['hit_rate']:.1%}", f"{one['prefill_tokens']:,}"]
            for one in reply["policies"]
        ]
        assert page.locator("li").all_inner_texts() == reply["notes"]
        assert page.inner_text("#verdict") == reply["verdict"]
        assert page.locator("path").count() == 3 * len(rows)
        assert page.evaluate(
            "[...document.querySelectorAll('path')].every(p => getComputedStyle(p).stroke != 'none')"
        )
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(OUTSIDE_THEIR_SECTION) == []


def test_bars_are_to_scale_and_colours_follow_the_system(chromium, write_report):
    url, reply = write_report(chats(100), "--policy=round-robin")
    with chromium.new_page() as page:
        page.goto(url)
        bar, full = (
            page.locator(f"rect.{name}").bounding_box()["width"] for name in ("round-robin", "bound")
        )
        assert bar / full == pytest.approx(
            reply["policies"][0]["hit_rate"] / reply["bound"]["hit_rate"], 0.01
        )
        for scheme, colour in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(18, 22, 28)")):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate("getComputedStyle(document.body).backgroundColor") == colour


def test_a_sweep_is_answered_first_and_names_from_the_log_stay_text(chromium, write_report):
    models = [NAME, "org/" + "long" * 30]
    lines = [
        {"timestamp": 9000 * i, "model": models[i % 2], "cache_salt": f"s{i % 6}", "prompt": [i % 6] * 900}
        for i in range(60)
    ]
    sizes = "--cache-tokens=2000,8000 --cpu-cache-tokens=0,4000,8000 --shared-cache-tokens=0,8000 --pods=1,2"
    url, reply = write_report(lines, *sizes.split(), "--policy=route", "--token-bytes=327680", "--workers=1")
    with chromium.new_page() as page:
        page.goto(url)
        assert f"{page.inner_text('#answer')} {page.inner_text('#alternatives')}" == reply["advice"]
        assert page.locator("img, script").count() == 0
        assert page.locator("[aria-label='By model'] td:first-child").all_inner_texts() == models
        assert page.locator("[aria-label='Every fleet'] tbody tr").count() == 24
        assert page.locator("svg[aria-label='Hit rate by CPU cache'] path").count() == 2
        assert "GiB a pod" in page.text_content("svg[aria-label='Time to first token by GPU cache']")
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(OUTSIDE_THEIR_SECTION) == []
