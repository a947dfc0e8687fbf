"""Headless Chromium under Playwright, for tests of pages."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from playwright.sync_api import Browser, sync_playwright

from tests.support.programs import program

_STAY_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@contextmanager
def browser(*flags: str) -> Iterator[Browser]:
    """Playwright runs an event loop on this thread meanwhile, so `asyncio.run` cannot be used inside."""
    path = program("chromium")
    with (
        sync_playwright() as playwright,
        closing(
            playwright.chromium.launch(executable_path=path, args=["--disable-gpu", *_STAY_OFFLINE, *flags])
        ) as opened,
    ):
        yield opened
