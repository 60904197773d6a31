"""Sound images that a decoder alone would misread, or turn away."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

import roiserve
from roiserve.core.errors import ImageError
from roiserve.images.decoder import decode
from roiserve.images.loader import read_header
from roiserve.images.size_policy import SizePolicy
from roiserve_client import Error
from testing.costly_images import png_chunk as chunk
from testing.peers import seeding
from testing.seeded import encode

WHOLE, REDUCED = SizePolicy(448, 576, 64, False), SizePolicy(24, 32, 32, True)
COLOURS = np.random.default_rng(0).integers(256, size=(40, 50, 3))
COLOURS[0, :2] = [[0], [255]]
IMAGE = Image.fromarray(seeding.photo(96, 128))


def pixels(data, sizing=WHOLE):
    return decode(data, sizing).pixels.astype(int)


def png16(samples):
    height, width, bands = samples.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks = (chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b""))
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def tiff(samples, dtype="uint16", **settings):
    if settings.get("planarconfig") == "separate":
        samples = samples.transpose(2, 0, 1)
    tifffile.imwrite(file := io.BytesIO(), samples.astype(dtype), **settings)
    return file.getvalue()


DEEP = {
    "grey png": (1, png16),
    "rgb png": (3, png16),
    "rgba png": (3, lambda rgb: png16(np.dstack([rgb, np.full(rgb.shape[:2], 65535)]))),
    "grey tiff": (1, lambda grey: tiff(grey[..., 0])),
    "big-endian grey tiff": (1, lambda grey: tiff(grey[..., 0], byteorder=">")),
    "rgb tiff": (3, lambda rgb: tiff(rgb, photometric="rgb")),
    "deflated rgb tiff": (3, lambda rgb: tiff(rgb, photometric="rgb", compression="zlib")),
    "tiled bigtiff": (3, lambda rgb: tiff(rgb, photometric="rgb", tile=(16, 16), bigtiff=True)),
    **{
        f"planar tiff {settings}": (
            3,
            lambda rgb, own=settings: tiff(rgb, photometric="rgb", planarconfig="separate", **own),
        )
        for settings in ({}, {"byteorder": ">"}, {"tile": (16, 16)}, {"compression": "zlib"})
    },
}


@pytest.mark.parametrize(("offset", "step"), [(0, 257), (0, 4), (0, 16), (0, 64), (29_000, 3)])
@pytest.mark.parametrize("kind", DEEP)
def test_deep_samples_are_stretched_if_they_use_little_of_their_range(kind, offset, step):
    bands, write = DEEP[kind]
    tones = COLOURS[..., :bands]
    assert np.abs(pixels(write(offset + step * tones)) - tones).max() == 0


@pytest.mark.parametrize("bands", [1, 3])
def test_a_hot_pixel_does_not_darken_a_picture_and_a_dim_one_stays_dim(bands):
    samples = 16 * COLOURS[..., :bands]
    samples[5, 5] = 65535
    assert np.abs(pixels(png16(samples)) - COLOURS[..., :bands]).mean() < 1
    assert pixels(png16(COLOURS[..., :bands] // 2 * 257)).max() == 127


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize(
    ("bands", "dtype", "photometric", "cause"),
    [
        (3, "float32", "rgb", "32-bit float samples.*`range`"),
        (3, "int16", "rgb", "16-bit signed samples.*`range`"),
        (2, "uint8", "minisblack", "2 bands.*`bands`"),
        (13, "uint16", "minisblack", "13 bands.*`bands`"),
    ],
)
def test_other_bands_are_refused_by_name(bands, dtype, photometric, planarconfig, cause):
    samples = np.resize(COLOURS, (40, 50, bands))
    with pytest.raises(ImageError, match=f"^the image has {cause}"):
        pixels(tiff(samples, dtype, photometric=photometric, planarconfig=planarconfig))


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize(("dtype", "step"), [("uint8", 1), ("uint16", 257)])
def test_a_fourth_band_is_left_out(dtype, step, planarconfig):
    samples = np.dstack([COLOURS, 255 - COLOURS[..., 0]]) * step
    layout = {"photometric": "rgb", "planarconfig": planarconfig, "extrasamples": [0]}
    assert (pixels(tiff(samples, dtype, **layout)) == COLOURS).all()


@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
def test_a_sensors_fourth_band_is_not_taken_for_alpha(planarconfig):
    bands = np.dstack([COLOURS, COLOURS[..., 0]]) * 16
    data = tiff(bands, photometric="rgb", planarconfig=planarconfig, extrasamples=["unassalpha"])
    assert np.array_equal(pixels(data), COLOURS)


@pytest.mark.parametrize("no_data", [0, 65535])
def test_rows_with_no_data_do_not_flatten_a_picture(no_data):
    samples = COLOURS[..., 0] + 29_000
    samples[-2:] = no_data
    data = tiff(samples, extratags=[(42113, "s", 0, str(no_data))])
    assert np.array_equal(pixels(data)[:-2, :, 0], COLOURS[:-2, :, 0])


def test_deep_grey_with_alpha_is_stretched():
    samples = np.dstack([COLOURS[..., 0] + 29_000, np.full((40, 50), 65535)])
    assert np.array_equal(pixels(png16(samples))[..., 1], COLOURS[..., 0])


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_planes_of_grey_and_alpha_are_laid_on_white(compression):
    settings = {"photometric": "minisblack", "planarconfig": "separate", "compression": compression}
    grey, is_opaque = COLOURS[..., 0], COLOURS[..., 1] > 99
    data = tiff(np.dstack([grey, 255 * is_opaque]), "uint8", extrasamples=[2], **settings)
    assert np.array_equal(pixels(data)[..., 2], np.where(is_opaque, grey, 255))


def test_a_big_endian_bigtiff_is_read():
    assert np.array_equal(pixels(tiff(COLOURS, "uint8", byteorder=">", bigtiff=True)), COLOURS)


def test_a_kind_of_file_that_we_lack_is_not_called_damaged():
    jpeg = bytearray(encode(IMAGE, "JPEG"))
    jpeg[jpeg.index(b"\xff\xc0") + 4] = 12
    with pytest.raises(ImageError, match=r"^this kind of JPEG is not supported.*12-bit"):
        pixels(bytes(jpeg))
    jpeg_2000 = tiff(COLOURS, photometric="rgb").replace(
        struct.pack("<HHIH", 259, 3, 1, 1), struct.pack("<HHIH", 259, 3, 1, 34712)
    )
    with pytest.raises(ImageError, match=r"^the TIFF's compression \(34712\)"):
        pixels(jpeg_2000)


@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize(
    "metadata",
    [
        chunk(b"zTXt", b"workflow\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))),
        chunk(b"iCCP", b"large\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))),
        chunk(b"tEXt", b"note\0edited")[:-4] + b"sums",
        chunk(b"pHYs", b"\0"),
    ],
    ids=["long text", "large profile", "stale checksum", "short resolution"],
)
def test_a_png_is_read_whatever_its_metadata(metadata, place, tmp_path):
    png = encode(IMAGE)
    (path := tmp_path / "a.png").write_bytes(png[:place] + metadata + png[place:])
    assert (pixels(path.read_bytes()) == pixels(png)).all()
    assert read_header(path) == ((96, 128), None)


@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize("form", ["eXIf", "hex EXIF", "XMP", "compressed XMP"])
def test_a_png_s_orientation_is_known_from_its_header(form, place, tmp_path):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    if form == "eXIf":
        text.add(b"eXIf", exif.tobytes()[6:])
    elif form == "hex EXIF":
        text.add_text("Raw profile type exif", f"\nexif\n  32\n{exif.tobytes().hex()}\n", zip=True)
    else:
        text.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>', zip=form != "XMP")
    png = encode(IMAGE)
    (path := tmp_path / "a.png").write_bytes(png[:place] + chunk(*text.chunks[0][:2]) + png[place:])
    assert read_header(path) == ((128, 96), Image.Transpose.ROTATE_270)


@pytest.mark.parametrize(
    ("marker", "body"),
    [(0xE0, b"JFIF\0"), (0xE2, b"ICC_PROFILE\0"), (0xEE, b"Adobe"), (0xE2, b"MPF\0II*\0\xff")],
)
def test_a_jpeg_is_read_upright_whatever_its_metadata(marker, body):
    exif = Image.Exif()
    exif[0x0112] = 6
    jpeg = encode(IMAGE, "JPEG", exif=exif)
    odd = jpeg[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + jpeg[2:]
    assert pixels(odd).shape == (128, 96, 3)
    assert (pixels(odd) == pixels(jpeg)).all()


@pytest.mark.parametrize(
    "tag",
    [(700, "s", 0, "<x/>"), (700, "H", 2, (1, 2)), (34665, "I", 1, 10**9), (34675, "H", 1, 7)],
)
def test_a_tiff_is_read_whatever_its_metadata(tag):
    assert (pixels(tiff(COLOURS, "uint8", photometric="rgb", extratags=[tag])) == COLOURS).all()


@pytest.mark.parametrize("sizing", [WHOLE, REDUCED])
@pytest.mark.parametrize("settings", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_needs_its_pixels_but_not_its_end_marker(settings, sizing):
    jpeg = encode(IMAGE, "JPEG", **settings)
    for lost in (1, 2):
        assert (pixels(jpeg[:-lost], sizing) == pixels(jpeg, sizing)).all()
    for lost in range(40, len(jpeg) - 40, 53):
        with pytest.raises(ImageError, match="truncated"):
            pixels(jpeg[:-lost], sizing)


def test_the_shared_images_give_their_box_or_a_cause(shared, spot, caplog):
    with roiserve.load(spot) as model:
        outcomes = model.detect_folder(shared / "inputs/images", progress=False)
        (other,) = model.detect_folder(shared / "inputs/folders/other-formats", progress=False)
    refused = {path.name: str(one) for path, one in outcomes.items() if isinstance(one, Error)}
    assert "32-bit float samples" in refused["float-rgb.tif"]
    boxes = [
        [*(x.box for x in one.detections)] for p, one in outcomes.items() if p.name not in refused
    ]
    assert boxes == [[pytest.approx((32, 16, 48, 32), abs=0.01)]] * 5
    assert other.name == "a.png"
    assert all(name in caplog.text for name in ("b.jp2", "c.pgm"))
