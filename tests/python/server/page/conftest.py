import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import PATIENCE_SECONDS

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


# Playwright runs an event loop on this thread, so it must end before other tests start theirs.
@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("GRAFT_BROWSER") or next(filter(None, map(shutil.which, BROWSERS)), None)
    assert path, "Install Chromium, or set GRAFT_BROWSER to the path of a browser like it."
    expect.set_options(timeout=1000 * PATIENCE_SECONDS)
    # With no name resolving, the browser reaches nothing but the tests' servers.
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(browser):
    """Opens a page. The test fails if a script throws, breaks the policy or leaves the server."""
    problems = []

    def open_page(server, path="/", **options):
        page = browser.new_page(**options)
        page.set_default_timeout(1000 * PATIENCE_SECONDS)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
        page.on("request", lambda one: one.url.startswith(f"{server.url}/") or problems.append(one))
        page.goto(server.url + path)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert problems == []
