"""What the mask head should give: the labelled masks, sampled inside boxes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from roiserve.core.errors import DataError
from roiserve.models.two_stage.instance_heads.light_masks import MASK_SIZE
from roiserve.training.augmentation import AugmentedView
from roiserve.training.datasets import LabelledImage
from roiserve.training.datasets.segmentations import Segmentation

_log = logging.getLogger(__name__)
_SAMPLES = 2  # along each side of a cell


def drop_unusable_masks(images: Sequence[LabelledImage]) -> list[LabelledImage]:
    """The images, less the masks that cannot be read. Those objects still teach their boxes."""
    checked, errors = [], []
    for image in images:
        segmentations = list(image.segmentations)
        for index in np.flatnonzero(~image.crowd).tolist():
            try:
                image.mask_rle(index)
            except ValueError as error:
                errors.append(str(error))
                segmentations[index] = None
        checked.append(replace(image, segmentations=tuple(segmentations)))
    if len(errors) == sum((~image.crowd).sum() for image in images):
        raise DataError(
            f"masks are learnt from polygons or run lengths, but no object has a usable mask, "
            f"such as {errors[0]}. Train with --no-masks."
        )
    if errors:
        _log.warning("warning: %d objects teach no mask, such as %s", len(errors), errors[0])
    return checked


def mask_target(view: AugmentedView, segmentation: Segmentation, box: Tensor) -> Tensor:
    """How much of each cell [MASK_SIZE, MASK_SIZE] is covered, for a box in the view's pixels.

    It looks points up in the run lengths, so it makes no array of the image's size.
    """
    steps = (torch.arange(_SAMPLES * MASK_SIZE) + 0.5) / (_SAMPLES * MASK_SIZE)
    x1, y1, x2, y2 = box
    x, y = view.to_image_coordinates(torch.lerp(x1, x2, steps), torch.lerp(y1, y2, steps))
    height, width = view.image.size
    pixels = x.long().clamp(0, width - 1) * height + y.long().clamp(0, height - 1)[:, None]

    run_ends = torch.tensor(segmentation.runs(view.image.size)).cumsum(0)
    is_object = torch.searchsorted(run_ends, pixels, right=True) % 2
    return is_object.float().view(MASK_SIZE, _SAMPLES, MASK_SIZE, _SAMPLES).mean((1, 3))
