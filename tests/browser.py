"""The debugger's page in a real browser. `tox -e browser` runs this."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import refcomp
from refcomp import debug
from tests.tools.test_debug import MATMUL, REVERSE, tiled


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def show(browser, tmp_path):
    """Opens some HTML from a file. The page must raise no error, and fetch nothing."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", faults.append)
    page.on("request", lambda request: request.url.endswith("page.html") or faults.append(request))

    def load(html):
        (tmp_path / "page.html").write_text(html, "utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield load
    assert not faults


def cells(page, caption):
    return page.locator("figure", has_text=caption).locator(".grid i")


def colours(page, caption):
    return cells(page, caption).evaluate_all("cells => cells.map(cell => getComputedStyle(cell).backgroundColor)")


def test_steps_by_mouse_and_keys(show):
    page = show(debug.html(tiled(), "cpu"))
    page.get_by_role("button", name="split").click()
    page.keyboard.press("ArrowDown")
    expect(page.locator("#title")).to_have_text("sch.reorder(k, j_1)")
    expect(page.locator('[data-mark="+"]')).to_contain_text("for i, j_0, k, j_1 in")
    page.get_by_label("removed lines").uncheck()
    expect(page.locator('[data-mark="-"]')).to_have_count(0)
    for button in page.locator("nav button").all():
        button.click()
        expect(cells(page, "writes C")).to_have_count(96)


def test_colours_follow_the_iterations(show):
    page = show(debug.html(tiled()))
    page.get_by_role("button", name="split").click()
    expect(page.get_by_label("Colour by")).to_have_value("j_0")
    drawn = colours(page, "writes C")
    assert drawn == [drawn[column // 4 * 4] for column in range(12)] * 8 and len(set(drawn)) == 3
    page.get_by_label("Iteration").fill("1")
    assert [colour == drawn[4] for colour in colours(page, "writes C")] == [4 <= at % 12 < 8 for at in range(96)]


def test_hovering_names_the_thread(show):
    page = show(debug.html(REVERSE))
    cells(page, "reads S").nth(1).hover()
    expect(page.get_by_role("tooltip")).to_have_text("S[1] is read blockIdx.x = 0–1 threadIdx.x = 2")  # noqa: RUF001


def test_names_stay_text(show):
    name = "</script><img src=x onerror=alert(1)><!--$js"
    page = show(debug.html(refcomp.parse(str(MATMUL).replace('"C"', repr(name)))))
    expect(page.locator("#code")).to_contain_text(name)
    expect(page.locator("img")).to_have_count(0)


def test_a_narrow_window_needs_no_sideways_scrolling(show):
    page = show(debug.html(MATMUL, "cuda"))
    page.set_viewport_size({"width": 400, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_notebook_shows_the_same_page(show):
    frame = show(tiled()._repr_html_() * 2).frame_locator("iframe").last
    frame.get_by_role("button", name="contract").click()
    expect(frame.locator('[data-mark="+"]')).to_contain_text("T.fma")
