"""JPEGs decoded on a GPU, by nvJPEG."""

import logging
from collections.abc import Sequence
from functools import cache
from io import BytesIO
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from roiserve.core.images import DecodedImage
from roiserve.images.loader import OpenedImage

_log = logging.getLogger(__name__)
Pixels = Tensor | NDArray[Any]
"""An image as [height, width, 3]. A tensor is on the device already."""


def can_decode_jpegs(device: torch.device) -> bool:
    """Tries the decoder, which also spares the first request its slow start.

    torchvision has deprecated it, so a later release may lack it.
    """
    Image.new("RGB", (64, 64)).save(file := BytesIO(), "JPEG")
    try:
        _decode_on_device([np.frombuffer(file.getbuffer(), np.uint8)], device)
    except (AttributeError, ImportError, RuntimeError) as error:
        _log.warning("warning: the CPU decodes all JPEGs, since nvJPEG failed: %s", error)
        return False
    return True


def load_pixels(images: Sequence[DecodedImage], device: torch.device) -> list[Pixels]:
    """Each image's pixels. Decoding those that were left encoded waits for the device."""
    jpegs = [image for image in images if image.is_encoded]
    decoded = iter(_decode_jpegs(jpegs, device) if jpegs else ())
    return [next(decoded) if image.is_encoded else image.pixels for image in images]


def _decode_jpegs(images: Sequence[DecodedImage], device: torch.device) -> list[Pixels]:
    """Decodes images that were left encoded, to uint8.

    The CPU decodes a file that nvJPEG refuses. The two decoders give slightly different pixels,
    so the rest of that batch still goes to nvJPEG.
    """
    try:
        return list(_decode_on_device([image.pixels for image in images], device))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        if len(images) > 1:
            return [_decode_jpegs([image], device)[0] for image in images]
        _warn_once()
        image = OpenedImage(images[0].pixels.tobytes()).load()
        return [np.asarray(image)]


def _decode_on_device(files: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    from torchvision import io  # slow to import

    if device.type == "cuda":  # nvJPEG writes on a stream of its own, into this stream's memory
        torch.cuda.current_stream(device).synchronize()
    planar = io.decode_jpeg(list(map(torch.from_numpy, files)), io.ImageReadMode.RGB, device)
    return [image.permute(1, 2, 0) for image in planar]


@cache
def _warn_once() -> None:
    _log.warning("nvJPEG refused an image, so the CPU decoded it", exc_info=True)
