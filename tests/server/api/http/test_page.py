"""The page at /, in a real Chromium. With SCREENSHOTS set to a folder, it saves its views there."""

import os
import subprocess
import sys
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from roiserve.api.origins import OriginPolicy
from roiserve.api.ports import PortSettings
from roiserve.api.security import Tokens
from roiserve.engines.model_sources import named_source
from roiserve.engines.plan import PlanOptions
from roiserve_client import Client
from testing.seeded import encode, photo, small_spec, write_model
from testing.server_process import PATIENCE, find_program
from testing.server_thread import image, scene

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)

JPEG = encode(photo(400, 300), "JPEG")
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "color_scheme": "dark"}
SEND_FILE = """([kind, bytes]) => {
    const files = new DataTransfer();
    files.items.add(new File([new Uint8Array(bytes)], `${kind}.png`));
    document.body.dispatchEvent(kind === "drop"
        ? new DragEvent(kind, { dataTransfer: files, bubbles: true })
        : new ClipboardEvent(kind, { clipboardData: files, bubbles: true }));
}"""


@pytest.fixture(scope="module")
def browser():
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


def choose(page, data, name="a.jpg"):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose a picture", exact=True).click()
    chooser.value.set_files({"name": name, "mimeType": "", "buffer": data})


def expect_image(page, caption):
    expect(page.locator("#caption")).to_have_text(caption)
    page.locator("#picture").evaluate("picture => picture.decode()")


def listed(page):
    return page.locator("#objects li span:first-child").all_text_contents()


def screenshot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, PHONE], ids=["desktop", "phone"])
def test_the_boxes_lie_over_the_upright_image(browser, server, client, settings):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode(photo(400, 300), "TIFF", exif=exif)  # which no browser can show by itself
    expected = client.detect(data).detections
    with open_page(browser, server.http_url, **settings) as page:
        choose(page, data, "a.tif")
        expect_image(page, "a.tif, 300 \N{MULTIPLICATION SIGN} 400")
        screenshot(page, "phone" if settings else "desktop")
        assert listed(page) == [one.label for one in expected] != []

        frame = page.locator("#picture").bounding_box()
        scale = frame["width"] / 300
        assert frame["height"] == pytest.approx(400 * scale, abs=1)
        for box, detection in zip(page.locator(".box").all(), expected[::-1], strict=True):
            x, y, width, height = box.bounding_box().values()
            corners = np.array([x, y, x + width, y + height]) - [frame["x"], frame["y"]] * 2
            assert corners == pytest.approx(np.array(detection.box) * scale, abs=4)
        assert page.evaluate("document.body.scrollWidth") <= page.viewport_size["width"]
        for stage in ("decode", "queue", "infer", "network"):
            expect(page.locator("#timings")).to_contain_text(stage)


@pytest.mark.slow
def test_the_slider_the_model_and_the_snippets_agree_with_the_client(
    browser, server, client, tmp_path
):
    name = 'it\'s "mine" $HOME.jpg'
    (tmp_path / name).write_bytes(JPEG)
    with open_page(browser, server.http_url) as page:
        choose(page, JPEG, name)
        expect(page.locator("#caption")).to_contain_text(name)
        counts = set()
        for score in (0.9, 0.05):
            page.get_by_role("slider").fill(str(score))
            expected = client.detect(JPEG, min_score=score).detections
            assert listed(page) == [one.label for one in expected]
            counts.add(len(expected))
        assert len(counts) == 2

        page.locator("#model").select_option("second")
        expect(page.locator("#objects")).to_contain_text("only")
        curl, python = (page.locator(id).text_content() for id in ("#curl", "#python"))
        count = len(listed(page))
    find_program("curl")
    for command in (["sh", "-c", curl], [sys.executable, "-c", python]):
        variables = os.environ | {"no_proxy": "*"}
        printed = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
        assert printed.count("only") == count


@pytest.mark.slow
def test_dropping_pasting_and_a_file_that_is_no_image(browser):
    with scene(open_gate=True) as s, open_page(browser, s.server.http_url) as page:
        screenshot(page, "empty")
        for kind in ("drop", "paste"):
            page.evaluate(SEND_FILE, [kind, list(image(130))])
            expect(page.locator("#caption")).to_contain_text(f"{kind}.png, 130")
        choose(page, b"Dear all,", "letter.txt")
        expect(page.get_by_role("alert")).to_contain_text("letter.txt")
        expect(page.get_by_role("alert")).to_contain_text("not an image")
        screenshot(page, "error")
        assert (listed(page), page.locator("#picture").is_visible()) == ([], False)
        choose(page, image(131))
        expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.slow
def test_the_newest_image_wins(browser):
    with scene() as s, open_page(browser, s.server.http_url) as page:
        for width in (130, 131):
            with page.expect_request("**/v1/detect*"):
                choose(page, image(width))
        s.model.gate.set()
        expect(page.locator("#caption")).to_contain_text("131")
        expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.slow
def test_it_asks_for_a_token_and_never_shows_it(browser, tmp_path):
    (tmp_path / "tokens").write_text("secret\n")
    listening = PortSettings(http_port=0, tokens=Tokens(tmp_path / "tokens"))
    with (
        scene(listening=listening, open_gate=True) as s,
        open_page(browser, s.server.http_url) as page,
    ):
        field = page.get_by_label("needs a token")
        choose(page, image(130))
        expect(page.get_by_role("alert")).to_contain_text("enter a token")
        for wrong in ("wrong", "\N{HORIZONTAL ELLIPSIS}"):
            field.fill(wrong)
            field.press("Enter")
            expect(page.get_by_role("alert")).to_contain_text("does not accept this token")
        screenshot(page, "token")
        field.fill("secret")
        field.press("Enter")
        expect(page.locator("#objects")).to_contain_text("0.90")
        expect(field).to_be_hidden()
        expect(page.locator("#curl")).to_contain_text("Bearer $ROISERVE_TOKEN")
        assert "secret" not in page.content()


@pytest.mark.slow
@pytest.mark.usefixtures("seeded_hub")
def test_another_sites_page_can_call_only_if_it_is_allowed(browser):
    call = """url => fetch(`${url}v1/detect`, {method: "POST", headers: {"x-request-id": "a"}})
        .then(reply => reply.headers.get("x-request-id"), () => "blocked")"""
    with scene() as strict, browser.new_page() as page:
        site = strict.server.metrics_url.removesuffix("/metrics")
        page.goto(f"{site}/livez")
        assert page.evaluate(call, strict.server.http_url) == "blocked"
        assert strict.value("roiserve_refusals_total", model="", reason="foreign_origin") == 1
        with scene(listening=PortSettings(http_port=0, origins=OriginPolicy((site,)))) as allowing:
            assert page.evaluate(call, allowing.server.http_url) == "a"


@pytest.mark.slow
@pytest.mark.usefixtures("seeded_hub")
def test_labels_and_names_stay_text(browser, spec, tmp_path):
    markup = "<b>bold&amp;"
    folder = write_model(tmp_path / "model", small_spec(spec.backbone, [markup]))
    source = named_source(str(folder), PlanOptions("torch", "fp32"))
    with scene(source) as s, open_page(browser, s.server.http_url) as page:
        page.get_by_role("slider").fill("0.05")
        choose(page, JPEG, f"{markup}.jpg")
        for part in ("#objects", "#boxes", "#caption", "#curl"):
            expect(page.locator(part)).to_contain_text(markup)
        assert page.locator("b").count() == 0


@pytest.mark.slow
def test_masks_and_keypoints_are_drawn(browser, folder_of):
    source = named_source(str(folder_of("whole")), PlanOptions("torch", "fp32"))
    with (
        scene(source) as s,
        Client(s.server.address) as client,
        open_page(browser, s.server.http_url) as page,
    ):
        best = client.detect(JPEG, min_score=0.05).detections[0]
        choose(page, JPEG)
        page.locator("#min-score").fill("0.05")
        expect(page.locator("#shapes .mask")).to_have_count(20)
        points = [[x + 0.5, y + 0.5] for y in range(0, 300, 7) for x in range(0, 400, 7)]
        is_filled = (
            "(path, points) => points.map(([x, y]) => path.isPointInFill(new DOMPoint(x, y)))"
        )
        drawn = page.locator("#shapes .mask").last.evaluate(is_filled, points)
        assert page.locator("#shapes .keypoints").last.get_attribute("d").count("M") == 3
    assert any(drawn)
    assert drawn == best.mask.to_array()[::7, ::7].ravel().tolist()


def test_no_caption_covers_another(browser, server):
    with open_page(browser, server.http_url) as page:
        choose(page, JPEG)
        page.locator("#min-score").fill("0.05")
        page.locator(".box").nth(5).wait_for()
        measure = "all => all.map(one => one.getBoundingClientRect().toJSON())"
        captions = page.locator(".box:not(.crowded) span").evaluate_all(measure)
    assert len(captions) > 5
    for a, b in combinations(captions, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
        assert min(across, down) <= 0


@pytest.mark.slow
def test_tiles_can_be_asked_for(browser, server, client):
    large = encode(photo(1200, 900), "JPEG")
    tiled = client.detect(large, min_score=0.05, tile=512).detections
    with open_page(browser, server.http_url) as page:
        page.locator("#tile").select_option("512")
        page.locator("#min-score").fill("0.05")
        choose(page, large)
        expect(page.locator("#objects li")).to_have_count(len(tiled))
        expect(page.locator("#curl")).to_contain_text("tile=512")
        expect(page.locator("#python")).to_contain_text('"min_score": 0.05, "tile": 512}')
    assert len(tiled) > 100
