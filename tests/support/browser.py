"""Opens a page in the Chromium that is on PATH."""

import contextlib
import shutil
from pathlib import Path

import pytest

# No name resolves, so the browser reaches nothing even if a page should ask it to.
FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND"]


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("the page's tests need `chromium` on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@contextlib.contextmanager
def visiting(file, fragment="", **options):
    """Yield the page. It must log no error, open no dialog, and request nothing but itself.

    Playwright runs an event loop while it is open, so harnesses must have finished before this.
    """
    url = Path(file).resolve().as_uri()
    with chromium() as browser:
        page = browser.new_page(**{"viewport": {"width": 1280, "height": 800}} | options)
        page.set_default_timeout(20_000)
        events = []
        for kind in ("console", "pageerror", "popup"):
            page.on(kind, lambda event: events.append(str(event)))
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda asked: asked.url.startswith(url) or events.append(asked.url))
        page.goto(f"{url}#{fragment}")
        yield page
        assert events == []
