import tracemalloc

import pytest
from PIL import Image

from roiserve.core.errors import ImageError
from roiserve.images.loader import read_header
from testing.seeded import encode

TURNED = ((40, 30), Image.Transpose.ROTATE_270)


def sideways_jpeg(**settings):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode(Image.new("RGB", (40, 30)), "JPEG", exif=exif, **settings)


@pytest.mark.parametrize("progressive", [False, True])
def test_only_the_start_of_a_jpeg_is_read_for_its_header(tmp_path, progressive):
    (path := tmp_path / "a.jpg").write_bytes(sideways_jpeg(progressive=progressive) + bytes(10**7))
    tracemalloc.start()
    header = read_header(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert header == TURNED
    assert peak < 10**6


def test_a_header_is_found_wherever_long_metadata_ends(tmp_path):
    path, jpeg = tmp_path / "a.jpg", sideways_jpeg()
    comment = b"\xff\xfe\xff\xff" + bytes(0xFFFD)
    for length in range(0xFFFF - 800, 0xFFFF, 3):  # so the first read ends in each segment
        second = b"\xff\xfe" + length.to_bytes(2) + bytes(length - 2)
        path.write_bytes(jpeg[:2] + comment + second + jpeg[2:])
        assert read_header(path) == TURNED


def test_a_jpeg_with_no_whole_header_is_refused(tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(sideways_jpeg()[:100])
    with pytest.raises(ImageError, match="damaged or truncated"):
        read_header(path)
