import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from roiserve.core.images import RawImage, Size
from roiserve.images.decoder import decode
from roiserve.images.resize import resize_as_opencv, resize_as_torch
from roiserve.images.size_policy import SizePolicy
from testing.peers import seeding


@pytest.mark.parametrize("resize", [resize_as_opencv, resize_as_torch])
@pytest.mark.parametrize("size", [(2, 200_000), (200_000, 2)])
def test_stretching_a_thin_image_takes_little_memory(resize, size):
    pixels = np.zeros((*size, 3), np.uint8)
    image = Image.fromarray(pixels)
    tracemalloc.start()
    resize(image, Size(64, 64))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pixels.nbytes


@pytest.mark.parametrize("size", [(1001, 1503), (3000, 7), (333, 4001)])
def test_a_large_image_is_resized_as_pytorch_would(size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    image = decode(
        RawImage(pixels.tobytes(), Size(*size)), SizePolicy(97, 131, 32, False, "torchvision")
    )
    whole = torch.from_numpy(pixels).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(whole, image.resized, mode="bilinear")
    # One bit of a float32 position near 4,000 is a sixteenth of a grey level on noise.
    np.testing.assert_allclose(image.pixels, expected[0].permute(1, 2, 0), atol=0.07)


@pytest.mark.parametrize(
    ("size", "checksum"), [((30, 45), 1406729005), ((133, 200), 168482450), ((17, 61), 3404623270)]
)
def test_resizing_as_opencv_gives_its_bytes(size, checksum):
    """The checksums are of `cv2.resize`'s results, in OpenCV 4.10."""
    assert (
        zlib.crc32(resize_as_opencv(Image.fromarray(seeding.photo(60, 90)), Size(*size)).tobytes())
        == checksum
    )
