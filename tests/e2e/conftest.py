from contextlib import closing

import pytest


@pytest.fixture(scope="module")
def chromium():
    from tests.support.browser import browser  # The tests on the oldest versions run without Playwright.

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
