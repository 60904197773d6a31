"""The page's picture: its boxes, masks and captions, zooming, and saving it."""

import io
from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageColor

from roiserve_client import Client
from roiserve_client._drawing import _PALETTE
from testing.browser import (
    DEVICES,
    box_of,
    boxes_of,
    choose,
    expect,
    open_page,
    press,
    saved,
    screenshot,
    settle,
)
from testing.page import (
    AERIAL,
    JPEG,
    MOSAIC,
    STREET,
    TIMES,
    expect_image,
    listed,
    show,
)
from testing.seeded import encode, photo
from testing.server_thread import real_source, scene

pytestmark = pytest.mark.slow
on_desktop_and_phone = pytest.mark.parametrize("device", DEVICES)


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
