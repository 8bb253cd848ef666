from urllib.parse import urlsplit

import pytest

from tests.support.browser import chromium, find_chromium


@pytest.fixture(scope="module")
def tab():
    """One for a module's tests, since a new one costs a second."""
    if find_chromium() is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 768})
        page.set_default_timeout(60_000)
        yield page


@pytest.fixture
def page(tab):
    """Fails the test on a script's error, or on a request that leaves this machine."""
    faults = []

    def on_request(request):
        if urlsplit(request.url).hostname not in ("127.0.0.1", None):
            faults.append(request.url)

    def on_error(error):
        faults.append(error.stack)

    tab.on("request", on_request)
    tab.on("pageerror", on_error)
    yield tab
    tab.goto("about:blank")
    tab.set_viewport_size({"width": 1280, "height": 768})
    tab.remove_listener("request", on_request)
    tab.remove_listener("pageerror", on_error)
    assert faults == []
