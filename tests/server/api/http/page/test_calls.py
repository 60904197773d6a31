"""The page as a client: its inputs, options and snippets, and calls that fail or take long."""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from PIL import Image, ImageColor

from roiserve.api.origins import OriginPolicy
from roiserve.api.ports import PortSettings
from roiserve.api.security import Tokens
from testing.browser import (
    choose,
    expect,
    open_page,
    press,
    saved,
    screenshot,
    send_files,
)
from testing.fake_engine import BREAKS_THE_MODEL, StandIn
from testing.page import (
    JPEG,
    STREET,
    expect_image,
    grey,
    listed,
    show,
)
from testing.seeded import encode, photo, small_spec, write_model
from testing.server_process import find_program, http_client, wait_until
from testing.server_thread import image, real_source, scene

pytestmark = pytest.mark.slow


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
