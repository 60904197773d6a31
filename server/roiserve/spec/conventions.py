"""The small ways in which the detectors of torchvision, Detectron2 and MMDetection differ.

Once a model has been read, this table is all that remains of its source.
"""

import math
from typing import Literal, NamedTuple

Origin = Literal["torchvision", "detectron2", "mmdetection"]
_ABOVE_ZERO = 1e-30


class Conventions(NamedTuple):
    """One framework's rules for classes, anchors, pooling, small boxes, scores and masks."""

    background_first: bool = False
    """The background is class 0, and has deltas and a mask too. Otherwise it is the last logit."""
    rounds_anchors: bool = False
    """Corners are rounded, and a stride is the canvas's side over the map's, rounded down."""
    sizes_first: bool = False
    """A cell's anchors are ordered by size and then ratio, and otherwise the other way."""
    aligned: bool = True
    """ROI align puts a pixel's centre at half a pixel, unless a head's settings say otherwise."""
    min_log_scale: float = -math.inf
    """The least dw or dh, which limits how far deltas may shrink a box."""
    min_proposal_side: float = _ABOVE_ZERO
    min_side_before_nms: float = 0.0
    min_side_after_nms: float = 0.0
    clips_after_nms: bool = False
    """A RetinaNet's boxes are suppressed before they are clipped to the image."""
    averages_logits: bool = False
    """A cascade's score is the softmax of its stages' mean logits, and not their mean softmax."""
    normalises_keypoints: bool = False
    """A keypoint's score is its peak's share of the map's softmax, and not the peak's logit."""
    whole_pixel_masks: bool = False
    """A mask is resized to its box in whole pixels, and not sampled at each pixel's centre."""


CONVENTIONS: dict[Origin, Conventions] = {
    "torchvision": Conventions(
        background_first=True,
        rounds_anchors=True,
        aligned=False,
        min_proposal_side=1e-3,
        min_side_before_nms=1e-2,
        whole_pixel_masks=True,
    ),
    "detectron2": Conventions(
        sizes_first=True,
        min_side_after_nms=_ABOVE_ZERO,
        clips_after_nms=True,
        normalises_keypoints=True,
    ),
    "mmdetection": Conventions(min_log_scale=-math.log(1000 / 16), averages_logits=True),
}
