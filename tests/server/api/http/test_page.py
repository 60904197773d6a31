"""The page at /, in a real Chromium. With SCREENSHOTS set to a folder, it saves its views there."""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image, ImageColor

from roiserve.api.origins import OriginPolicy
from roiserve.api.ports import PortSettings
from roiserve.api.security import Tokens
from roiserve.core.instances import Instances
from roiserve_client import Client
from roiserve_client._drawing import _PALETTE
from testing.browser import (
    DEVICES,
    box_of,
    boxes_of,
    choose,
    chromium,
    expect,
    open_page,
    press,
    reused_pages,
    saved,
    screenshot,
    send_files,
    settle,
)
from testing.fake_engine import BREAKS_THE_MODEL, StandIn
from testing.seeded import encode, photo, small_spec, write_model
from testing.server_process import find_program, http_client, wait_until
from testing.server_thread import image, real_source, scene

pytestmark = pytest.mark.slow
on_desktop_and_phone = pytest.mark.parametrize("device", DEVICES)

JPEG = encode(photo(400, 300), "JPEG")
TIMES = "\N{MULTIPLICATION SIGN}"
NAMES = ("dog", "bicycle", "car", "traffic light")
# A stand-in model knows an image by its width. These rows are a class, a score and a box.
STREET, MOSAIC, AERIAL = 768, 1200, 2400
OBJECTS = {
    STREET: [
        (0, 0.96, [130, 200, 320, 540]),
        (1, 0.89, [115, 130, 570, 440]),
        (3, 0.84, [740, 0, 768, 60]),  # in the corner, and narrower than its caption
        (2, 0.3, [460, 80, 690, 170]),
    ],
    MOSAIC: [
        (n % 3, 0.99 - n / 100, np.add([30, 50, 180, 160], [n % 6 * 200, n // 6 * 180] * 2))
        for n in range(29)
    ],
    AERIAL: [(0, 0.9, [200, 200, 1400, 1200]), (2, 0.8, [1800, 1300, 1840, 1330])],
}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def stand_in():
    """A server whose model finds `OBJECTS`, or else one box as wide as the image."""
    with scene(open_gate=True) as s:
        for width, rows in OBJECTS.items():
            classes, scores, boxes = zip(*rows, strict=True)
            columns = np.float32(boxes), np.float32(scores), np.array(classes)
            s.model.answers[width] = Instances(*columns, NAMES)
        yield s


@pytest.fixture(scope="module")
def load_page(browser, stand_in):
    with reused_pages(browser, stand_in.server.http_url) as load:
        yield load


@pytest.fixture
def device():
    return "desktop"


@pytest.fixture
def page(load_page, device):
    return load_page(device)


@pytest.fixture
def held(stand_in):
    """The model answers nothing until this is set."""
    stand_in.model.gate.clear()
    yield stand_in.model.gate
    stand_in.model.gate.set()


def grey(width):
    return encode(Image.new("RGB", (width, width * 3 // 4), "grey"), "JPEG")


def show(page, width):
    choose(page, grey(width))
    expect_image(page, f"a.jpg {width} {TIMES}")


def expect_image(page, caption):
    """Waits for a result, with which the caption gains the image's size."""
    expect(page.locator("figcaption")).to_contain_text(caption)
    settle(page)


def listed(page):
    return page.locator("#objects li span:first-child").all_text_contents()


def zoom_of(page):
    settle(page)
    return float(page.locator("#zoom").text_content().removesuffix(TIMES))


def assert_legible_captions(page, count):
    """Each is whole, in view, and clear of the others."""
    settle(page)
    captions = boxes_of(page, ".caption")
    assert len(captions) == count
    for bounds in (box_of(page, "#picture"), box_of(page, "#viewport")):
        assert (captions[:, :2] >= bounds[:2] - 0.5).all()
        assert (captions[:, 2:] <= bounds[2:] + 0.5).all()
    is_whole = "all => all.every(one => one.scrollWidth <= one.clientWidth)"
    assert page.locator(".caption").evaluate_all(is_whole)
    for a, b in combinations(captions, 2):
        assert (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).min() < 0.1


@on_desktop_and_phone
def test_the_boxes_lie_over_the_upright_image(browser, server, client, device):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encode(photo(400, 300), "TIFF", exif=exif)  # which no browser can show by itself
    expected = client.detect(data).detections
    with open_page(browser, server.http_url, **DEVICES[device]) as page:
        choose(page, data, "a.tif")
        expect_image(page, f"a.tif 300 {TIMES} 400")
        screenshot(page, device)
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


def test_the_slider_the_model_and_the_snippets_agree_with_the_client(
    browser, server, client, tmp_path
):
    name = 'it\'s "mine" $HOME.jpg'
    (tmp_path / name).write_bytes(JPEG)
    with open_page(browser, server.http_url) as page:
        choose(page, JPEG, name)
        expect_image(page, f"{name} 400")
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


def test_dropping_pasting_and_a_file_that_is_no_image(page):
    screenshot(page, "empty")
    for kind in ("drop", "paste"):
        send_files(page, kind, {f"{kind}.png": image(130)})
        expect_image(page, f"{kind}.png 130")
    for data, cause in ((b"%PDF-1.7", "use roiserve detect"), (b"Dear all,", "not an image")):
        choose(page, data, "letter")
        expect(page.get_by_role("alert")).to_contain_text(cause)
    expect(page.get_by_role("alert")).to_contain_text("letter")
    screenshot(page, "error")
    assert (listed(page), page.locator("#picture").is_visible()) == ([], False)
    choose(page, image(131))
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_newest_image_wins(page, held):
    for width in (130, 131):
        with page.expect_request("**/v1/detect*"):
            choose(page, image(width))
    held.set()
    expect_image(page, "a.jpg 131")
    expect(page.get_by_role("alert")).to_be_hidden()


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
        expect(page.get_by_text("export ROISERVE_TOKEN=")).to_be_visible()
        screenshot(page, "signed-in")
        assert "secret" not in page.content()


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


@pytest.mark.usefixtures("seeded_hub")
def test_labels_and_names_stay_text(browser, spec, tmp_path):
    markup = "<b>bold&amp;"
    folder = write_model(tmp_path / "model", small_spec(spec.backbone, [markup]))
    source = real_source(folder)
    with scene(source) as s, open_page(browser, s.server.http_url) as page:
        page.get_by_role("slider").fill("0.05")
        choose(page, JPEG, f"{markup}.jpg")
        for part in ("#objects", "#captions", "figcaption", "#curl"):
            expect(page.locator(part)).to_contain_text(markup)
        assert page.locator("b").count() == 0


def test_masks_and_keypoints_are_drawn(browser, folder_of):
    source = real_source(folder_of("whole"))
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
        screenshot(page, "masks")
        page.get_by_label("Captions").uncheck()
        page.get_by_role("slider").fill("1")
        plain = np.asarray(Image.open(io.BytesIO(saved(page, "Save picture")[1])), int)
        page.get_by_role("slider").fill("0.05")
        tinted = np.asarray(Image.open(io.BytesIO(saved(page, "Save picture")[1])), int)
    assert np.median(np.abs(tinted - plain).max(2)[best.mask.to_array()]) > 20
    assert any(drawn)
    assert drawn == best.mask.to_array()[::7, ::7].ravel().tolist()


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


@pytest.mark.parametrize(
    ("device", "width", "count"), [("desktop", STREET, 3), ("phone", MOSAIC, 29)]
)
def test_the_first_image_has_every_caption(page, device, width, count):
    show(page, width)
    screenshot(page, f"captions-{device}")
    assert_legible_captions(page, count)
    names = [text.split(" 0.")[0] for text in page.locator(".caption").all_text_contents()]
    assert names == listed(page)
    for caption, box in zip(boxes_of(page, ".caption"), boxes_of(page, ".box")[::-1], strict=True):
        assert (np.minimum(caption[2:], box[2:]) - np.maximum(caption[:2], box[:2])).min() > -1


def test_captions_follow_a_resize_and_can_be_hidden(page):
    show(page, MOSAIC)
    page.set_viewport_size({"width": 400, "height": 700})
    assert_legible_captions(page, 29)

    page.set_viewport_size({"width": 180, "height": 700})
    expect(page.locator("#left-out")).to_contain_text("Zoom in")
    left_out = int(page.locator("#left-out").text_content().split()[-2])
    assert_legible_captions(page, 29 - left_out)

    page.get_by_label("Captions").uncheck()
    assert (page.locator(".caption").count(), page.locator(".box").count()) == (0, 29)


def test_the_slider_takes_objects_away_and_brings_them_back(page):
    show(page, STREET)
    rows, boxes = listed(page), boxes_of(page, ".box")
    for score, count in (("0.9", 1), ("0.2", 4), ("1", 0)):
        page.get_by_role("slider").fill(score)
        assert (len(listed(page)), len(boxes_of(page, ".box"))) == (count, count)
    expect(page.locator("#no-objects")).to_contain_text("The best is dog")
    for score in ("0.9", "0.2", "0.5"):
        page.get_by_role("slider").fill(score)
    assert (listed(page), boxes_of(page, ".box").tolist()) == (rows, boxes.tolist())


def test_the_json_is_what_detect_prints(page, stand_in, tmp_path):
    expect(page.locator("#save-json")).to_be_hidden()
    show(page, STREET)
    name, data = saved(page, "Save JSON")
    (tmp_path / "a.jpg").write_bytes(grey(STREET))
    arguments = ["detect", "a.jpg", "--json", "--server", stand_in.server.address]
    command = [Path(sys.executable).with_name("roiserve"), *arguments]
    (expected,) = json.loads(subprocess.check_output(command, cwd=tmp_path))
    (entry,) = json.loads(data)
    assert (name, len(entry["detections"])) == ("a-detections.json", 3)
    for field in ("file", "width", "height", "model", "detections"):
        assert entry[field] == expected[field]


def test_the_saved_picture_is_whole_and_at_full_size(page):
    def colour_at(drawing, x, y):
        return pytest.approx(Image.open(io.BytesIO(drawing)).getpixel((x, y)), abs=20)

    show(page, AERIAL)
    page.get_by_role("slider").fill("0.85")
    page.route("**/preview*", lambda call: call.abort(), times=1)
    assert Image.open(io.BytesIO(saved(page, "Save picture")[1])).size == (1600, 1200)
    expect(page.locator("#note")).to_contain_text("A sharper picture cannot be fetched")
    name, captioned = saved(page, "Save picture")
    press(page, "Zoom in")
    page.get_by_label("Captions").uncheck()
    _, bare = saved(page, "Save picture")

    assert (name, Image.open(io.BytesIO(bare)).size) == ("a-detections.jpg", (2400, 1800))
    dog, background = ImageColor.getrgb(_PALETTE[0]), ImageColor.getrgb("grey")
    for x, y in ((200, 700), (1400, 700), (800, 200), (800, 1200)):
        assert colour_at(bare, x, y) == dog
    assert colour_at(bare, 800, 700) == background
    assert colour_at(bare, 1800, 1315) == background  # the car is below the minimum score
    assert (colour_at(captioned, 203, 180), colour_at(bare, 203, 180)) == (dog, background)


def test_zooming_and_panning_by_mouse_and_keyboard(page):
    def under(point):
        """The pixel of the image that is at a point of the window."""
        x1, y1, x2, _ = box_of(page, "#picture")
        return pytest.approx((point - [x1, y1]) * AERIAL / (x2 - x1), abs=3)

    show(page, AERIAL)
    expect(page.locator("#picture")).to_have_js_property("naturalWidth", 1600)
    for _ in range(2):
        press(page, "Zoom in")
    assert zoom_of(page) == pytest.approx(2.25, abs=0.06)
    expect(page.locator("#picture")).to_have_js_property("naturalWidth", AERIAL)
    assert_legible_captions(page, 2)  # though the corner of the larger box is out of view

    point = box_of(page, "#viewport")[:2] + 200
    pixel = under(point).expected
    page.mouse.move(*point)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    expect(page.locator("#zoom")).to_have_text(f"3.4{TIMES}")
    assert pixel == under(point)

    page.mouse.down()
    page.mouse.move(*(point + 60))
    page.mouse.up()
    assert pixel == under(point + 60)
    expect(page.locator("li[aria-selected=true]")).to_have_count(0)

    page.keyboard.press("-")
    assert zoom_of(page) < 3
    page.keyboard.press("0")
    assert zoom_of(page) == 1


@pytest.mark.parametrize("device", ["phone"])
def test_a_pinch_zooms_the_picture_and_not_the_page(page):
    show(page, MOSAIC)
    x, y = box_of(page, "#viewport").reshape(2, 2).mean(0)
    screen = page.context.new_cdp_session(page)
    for kind, reach in (("touchStart", 30), ("touchMove", 60), ("touchMove", 90)):
        fingers = [{"x": x - reach, "y": y}, {"x": x + reach, "y": y}]
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    expect(page.locator("#zoom")).to_have_text(f"3.0{TIMES}")
    assert page.evaluate("visualViewport.scale") == 1


@on_desktop_and_phone
def test_choosing_a_row_brings_its_object_into_view(page):
    def assert_the_car_is_large_and_centred():
        assert_legible_captions(page, 1)
        car, viewport = boxes_of(page, ".box")[0], box_of(page, "#viewport")
        assert car[2] - car[0] > 100
        assert car[:2] + car[2:] == pytest.approx(viewport[:2] + viewport[2:], abs=4)

    show(page, AERIAL)
    rows = page.get_by_role("listbox").get_by_role("option")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    rows.last.click()
    assert_the_car_is_large_and_centred()
    _, top, _, bottom = box_of(page, "#viewport")
    assert -1 < top < bottom < page.viewport_size["height"] + 1
    page.set_viewport_size({"width": 900, "height": 800})
    assert_the_car_is_large_and_centred()

    page.keyboard.press("ArrowUp")
    expect(page.locator(".caption")).to_have_text("dog 0.90")
    assert zoom_of(page) == 1
    page.keyboard.press("Escape")
    assert_legible_captions(page, 2)

    page.mouse.click(*boxes_of(page, ".box")[0].reshape(2, 2).mean(0))
    expect(rows.last).to_have_attribute("aria-selected", "true")


def test_the_keyboard_moves_the_slider_and_copies_the_snippets(page):
    page.get_by_role("slider", name="Minimum score").press("ArrowRight")
    expect(page.locator("#curl")).to_contain_text("min_score=0.51")
    expect(page.get_by_text("ROISERVE_TOKEN")).to_be_hidden()
    page.evaluate("window.setTimeout = () => {}")  # so that the confirmation stays
    page.locator("#invitation").focus()
    page.evaluate("window.clipboard = navigator.clipboard")
    for snippet in ("curl", "python"):
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator(f"#copy-{snippet}")).to_have_text("Copied")
        assert page.evaluate("clipboard.readText()") == page.locator(f"#{snippet}").text_content()
        page.evaluate("delete Navigator.prototype.clipboard")  # as by plain HTTP from elsewhere


def test_it_follows_a_restart_with_another_model(browser):
    with ExitStack() as first_server:
        url = first_server.enter_context(scene(StandIn("old"), open_gate=True)).server.http_url
        with open_page(browser, url) as page:
            show(page, 130)
            first_server.close()
            choose(page, image(131))
            expect(page.get_by_role("alert")).to_contain_text("cannot be reached")

            same_port = PortSettings(http_port=urlsplit(url).port)
            with scene(StandIn("new"), listening=same_port, open_gate=True):
                show(page, 132)
                expect(page.locator("#note")).to_contain_text("no longer has the model “old”")
                expect(page.get_by_label("Model")).to_have_value("new")
                expect(page.locator("#curl")).to_contain_text("model=new")
                screenshot(page, "restarted")


def test_a_failed_call_says_so_and_can_be_retried(page):
    choose(page, image(BREAKS_THE_MODEL))
    expect(page.get_by_role("alert")).to_contain_text("a.jpg could not be processed")
    assert "nothing" not in page.locator("main").inner_text().lower()
    expect(page.locator("#save-json")).to_be_disabled()
    screenshot(page, "failed")

    page.route("**/v1/detect*", lambda call: call.fulfill(status=502, body="<h1>"), times=1)
    choose(page, image(130))
    expect(page.get_by_role("alert")).to_contain_text("status 502")
    press(page, "Try again")
    expect_image(page, "a.jpg 130")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_long_call_says_so_and_can_be_cancelled(page, stand_in, held):
    jobs = stand_in.jobs
    with page.expect_request("**/v1/detect*"):
        choose(page, grey(STREET))
    wait_until(lambda: stand_in.jobs > jobs)
    expect(page.locator("#progress")).to_contain_text(re.compile(r"Detecting with gated\s+\d+ s"))
    screenshot(page, "waiting")

    press(page, "Cancel")
    expect(page.get_by_role("alert")).to_contain_text("cancelled")
    expect(page.locator("#progress")).to_be_hidden()
    wait_until(lambda: stand_in.service.in_flight == 0)
    held.set()
    page.keyboard.press("Enter")  # the focus has moved to "Try again"
    expect_image(page, f"a.jpg {STREET}")


def test_it_steps_through_dropped_files_and_a_scans_pages(page):
    colours = {130: "red", 140: "lime", 150: "blue"}
    first, *others = (Image.new("RGB", (width, 100), name) for width, name in colours.items())
    scan = encode(first, "TIFF", save_all=True, append_images=others, compression="tiff_lzw")
    send_files(page, "drop", {"scan.tif": scan, "letter.txt": b"Dear all,", "b.png": image(160)})
    for number, (width, colour) in enumerate(colours.items(), 1):
        expect_image(page, f"scan.tif, page {number} {width}")
        expect(page.locator("#curl")).to_contain_text(f"page={number}")
        shown = Image.open(io.BytesIO(page.locator("#picture").screenshot())).convert("RGB")
        assert shown.getpixel((200, 200)) == pytest.approx(ImageColor.getrgb(colour), abs=5)
        page.get_by_label("Next page").press("Enter")
    expect(page.get_by_label("Next page")).to_be_disabled()
    screenshot(page, "scan")

    page.get_by_role("spinbutton", name="Page").fill("2")
    page.keyboard.press("Enter")
    expect_image(page, "page 2 140")
    name, data = saved(page, "Save JSON")
    assert (name, json.loads(data)[0]["page"]) == ("scan-page-002-detections.json", 2)

    press(page, "Next file")
    expect(page.get_by_role("alert")).to_contain_text("letter.txt")
    press(page, "Next file")
    expect_image(page, "b.png 160")
    expect(page.get_by_label("Next page")).to_be_hidden()
    expect(page.locator("#curl")).not_to_contain_text("page=")


def test_the_pages_own_routes_refuse_a_page_that_is_not_there(stand_in):
    with http_client(stand_in.server.http_url) as http:
        for number, cause in (("0", "1 or more"), ("2", "no page 2"), ("two", "integer")):
            reply = http.post("page/preview", params={"page": number}, content=JPEG)
            assert (reply.status_code, cause in reply.json()["error"]) == (400, True)
        for data in (JPEG, b"", b"II*\0"):
            assert http.post("page/count-pages", content=data).json() == {"pages": 1}
