"""Drawing results on pictures, and turning them into arrays."""

import re
import sys
from importlib.resources import files
from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageColor, ImageDraw

from roiserve_client import Box, Detection, Keypoint, Mask, Result, _drawing, draw
from roiserve_common import fonts
from testing.seeded import encode, photo

GREY = Image.new("RGB", (640, 400), "grey")


def test_no_caption_covers_another_in_a_crowd(monkeypatch):
    filled, rectangle = [], ImageDraw.ImageDraw.rectangle

    def record(pen, corners, **style):
        filled.extend([corners] * ("fill" in style))
        rectangle(pen, corners, **style)

    monkeypatch.setattr(ImageDraw.ImageDraw, "rectangle", record)
    crowd = [Detection("person", 0.9, Box(x, 2, x + 50, 200), 0) for x in range(0, 590, 25)]
    draw(GREY, crowd)
    assert len(filled) == len(crowd)
    for a, b in combinations(filled, 2):
        assert a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1]
    assert all(min(one) >= 0 and one[2] < 640 for one in filled)


def test_twenty_classes_have_colours_far_apart():
    colours = [_drawing._colour(Detection("x", 1, Box(0, 0, 1, 1), number)) for number in range(20)]
    pairs = combinations(np.array(list(map(ImageColor.getrgb, colours))), 2)
    assert min(np.linalg.norm(a - b) for a, b in pairs) > 60


def test_no_letter_is_a_crossed_box(monkeypatch):
    monkeypatch.setattr(fonts, "_system_font", lambda letters: None)
    pictures = {draw(GREY, [Detection(x, 1, Box(9, 40, 99, 99), 0)]).tobytes() for x in "eéñжλ猫犬"}
    assert len(pictures) == 7
    assert fonts.font_runs("café жук 猫", 12)[0][0] == r"café жук \u732b"


def test_a_system_font_is_used_only_for_the_letters_that_need_it(monkeypatch):
    other = str(files("font_roboto") / "files" / "Roboto-Black.ttf")
    monkeypatch.setattr(fonts, "_system_font", lambda letters: other)
    monkeypatch.setattr(fonts, "_has", lambda path, letter: letter.isascii() != (path == other))
    runs = [(text, font.path == other) for text, font in fonts.font_runs("a 猫犬 0.93", 12)]
    assert runs == [("a ", False), ("猫犬", True), (" 0.93", False)]


def test_the_page_has_the_same_colours():
    script = (files("roiserve.api.http") / "page" / "colours.js").read_text()
    assert re.findall(r'"(#\w{6})"', script) == list(_drawing._PALETTE)


def test_a_jpeg_with_no_end_marker_is_drawn():
    data = encode(photo(90, 60), "JPEG")
    assert draw(data[:-2], []).tobytes() == draw(data, []).tobytes()


def test_any_form_of_an_image_is_drawn_alike_and_left_as_it_was(tmp_path):
    picture, found = photo(90, 60), [Detection("cat", 0.9, Box(10, 30, 50, 55), 3)]
    picture.save(tmp_path / "a.png")
    pixels, exif = np.array(picture), Image.Exif()
    exif[0x0112] = 6
    sideways = encode(picture.transpose(Image.Transpose.ROTATE_90), exif=exif)
    drawn = [draw(one, found) for one in (picture, tmp_path / "a.png", pixels, sideways)]
    assert len({one.tobytes() for one in (*drawn, draw(pixels[..., ::-1], found, bgr=True))}) == 1
    assert drawn[0].tobytes() != picture.tobytes() == pixels.tobytes() == photo(90, 60).tobytes()


def test_a_result_gives_arrays():
    one = Detection("cat", 0.5, Box(0, 1, 2, 3), 7, Mask((2, 3), "123"), (Keypoint(1, 2, 0.25),))
    arrays = Result(3, 2, [one], "m", 1).to_numpy()
    data = arrays.pop("data")
    assert {name: values.tolist() for name, values in (arrays | data).items()} == {
        "xyxy": [[0, 1, 2, 3]],
        "confidence": [0.5],
        "class_id": [7],
        "mask": [[[False, True, False], [True, False, False]]],
        "class_name": ["cat"],
        "keypoints": [[[1, 2, 0.25]]],
    }
    empty = Result(3, 2, [], "m", 1).to_numpy()
    assert (empty["xyxy"].shape, empty["class_id"].shape, empty["mask"]) == ((0, 4), (0,), None)


def test_a_file_that_pillow_cannot_read_is_explained(monkeypatch):
    with pytest.raises(OSError, match=r"cannot read this kind of file$"):
        draw(b"not a picture", [])
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(OSError, match="a HEIC needs `pip install pillow-heif`"):
        draw(b"\0\0\0\x18ftypheic", [])
