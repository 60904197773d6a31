"""JPEGs decoded on a GPU, by nvJPEG."""

import logging
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from roiserve.images.decoding import DecodedImage
from roiserve.images.opening import OpenedImage

_log = logging.getLogger(__name__)


def decode_jpegs(
    images: Sequence[DecodedImage], device: torch.device, upload: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """Encoded images to uint8 [3, height, width]. What the device refuses, the CPU decodes."""
    try:
        from torchvision.io import ImageReadMode, decode_jpeg

        if device.type == "cuda":  # it writes on a stream of its own, into this stream's memory
            torch.cuda.current_stream(device).synchronize()
        files = [torch.from_numpy(image.pixels) for image in images]
        decoded: list[Tensor] = decode_jpeg(files, ImageReadMode.RGB, device)
    except torch.OutOfMemoryError:
        raise
    except (ImportError, RuntimeError):
        _warn_once()
        pictures = (OpenedImage(image.pixels.tobytes()).upright()[0] for image in images)
        return [upload(torch.from_numpy(np.array(one))).permute(2, 0, 1) for one in pictures]
    return decoded


@cache
def _warn_once() -> None:
    _log.warning("nvJPEG refused a batch, so the CPU decoded it", exc_info=True)
