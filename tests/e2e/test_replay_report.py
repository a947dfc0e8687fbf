"""Replay's report, in Chromium."""

import json

from kvindex.app.tools.demo.vocabulary import write_tokenizer
from tests.e2e.test_simulator_report import NAME, OUTSIDE_THEIR_SECTION
from tests.support.browser import browser
from tests.support.commands import kvindex
from tests.support.incidents import Scene, write_capture


def test_the_page_marks_each_change_keeps_text_as_text_and_fits_wide_and_narrow(tmp_path):
    stamped = Scene(seconds=200, restart=60, stamp=120, stamp_lead=b"<img src=x>")
    hostile = Scene(seconds=200, rate=1, pods=12, model="<script>" + "long" * 30)
    file, report = write_capture(tmp_path / NAME, stamped, hostile), tmp_path / "report.html"
    write_tokenizer(tmp_path)
    result = kvindex("replay", file, "--json", f"--report={report}", f"--tokenizer=m={tmp_path}")
    restart, churn = json.loads(result.stdout)["changes"]
    with browser() as chromium, chromium.new_page() as page:
        page.goto(report.as_uri())
        assert (page.inner_text("#file"), page.locator("img, script").count()) == (NAME, 0)
        assert restart["message"] in page.inner_text("#changes")
        assert page.inner_text("pre") == churn["text_before"] + churn["text_after"]
        assert "<img src=x>" in churn["text_before"]
        assert page.locator("section").first.locator(".mark").all_text_contents() == ["1", "2"]
        assert page.evaluate(
            "[...document.querySelectorAll('path')].every(p => getComputedStyle(p).stroke != 'none')"
        )
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(OUTSIDE_THEIR_SECTION) == []
