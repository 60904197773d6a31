import json
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from roiserve.core.errors import ImageError
from roiserve.core.images import DecodeOptions, RawImage, Size
from roiserve.images.decoder import decode, max_decoded_bytes
from roiserve.images.readers import FORMATS
from roiserve.images.size_policy import SizePolicy
from testing.peers import seeding
from testing.seeded import encode, photo

WHOLE, REDUCED = SizePolicy(448, 576, 64, False), SizePolicy(48, 64, 32, True)
STORED_AS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
STORED_AS |= {6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}


def difference(pixels, image):
    expected = np.array(image.resize(pixels.shape[1::-1], Image.Resampling.BOX), dtype=int)
    return np.abs(pixels - expected).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_images_come_out_upright(orientation, format):
    upright, exif = photo(400, 240), Image.Exif()
    exif[0x0112] = orientation
    stored = upright.transpose(Image.Transpose[STORED_AS[orientation]])
    data = encode(stored, format, exif=exif.tobytes())
    for sizing in (WHOLE, REDUCED):
        image = decode(data, sizing)
        assert image.original == (240, 400)
        assert difference(image.pixels, upright) < 4


@pytest.mark.parametrize("size", [(200_000, 1), (3, 50_000)])
def test_reduced_decoding_shrinks_thin_images_too(size):
    assert decode(encode(Image.new("RGB", size)), REDUCED).pixels.size <= 128 * 3


def test_odd_exif_does_not_fail_a_sound_photo():
    orientation, resolution_as_text = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (orientation, resolution_as_text))
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4)
    assert decode(encode(photo(40, 30), "JPEG", exif=exif), WHOLE).original == (40, 30)
    assert decode(encode(photo(40, 30), exif=b"not EXIF"), WHOLE).original == (30, 40)


@pytest.mark.parametrize("mode", ["I", "F"])
def test_samples_with_no_known_white_are_refused(mode):
    with pytest.raises(ImageError, match="white is unknown"):
        decode(encode(photo(8, 8).convert(mode), "TIFF"), WHOLE)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_reduced_decoding_keeps_at_most_twice_the_size_that_the_model_sees(format):
    image = decode(encode(photo(1500, 1000), format), REDUCED)
    assert image.resized == (43, 64)
    assert 64 <= image.pixels.shape[1] <= 128


@pytest.mark.parametrize(
    ("mode", "format"), [("CMYK", "JPEG"), ("RGBA", "PNG"), ("L", "BMP"), ("P", "GIF")]
)
def test_other_modes_become_rgb(mode, format):
    stored = photo(64, 48).convert(mode)
    assert difference(decode(encode(stored, format), WHOLE).pixels, stored.convert("RGB")) < 4


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "GIF", "AVIF", "HEIF"])
def test_what_is_transparent_is_white(format):
    stored, seen = photo(64, 48).convert("RGBA"), photo(64, 48)
    stored.paste((200, 0, 0, 0), (0, 0, 32, 48))
    seen.paste("white", (0, 0, 32, 48))
    assert difference(decode(encode(stored, format, quality=95), WHOLE).pixels, seen) < 4


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "AVIF", "HEIF", "MPO"])
def test_only_the_first_frame_is_read(format):
    first, *others = (photo(96, 64, seed) for seed in range(3))
    data = encode(first, format, save_all=True, append_images=others, quality=95)
    assert difference(decode(data, WHOLE).pixels, first) < 9


@pytest.mark.parametrize("sizing", [WHOLE, REDUCED])
def test_raw_pixels_are_read_as_a_lossless_file_is(sizing):
    image = photo(301, 200)
    expected, pixels = decode(encode(image), sizing).pixels, np.array(image)
    for bgr, ordered in ((False, pixels), (True, pixels[..., ::-1])):
        raw = RawImage(ordered.tobytes(), Size(200, 301), bgr)
        assert np.array_equal(decode(raw, sizing).pixels, expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("share", [0.02, 0.5])
def test_a_truncated_file_is_called_so(format, share):
    whole = encode(Image.fromarray(seeding.photo(200, 300)), format)
    with pytest.raises(ImageError, match="truncated"):
        decode(whole[: max(20, int(share * len(whole)))], WHOLE)


@pytest.mark.parametrize("resizing", ["roiserve", "torchvision", "detectron2", "mmdetection"])
def test_no_image_holds_more_than_admission_expects(resizing):
    sizing, random = (
        SizePolicy(48, 64, 32, resizing == "roiserve", resizing),
        np.random.default_rng(0),
    )
    for size in random.integers(1, 300, (60, 2)).tolist():
        image = decode(encode(Image.new("RGB", size), "BMP"), sizing)
        assert image.pixels.nbytes <= max_decoded_bytes(sizing)


def test_sixteen_bit_grey_keeps_its_tones():
    grey = ImageOps.grayscale(photo(64, 48))
    deep = Image.fromarray(np.array(grey).astype(np.uint16) * 257)
    assert difference(decode(encode(deep), WHOLE).pixels, grey.convert("RGB")) == 0


@pytest.mark.parametrize(
    ("bits", "photometric", "row"), [(12, 1, b"\xff\xf8\0"), (16, 0, b"\0\0\xff\x7f")]
)
def test_deep_tiffs_keep_their_tones(bits, photometric, row):
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 122, 277: 1, 278: 1}
    entries = (struct.pack("<HHII", tag, 3, 1, n) for tag, n in (tags | {279: len(row)}).items())
    data = b"II*\0\x08\0\0\0\x09\0" + b"".join(entries) + bytes(4) + row
    assert decode(data, WHOLE).pixels[0, :, 0].tolist() == [255, 128]


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [11_400, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    header = bytearray(encode(photo(8, 8), "BMP"))
    header[18:26] = side.to_bytes(4, "little") * 2
    with pytest.raises(ImageError, match="more than 128,000,000 pixels"):
        decode(bytes(header), WHOLE)


def test_a_side_has_a_limit_too():
    with pytest.raises(ImageError, match="side of more than 1,000,000"):
        decode(encode(Image.new("1", (1_000_001, 1))), WHOLE)


@pytest.mark.parametrize("format", ["EPS", "PDF", "ICO", "PPM", "JPEG2000"])
def test_unlisted_formats_are_refused(format):
    with pytest.raises(ImageError, match="not an image in any of JPEG"):
        decode(encode(photo(32, 32), format), WHOLE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_damage_gives_pixels_or_an_image_error(format):
    random, whole, refused = np.random.default_rng(0), encode(photo(40, 30), format), 0
    for _ in range(40):
        data = np.frombuffer(whole, np.uint8)[: random.integers(40, 2 * len(whole))].copy()
        data[random.integers(len(data), size=3)] ^= 0x10
        try:
            assert decode(data.tobytes(), REDUCED).pixels.shape[2] == 3
        except ImageError:
            refused += 1
    assert refused


@pytest.mark.slow
def test_files_from_cameras_and_editors_are_upright_and_have_their_tones(shared):
    """Each file's 4 by 4 mean colours are as ImageMagick 7 reads them.

    They were recorded with `-auto-orient -background white -flatten -scale 4x4!`, with gamma values
    ignored, and with one XMP orientation given as a flag.
    """
    colours = json.loads((Path(seeding.__file__).parent / "image_colours.json").read_text())
    manifest = json.loads((shared / "images" / "manifest.json").read_text())["files"]
    assert len(manifest) == len(colours) > 60
    for one in manifest:
        name, data = one["file"], (shared / "images" / one["file"]).read_bytes()
        image, reduced = (decode(data, one, DecodeOptions(page=1)) for one in (WHOLE, REDUCED))
        assert image.original == reduced.original == (one["height"], one["width"]), name
        fine = Image.fromarray(image.pixels).resize((1024, 1024), Image.Resampling.BOX)
        expected = np.frombuffer(bytes.fromhex(colours[name]), np.uint8).reshape(4, 4, 3)
        if "narrow band" in one["exercises"]:  # which we stretch, and ImageMagick does not
            samples = np.array(Image.open(shared / "images" / name), float)
            tones = 255 * (samples - samples.min()) / np.ptp(samples)
            expected = tones.reshape(4, 16, 4, 16, 1).mean((1, 3))
        assert np.abs(np.array(fine.reduce(256), int) - expected).max() <= 4, name
