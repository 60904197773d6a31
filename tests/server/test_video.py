"""A clip's colours, against the equations of ITU-R BT.709."""

import av
import pytest

from roiserve_client._cli.video import frames_of

GREEN = (30, 200, 60)  # BT.601's equations would give 226 for its 200


def in_bt709(colour, is_full_range):
    red, green, blue = (value / 255 for value in colour)
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    black, luma_span, chroma_span = (0, 255, 255) if is_full_range else (16, 219, 224)
    chroma = ((blue - luma) / 1.8556, (red - luma) / 1.5748)
    return round(black + luma_span * luma), *(round(128 + chroma_span * one) for one in chroma)


@pytest.mark.parametrize("colour_range", ["tv", "pc"])
def test_a_bt709_clip_keeps_its_colours(colour_range, tmp_path):
    frame = av.VideoFrame(64, 64, "yuv420p")
    for plane, value in zip(frame.planes, in_bt709(GREEN, colour_range == "pc"), strict=True):
        plane.update(bytes([value]) * plane.buffer_size)
    options = {"qp": "0", "colorspace": "bt709", "color_range": colour_range}
    with av.open(tmp_path / "clip.mp4", "w") as clip:
        stream = clip.add_stream("libx264", 25, options=options, width=64, height=64)
        clip.mux([*stream.encode(frame), *stream.encode(None)])

    (decoded,) = frames_of(tmp_path / "clip.mp4")
    assert decoded.picture.getpixel((32, 32)) == pytest.approx(GREEN, abs=3)
