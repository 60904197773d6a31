"""Decoded images to the padded batch that a detector takes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from roiserve.images.decoding import DecodedImage
from roiserve.models.device_jpeg import decode_jpegs
from roiserve.models.spec import AnyPreprocessing


class ImageBatch(NamedTuple):
    pixels: Tensor
    """[N, 3, canvas height, canvas width], normalised, and padded as the model asks."""
    sizes: Tensor
    """float32 [N, 2]: each image's height and width without the padding."""
    wanted: Tensor | None = None
    """bool [N, classes]: which to look for in each image. None means all."""


class Batching(torch.nn.Module):
    """Resizes, normalises and pads images of one canvas, on this module's device."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: AnyPreprocessing) -> None:
        super().__init__()
        self.antialias, self.border = settings.sizing.resizing == "roiserve", settings.border
        self.register_buffer("mean", torch.tensor(settings.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(settings.std).view(3, 1, 1))

    def forward(
        self, images: Sequence[DecodedImage], dtype: torch.dtype = torch.float32
    ) -> ImageBatch:
        shape = (len(images), *images[0].canvas, 3)
        canvases = torch.full(shape, self.border or 0, dtype=dtype, device=self.mean.device)
        for canvas, image, pixels in zip(canvases, images, self._on_device(images), strict=True):
            # In planes, since PyTorch does not vectorise a loop over three colours.
            planes = pixels.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            if tuple(planes.shape[2:]) != image.resized:
                planes = functional.interpolate(
                    planes, image.resized, mode="bilinear", antialias=self.antialias
                )
            height, width = image.resized
            if self.border is not None:
                canvas = canvas[(shape[1] - height) // 2 :, (shape[2] - width) // 2 :]
            canvas[:height, :width] = planes[0].sub_(self.mean).div_(self.std).permute(1, 2, 0)
        sizes = torch.tensor([image.resized for image in images], dtype=torch.float32)
        return ImageBatch(canvases.permute(0, 3, 1, 2), self._upload(sizes), self._wanted(images))

    def _on_device(self, images: Sequence[DecodedImage]) -> Iterator[Tensor]:
        """Each image's pixels, [1, 3, height, width]."""
        files = [image for image in images if image.pixels.ndim == 1]
        decoded = iter(decode_jpegs(files, self.mean.device, self._upload) if files else ())
        for image in images:
            if image.pixels.ndim == 1:
                yield next(decoded)[None]
            else:
                yield self._upload(torch.from_numpy(image.pixels))[None].permute(0, 3, 1, 2)

    def _wanted(self, images: Sequence[DecodedImage]) -> Tensor | None:
        masks = [image.wanted for image in images]
        every = next((np.ones_like(mask) for mask in masks if mask is not None), None)
        if every is None:
            return None
        return self._upload(torch.from_numpy(np.stack([every if m is None else m for m in masks])))

    def _upload(self, tensor: Tensor) -> Tensor:
        return upload(tensor, self.mean.device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would make the host wait for the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
