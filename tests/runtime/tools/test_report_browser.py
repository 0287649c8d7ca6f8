"""The report in headless Chromium. With GRADFUSE_REQUIRE_BROWSER set, these tests fail where they would be skipped."""

import importlib.util
import os
import shutil

import numpy as np
import pytest

import gradfuse as gf

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


def loss(weights, x):
    for w in weights.values():
        x = np.sin(x @ w)  # </script><script>console.error("escaped")</script>
    y = np.tanh(x)
    return np.sum(y * y)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None or importlib.util.find_spec("playwright") is None:
        stop = pytest.fail if os.environ.get("GRADFUSE_REQUIRE_BROWSER") else pytest.skip
        stop("this test needs chromium on PATH, and the playwright package")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET.split(), "--disable-sync"])


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    weights = {f"<img src={n}>": np.ones((n, n + 1)) for n in range(2, 40)}
    return gf.report(loss, weights, np.ones((5, 2)), path=tmp_path_factory.mktemp("report") / "loss.html").as_uri()


@pytest.fixture
def page(browser, address):
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.goto(address)
    yield page
    page.close()
    assert requests == [address] and not errors


def chosen(page, pane):
    return "\n".join(page.locator(f'#{pane} [aria-selected="true"]').all_text_contents())


def style(element, name):
    return element.evaluate("(element, name) => getComputedStyle(element)[name]", name)


def test_a_click_highlights_the_gradient_code(page):
    cosine = page.locator("#backward .line", has_text="np.cos(").first
    plain = style(cosine, "backgroundColor")
    page.locator("#source .line", has_text="np.sin(").click()
    assert "np.cos(" in chosen(page, "backward") and "np.sin(" in chosen(page, "forward")
    assert "cos" in chosen(page, "graph") and chosen(page, "memory")
    assert style(cosine, "backgroundColor") != plain

    page.locator("#source .line", has_text="np.tanh(").click()
    assert "tanh" in chosen(page, "backward") and "np.cos(" not in chosen(page, "backward")
    assert style(cosine, "backgroundColor") == plain
    for pane in ("#forward", "#graph .pane"):  # each has scrolled to its first match
        frame = page.locator(pane).bounding_box()
        match = page.locator(f'{pane} [aria-selected="true"]').first.bounding_box()
        assert frame["y"] <= match["y"] < frame["y"] + frame["height"]

    page.locator("#graph .node", has_text="cos").first.click()
    assert "np.sin(" in chosen(page, "source") and page.locator(".edge.traced").count() == 2


def test_the_same_by_keyboard(page):
    focused = page.locator(":focus")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    press(*["Tab"] * 4, "ArrowDown", "ArrowDown", "Enter")
    assert "np.sin(" in focused.text_content() and style(focused, "outlineStyle") == "solid"
    assert "np.cos(" in chosen(page, "backward") and "backward" in page.get_by_role("status").text_content()
    press("ArrowRight", "ArrowRight", "n")
    assert focused.text_content() in chosen(page, "backward").split("\n")[1]
    press("Shift+ArrowRight")
    assert page.locator("#backward").evaluate("pane => pane.scrollLeft") > 0
    press("Escape")
    assert not chosen(page, "backward")
    press("Home", " ")
    assert "return np.sum" in chosen(page, "source")
    press("Tab", "Home", "Enter")  # the chart
    assert "np.sin(" in chosen(page, "source")
    press("ArrowDown", "End")
    assert "node" in focused.get_attribute("class")


def test_both_schemes(page):
    def brightness(scheme, name):
        page.emulate_media(color_scheme=scheme)
        return int(style(page.locator("body"), name).removeprefix("rgb(").split(",")[0])

    assert brightness("light", "color") < 64 < 192 < brightness("light", "backgroundColor")
    assert brightness("dark", "backgroundColor") < 64 < 192 < brightness("dark", "color")
