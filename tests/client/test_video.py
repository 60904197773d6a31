"""Clips: what counts as one, each frame's picture and time, and the drawn copy."""

import io
import json
import socket
import struct
import subprocess
import sys
from fractions import Fraction

import av
import imagecodecs
import numpy as np
import pytest
from PIL import Image

from roiserve_client import Error, draw
from roiserve_client.cli import video
from roiserve_client.cli.video.timeline import Stamped, assign_seconds, sort_timestamps
from roiserve_common.errors import invalid
from testing.seeded import encode, photo
from testing.server_process import PATIENCE, roiserve, roiserve_here
from testing.server_thread import scene

GREEN = (30, 200, 60)  # BT.601's equations would give 226 for its 200
LUMA_WEIGHTS = {
    "bt709": (0.2126, 0.0722),
    "smpte170m": (0.299, 0.114),
    "bt2020nc": (0.2627, 0.0593),
}
PHOTOS = [photo(64, 48, seed) for seed in range(4)]


def write_clip(path, pictures, seconds=None, codec="png", form=None, options=None, **settings):
    """`pictures` are Pillow's or PyAV's, and `settings` are the codec's."""
    frames = [
        av.VideoFrame.from_image(one) if isinstance(one, Image.Image) else one for one in pictures
    ]
    time_base = Fraction(1, 25 if seconds is None else 1000)
    usual = {"pix_fmt": "rgb24" if codec == "png" else "yuv420p", "time_base": time_base}
    with av.open(path, "w", format=form) as clip:
        stream = clip.add_stream(codec, 25, options, width=frames[0].width, height=frames[0].height)
        for name, value in (usual | settings).items():
            setattr(stream.codec_context, name, value)
        for number, frame in enumerate(frames):
            frame.pts = number if seconds is None else round(1000 * seconds[number])
            frame.time_base = time_base
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode(None))
    return path


def set_display_matrix(path, a, b, c, d):
    """As a phone does, in the track's header."""
    level, given = (
        struct.pack(">5i", *(round(one * 65536) for one in matrix))
        for matrix in ((1, 0, 0, 0, 1), (a, b, 0, c, d))
    )
    before, _, after = path.read_bytes().rpartition(level)
    path.write_bytes(before + given + after)


def flat_frame(pixel_format, values):
    frame = av.VideoFrame(64, 64, pixel_format)
    for plane, value in zip(frame.planes, values, strict=True):
        sample = value.to_bytes(2 if pixel_format.endswith("le") else 1, "little")
        plane.update(sample * (plane.buffer_size // len(sample)))
    return frame


def picture_in(clip):
    (frame,) = video.read_frames(clip)
    return frame.image


def seconds_in(clip):
    return [frame.seconds for frame in video.read_frames(clip)]


def in_yuv(colour, matrix, is_full_range, bits):
    """By the equations of ITU-R BT.601, BT.709 and BT.2020."""
    red, green, blue = (value / 255 for value in colour)
    of_red, of_blue = LUMA_WEIGHTS[matrix]
    luma = of_red * red + (1 - of_red - of_blue) * green + of_blue * blue
    chroma = ((blue - luma) / (2 - 2 * of_blue), (red - luma) / (2 - 2 * of_red))
    black, luma_span, chroma_span = (0, 255, 255) if is_full_range else (16, 219, 224)
    values = black + luma_span * luma, *(128 + chroma_span * one for one in chroma)
    return [round(value * 2 ** (bits - 8)) for value in values]


@pytest.mark.parametrize("matrix", LUMA_WEIGHTS)
@pytest.mark.parametrize("colour_range", ["tv", "pc"])
@pytest.mark.parametrize(("stored", "bits"), [("yuv420p", 8), ("yuv420p10le", 10)])
def test_a_clip_keeps_its_colours(matrix, colour_range, stored, bits, tmp_path):
    frame = flat_frame(stored, in_yuv(GREEN, matrix, colour_range == "pc", bits))
    options = {"qp": "0", "colorspace": matrix, "color_range": colour_range}
    clip = write_clip(tmp_path / "a.mp4", [frame], None, "libx264", None, options, pix_fmt=stored)
    assert picture_in(clip).getpixel((32, 32)) == pytest.approx(GREEN, abs=1)


@pytest.mark.slow
def test_the_white_of_an_hdr_clip_is_white(tmp_path):
    white = flat_frame("yuv420p10le", (721, 512, 512))  # ITU-R BT.2408 puts it at 75% of HLG
    options = {"colorspace": "bt2020nc", "color_primaries": "bt2020", "color_trc": "arib-std-b67"}
    clip = write_clip(
        tmp_path / "a.mp4", [white], None, "libx264", None, options, pix_fmt="yuv420p10le"
    )
    assert picture_in(clip).getpixel((32, 32)) == pytest.approx((255, 255, 255), abs=3)


def test_a_motion_jpeg_frame_is_what_libjpeg_makes_of_it(tmp_path):
    PHOTOS[0].save(jpeg := io.BytesIO(), "JPEG", quality=90)
    (clip := tmp_path / "a.mjpeg").write_bytes(jpeg.getvalue() * 2)
    difference = np.array(next(video.read_frames(clip)).image, int) - Image.open(jpeg)
    assert np.abs(difference).mean() < 0.5


@pytest.mark.parametrize(
    ("stored", "coded", "bands", "dtype"),
    [
        ("rgb24", "bgr0", 3, np.uint8),
        ("rgba", "bgra", 4, np.uint8),
        ("gray16le", "gray16le", 1, np.uint16),
        ("rgb48le", "gbrp16le", 3, np.uint16),
        ("rgba64le", "gbrap16le", 4, np.uint16),
    ],
)
def test_a_lossless_frame_keeps_every_bit(stored, coded, bands, dtype, tmp_path):
    samples = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (18, 26, bands), dtype)
    frame = av.VideoFrame.from_ndarray(samples.squeeze(), stored)
    picture = picture_in(write_clip(tmp_path / "a.mkv", [frame], codec="ffv1", pix_fmt=coded))
    read = imagecodecs.png_decode(picture) if isinstance(picture, bytes) else np.array(picture)
    np.testing.assert_array_equal(read, samples.squeeze())


def test_a_webm_keeps_its_transparency(tmp_path):
    clear = flat_frame("yuva420p", (16, 128, 128, 0))
    clip = write_clip(tmp_path / "a.webm", [clear], codec="libvpx-vp9", pix_fmt="yuva420p")
    assert draw(picture_in(clip), []).getpixel((32, 32)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("aspect", "size"), [(Fraction(3, 2), (96, 48)), (Fraction(1, 2), (64, 96))]
)
def test_pixels_are_made_square_before_the_turn(aspect, size, tmp_path):
    clip = write_clip(tmp_path / "a.mp4", PHOTOS[:1], codec="libx264", sample_aspect_ratio=aspect)
    assert picture_in(clip).size == size
    set_display_matrix(clip, 0, 1, -1, 0)
    assert picture_in(clip).size == size[::-1]


@pytest.mark.parametrize("first", [1, -1])
@pytest.mark.parametrize("second", [1, -1])
@pytest.mark.parametrize("swaps_axes", [False, True])
def test_each_point_goes_where_the_display_matrix_sends_it(first, second, swaps_axes, tmp_path):
    a, b, c, d = (0, first, second, 0) if swaps_axes else (first, 0, 0, second)
    set_display_matrix(clip := write_clip(tmp_path / "a.mov", PHOTOS[:1]), a, b, c, d)
    y, x = np.indices((48, 64))
    to_x, to_y = a * x + c * y, b * x + d * y  # ISO/IEC 14496-12, section 6.2.2
    shown = np.array(picture_in(clip))
    np.testing.assert_array_equal(shown[to_y - to_y.min(), to_x - to_x.min()], PHOTOS[0])


def test_a_slanted_clip_is_turned_clockwise_within_its_frame(tmp_path):
    picture = Image.new("RGB", (64, 48))
    picture.paste("white", (50, 22, 54, 26))  # 20 to the right of the centre
    clip = write_clip(tmp_path / "a.mov", [picture])
    set_display_matrix(clip, 0.8, 0.6, -0.6, 0.8)
    assert picture_in(clip).getpixel((32 + 16, 24 + 12)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.avi", "libx264"), ("a.h264", "libx264"), ("a.flv", "libx264"), ("a.mpg", "mpeg2video")],
)
def test_b_frames_keep_their_times(name, codec, tmp_path):
    options = {"bf": "3", "b_strategy": "0"}
    clip = write_clip(tmp_path / name, PHOTOS[:1] * 30, codec=codec, options=options)
    assert seconds_in(clip) == pytest.approx(np.arange(30) / 25)


def test_joined_recordings_follow_each_other(tmp_path):
    clip = write_clip(tmp_path / "a.ts", PHOTOS[:1] * 30, codec="libx264")
    clip.write_bytes(clip.read_bytes() * 2)
    assert seconds_in(clip) == pytest.approx(np.arange(60) / 25)


def test_a_clip_that_starts_after_its_sound_keeps_the_delay(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as clip:
        pictures = clip.add_stream("ffv1", 25, width=64, height=64)
        sound = clip.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
        frame = flat_frame("yuv420p", (16, 128, 128))
        silence.pts, silence.sample_rate, frame.pts = 0, 8000, 10
        clip.mux([*sound.encode(silence), *pictures.encode(frame), *pictures.encode(None)])
    assert seconds_in(tmp_path / "a.mkv") == pytest.approx([0.4])


@pytest.mark.parametrize(
    ("timestamps", "expected"),
    [
        ([5, 8, 6, 7, 20], [0, 1, 2, 3, 15]),
        ([None, None, 50, 52, None], [0, 1, 2, 4, 5]),
        ([100, 101, 0, 2, 1], [0, 1, 2, 3, 4]),
    ],
)
def test_time_never_goes_back(timestamps, expected):
    frames = (Stamped(number, one, 1) for number, one in enumerate(timestamps))
    assert list(assign_seconds(sort_timestamps(frames, 3), None)) == list(enumerate(expected))


def test_contents_decide_what_is_a_clip(tmp_path):
    jpeg, multi_picture = encode(PHOTOS[0], "JPEG"), io.BytesIO()
    PHOTOS[0].save(multi_picture, "MPO", save_all=True, append_images=PHOTOS[1:])
    mp4 = write_clip(tmp_path / "one.mp4", PHOTOS[:1], codec="libx264").read_bytes()
    clips = {
        "download": mp4,
        "a.dav": mp4,
        "a.bin": jpeg * 3,
        "a.ppm": encode(PHOTOS[0], "PPM") * 2,
    }
    others = {
        "photo.mp4": jpeg,
        "photo": multi_picture.getvalue(),
        "photo.avi": encode(PHOTOS[0], "PNG"),
        "photo.mov": encode(PHOTOS[0], "AVIF"),
        "photo.ppm": encode(PHOTOS[0], "PPM"),
        "notes.txt": b"Some notes.\n" * 200,
    }
    for name, contents in (clips | others).items():
        (tmp_path / name).write_bytes(contents)
    assert {name for name in clips | others if video.is_video(tmp_path / name)} == set(clips)


def test_photos_need_no_pyav_and_a_clip_says_that_it_does(tmp_path):
    (named := tmp_path / "a.png").write_bytes(encode(PHOTOS[0], "PNG"))
    (bare := tmp_path / "photo").write_bytes(encode(PHOTOS[0], "JPEG"))
    (clip := tmp_path / "a.mjpeg").write_bytes(bare.read_bytes() * 2)
    program = (
        "import sys; sys.modules.update(av=None, torch=None)\n"
        "from roiserve_client.cli import main; main()"
    )
    with scene(open_gate=True) as s:
        arguments = "detect", named, bare, clip, "--json", "--server", s.server.address
        command = [sys.executable, "-c", program, *arguments]
        result = subprocess.run(command, capture_output=True, timeout=PATIENCE)
    *photos, last = json.loads(result.stdout)
    assert [one["width"] for one in photos] == [64, 64]
    assert "pip install av" in last["error"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "ffconcat version 1.0\nfile other.ts\n"),
        ("a.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"),
        ("a.sdp", "v=0\nc=IN IP4 127.0.0.1\nm=video {port} RTP/AVP 96\na=rtpmap:96 H264/90000\n"),
    ],
)
def test_ffmpeg_opens_nothing_that_a_file_names(name, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        video.reader, "is_playlist", lambda _: False
    )  # which is only for the message
    other = write_clip(tmp_path / "other.ts", PHOTOS, codec="libx264")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for target in (other, f"http://127.0.0.1:{port}/other.ts"):
            (playlist := tmp_path / name).write_text(text.format(target=target, port=port))
            video.is_video(playlist)
            with pytest.raises(Error, match="cannot read the video"):
                next(video.read_frames(playlist))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    "name", ["left-right.mp4", "top-bottom.mp4", "with-turn.mp4", "a.h264", "a.m2ts", "a.mjpeg"]
)
def test_the_shared_clips_give_their_box(name, shared, spot):
    clip = shared / "inputs/video" / name
    entries = json.loads(roiserve_here("detect", clip, "--json", "--local", spot))
    boxes = [[one["box"] for one in entry["detections"]] for entry in entries]
    assert boxes == [[pytest.approx([32, 16, 48, 32], abs=0.01)]] * 4


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_phones_clip_is_upright_and_a_bad_one_costs_no_other(tmp_path):
    phone = write_clip(tmp_path / "a.mp4", [photo(160, 120)] * 3, range(3), "libx264")
    set_display_matrix(phone, 0, 1, -1, 0)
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


@pytest.mark.slow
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


def noisy_clip(path, codec, seconds=None, sound_seconds=0, **muxing):
    """Thirty frames of much the same size, with a key frame every five."""
    frames = np.random.default_rng(0).integers(0, 255, (30, 32, 32, 3), np.uint8)
    with av.open(path, "w", options=muxing) as clip:
        stream = clip.add_stream(codec, 25, {"g": "5"}, width=32, height=32)
        sound = clip.add_stream("mp3", 44_100, layout="mono") if sound_seconds else None
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = round(25 * seconds(number)) if seconds else number
            clip.mux(stream.encode(frame))
        clip.mux(stream.encode(None))
        if sound:
            silence = np.zeros((1, 44_100 * sound_seconds), np.int16)
            samples = av.AudioFrame.from_ndarray(silence, layout="mono")
            samples.sample_rate, samples.pts = 44_100, 0
            clip.mux([*sound.encode(samples), *sound.encode(None)])
    return path


CONTAINERS = [
    ("a.mkv", "libx264", {}),
    ("live.mkv", "libx264", {"live": "1"}),
    ("a.webm", "libvpx", {}),
    ("a.avi", "mpeg4", {}),
    ("a.mp4", "libx264", {"movflags": "faststart"}),
    ("fragments.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
]


@pytest.mark.parametrize("harm", ["cut in a frame", "cut between frames", "zeroed"])
@pytest.mark.parametrize(("name", "codec", "muxing"), CONTAINERS)
def test_a_clip_that_lost_frames_says_so(tmp_path, name, codec, muxing, harm):
    clip = noisy_clip(tmp_path / name, codec, **muxing)
    with av.open(clip) as container:
        start = [packet.pos for packet in container.demux()][17]
    data = clip.read_bytes()
    harmed = {
        "cut in a frame": data[: start + 10],
        "cut between frames": data[:start],
        "zeroed": data[:start] + bytes(1500) + data[start + 1500 :],
    }
    clip.write_bytes(harmed[harm])
    frames = []
    with pytest.raises(video.DamagedClip):
        frames.extend(video.read_frames(clip))
    assert 15 <= len(frames) < 30


@pytest.mark.parametrize(
    "settings",
    [{}, {"seconds": lambda number: number**2 / 25}, {"sound_seconds": 3}],
    ids=["plain", "varying rate", "longer sound"],
)
@pytest.mark.parametrize(
    ("name", "codec", "muxing"),
    [one for one in CONTAINERS if one[0] != "a.webm"]
    + [("a.flv", "flv", {}), ("a.ts", "libx264", {}), ("a.wmv", "wmv2", {})],
)
def test_a_sound_clip_raises_no_alarm(tmp_path, name, codec, muxing, settings):
    clip = noisy_clip(tmp_path / name, codec, **settings, **muxing)
    assert len(list(video.read_frames(clip))) == 30


def test_frames_that_an_edit_list_hides_are_not_lost(tmp_path):
    clip = noisy_clip(tmp_path / "a.mp4", "libx264", lambda number: (number - 12) / 25)
    data = bytearray(clip.read_bytes())
    struct.pack_into(">I", data, data.index(b"elst") + 12, 200)  # it ends early too, in ms
    clip.write_bytes(data)
    assert len(list(video.read_frames(clip))) == 5


def test_a_clip_whose_tags_are_not_utf_8_is_read(tmp_path):
    with video.ClipWriter(clip := tmp_path / "a.mp4", "cafX") as writer:
        writer.write(video.Frame(0, 0, PHOTOS[0], Fraction(5)))
    clip.write_bytes(clip.read_bytes().replace(b"cafX", "café".encode("latin-1")))
    assert len(list(video.read_frames(clip))) == 1
    assert video.read_comment(clip).startswith("caf")


def test_a_drawn_clip_keeps_its_rate_and_its_colours(tmp_path):
    with video.ClipWriter(tmp_path / "a.mp4", "") as writer:
        for number in range(10):
            writer.write(
                video.Frame(number, number / 5, Image.new("RGB", (64, 48), GREEN), Fraction(5))
            )
    for frame in video.read_frames(tmp_path / "a.mp4"):
        assert (frame.rate, frame.image.getpixel((9, 9))) == (5, pytest.approx(GREEN, abs=3))
    with av.open(tmp_path / "a.mp4") as clip:
        assert clip.duration / av.time_base == pytest.approx(2)
        assert clip.streams.video[0].codec_context.colorspace == 1  # BT.709


def test_an_interrupted_drawing_leaves_the_earlier_one(tmp_path):
    def draw_until_interrupted():
        with video.ClipWriter(clip, "") as writer:
            for number in range(60):  # more than the encoder holds back
                writer.write(video.Frame(number, number, PHOTOS[0], Fraction(1)))
            raise KeyboardInterrupt

    (clip := tmp_path / "a.mp4").write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt):
        draw_until_interrupted()
    assert (list(tmp_path.iterdir()), clip.read_bytes()) == ([clip], b"earlier")


@pytest.mark.slow
def test_a_clip_that_fails_midway_is_not_drawn(tmp_path, monkeypatch):
    def read_frames(_):
        yield video.Frame(0, 0, PHOTOS[0], Fraction(1))
        raise invalid("cannot read the video: Input/output error")

    clip = write_clip(tmp_path / "a.mov", PHOTOS)
    monkeypatch.setattr(video, "read_frames", read_frames)
    with scene(open_gate=True) as s:
        flags = "--json", "--draw", tmp_path / "out", "--server", s.server.address
        first, last = json.loads(roiserve_here("detect", clip, *flags))
    assert (first["frame"], "Input/output" in last["error"]) == (0, True)
    assert not list((tmp_path / "out").iterdir())
