"""The kernel that makes a batch, against the libraries whose resizing it follows."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional
from torch.testing import assert_close

from roiserve.images.interpolation import resize_taps
from roiserve_ops.serving.resize import Arithmetic, Axis, Source, resize_batch_, stage

MEAN, STD, BORDER = (10.0, 20.0, 30.0), (2.0, 4.0, 8.0), 0.5
CANVAS = (24, 32)
# The source's size, the new size, and the margins above and to the left.
IMAGES = [
    ((37, 51), (23, 32), (0, 0)),
    ((9, 7), (24, 19), (0, 6)),
    ((20, 30), (20, 30), (2, 1)),
    ((1, 90), (1, 32), (11, 0)),
    ((1, 1), (24, 24), (0, 4)),
]


def by_torch(pixels, size, antialias=False):
    planes = torch.from_numpy(pixels).permute(2, 0, 1)[None].float()
    resized = functional.interpolate(planes, size, mode="bilinear", antialias=antialias)
    return resized[0].permute(1, 2, 0).numpy()


def by_pillow(pixels, size):
    return np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))


def by_opencv(pixels, size):
    return pytest.importorskip("cv2").resize(pixels, size[::-1])


WAYS = {  # the library, the kernel's arithmetic, and how many grey levels they may be apart
    "roiserve": (lambda *given: by_torch(*given, antialias=True), Arithmetic.FLOAT, 2e-3),
    "torchvision": (by_torch, Arithmetic.FLOAT, 2e-3),
    "detectron2": (by_pillow, Arithmetic.PILLOW, 0),
    "mmdetection": (by_opencv, Arithmetic.OPENCV, 0),
}


def source(way, pixels, size, margins=(0, 0)):
    sides = zip(pixels.shape, size, margins, strict=False)
    return Source(
        pixels, *(Axis(*resize_taps(way, old, new), margin) for old, new, margin in sides)
    )


def resized(sources, way, device, dtype=torch.float32):
    canvases = torch.full((len(sources), *CANVAS, 3), torch.nan, dtype=dtype, device=device)
    staged = stage(sources, WAYS[way][1], [], torch.device(device))
    resize_batch_(canvases.permute(0, 3, 1, 2), staged, MEAN, STD, BORDER)
    return canvases.cpu()


@pytest.fixture
def pictures():
    random = np.random.default_rng(0)
    return [random.integers(256, size=(*size, 3), dtype=np.uint8) for size, _, _ in IMAGES]


@pytest.mark.parametrize("way", WAYS)
def test_a_batch_of_mixed_sizes_is_resized_as_the_library_does(default_device, way, pictures):
    library, _, grey_levels = WAYS[way]
    sources = [
        source(way, pixels, *image[1:]) for pixels, image in zip(pictures, IMAGES, strict=True)
    ]
    canvases = resized(sources, way, default_device).numpy()
    for canvas, pixels, (_, size, (top, left)) in zip(canvases, pictures, IMAGES, strict=True):
        inside = np.s_[top : top + size[0], left : left + size[1]]
        assert np.abs(canvas[inside] * STD + MEAN - library(pixels, size)).max() <= grey_levels
        canvas[inside] = BORDER
        assert (canvas == BORDER).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_only_the_result(default_device, pictures, dtype):
    given = ([source("roiserve", pictures[0], (23, 32))], "roiserve", default_device)
    assert torch.equal(resized(*given, dtype), resized(*given).to(dtype))


def test_floats_and_tensors_on_the_device_give_what_bytes_give(default_device, pictures):
    planar = torch.from_numpy(pictures[0]).permute(2, 0, 1).contiguous().to(default_device)
    forms = [planar.permute(1, 2, 0), pictures[0].astype(np.float32), pictures[0]]
    sources = [source("torchvision", pixels, (23, 32)) for pixels in forms]
    canvases = resized(sources, "torchvision", default_device)
    assert_close(canvases, canvases[2:].expand_as(canvases), rtol=0, atol=0)


def test_extras_arrive_with_the_images(default_device, pictures):
    extras = [np.array([[23, 32]], np.float32), np.array([[True, False, True]])]
    sources = [source("roiserve", pictures[0], (23, 32))]
    staged = stage(sources, Arithmetic.FLOAT, extras, torch.device(default_device))
    assert [tensor.tolist() for tensor in staged.extras] == [tensor.tolist() for tensor in extras]


def test_what_would_lead_the_kernel_out_of_bounds_is_refused(pictures):
    with pytest.raises(ValueError, match="need a canvas of 25 by 32"):
        resized([source("roiserve", pictures[0], (23, 32), (2, 0))], "roiserve", "cpu")
    with pytest.raises(ValueError, match="must have shape"):
        resized([source("roiserve", pictures[0][..., :2], (9, 9))], "roiserve", "cpu")
    with pytest.raises(TypeError, match="taps do not suit PILLOW"):
        resized([source("roiserve", pictures[0], (9, 9))], "detectron2", "cpu")
