"""Drawing results on pictures and videos, and turning them into arrays."""

import json
import re
import struct
import sys
from fractions import Fraction
from importlib.resources import files
from itertools import combinations

import av
import numpy as np
import pytest
from PIL import Image, ImageColor, ImageDraw

from roiserve_client import Box, Detection, Keypoint, Mask, Result, _drawing, _fonts, draw
from roiserve_client._cli import video
from tests.server.running import roiserve, roiserve_here
from tests.server.scenes import scene
from tests.server.seeded import encode, photo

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
    monkeypatch.setattr(_fonts, "_system_font", lambda letters: None)
    pictures = {draw(GREY, [Detection(x, 1, Box(9, 40, 99, 99), 0)]).tobytes() for x in "eéñжλ猫犬"}
    assert len(pictures) == 7
    assert _fonts.runs_of("café жук 猫", 12)[0][0] == r"café жук \u732b"


def test_a_system_font_is_used_only_for_the_letters_that_need_it(monkeypatch):
    other = str(files("font_roboto") / "files" / "Roboto-Black.ttf")
    monkeypatch.setattr(_fonts, "_system_font", lambda letters: other)
    monkeypatch.setattr(_fonts, "_has", lambda path, letter: letter.isascii() != (path == other))
    runs = [(text, font.path == other) for text, font in _fonts.runs_of("a 猫犬 0.93", 12)]
    assert runs == [("a ", False), ("猫犬", True), (" 0.93", False)]


def test_the_page_has_the_same_colours():
    script = (files("roiserve.api.http") / "page" / "views.js").read_text()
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


def write_clip(path, pictures, seconds, codec="png", rotation=0):
    with av.open(path, "w") as clip:
        stream = clip.add_stream(codec)
        stream.codec_context.width, stream.codec_context.height = pictures[0].size
        stream.codec_context.pix_fmt = "rgb24" if codec == "png" else "yuv420p"
        stream.codec_context.time_base = Fraction(1, 1000)
        for picture, time in zip(pictures, seconds, strict=True):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = round(1000 * time), Fraction(1, 1000)
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode(None))
    if rotation:  # as a phone does, in the track's matrix
        one = 1 << 16
        level, turned = (
            struct.pack(">5i", one, 0, 0, 0, one),
            struct.pack(">5i", 0, one, 0, -one, 0),
        )
        before, _, after = path.read_bytes().rpartition(level)
        path.write_bytes(before + turned + after)
    return path


@pytest.mark.usefixtures("seeded_hub")
@pytest.mark.parametrize("is_local", [False, True])
def test_a_clip_is_answered_frame_by_frame_and_drawn(
    server, client, model_folder, tmp_path, is_local, monkeypatch
):
    monkeypatch.setenv("ROISERVE_PRECISION", "fp32")
    pictures, seconds = [photo(161, 121, seed) for seed in range(20)], np.arange(20) ** 2 / 100
    clip = write_clip(tmp_path / "clip.mov", pictures, seconds)
    target = ["--local", model_folder] if is_local else ["--server", server.address]
    command = ["detect", clip, "--json", "--max-boxes=1", "--draw", tmp_path / "out", *target]
    for _ in range(1 if is_local else 2):  # the second run replaces the first one's clip
        entries = json.loads(roiserve_here(*command))
    assert [one["frame"] for one in entries] == list(range(20))
    assert [one["seconds"] for one in entries] == pytest.approx(seconds)
    with av.open(tmp_path / "out/clip.mp4") as drawn:
        frames = list(drawn.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx(seconds, abs=1e-3)
    for entry, picture, frame in list(zip(entries, pictures, frames, strict=True))[::6]:
        result = client.detect(picture, max_boxes=1)
        assert entry["detections"][0]["box"] == pytest.approx(result.detections[0].box, abs=0.02)
        written = np.array(frame.to_image().resize(picture.size), int)
        assert np.abs(written - draw(picture, result)).mean() < np.abs(written - picture).mean()


def test_a_phones_clip_is_upright_and_a_bad_one_costs_no_other(tmp_path):
    phone = write_clip(tmp_path / "a.mp4", [photo(160, 120)] * 3, range(3), "libx264", rotation=90)
    (bad := tmp_path / "bad.mp4").write_bytes(phone.read_bytes()[:300])
    (playlist := tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    with scene(open_gate=True) as s:
        at = ("--server", s.server.address)
        result = roiserve("detect", bad, playlist, phone, "--json", *at)
        assert "would overwrite" in roiserve("detect", phone, "--draw", tmp_path, *at).stderr
    first, second, *frames = json.loads(result.stdout)
    assert result.returncode == 1
    assert all("cannot read the video" in one["error"] for one in (first, second))
    assert [(one["width"], one["height"]) for one in frames] == [(120, 160)] * 3


def test_a_damaged_frame_costs_no_other(tmp_path):
    clip = write_clip(tmp_path / "a.mov", [photo(32, 32, seed) for seed in range(6)], range(6))
    parts = clip.read_bytes().split(b"\x89PNG")
    clip.write_bytes(b"\x89PNG".join(parts[:3]) + b"junk" + b"\x89PNG".join(parts[3:]))
    with scene(open_gate=True) as s:
        flags = ("--json", "--draw", tmp_path / "out", "--server", s.server.address)
        result = roiserve("detect", clip, *flags)
    *frames, last = json.loads(result.stdout)
    assert [one["seconds"] for one in frames] == [0, 1, 3, 4, 5]
    assert "1 of its frames were left out" in last["error"]
    assert (result.returncode, "Drew" in result.stderr) == (1, True)


def test_a_clip_whose_tags_are_not_utf_8_is_read(tmp_path):
    with video.ClipWriter(clip := tmp_path / "a.mp4", "cafX") as writer:
        writer.write(video.Frame(0, 0, GREY, Fraction(5), Fraction(1)))
    clip.write_bytes(clip.read_bytes().replace(b"cafX", "café".encode("latin-1")))
    assert len(list(video.frames_of(clip))) == 1
    assert video.comment_in(clip).startswith("caf")


def test_a_drawn_clip_keeps_its_rate_and_the_shape_of_its_pixels(tmp_path):
    with video.ClipWriter(tmp_path / "a.mp4", "") as writer:
        for number in range(10):
            writer.write(video.Frame(number, number / 5, GREY, Fraction(5), Fraction(4, 3)))
    read = {(one.rate, one.pixel_aspect) for one in video.frames_of(tmp_path / "a.mp4")}
    assert read == {(5, Fraction(4, 3))}
    with av.open(tmp_path / "a.mp4") as clip:
        assert clip.duration / av.time_base == pytest.approx(2)


def test_a_file_that_pillow_cannot_read_is_explained(monkeypatch):
    with pytest.raises(OSError, match=r"cannot read this kind of file$"):
        draw(b"not a picture", [])
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(OSError, match="a HEIC needs `pip install pillow-heif`"):
        draw(b"\0\0\0\x18ftypheic", [])
