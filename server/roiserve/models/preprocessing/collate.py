"""Turns decoded images into the padded batch that a detector takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from roiserve.core.images import DecodedImage, Size
from roiserve.images.interpolation import resize_taps
from roiserve.models.detector import ImageBatch
from roiserve.models.preprocessing.nvjpeg import Pixels, load_pixels
from roiserve.spec import AnyPreprocessing
from roiserve_ops.serving.resize import Arithmetic, Axis, Source, Staged, resize_batch_, stage

_CPU = torch.device("cpu")
_RESIZE_MODES = {
    "roiserve": Arithmetic.FLOAT,
    "torchvision": Arithmetic.FLOAT,
    "detectron2": Arithmetic.PILLOW,
    "mmdetection": Arithmetic.OPENCV,
}


class Collator:
    """Resizes, normalises and pads images of one canvas, with one upload and one kernel."""

    def __init__(
        self,
        settings: AnyPreprocessing,
        device: torch.device = _CPU,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._settings, self._device, self._dtype = settings, device, dtype
        self._resizing = settings.sizing.resizing

    def __call__(self, images: Sequence[DecodedImage], limit_rows: bool = False) -> ImageBatch:
        """`limit_rows` lets a detector skip the masks and keypoints that nobody has asked for."""
        staged = self.upload(images, load_pixels(images, self._device))
        batch = self.resize(staged, images[0].canvas)
        if limit_rows:
            return batch._replace(row_limits=stack_row_limits(images).to(self._device))
        return batch

    def upload(self, images: Sequence[DecodedImage], pixels: Sequence[Pixels]) -> Staged:
        """Copies the images' pixels to the device. This may overlap with the batch before."""
        sources = [self._source(image, array) for image, array in zip(images, pixels, strict=True)]
        extras: list[NDArray[Any]] = [np.array([image.resized for image in images], np.float32)]
        if (class_mask := _stack_class_masks(images)) is not None:
            extras.append(class_mask)
        return stage(sources, _RESIZE_MODES[self._resizing], extras, self._device)

    def resize(self, staged: Staged, canvas: Size, out: Tensor | None = None) -> ImageBatch:
        """Resizes uploaded images onto the canvas, which is `out` if that is given."""
        if out is None:
            shape = (staged.images, *canvas, 3)
            out = torch.empty(shape, dtype=self._dtype, device=self._device).permute(0, 3, 1, 2)
        settings = self._settings
        resize_batch_(out, staged, settings.mean, settings.std, settings.letterbox_value or 0.0)
        return ImageBatch(out, *staged.extras)

    def _source(self, image: DecodedImage, pixels: Pixels) -> Source:
        is_centred = self._settings.letterbox_value is not None
        down, across = (
            Axis(
                *resize_taps(self._resizing, source_side, side),
                (canvas_side - side) // 2 if is_centred else 0,
            )
            for source_side, side, canvas_side in zip(
                pixels.shape[:2], image.resized, image.canvas, strict=True
            )
        )
        return Source(pixels, down, across)


def _stack_class_masks(images: Sequence[DecodedImage]) -> NDArray[np.bool_] | None:
    """The images' class masks as bool [N, classes], or None if no image has one."""
    masks = [image.class_mask for image in images if image.class_mask is not None]
    if not masks:
        return None
    every_class = np.ones_like(masks[0])
    return np.stack(
        [every_class if image.class_mask is None else image.class_mask for image in images]
    )


def stack_row_limits(images: Sequence[DecodedImage]) -> Tensor:
    """Each image's `RowLimit`, as float32 [N, 2] on the host."""
    return torch.tensor([image.row_limit for image in images], dtype=torch.float32)
