"""Drives the page in a real Chromium. Importing this skips a test file if Playwright is missing."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from testing.server_process import PATIENCE, find_program

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)

DEVICES = {
    "desktop": {
        "viewport": {"width": 1280, "height": 720},
        "permissions": ["clipboard-read", "clipboard-write"],
    },
    "phone": {
        "viewport": {"width": 360, "height": 740},
        "is_mobile": True,
        "has_touch": True,
        "color_scheme": "dark",
    },
}
_SEND_FILES = """([kind, contents]) => {
    const files = new DataTransfer();
    for (const [name, bytes] of contents) files.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(kind === "drop"
        ? new DragEvent(kind, { dataTransfer: files, bubbles: true })
        : new ClipboardEvent(kind, { clipboardData: files, bubbles: true }));
}"""
_MEASURE = """all => all.map(one => one.getBoundingClientRect())
    .map(({ left, top, right, bottom }) => [left, top, right, bottom])"""


@contextmanager
def chromium():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=find_program("chromium"))


@contextmanager
def open_page(browser, url, **settings):
    """Fails if a script does, if the page's policy is broken, or if it calls another server."""
    errors = []
    with browser.new_context(**settings) as context:
        context.set_default_timeout(1000 * PATIENCE)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        page.on("request", lambda one: url in one.url or errors.append(one.url))
        page.goto(url)
        yield page
    assert errors == []


@contextmanager
def reused_pages(browser, url):
    """Yields a function that loads the page afresh on a device. A new tab would take longer."""
    tabs = {}

    def load(device):
        settings = DEVICES[device]
        if device not in tabs:
            tabs[device] = stack.enter_context(open_page(browser, url, **settings))
        else:
            tabs[device].set_viewport_size(settings["viewport"])
            tabs[device].mouse.move(0, 0)
            tabs[device].goto(url)
        return tabs[device]

    with ExitStack() as stack:
        yield load


def press(page, button):
    page.get_by_role("button", name=button, exact=True).click()


def choose(page, data, name="a.jpg"):
    with page.expect_file_chooser() as chooser:
        press(page, "Choose pictures")
    chooser.value.set_files({"name": name, "mimeType": "", "buffer": data})


def send_files(page, kind, files):
    """`kind` is "drop" or "paste", and `files` maps names to bytes."""
    page.evaluate(_SEND_FILES, [kind, [[name, list(data)] for name, data in files.items()]])


def saved(page, button):
    """The name and the bytes of the file that a button saves."""
    with page.expect_download() as download:
        press(page, button)
    return download.value.suggested_filename, download.value.path().read_bytes()


def settle(page):
    """Waits for a whole frame, in which the page hears of any resizing and scrolling."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def boxes_of(page, selector):
    """[N, 4]: each element's x1, y1, x2, y2 in the window."""
    return np.array(page.locator(selector).evaluate_all(_MEASURE)).reshape(-1, 4)


def box_of(page, selector):
    (box,) = boxes_of(page, selector)
    return box


def screenshot(page, name):
    """Saves the view in the folder that SCREENSHOTS names, if it is set."""
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True, animations="disabled")
