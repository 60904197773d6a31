"""Average precision by COCO's rule, from its own library."""

import contextlib
import io
import logging
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from roiserve.core.instances import Detection
from roiserve.training.datasets import LabelledImage

_log = logging.getLogger(__name__)
MAX_BOXES = 100
"""COCO counts this many boxes of a class in an image."""


class CocoAp(NamedTuple):
    """From 0 to 100."""

    ap: float
    """The mean over IoU thresholds from 0.5 to 0.95."""
    ap50: float
    ap75: float


_Entry = dict[str, Any]
"""A true object or a detection, as in COCO's files, with its `label` in place of a category."""


def coco_box_ap(
    images: Sequence[LabelledImage],
    answers: Sequence[Sequence[Detection]],
    max_boxes: int = MAX_BOXES,
) -> dict[str, CocoAp]:
    """The box AP of each class that the images hold. Difficult objects are ignored, like crowds."""
    return _evaluate(images, _true_entries(images), _detected_entries(answers), "bbox", max_boxes)


def coco_mask_ap(
    images: Sequence[LabelledImage],
    answers: Sequence[Sequence[Detection]],
    masks: Sequence[Sequence[str]],
    max_boxes: int = MAX_BOXES,
) -> dict[str, CocoAp]:
    """The mask AP of each class. `masks` has the RLE `counts` of each detection in `answers`.

    An object with no usable mask is ignored, with a warning, as is what is detected in its box.
    """
    truths, detections, errors = _true_entries(images), _detected_entries(answers), []
    objects = ((image, index) for image in images for index in range(len(image.labels)))
    for truth, (image, index) in zip(truths, objects, strict=True):
        try:
            truth["segmentation"] = image.mask_rle(index)
        except ValueError as error:
            errors.append(str(error))
            x1, y1, x2, y2 = image.boxes[index].tolist()
            truth.update(iscrowd=1, segmentation=[[x1, y1, x2, y1, x2, y2, x1, y2]])
    if errors:
        _log.warning(
            "warning: %d objects' masks cannot be scored, such as %s", len(errors), errors[0]
        )
    for entry, counts in zip(detections, chain.from_iterable(masks), strict=True):
        entry["segmentation"] = {"size": list(images[entry["image_id"]].size), "counts": counts}
    return _evaluate(images, truths, detections, "segm", max_boxes)


def _true_entries(images: Sequence[LabelledImage]) -> list[_Entry]:
    return [
        _entry(image_id, label, box.tolist(), iscrowd=int(ignored))
        for image_id, image in enumerate(images)
        for label, box, ignored in zip(image.labels, image.boxes, image.ignored, strict=True)
    ]


def _detected_entries(answers: Sequence[Sequence[Detection]]) -> list[_Entry]:
    return [
        _entry(image_id, detection.label, detection.box, score=detection.score)
        for image_id, answer in enumerate(answers)
        for detection in answer
    ]


def _entry(image_id: int, label: str, box: Sequence[float], **fields: float) -> _Entry:
    x1, y1, x2, y2 = box
    bbox, area = [x1, y1, x2 - x1, y2 - y1], (x2 - x1) * (y2 - y1)
    return {"image_id": image_id, "label": label, "bbox": bbox, "area": area, **fields}


def _evaluate(
    images: Sequence[LabelledImage],
    truths: list[_Entry],
    detections: list[_Entry],
    iou_type: str,
    max_boxes: int,
) -> dict[str, CocoAp]:
    """Scores a class at a time, since the library keeps a record for every image and class."""
    truths_by_label, detections_by_label = _by_label(truths), _by_label(detections)
    precisions = {}
    for label in sorted(truths_by_label):
        sides = (truths_by_label[label], detections_by_label[label])
        image_ids = sorted({entry["image_id"] for entry in chain(*sides)})
        sizes = [{"id": image_id, **images[image_id].size._asdict()} for image_id in image_ids]
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = COCOeval(*(_coco_dataset(side, sizes) for side in sides), iou_type)
            settings = evaluation.params
            settings.areaRng, settings.maxDets = settings.areaRng[:1], [max_boxes]
            evaluation.evaluate()
            evaluation.accumulate()
        by_threshold = 100 * evaluation.eval["precision"][..., 0, 0, 0].mean(1)
        if by_threshold[0] >= 0:
            aps = (by_threshold.mean(), by_threshold[0], by_threshold[5])
            precisions[label] = CocoAp(*map(float, aps))
    return precisions


def _by_label(entries: list[_Entry]) -> dict[str, list[_Entry]]:
    by_label = defaultdict(list)
    for entry in entries:
        by_label[entry["label"]].append(entry)
    return by_label


def _coco_dataset(entries: list[_Entry], images: list[dict[str, int]]) -> Any:
    """One class's entries as the library's data set."""
    annotations = [entry | {"id": n, "category_id": 0} for n, entry in enumerate(entries, 1)]
    coco = COCO()
    coco.dataset = {"images": images, "categories": [{"id": 0}], "annotations": annotations}
    coco.createIndex()
    return coco
