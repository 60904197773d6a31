"""Images that are cheap to send, and costly to decode, are refused by a limit."""

import io
import tracemalloc
import zlib
from contextlib import suppress

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from roiserve.core.errors import ImageError
from roiserve.images.decoder import decode_full_size
from roiserve.images.loader import OpenedImage
from roiserve.images.readers import FORMATS
from testing import costly_images as costly
from testing.seeded import encode, photo


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (costly.repeated_scans, "more than 100 scans"),
        (costly.empty_segments, "more than 4,096 segments"),
        (costly.empty_png_chunks, "more than 100,000 chunks"),
        (costly.empty_webp_chunks, "more than 100,000 chunks"),
        (costly.long_gif_comment, "more than 100,000 blocks"),
        (costly.empty_bmp_rows, "more than 4,000,000 pixels"),
        (costly.huge_tile, "3,600,000,000 bytes of samples"),
        (costly.many_bands, "bytes of samples"),
        (costly.many_strips, "more than 100,000 strips"),
        (costly.strips_that_share_bytes, "more bytes than the file"),
        (costly.many_pages, "more than 10,000 directories"),
        (costly.shared_tiff_values, "twice the file's bytes"),
    ],
)
def test_a_file_over_a_limit_is_refused_before_any_pixel_is_decoded(build, cause):
    with pytest.raises(ImageError, match=cause):
        OpenedImage(build())


def test_scans_are_counted_as_a_decoder_meets_them():
    jpeg = costly.repeated_scans(200, side=64)
    second_scan = jpeg.index(b"\xff\xda", jpeg.index(b"\xff\xda") + 2)
    for disguise in (b"\xff\xfe\x00\x04\xff\xd9", b"\xff\x02\xff\xff", b"\xff" * 600_000):
        with pytest.raises(ImageError, match="more than 100 scans"):
            OpenedImage(jpeg[:second_scan] + disguise + jpeg[second_scan:])
    with_a_clip = costly.repeated_scans(0, side=64) + b"\xff\xda\x00\x02" * 500
    assert decode_full_size(with_a_clip).size == (64, 64)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_exif_tags_are_never_loaded(format):
    data = costly.shared_exif_values(format)
    assert peak_bytes(lambda: decode_full_size(data)) < 20 * len(data)


def test_a_png_s_metadata_is_never_inflated(monkeypatch):
    data = costly.inflating_png_profiles()
    monkeypatch.delattr(zlib, "decompressobj")
    assert decode_full_size(data).getpixel((0, 0)) == (0, 128, 128)


@pytest.mark.parametrize(
    ("compression", "encoder"),
    [
        (7, imagecodecs.jpeg8_encode),
        (50001, lambda grey: imagecodecs.webp_encode(np.dstack([grey] * 3), level=0)),
        (50002, lambda grey: imagecodecs.jpegxl_encode(grey, effort=1)),
        (34887, imagecodecs.lerc_encode),
        (34887, zlib.compress),
        (34887, imagecodecs.zstd_encode),
        (8, zlib.compress),
        (50000, imagecodecs.zstd_encode),
    ],
)
def test_a_tile_cannot_decode_to_more_than_its_tags_say(compression, encoder):
    def refused():
        with pytest.raises(ImageError, match="damaged"):
            decode_full_size(data)

    data = costly.one_tile(bytes(encoder(np.zeros((2000, 2000), np.uint8))), compression)
    refused()  # for its imports
    assert peak_bytes(refused) < 1_000_000


def test_a_large_tile_counts_as_the_pixels_that_it_holds():
    opened = OpenedImage(costly.one_tile(zlib.compress(bytes(16)), compression=8, side=8000))
    assert opened.pixels_to_decode == 8000 * 8000 // 4


def damaged_files():
    yield costly.damaged_fax(rows=500)
    random, picture = np.random.default_rng(0), photo(96, 64)
    compressions = ("tiff_lzw", "jpeg", "tiff_adobe_deflate")
    files = [encode(picture, format) for format in FORMATS]
    files += [encode(picture, "TIFF", compression=one) for one in compressions]
    files += [encode(picture.convert("1"), "TIFF", compression="group4")]
    files += [imagecodecs.png_encode(np.asarray(picture) * np.uint16(257))]
    for file in files:
        for _ in range(15):
            data = np.frombuffer(file, np.uint8).copy()
            data[random.integers(20, len(data), size=4)] ^= 0x10
            yield data.tobytes()


@pytest.mark.filterwarnings("ignore")
def test_no_decoder_writes_past_the_log(capfd):
    files = list(damaged_files())
    with Image.open(io.BytesIO(files[0])) as fax, suppress(OSError):
        fax.load()
    assert "Fax3" in capfd.readouterr().err  # so the file is one that makes libtiff print
    for file in files:
        with suppress(ImageError):
            decode_full_size(file)
    assert capfd.readouterr() == ("", "")
