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


class _Row(NamedTuple):
    """A true object or a detection."""

    image: int
    label: str
    box: Sequence[float]
    fields: dict[str, Any]
    """The rest of its entry, by COCO's names."""


def coco_box_ap(
    images: Sequence[LabelledImage],
    answers: Sequence[Sequence[Detection]],
    max_boxes: int = MAX_BOXES,
) -> dict[str, CocoAp]:
    """The box AP of each class that the images hold. Difficult objects are ignored, like crowds."""
    return _evaluate(images, _truths(images), _guesses(answers), "bbox", max_boxes)


def coco_mask_ap(
    images: Sequence[LabelledImage],
    answers: Sequence[Sequence[Detection]],
    masks: Sequence[Sequence[str]],
    max_boxes: int = MAX_BOXES,
) -> dict[str, CocoAp]:
    """The mask AP of each class. `masks` has the RLE `counts` of each detection in `answers`.

    An object with no usable mask is ignored, with a warning, as is what is detected in its box.
    """
    truths, guesses, faults = _truths(images), _guesses(answers), []
    segmentations = chain.from_iterable(image.segmentations for image in images)
    for truth, outline in zip(truths, segmentations, strict=True):
        image = images[truth.image]
        try:
            if outline is None:
                raise ValueError("it has none")
            truth.fields["segmentation"] = outline.rle(image.size)
        except ValueError as error:
            faults.append(f"the {truth.label} in {image.path}: {error}")
            x1, y1, x2, y2 = truth.box
            truth.fields.update(iscrowd=1, segmentation=[[x1, y1, x2, y1, x2, y2, x1, y2]])
    if faults:
        _log.warning(
            "warning: %d objects' masks cannot be scored, such as %s", len(faults), faults[0]
        )
    for guess, counts in zip(guesses, chain.from_iterable(masks), strict=True):
        guess.fields["segmentation"] = {"size": list(images[guess.image].size), "counts": counts}
    return _evaluate(images, truths, guesses, "segm", max_boxes)


def _truths(images: Sequence[LabelledImage]) -> list[_Row]:
    return [
        _Row(image, label, box.tolist(), {"iscrowd": int(ignored)})
        for image, photo in enumerate(images)
        for label, box, ignored in zip(
            photo.labels, photo.boxes, photo.crowd | photo.difficult, strict=True
        )
    ]


def _guesses(answers: Sequence[Sequence[Detection]]) -> list[_Row]:
    return [
        _Row(image, one.label, one.box, {"score": one.score})
        for image, answer in enumerate(answers)
        for one in answer
    ]


def _evaluate(
    photos: Sequence[LabelledImage],
    truths: list[_Row],
    guesses: list[_Row],
    kind: str,
    max_boxes: int,
) -> dict[str, CocoAp]:
    """Scores a class at a time, since the library keeps a record for every image and class."""
    truths_of, guesses_of = _by_label(truths), _by_label(guesses)
    precisions = {}
    for name in sorted(truths_of):
        rows = (truths_of[name], guesses_of[name])
        images = sorted({row.image for row in chain(*rows)})
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = COCOeval(*(_index(own, photos, images) for own in rows), kind)
            settings = evaluation.params
            settings.areaRng, settings.maxDets = settings.areaRng[:1], [max_boxes]
            evaluation.evaluate()
            evaluation.accumulate()
        by_threshold = 100 * evaluation.eval["precision"][..., 0, 0, 0].mean(1)
        if by_threshold[0] >= 0:
            aps = (by_threshold.mean(), by_threshold[0], by_threshold[5])
            precisions[name] = CocoAp(*map(float, aps))
    return precisions


def _by_label(rows: list[_Row]) -> dict[str, list[_Row]]:
    by_label = defaultdict(list)
    for row in rows:
        by_label[row.label].append(row)
    return by_label


def _index(rows: list[_Row], photos: Sequence[LabelledImage], images: Sequence[int]) -> Any:
    """One class's rows as the library's data set."""
    index = COCO()
    index.dataset = {
        "images": [{"id": image, **photos[image].size._asdict()} for image in images],
        "categories": [{"id": 0}],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": 0,
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
                **fields,
            }
            for number, (image, _, (x1, y1, x2, y2), fields) in enumerate(rows, 1)
        ],
    }
    index.createIndex()
    return index
