"""The objects that a model's answers are scored against: the user's labels, or else its own."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_masks

from roiserve.comparison.predictions import Predictions
from roiserve.core.images import Crop, Size
from roiserve.core.instances import KEYPOINTS, MASKS
from roiserve.images.size_policy import SizePolicy
from roiserve.tuning.average_precision import Floats, Matches, match_greedily
from roiserve.tuning.samples import Sample
from roiserve_client import Box, Detection, Mask
from roiserve_common.boxes import area, clip_boxes, intersection_area, iou

BOXES = "boxes"
_CONFIDENT_SCORE = 0.5
_ALMOST_AS_SURE = 0.98  # of another box's score, above which two boxes are two objects
_MAX_OVERLAP = 0.5  # of the smaller of two boxes
_MIN_SHARE_IN_TILE = 0.9
_KEYPOINT_SIGMA = 0.07  # the mean of COCO's
_TRIMS = ((7, 5, 0, 0), (0, 0, 9, 13))  # of the model's pixels, from each side


class GroundTruth(NamedTuple):
    """What one sample holds of some classes, for one output, in the sample's own frame."""

    classes: Collection[str]
    objects: Sequence[Detection]
    ignored: Sequence[Detection] = ()
    """Regions in which a detection is neither right nor wrong."""

    def match(self, found: Sequence[Detection], output: str, sample: int) -> Matches:
        """`found` is best first. `output` is `BOXES`, `MASKS` or `KEYPOINTS`."""
        found = [det for det in found if det.label in self.classes and has_output(det, output)]
        similarity = np.zeros((len(found), len(self.objects)))
        if found and self.objects:
            similarity = _SIMILARITIES[output](found, self.objects)
        similarity = similarity * _have_same_label(found, self.objects)
        boxes = _boxes(found)[:, None]
        shares = intersection_area(boxes, _boxes(self.ignored)) / area(boxes)
        ignored_share = (shares * _have_same_label(found, self.ignored)).max(1, initial=0)
        scores, samples = np.array([det.score for det in found]), np.full(len(found), sample)
        return Matches(_labels(found), scores, samples, *match_greedily(similarity, ignored_share))


def has_output(det: Detection, output: str) -> bool:
    return bool({BOXES: True, MASKS: det.mask, KEYPOINTS: det.keypoints}[output])


def trimmed_views(size: Size, sizing: SizePolicy) -> list[Crop]:
    """An image with a few pixels cut from two of its sides, in two ways.

    A model's boxes jitter when its input moves. Scored against its answers for these views, the
    exact model is imperfect too, and a faster one loses only by what it adds to that jitter.
    """
    model_pixel = size.width / sizing.resized(size).width
    views = []
    for trims in _TRIMS:
        left, top, right, bottom = (min(round(x * model_pixel), min(size) // 4) for x in trims)
        views.append(Crop(left, top, size.width - right, size.height - bottom))
    return views


def from_answers(answer: Predictions, output: str, classes: Collection[str]) -> GroundTruth:
    """The model's confident answers, but for those that look like a second box on one object.

    NMS lets through boxes on an object's parts. Fewer proposals give fewer of them, at no loss.
    """
    objects = list[Detection]()
    for det in answer.above(_CONFIDENT_SCORE).detections:
        if det.label not in classes or not has_output(det, output):
            continue
        surer = [
            x for x in objects if x.label == det.label and det.score < _ALMOST_AS_SURE * x.score
        ]
        box, others = np.array(det.box), _boxes(surer)
        overlaps = intersection_area(box, others) / np.minimum(area(box), area(others))
        if not (overlaps > _MAX_OVERLAP).any():
            objects.append(det)
    return GroundTruth(classes, objects)


def labelled_classes(samples: Sequence[Sample], output: str) -> set[str]:
    """The classes for which the user's labels can judge an output."""
    images = [sample.labels for sample in samples if sample.labels]
    objects = Counter(label for image in images for label in image.labels)
    if output == BOXES:
        return set(objects)
    if output != MASKS or not all(sample.is_whole for sample in samples):
        return set()  # labelled masks are not cut into tiles
    masks = Counter(
        label
        for image in images
        for label, mask in zip(image.labels, image.segmentations, strict=False)
        if mask
    )
    return {label for label, count in masks.items() if 2 * count > objects[label]}


def from_labels(sample: Sample, output: str, classes: Collection[str]) -> GroundTruth:
    """An object that a tile cuts, is left to the tiles, or lacks a wanted mask, is ignored."""
    image, crop = sample.labels, np.array(sample.crop)
    assert image is not None
    visible = clip_boxes(image.boxes, crop)
    shares = intersection_area(image.boxes, crop) / area(image.boxes)
    objects, ignored = list[Detection](), list[Detection]()
    for index in np.flatnonzero(shares).tolist():
        if image.labels[index] not in classes:
            continue
        box = Box(*(visible[index] - crop[[0, 1, 0, 1]]).tolist())
        mask = _labelled_mask(sample, index) if output == MASKS else None
        det = Detection(image.labels[index], 1.0, box, mask=mask)
        counts = shares[index] >= _MIN_SHARE_IN_TILE and not image.ignored[index]
        counts = counts and area(np.array(box)) >= sample.min_side**2
        (objects if counts and has_output(det, output) else ignored).append(det)
    return GroundTruth(classes, objects, ignored)


def _labelled_mask(sample: Sample, index: int) -> Mask | None:
    assert sample.labels is not None
    try:
        counts = sample.labels.mask_rle(index)["counts"]
    except ValueError:
        return None
    return Mask(sample.size, counts.decode() if isinstance(counts, bytes) else counts)


def _labels(detections: Sequence[Detection]) -> NDArray[np.str_]:
    return np.array([det.label for det in detections], dtype=str)


def _boxes(detections: Sequence[Detection]) -> Floats:
    return np.array([det.box for det in detections], dtype=float).reshape(-1, 4)


def _have_same_label(a: Sequence[Detection], b: Sequence[Detection]) -> NDArray[np.bool_]:
    return np.asarray(_labels(a)[:, None] == _labels(b))


def _box_ious(found: Sequence[Detection], objects: Sequence[Detection]) -> Floats:
    return iou(_boxes(found)[:, None], _boxes(objects))


def _mask_ious(found: Sequence[Detection], objects: Sequence[Detection]) -> Floats:
    def as_rles(detections: Sequence[Detection]) -> list[dict[str, Any]]:
        masks = (det.mask for det in detections if det.mask)
        return [{"size": list(mask.size), "counts": mask.counts} for mask in masks]

    return np.asarray(coco_masks.iou(as_rles(found), as_rles(objects), [0] * len(objects)))


def _keypoint_similarities(found: Sequence[Detection], objects: Sequence[Detection]) -> Floats:
    """COCO's OKS, with one sigma for all points, since a model's points may be anything."""
    a, b = (np.array([det.keypoints for det in side])[..., :2] for side in (found, objects))
    squared_distances = np.square(a[:, None] - b).sum(3)
    variances = area(_boxes(objects))[:, None] * (2 * _KEYPOINT_SIGMA) ** 2
    return np.asarray(np.exp(-squared_distances / variances / 2).mean(2))


_SIMILARITIES = {BOXES: _box_ious, MASKS: _mask_ious, KEYPOINTS: _keypoint_similarities}
