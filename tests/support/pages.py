"""Finds things on the dashboard's page."""

from urllib.parse import parse_qs, urlsplit

from playwright.sync_api import expect

expect.set_options(timeout=60_000)


def panel(page, key):
    return page.locator(f'[data-panel="{key}"]')


def traces(page, key, curves=None):
    if curves is not None:
        expect(panel(page, key)).to_have_attribute("data-drawn", str(curves))
    return panel(page, key).locator(".plot").evaluate("plot => plot.data")


def wait_for_plots(page, condition, keys):
    plots = f"{keys}.map((key) => document.querySelector(`[data-panel='${{key}}'] .plot`))"
    page.wait_for_function(f"() => {plots}.every((plot) => plot?.layout && ({condition}))")


def query_of(page):
    return parse_qs(urlsplit(page.url).query)


def point_at(page, key, share):
    box = panel(page, key).locator(".nsewdrag").bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 2


def position(page):
    return page.get_by_label("Cursor position")


def go_to(page, x):
    position(page).fill(str(x))
    position(page).press("Enter")
    expect(page.locator(".readout.pinned").first).to_be_visible()
    expect(position(page)).to_have_value(f"{x:,}")


def values(page, key):
    return panel(page, key).locator(".value")


def saved(page, control):
    """The bytes that a click on `control` downloads."""
    with page.expect_download() as download:
        control.click()
    return download.value.path().read_bytes()
